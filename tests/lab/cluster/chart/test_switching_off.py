"""Each way of taking an active release away either strands nothing, or is refused with the cure."""

import contextlib
import json
import re
import subprocess

import pytest

from collector.policy.node_configs import NORMALIZATION_KEY
from collector.policy.nodes import LENDING_ANNOTATION, RESERVE_ANNOTATIONS
from collector.policy.resources import PROFILES
from tests.support.agent import eventually
from tests.support.cluster import PodCgroup, container, kubectl, pod
from tests.support.colocation_chart import ACTIVE, CPU, MEMORY, MI, until_lending
from tests.support.helm import CHART, HelmError, helm
from tests.support.lending import advertise, described, lent, nodes_without_kubelets, traces
from tests.support.release import cleanup, remove_releases


@pytest.fixture
def release(lending_release):
    return lending_release


def cure(release):
    return f"Run `cgpulse cleanup --release {release.namespace.name}/cgpulse --only colocation`"


def roll_back(release, revision):
    helm("rollback", "cgpulse", str(revision), "--namespace", release.namespace.name)


def is_gone(release):
    assert (release.pods(), traces(), release.cluster_objects()) == ([], {}, set())
    return True


def test_an_upgrade_waits_for_borrowers_and_an_uninstall_after_it_has_failed_strands_nothing(release, batch):
    release.apply(colocation=ACTIVE)
    until_lending()
    batch.run(pod("job", container(resources=lent())))

    with pytest.raises(HelmError, match=f"lab +{batch.name}/job +Pod/job +100m +64Mi"):
        release.apply(cleanup={"wait": "0s"})
    assert traces() == {CPU: 100, MEMORY: 64 * MI, LENDING_ANNOTATION: "stopped"}
    assert release.namespace.get("daemonset/cgpulse")["metadata"]["generation"] == 1

    batch.kubectl("delete", "pod/job", "--now")
    release.uninstall()
    eventually(lambda: is_gone(release), 60, 0.3)


def test_an_upgrade_and_a_rollback_end_lending_by_themselves(release):
    def is_off():
        return (traces(), {name.rpartition(":")[2] for name in release.cluster_objects()}) == ({}, {"agent", "reader"})

    release.apply(colocation=ACTIVE)
    until_lending()
    release.apply(colocation={"mode": "dry-run"})
    eventually(is_off)

    release.apply(colocation=ACTIVE | {"profile": "crane", "writer": "cri"})
    until_lending(PROFILES["crane"].memory_name)
    roll_back(release, 2)
    eventually(is_off)


def test_without_a_hook_each_way_is_refused_with_the_cure_and_the_agents_stay_as_they_were(release):
    def agents():
        needed = "daemonset,configmap,serviceaccount,clusterrole,clusterrolebinding,validatingadmissionpolicy"
        named = release.namespace.kubectl("get", needed, "-lapp.kubernetes.io/component=agent", "--output=name").split()
        return release.pods()[0]["metadata"]["uid"], {name for name in named if not re.search("viewer|reader", name)}

    release.apply()
    release.apply("--no-hooks", colocation=ACTIVE)
    until_lending()
    manifests, before = helm("get", "manifest", "cgpulse", "--namespace", release.namespace.name), agents()

    # Helm keeps no hooks for the first revision, and uninstalls by the latest, even a failed one.
    for attempt in (
        lambda: release.apply("--no-hooks"),
        lambda: roll_back(release, 1),
        release.uninstall,
        lambda: release.uninstall("--no-hooks"),
    ):
        with pytest.raises(HelmError, match=cure(release)):
            attempt()
    for _ in range(2):
        deletion = subprocess.run(["kubectl", "delete", "-f-"], input=manifests, capture_output=True, text=True)
        assert (deletion.returncode, cure(release) in deletion.stderr) == (1, True)
    assert agents() == before

    done = cleanup(f"--release={release.namespace.name}/cgpulse", "--only=colocation")
    assert done.returncode == 0, done
    eventually(lambda: "replied 403" in release.namespace.kubectl("logs", "daemonset/cgpulse"), 60, 0.5)
    release.uninstall()
    eventually(lambda: is_gone(release), 60, 0.3)


def test_the_namespace_can_be_deleted_which_lifts_throttles_and_cleanup_does_the_rest(release, batch):
    release.apply(colocation=ACTIVE)
    batch.run(pod("job", container(resources=lent("1200"))))
    job = PodCgroup(batch, "job")
    kubectl("annotate", "node/lab", f"{RESERVE_ANNOTATIONS['cpu']}=90%")
    eventually(lambda: 0 < job.quota() < 120_000, 60)
    kubectl("delete", "namespace", release.namespace.name, "--timeout=120s")
    assert job.quota() == 120_000

    refused = cleanup()
    assert (refused.returncode, f"{batch.name}/job" in refused.stdout) == (3, True), refused
    assert traces() == {CPU: 1200, MEMORY: 64 * MI, LENDING_ANNOTATION: "stopped"}
    batch.kubectl("delete", "pod/job", "--now", "--wait=false")
    assert cleanup("--wait=1m").returncode == 0
    assert traces() == {}
    # Those that only read, which Helm would have deleted. The garbage collector may be taking others.
    kubectl("delete", "--ignore-not-found", *release.cluster_objects())


def test_an_upgrade_that_ends_the_controllers_switches_leaves_raw_nodes_and_no_controller(release, namespace):
    def node():
        found = described()
        return found["status"]["allocatable"], found["metadata"].get("annotations")

    def controller():
        names = release.namespace.kubectl("get", "deployments,secrets,leases", "--output=name").split()
        return [name for name in (*names, *release.cluster_objects()) if re.search("controller|sharing|amplif", name)]

    raw, ratio = node(), json.dumps({"enable": True, "defaultRatio": 1.25})
    release.namespace.kubectl(
        "create", "configmap", "cgpulse-amplification", f"--from-literal={NORMALIZATION_KEY}={ratio}"
    )
    limited = container(resources={"requests": {"cpu": "10m"}, "limits": {"cpu": "1"}})
    namespace.apply(pod("web", limited))
    release.apply(
        amplification={"mode": "active"},
        sharing={"mode": "active", "namespace": namespace.name, "labels": {"app": "probe"}},
        rightsizing={"mode": "active"},
        controller={"replicas": 1},
    )
    namespace.wait("condition=Ready", "pod/web")
    web = PodCgroup(namespace, "web")
    eventually(lambda: web.quota() == 80_000 and node()[0]["cpu"] != raw[0]["cpu"], 120, 0.5)
    assert "lease.coordination.k8s.io/cgpulse-controller" in controller()

    with pytest.raises(HelmError, match="--only amplification`"):
        release.apply("--no-hooks")
    release.apply()
    assert (node(), web.quota()) == (raw, 100_000)
    eventually(lambda: not controller(), 60, 0.5)
    assert release.namespace.get("configmap/cgpulse-amplification")


def test_cleanup_of_one_pool_leaves_other_pools_and_other_programs_resources(namespace):
    def install(pool):
        values = {"colocation": {"mode": "active"}, "nodeSelector": {"pool": pool}}
        helm("install", pool, CHART, "--namespace", namespace.name, values=values)

    ours, cranes = {CPU: 500, MEMORY: 1000}, {"gocrane.io/cpu": 2}
    with contextlib.ExitStack() as stack:
        stack.callback(remove_releases, namespace, "blue", "green")
        for pool in ("blue", "green"):
            stack.enter_context(nodes_without_kubelets(pool, labels={"pool": pool, "kubernetes.io/os": "linux"}))
            advertise(ours, pool)
            advertise(cranes, pool, writer="crane-agent")
            install(pool)
        eventually(
            lambda: {each["spec"].get("nodeName") for each in namespace.get("pods")["items"]} >= {"blue", "green"}
        )
        done = cleanup(f"--release={namespace.name}/blue")
        assert (done.returncode, "Leaving gocrane.io/cpu" in done.stdout) == (0, True), done
        assert (traces("blue"), traces("green")) == (cranes, ours | cranes)
        lenders = kubectl("get", "clusterrolebindings", "--selector=cgpulse.io/profile", "--output=name").split()
        assert [name.partition("/")[2] for name in lenders] == [f"cgpulse-green:{namespace.name}:lender"]
