import subprocess
import sys
from fractions import Fraction

import numpy as np
import pytest

from collector.policy.nodes import NORMALIZATION_ANNOTATION, RAW_ALLOCATABLE_ANNOTATION
from collector.policy.pods import Pod
from collector.policy.quantity import (
    BadQuantity,
    format_bytes,
    format_millicores,
    parse_bytes,
    parse_millicores,
    parse_quantity,
)
from collector.policy.resources import CRANE_PROFILE, Amounts, Stated
from collector.policy.usage import online_usage
from tests.support.objects import GI, container, node, pod, pod_json


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("100m", Fraction(1, 10)),
        ("4k", 4000),
        ("1.5Gi", 3 * 2**29),
        ("1G", 10**9),
        ("1e3", 1000),
        ("1E-3", Fraction(1, 1000)),
        ("1E", 10**18),
        ("1Ei", 2**60),
        ("+.5", Fraction(1, 2)),
        ("5.", 5),
        ("250000n", Fraction(1, 4000)),
        ("9007199254740993", 2**53 + 1),
        ("1e99", 2**63 - 1),
        (2, 2),
        (0.1, Fraction(1, 10)),
    ],
)
def test_quantities_are_exact(text, value):
    assert parse_quantity(text) == value


@pytest.mark.parametrize("text", ["", "Mi", "1K", "1mi", "1 Gi", "1GB", "1e3Mi", "nan", "1_000", "1/2", "1e99999999"])
def test_what_kubernetes_refuses_is_refused(text):
    with pytest.raises(BadQuantity, match="not a quantity"):
        parse_quantity(text)


def test_fractions_round_up_and_formatting_loses_nothing():
    assert (parse_millicores("100u"), parse_bytes("1500m")) == (1, 2)
    assert [format_millicores(value) for value in (0, 1500, 2000)] == ["0", "1500m", "2"]
    assert [format_bytes(value) for value in (0, 1025, 3 * 2**29, GI)] == ["0", "1025", "1536Mi", "1Gi"]


def test_c1_an_init_container_counts_when_it_needs_more_than_the_rest():
    job = pod("job", container("a", lent_cpu=500), container("b", lent_cpu=300), init=[container("i", lent_cpu=1000)])
    assert job.lent_request == Amounts(cpu=1000)


def test_c2_an_init_container_runs_beside_the_sidecars_before_it():
    init = [
        container("first", lent_cpu=200, restartPolicy="Always"),
        container("setup", lent_cpu=1000),
        container("last", lent_cpu=100, restartPolicy="Always"),
    ]
    job = pod("job", container(lent_cpu=500), init=init, spec={"overhead": {"mixer.io/ext-cpu": "50"}})
    assert job.lent_request.cpu == 1250
    assert [entry.role for entry in job.containers] == ["sidecar", "init", "sidecar", "app"]


def test_c3_other_resources_are_not_lent():
    job = pod("job", container(limits={"cpu": "2", "nvidia.com/gpu": "1"}))
    assert (job.lent_request, job.is_borrower) == (Amounts(0, 0), False)


def test_each_profile_reads_only_its_own_names():
    both = container(lent_cpu="4k", limits={"gocrane.io/cpu": "2", "gocrane.io/memory": "1Gi"})
    assert pod("job", both).lent_request == Amounts(4000, 0)
    assert pod("job", both, profile=CRANE_PROFILE).lent_request == Amounts(2000, GI)


@pytest.mark.parametrize(
    ("kind", "owner", "labels", "workload"),
    [
        ("ReplicaSet", "web-api-5d4f", {"pod-template-hash": "5d4f"}, ("Deployment", "web-api")),
        ("ReplicaSet", "web-5d4f", {"rollouts-pod-template-hash": "5d4f"}, ("Rollout", "web")),
        ("ReplicaSet", "web-5d4f", {}, ("ReplicaSet", "web-5d4f")),
        ("StatefulSet", "db", {}, ("StatefulSet", "db")),
        ("Job", "daily-report-29539290", {}, ("CronJob", "daily-report")),
        ("Job", "migrate-20260301", {}, ("Job", "migrate-20260301")),
        ("Job", "build-71539290", {}, ("Job", "build-71539290")),
        ("Node", "node-1", {}, ("Pod", "job")),
    ],
)
def test_the_workload_outlives_a_rollout(kind, owner, labels, workload):
    owners = [{"kind": "ConfigMap", "name": "other"}, {"kind": kind, "name": owner, "controller": True}]
    metadata = {"ownerReferences": owners, "labels": labels, "creationTimestamp": "2026-03-01T09:30:02Z"}
    assert pod(metadata=metadata).workload == workload


@pytest.mark.parametrize(
    ("status", "accepted"),
    [
        ({}, 2000),
        ({"conditions": [{"type": "PodResizePending", "status": "True"}]}, 1000),
        ({"conditions": [{"type": "PodResizeInProgress", "status": "True"}]}, 2000),
        ({"resize": "Deferred"}, 1000),
        ({"observedGeneration": 1}, 1000),
        ({"observedGeneration": 2}, 2000),
    ],
)
def test_limits_that_the_kubelet_has_not_accepted_do_not_count(status, accepted):
    reported = [{"name": "main", "resources": {"limits": {"cpu": "1", "memory": "1Gi"}}}]
    status = {"containerStatuses": reported, **status}
    (main,) = pod("web", container(limits={"cpu": "2"}), metadata={"generation": 2}, status=status).containers
    assert (main.limits, main.accepted_limits) == (Stated(cpu=2000), Stated(cpu=accepted))


def test_a_snapshot_keeps_identity_and_state_but_no_secrets():
    metadata = {
        "annotations": {"kubernetes.io/config.mirror": "abc", "last-applied": "hunter2"},
        "deletionTimestamp": "2026-01-01T00:01:00Z",
    }
    job = pod(
        "job",
        container(env=[{"name": "PASSWORD", "value": "hunter2"}]),
        container("late"),
        waiting=["late"],
        metadata=metadata,
        spec={"terminationGracePeriodSeconds": 0, "priority": -5},
        status={"startTime": "1970-01-02T00:00:00Z"},
    )
    assert (job.key, job.mirror_hash, job.is_terminating) == ("batch/job", "abc", True)
    assert (job.grace_seconds, job.priority, job.start_time) == (0, -5, 86400)
    assert [(entry.id, entry.state) for entry in job.containers] == [("job-main", "running"), (None, "waiting")]
    assert "hunter2" not in repr(job)


def test_a_pod_that_was_only_just_created_can_be_read():
    fresh = Pod.from_api({**pod_json("job", {"name": "main"}), "status": None})
    assert (fresh.phase, fresh.start_time, fresh.containers[0].limits) == ("Pending", None, Stated())


@pytest.mark.parametrize(
    ("annotation", "raw"),
    [
        ('{"cpu":"4"}', Stated(4000, 16 * GI)),
        *((text, Stated()) for text in ("", "{", "[]", '["cpu"]', "null", "7", '{"cpu":"x"}', '{"cpu":[]}')),
        ('{"cpu":"-1"}', Stated()),
    ],
)
def test_raw_allocatable_is_unknown_when_its_annotation_is_damaged(annotation, raw):
    assert node(annotations={RAW_ALLOCATABLE_ANNOTATION: annotation}).raw_allocatable == raw


@pytest.mark.parametrize(("text", "ratio"), [("1.30", Fraction(13, 10)), ("0.5", 1), ("50", 1), ("fast", 1)])
def test_normalization_is_one_unless_its_annotation_is_sound(text, ratio):
    assert node(annotations={NORMALIZATION_ANNOTATION: text}).normalization == ratio


def test_e12_a_borrowers_sidecar_without_lent_limits_is_online():
    job = pod("job", container(lent_cpu=1000), container("proxy"))
    used = {"job-main": 800, "job-proxy": 100}
    assert online_usage(3000, [used[each.id] for each in job.containers if each.borrows("cpu")]) == 2200
    assert not any(each.borrows("memory") for each in job.containers)


def test_a_series_is_split_sweep_by_sweep():
    online = online_usage([3, 3, np.nan, 1], [[1, np.nan, 1, 1], [1, 1, 1, 1]])
    np.testing.assert_array_equal(online, [1, 2, np.nan, 0])
    np.testing.assert_array_equal(online_usage([3, 4]), [3, 4])


def test_snapshots_load_no_heavy_library():
    code = "import sys, collector.policy.nodes; sys.exit(bool({'numpy', 'msgspec', 'lightkube'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], timeout=60).returncode == 0
