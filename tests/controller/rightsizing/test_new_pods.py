"""The webhook, and the evictions that lead to it."""

import time

import pytest

from collector.controller.rightsizing import evictor
from collector.controller.rightsizing.evictor import Evictor
from collector.policy.rightsizing.estimators.proportional import Proportional
from tests.support.agent import until
from tests.support.autoscalers import AT_ONCE, OVERSIZED, autoscaler, proportional, replica, workload
from tests.support.fake_cluster import merged
from tests.support.objects import container

NEW = replica("web", "new", None)
BUDGET = {"details": {"causes": [{"reason": "DisruptionBudget"}]}}


async def test_initial_sizes_new_pods_on_any_replica_and_no_running_one(shop):
    shop.deploy()
    shop.autoscale(autoscaler("web", "Initial", proportional()))
    async with shop.running():
        await until(shop.targets)
        await shop.passes()
    assert not shop.subjects("resize")
    async with shop.running(leads=False):
        await until(lambda: shop.admitted_size(NEW) == (1000, 1024, 2000, 2048))
        assert shop.admitted_size(replica("other", "new", None))[0] == 2000
        assert shop.admitted_size(replica("web", "new", None, container("app"))) == (1000, 1024, None, None)
        # A status that answers an earlier spec may pass the new bounds.
        shop.autoscale(autoscaler("web", "Initial", proportional(), maxAllowed={"cpu": "500m"}))
        await until(lambda: shop.admitted_size(NEW)[0] == 2000)


@pytest.mark.parametrize(("days", "size"), [(0, 4096), (8, 2458)])
async def test_an_oom_kill_alone_makes_no_new_pod_smaller(shop, days, size):
    shop.deploy(days=days)
    shop.autoscale(autoscaler("web", "Initial"))
    ended = {"terminated": {"reason": "OOMKilled", "finishedAt": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())}}
    shop.change("web-a", {"status": {"containerStatuses": [{"name": "app", "lastState": ended}]}})
    cured = replica("web", "new", None, container("app", requests={"memory": "4Gi"}))
    async with shop.running():
        await until(lambda: shop.admitted_size(NEW)[1] == 2458)
        await shop.passes()
        await until(lambda: shop.admitted_size(cured)[1] == size)


async def test_no_other_urgent_estimator_alone_makes_a_new_pod_smaller(shop, monkeypatch):
    monkeypatch.setattr(Proportional, "is_urgent", True)
    shop.deploy()
    shop.autoscale(autoscaler("web", "Initial", proportional()))
    small = replica("web", "new", None, container("app", requests={"memory": "300Mi"}))
    async with shop.running():
        await until(lambda: shop.admitted_size(small)[1] == 1024)
        assert shop.admitted_size(NEW)[1] == 2048


@pytest.mark.parametrize("kind", ["StatefulSet", "DaemonSet", "ReplicaSet", "Job", "CronJob"])
async def test_each_kind_of_target_finds_its_pods(shop, kind):
    target = workload("web", container("app", **OVERSIZED), kind=kind)
    if kind == "DaemonSet":
        target["spec"]["selector"] = {"matchExpressions": [{"key": "app", "operator": "In", "values": ["web", "api"]}]}
    shop.put(f"{kind.lower()}s", target)
    shop.autoscale(autoscaler("web", "Initial", proportional(), kind=kind))
    owner = {"kind": "Job", "name": f"web-{int(time.time() // 60)}"} if kind == "CronJob" else {"kind": kind}
    async with shop.running():
        await until(lambda: shop.admitted_size(replica("web", "new", None, owner=owner))[0] == 1000)
        assert shop.admitted_size(replica("other", "new", None))[0] == 2000


@pytest.mark.parametrize(
    ("kind", "rule", "size"),
    [
        ("limitranges", {"spec": {"limits": [{"type": "Container", "max": {"cpu": "5"}}]}}, (4000, 5000)),
        ("limitranges", {"spec": {"limits": [{"type": "Pod", "max": {"cpu": "5"}}]}}, (2000, 4000)),
        ("resourcequotas", {"status": {"hard": {"requests.cpu": "9"}, "used": {"requests.cpu": "6"}}}, (2000, 4000)),
        ("resourcequotas", {"status": {"hard": {"limits.cpu": "9"}, "used": {"limits.cpu": "1"}}}, (4000, 8000)),
    ],
)
async def test_a_new_pod_is_not_sized_into_being_refused(shop, kind, rule, size):
    shop.deploy(days=0)
    shop.put(kind, {"metadata": {"name": "rule"}, **rule})
    shop.autoscale(autoscaler("web", "Initial", proportional(2, 0.5)))
    async with shop.running():
        await until(lambda: shop.admitted_size(NEW)[1] == 1024)
        assert shop.admitted_size(NEW)[::2] == size


async def test_the_webhook_gets_only_the_namespaces_that_need_it(shop):
    name = "rightsizing.cgpulse-controller.cgpulse"
    shop.api.put("mutatingwebhookconfigurations", {"metadata": {"name": name}, "webhooks": [{"name": "hook"}]})

    def scope():
        (hook,) = shop.api.find("mutatingwebhookconfigurations", name)["webhooks"]
        return [each["expression"] for each in hook.get("matchConditions", ())]

    shop.autoscale(autoscaler(mode="Off"))
    async with shop.running():
        await until(lambda: scope() == ["false"])
        shop.autoscale(autoscaler(mode="Initial"))
        await until(lambda: scope() == ['request.namespace in ["shop"]'])


def replace(shop, name, *, is_sized=True, **status):
    shop.api.delete("pods", f"uid-{name}")
    new = replica("web", f"after-{name}", "a", **status)
    shop.put("pods", shop.controller.admit("rightsizing", "Pod", new) if is_sized else new)


async def test_recreate_evicts_one_pod_at_a_time_with_its_own_grace(shop):
    shop.deploy("abc", days=0)
    shop.autoscale(autoscaler("web", "Recreate", proportional()))
    async with shop.running():
        for count in (1, 2, 3):
            await until(lambda: len(shop.subjects("eviction")) == count)  # noqa: B023
            await shop.passes(1)
            victim = shop.subjects("eviction")[-1]
            replace(shop, victim, conditions=[])
            await shop.passes(1)
            assert len(shop.subjects("eviction")) == count
            shop.change(f"after-{victim}", {"status": {"conditions": [{"type": "Ready", "status": "True"}]}})
        await shop.passes()
    assert sorted(shop.subjects("eviction")) == ["web-a", "web-b", "web-c"]
    assert shop.api.written("/eviction")[0]["deleteOptions"]["gracePeriodSeconds"] == 30
    assert not shop.subjects("resize")


async def test_evictions_stop_when_a_replacement_comes_unsized(shop):
    shop.deploy("abc", days=0)
    shop.autoscale(autoscaler("web", "Recreate", proportional(), scaleDownPolicy=AT_ONCE))
    async with shop.running():
        await until(lambda: shop.subjects("eviction"))
        replace(shop, shop.subjects("eviction")[0], is_sized=False)
        await until(lambda: shop.events("EvictionHeld"))
    assert len(shop.subjects("eviction")) == 1


@pytest.mark.parametrize("is_sized", [False, True])
async def test_a_new_leader_goes_on_evicting_only_if_the_last_ones_replacement_came_sized(shop, is_sized):
    shop.deploy("abc", days=0)
    shop.autoscale(autoscaler("web", "Recreate", proportional(), scaleDownPolicy=AT_ONCE))
    async with shop.running() as first:
        await until(lambda: shop.subjects("eviction"))
        first.is_leader = False
        replace(shop, shop.subjects("eviction")[0], is_sized=is_sized)
    async with shop.running():
        await until(lambda: shop.events("EvictionHeld") or len(shop.subjects("eviction")) > 1)
    assert len(shop.subjects("eviction")) == 1 + is_sized


async def test_no_pod_is_evicted_until_a_new_leader_would_know_of_it(shop):
    shop.deploy("abc", days=0)
    shop.autoscale(autoscaler("web", "Recreate", proportional()))
    shop.refusals["/usagecheckpoints"] = 503, {}
    async with shop.running():
        await until(lambda: shop.events("EvictionHeld") or shop.subjects("eviction"))
        assert not shop.subjects("eviction")
        shop.refusals.clear()
        await until(lambda: shop.subjects("eviction"))


@pytest.mark.parametrize(("nodes", "spec"), [("a", {}), ("abc", {"updatePolicy": {"minReplicas": 4}})])
async def test_too_few_ready_pods_are_not_evicted(shop, nodes, spec):
    shop.deploy(nodes, days=0)
    shop.autoscale(merged(autoscaler("web", "Recreate", proportional()), {"spec": spec}))
    async with shop.running():
        await until(lambda: shop.events("EvictionHeld"))
    assert not shop.subjects("eviction")


async def test_a_disruption_budget_is_respected_with_growing_pauses(shop):
    shop.deploy("abc", days=0)
    shop.autoscale(autoscaler("web", "Recreate", proportional()))
    shop.refusals["/eviction"] = 429, BUDGET
    async with shop.running() as controller:
        await until(lambda: len(shop.subjects("eviction")) == 4)
        assert controller.metric("cgpulse_rightsizing_passes_total") >= 4
    assert not [write for write in shop.api.writes if write.method == "DELETE"]


@pytest.mark.parametrize("status", [403, 422, 500])
async def test_a_refused_eviction_is_explained_and_not_remembered_as_made(shop, status):
    shop.deploy("abc", days=0)
    shop.autoscale(autoscaler("web", "Recreate", proportional()))
    shop.refusals["/eviction"] = status, {"message": "a policy denied it"}
    async with shop.running():
        await until(lambda: len(shop.subjects("eviction")) > 1)
        await until(lambda: "Cannot evict it: a policy denied it" in shop.events("EvictionFailed"))


async def test_no_second_pod_follows_an_eviction_that_may_have_landed(shop):
    shop.deploy("abc", days=0)
    shop.autoscale(autoscaler("web", "Recreate", proportional()))
    shop.refusals["/eviction"] = 504, {}
    async with shop.running():
        await until(lambda: shop.subjects("eviction"))
        await shop.passes(5)
    assert len(shop.subjects("eviction")) == 1


@pytest.mark.parametrize("trouble", ["none", "refused", "Infeasible", "Deferred", "restart", "old cluster"])
async def test_in_place_or_recreate_evicts_only_what_cannot_be_resized(shop, trouble):
    policy = [{"resourceName": "cpu", "restartPolicy": "RestartContainer" if trouble == "restart" else "NotRequired"}]
    shop.deploy("ab", container("app", **OVERSIZED, resizePolicy=policy), days=0)
    shop.autoscale(autoscaler("web", "InPlaceOrRecreate", proportional(2, 1)))
    shop.api.git_version = "v1.32.0" if trouble == "old cluster" else "v1.34.0"
    if trouble == "refused":
        shop.refusals["/resize"] = 422, {}
    async with shop.running():
        if trouble in ("none", "Infeasible", "Deferred"):
            await until(lambda: len(shop.subjects("resize")) == 2)
            await shop.passes()
            assert not shop.subjects("eviction")
        if trouble in ("Infeasible", "Deferred"):
            ready = {"type": "Ready", "status": "True"}
            since = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() - 301))
            verdict = {"type": "PodResizePending", "status": "True", "reason": trouble, "lastTransitionTime": since}
            shop.change("web-a", {"status": {"conditions": [ready, verdict]}})
        if trouble != "none":
            await until(lambda: shop.events("EvictedForResize"))
            assert shop.subjects("eviction") == ["web-a"]


@pytest.mark.parametrize("kind", ["Deployment", "DaemonSet"])
async def test_a_workload_whose_replacements_are_not_created_loses_no_second_pod(shop, kind, monkeypatch):
    target = workload("web", container("app", **OVERSIZED), kind=kind, replicas=4)
    if kind == "DaemonSet":
        target["status"] = {"desiredNumberScheduled": target["spec"].pop("replicas")}
    shop.put(f"{kind.lower()}s", target)
    for node in "abcd":
        shop.put("pods", replica("web", f"web-{node}", node))
    shop.autoscale(autoscaler("web", "Recreate", proportional(), kind=kind))
    async with shop.running():
        await until(lambda: shop.subjects("eviction"))
    shop.api.delete("pods", f"uid-{shop.subjects('eviction')[0]}")
    monkeypatch.setattr(evictor, "REPLACEMENT_SECONDS", 0)
    async with shop.running():
        await until(lambda: shop.events("EvictionHeld") or len(shop.subjects("eviction")) > 1)
    assert len(shop.subjects("eviction")) == 1
    assert "3 of its 4 pods" in shop.events("EvictionHeld")[0]


async def test_a_workload_that_is_unsettled_is_not_surveyed_again_for_each_of_its_pods(shop, monkeypatch):
    surveys, survey = [], Evictor._is_unsettled
    monkeypatch.setattr(Evictor, "_is_unsettled", lambda *given: surveys.append(1) or survey(*given))
    shop.deploy("a", days=0)
    for number in range(30):
        shop.put("pods", replica("web", f"web-{number}", "a"))
    shop.autoscale(autoscaler("web", "Recreate", proportional()))
    async with shop.running() as controller:
        await until(lambda: shop.subjects("eviction"))
        await shop.passes()
        assert 0 < len(surveys) <= controller.metric("cgpulse_rightsizing_passes_total") + 2


async def test_a_new_pod_keeps_its_size_and_one_that_came_unsized_follows_after_the_workloads_window(shop):
    shop.deploy(days=0)
    shop.autoscale(autoscaler("web", "Auto", proportional()))
    async with shop.running():
        await until(lambda: shop.size()[0] == shop.admitted_size(NEW)[0] == 1000)
        shop.put("pods", shop.controller.admit("rightsizing", "Pod", replica("web", "sized", "b")))
        shop.put("pods", replica("web", "unsized", "c"))
        await shop.passes()
        assert shop.subjects("resize") == ["web-a"]
        shop.autoscale(autoscaler("web", "Auto", proportional(), scaleDownPolicy={"stabilizationWindowSeconds": 1}))
        await until(lambda: shop.size("unsized") == shop.size("sized") == shop.size())
        await shop.passes()
    assert shop.subjects("resize") == ["web-a", "unsized"]
