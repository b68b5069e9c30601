"""Resizing running pods."""

import time

import pytest

from tests.support.agent import until
from tests.support.autoscalers import AT_ONCE, OVERSIZED, autoscaler, proportional, replica
from tests.support.objects import GI, MI, container

SMALL = {"requests": {"cpu": "100m", "memory": "256Mi"}, "limits": {"memory": "256Mi"}}
SHARING = {"sharing_mode": "dry-run", "sharing_namespace": "shop", "sharing_labels": "app=probe"}


def killed(seconds_from_now=0):
    at = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + seconds_from_now))
    ended = {"terminated": {"reason": "OOMKilled", "finishedAt": at}}
    return {"status": {"containerStatuses": [{"name": "app", "lastState": ended}]}}


def pending(reason, resources=OVERSIZED):
    condition = {"type": "PodResizePending", "status": "True", "reason": reason}
    return {"status": {"conditions": [condition], "containerStatuses": [{"name": "app", "resources": resources}]}}


@pytest.mark.parametrize(
    ("version", "days", "working_set", "memory"),
    [
        ("v1.34.0", 8, 400 * MI, (1024, 2048)),
        ("v1.34.0", 6, 400 * MI, (1024, 4096)),
        ("v1.33.0", 8, 400 * MI, (1024, 4096)),
        ("v1.34.0", 8, 2 * GI, (2048, 4096)),
        ("v1.34.0", 8, None, (2048, 4096)),
    ],
)
async def test_a_memory_limit_falls_only_when_that_is_safe(shop, version, days, working_set, memory):
    shop.api.git_version = version
    shop.deploy(days=days)
    shop.fleet.series["a"][0].working_set = working_set
    shop.autoscale(autoscaler("web", "Auto", proportional()))
    async with shop.running():
        await until(lambda: shop.subjects("resize"))
        await shop.passes()
    assert shop.size() == (1000, memory[0], 2000, memory[1])
    assert shop.subjects("resize") == ["web-a"]


async def test_a_cluster_without_resize_gets_a_warning(shop):
    shop.api.git_version = "v1.32.0"
    shop.deploy(days=0)
    shop.autoscale(autoscaler("web", "Auto", proportional()))
    async with shop.running():
        await until(lambda: shop.events("ResizeHeld"))
    assert not shop.subjects("resize")


async def test_every_replica_is_resized_and_then_waits_its_window_also_after_a_restart(shop):
    shop.deploy("abc", days=0)
    shop.autoscale(autoscaler("web", "Auto", proportional()))
    async with shop.running():
        await until(lambda: len(shop.subjects("resize")) == 3)
        await shop.passes()
    shop.autoscale(autoscaler("web", "Auto", proportional(0.2)))
    async with shop.running():
        await until(lambda: shop.targets()["app"]["cpu"] == "400m")
        await shop.passes()
        assert len(shop.subjects("resize")) == 3
        shop.autoscale(autoscaler("web", "Auto", proportional(0.2), scaleDownPolicy=AT_ONCE))
        await until(lambda: {shop.size(f"web-{node}")[0] for node in "abc"} == {400})


async def test_each_oom_kill_raises_memory_once_with_no_sample_and_no_wait(shop):
    shop.deploy("ab", container("app", **SMALL), days=0)
    shop.autoscale(autoscaler())
    async with shop.running():
        shop.change("web-a", killed())
        await until(lambda: shop.size()[1::2] == shop.size("web-b")[1::2] == (356, 356))
        shop.change("web-b", killed(-5))  # Told late, and of the old size.
        await shop.passes()
    async with shop.running():
        await shop.passes()
        assert shop.size()[1] == 356
        shop.change("web-a", killed(5))
        await until(lambda: shop.size()[1] == 456)


def run(number, state):
    states = dict.fromkeys(("running", "waiting")) | {state: {}}
    return {"status": {"containerStatuses": [{"name": "app", "containerID": f"cri://{number}", "state": states}]}}


@pytest.mark.parametrize("mode", ["Auto", "InPlaceOrRecreate"])
async def test_kills_of_a_container_that_was_down_for_its_resize_do_not_raise_it_without_end(shop, mode):
    shop.deploy("abc", container("app", **SMALL), days=0)
    shop.autoscale(autoscaler("web", mode))
    shop.change("web-a", run(1, "waiting"))
    async with shop.running():
        shop.change("web-a", killed())
        await until(lambda: shop.size()[1] == 356)
        shop.change("web-a", killed(5))
        await until(lambda: shop.events("ResizeStranded"))
        await shop.passes()
        assert (shop.size()[1], shop.subjects("eviction")) == (356, [] if mode == "Auto" else ["web-a"])

        shop.change("web-a", run(2, "running"))
        await until(lambda: shop.size()[3] == 357)
        await shop.passes()
        assert shop.size()[1::2] == (357, 357)


async def test_kills_while_a_resize_is_deferred_do_not_raise_it_further(shop):
    shop.deploy("a", container("app", **SMALL), days=0)
    shop.autoscale(autoscaler())
    async with shop.running():
        shop.change("web-a", killed())
        await until(lambda: shop.size()[1] == 356)
        shop.change("web-a", pending("Deferred", SMALL))
        shop.change("web-a", killed(5))
        await shop.passes()
    assert shop.size()[1] == 356


async def test_an_infeasible_resize_is_taken_back_and_not_tried_again(shop):
    shop.deploy(days=0)
    shop.autoscale(autoscaler("web", "Auto", proportional(50, 1), scaleUpPolicy=AT_ONCE))
    async with shop.running():
        await until(lambda: shop.size()[0] == 100_000)
        shop.change("web-a", pending("Infeasible"))
        await until(lambda: shop.size() == (2000, 2048, 4000, 4096))
        shop.change("web-a", {"status": {"conditions": []}})
        await shop.passes()
    async with shop.running():
        await shop.passes()
        assert (len(shop.subjects("resize")), len(shop.events("ResizeInfeasible"))) == (2, 1)
        shop.autoscale(autoscaler("web", "Auto", proportional(2, 1), scaleUpPolicy=AT_ONCE))
        await until(lambda: shop.size()[0] == 4000)


async def test_taking_a_resize_back_does_not_put_a_normalized_limit_into_the_spec(shop):
    shop.deploy(days=0)
    shop.autoscale(autoscaler("web", "Auto", proportional(50, 1), scaleUpPolicy=AT_ONCE))
    async with shop.running():
        await until(lambda: shop.size()[0] == 100_000)
        shop.change("web-a", pending("Infeasible", OVERSIZED | {"limits": OVERSIZED["limits"] | {"cpu": "3200m"}}))
        await until(lambda: shop.size()[0] == 2000)
    assert shop.size() == (2000, 2048, 4000, 4096)


async def test_somebody_elses_infeasible_resize_is_left_to_them(shop):
    shop.deploy(days=0)
    shop.change("web-a", pending("Infeasible", SMALL))
    shop.autoscale(autoscaler())
    async with shop.running():
        await shop.passes()
    assert not shop.subjects("resize")


async def test_a_refusal_is_not_repeated_but_an_outage_is_retried(shop):
    shop.deploy(days=0)
    shop.autoscale(autoscaler("web", "Auto", proportional()))
    shop.refusals["/resize"] = 503, {}
    async with shop.running():
        await until(lambda: len(shop.subjects("resize")) > 1)
        shop.refusals["/resize"] = 403, {"message": "exceeded quota"}
        await until(lambda: shop.events("ResizeRefused"))
        tried = len(shop.subjects("resize"))
        await shop.passes()
    assert len(shop.subjects("resize")) == tried


async def test_borrowers_and_members_of_the_sharing_group_are_never_resized(shop):
    borrower = container("app", **OVERSIZED, lent_cpu=1000)
    shop.deploy("a", borrower, days=0)
    shop.deploy("a", app="probe", days=0)
    for name in ("web", "probe"):
        shop.autoscale(autoscaler(name, "Auto", proportional()))
    async with shop.running(**SHARING, features={"rightsizing": "collector.controller.rightsizing"}):
        await until(lambda: shop.targets() and shop.targets("probe"))
        await shop.passes()
        for pod in (replica("web", "new", None, borrower), replica("probe", "new", None)):
            assert shop.admitted_size(pod)[0] == 2000
    assert not shop.subjects("resize")
    assert shop.conditions()["ResourcesLeftAlone"] == "SizedByAnotherFeature"


async def test_a_limit_range_that_came_after_a_pod_does_not_turn_its_raise_into_a_cut(shop):
    shop.deploy(days=0)
    shop.put(
        "limitranges",
        {"metadata": {"name": "rule"}, "spec": {"limits": [{"type": "Container", "max": {"memory": "1Gi"}}]}},
    )
    shop.autoscale(autoscaler())
    async with shop.running():
        shop.change("web-a", killed())
        await until(lambda: shop.events("ResizeHeld") or shop.subjects("resize"))
    assert shop.size() == (2000, 2048, 4000, 4096)


async def test_the_pods_of_a_workload_are_resized_with_few_checkpoints(shop):
    shop.deploy(days=0)
    for number in range(40):
        shop.put("pods", replica("web", f"web-{number}", "a"))
    shop.autoscale(autoscaler("web", "Auto", proportional(0.5, 1)))
    async with shop.running(rightsizing_interval="500ms") as controller:
        await until(lambda: len(shop.subjects("resize")) == 41 and shop.api.written("/usagecheckpoints/web"))
        passes = controller.metric("cgpulse_rightsizing_passes_total")
        assert len(shop.api.written("/usagecheckpoints/web")) <= 2 * (passes + 1)
