import pytest

from collector.policy.pods import Pod
from collector.policy.resize import Change, Plan, Support, plan_resize, resize_patch, undo_resize
from tests.support.objects import GI, MI, container, pod, pod_json

SIZE = {"requests": {"cpu": "500m", "memory": "512Mi"}, "limits": {"cpu": "1", "memory": "1Gi"}}
MORE_CPU = Change("main", "cpu", 800, 1600)
LESS_MEMORY = Change("main", "memory", 100 * MI, 220 * MI)


def causes(subject, *changes, support=Support.FULL, working_set=None):
    plan = plan_resize(subject, changes, support, {} if working_set is None else {"main": working_set})
    held = {each.change: each.cause for each in plan.held}
    assert {*plan.changes} == {*changes} - {*held}
    return [held.get(change) for change in changes]


@pytest.mark.parametrize(
    ("version", "support"),
    [
        ("v1.32.9", Support.NONE),
        ("v1.33.2-eks-4096722", Support.NO_LOWER_MEMORY_LIMIT),
        ("v1.34.1+k3s1", Support.FULL),
        ("v1.100.0", Support.FULL),
        ("", Support.NONE),
    ],
)
def test_support_follows_the_version(version, support):
    assert Support.of(version) is support


def test_a_memory_limit_stays_a_tenth_above_the_working_set_and_cpu_goes_alone():
    web = pod("web", container(**SIZE))
    assert causes(web, MORE_CPU, LESS_MEMORY, working_set=200 * MI) == [None, None]
    assert causes(web, MORE_CPU, LESS_MEMORY, working_set=200 * MI + 1) == [None, "usage"]
    assert causes(web, MORE_CPU, LESS_MEMORY) == [None, "usage"]
    assert causes(web, Change("main", "memory", 100 * MI, 2 * GI)) == [None]


def test_1_33_neither_lowers_nor_adds_a_memory_limit():
    old = {"support": Support.NO_LOWER_MEMORY_LIMIT, "working_set": MI}
    assert causes(pod("web", container(**SIZE)), MORE_CPU, LESS_MEMORY, **old) == [None, "restart"]
    assert causes(pod("web", container(requests=SIZE["requests"])), LESS_MEMORY, **old) == ["restart"]
    assert causes(pod("web", container(**SIZE)), Change("main", "memory", MI, GI), **old) == [None]


def test_a_change_that_would_restart_the_container_is_held():
    policy = [{"resourceName": "memory", "restartPolicy": "RestartContainer"}]
    web = pod("web", container(**SIZE, resizePolicy=policy))
    assert causes(web, MORE_CPU, LESS_MEMORY, working_set=MI) == [None, "restart"]


def test_the_qos_class_is_kept():
    guaranteed = pod("web", container(requests=SIZE["limits"], limits=SIZE["limits"]))
    assert causes(guaranteed, MORE_CPU) == ["qos"]
    assert causes(guaranteed, Change("main", "cpu", 800, 800)) == [None]
    assert causes(pod("web", container()), MORE_CPU) == ["qos"]
    nearly = container(requests={"cpu": "500m", "memory": "1Gi"}, limits=SIZE["limits"])
    assert causes(pod("web", nearly), Change("main", "cpu", 1000)) == ["qos"]
    assert causes(pod("web", nearly, init=[container("setup")]), Change("main", "cpu", 1000)) == [None]


@pytest.mark.parametrize(
    "fields",
    [
        {"spec": {"os": {"name": "windows"}}},
        {"spec": {"resources": {"limits": {"cpu": "2"}}}},
        {"metadata": {"annotations": {"kubernetes.io/config.mirror": "abc"}}},
        {"status": {"containerStatuses": [{"name": "main", "state": {"running": {}}}]}},
    ],
)
def test_some_pods_cannot_be_resized(fields):
    assert causes(pod("web", container(**SIZE), **fields), MORE_CPU) == ["unsupported"]


def test_an_old_cluster_resizes_nothing_and_no_change_is_no_obstacle():
    web = pod("web", container(**SIZE))
    assert causes(web, MORE_CPU, support=Support.NONE) == ["unsupported"]
    assert plan_resize(web, [Change("main", "cpu", 500, 1000)], Support.NONE, {}) == Plan()


def test_the_patch_names_sidecars_apart_and_keeps_the_pods_order():
    init = [container("setup", **SIZE), container("proxy", **SIZE, restartPolicy="Always")]
    web = pod("web", container(**SIZE), container("log", **SIZE), init=init)
    changes = [Change("log", "memory", 0), MORE_CPU, Change("proxy", "cpu", limit=2000)]
    assert causes(web, *changes, Change("setup", "cpu", 1)) == [None, None, None, "unsupported"]
    assert resize_patch(web, changes) == {
        "metadata": {"uid": "uid-web"},
        "spec": {
            "initContainers": [{"name": "proxy", "resources": {"limits": {"cpu": "2"}}}],
            "containers": [
                {"name": "main", "resources": {"requests": {"cpu": "800m"}, "limits": {"cpu": "1600m"}}},
                {"name": "log", "resources": {"requests": {"memory": "0"}}},
            ],
        },
    }


def condition(kind, reason, **more):
    return {"type": kind, "status": "True", "reason": reason, "lastTransitionTime": "1970-01-01T00:01:00Z", **more}


@pytest.mark.parametrize(
    ("conditions", "state", "since"),
    [
        ([], None, None),
        ([condition("PodResizePending", "Deferred")], "deferred", 60),
        ([condition("PodResizePending", "Infeasible", observedGeneration=3)], "infeasible", 60),
        ([condition("PodResizePending", "Infeasible", observedGeneration=2)], "proposed", None),
        ([condition("PodResizeInProgress", "")], "in-progress", 60),
        ([condition("PodResizeInProgress", "Error")], "error", 60),
    ],
)
def test_the_kubelets_verdict_counts_only_for_the_spec_that_it_saw(conditions, state, since):
    web = pod("web", container(**SIZE), metadata={"generation": 3}, status={"conditions": conditions})
    assert (web.resize_state, web.resize_since) == (state, since)


def test_an_infeasible_resize_is_undone_to_what_runs():
    asked = container(requests={"cpu": "64", "memory": "512Mi"}, limits={"cpu": "128"})
    described = pod_json("web", asked, status={"conditions": [condition("PodResizePending", "Infeasible")]})
    described["status"]["containerStatuses"][0]["resources"] = {"requests": {"cpu": "500m"}, "limits": {"cpu": "1"}}
    assert undo_resize(Pod.from_api(described)) == (Change("main", "cpu", 500, 1000), Change("main", "memory", 0))
    assert undo_resize(pod("web", asked)) == ()


@pytest.mark.parametrize("field", ["state", "lastState"])
def test_an_oom_kill_is_read_from_the_status(field):
    def killed_at(reason):
        ended = {"terminated": {"reason": reason, "finishedAt": "1970-01-01T00:01:00Z"}}
        return pod("web", container(), status={"containerStatuses": [{"name": "main", field: ended}]})

    assert killed_at("OOMKilled").containers[0].oom_killed_at == 60
    assert killed_at("Error").containers[0].oom_killed_at is None
