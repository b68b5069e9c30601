"""Where usage comes from, and where it is kept."""

import base64
import time
from pathlib import Path

import numpy as np
import pytest

from collector.controller import agents
from collector.controller.rightsizing import usage
from collector.controller.rightsizing.record import PodNotes, Record, Refusal
from tests.support.agent import until
from tests.support.autoscalers import AUTOSCALERS, autoscaler, proportional, replica
from tests.support.objects import GI, MI
from tests.support.simulated_agents import TOKEN_PREFIX

SAVING = {"rightsizing_checkpoint_interval": "50ms"}


def saved(shop, name="web"):
    found = shop.api.find("usagecheckpoints", name)
    return found and Record.from_bytes(base64.b64decode(found["data"]))


def peak(shop):
    return (record := saved(shop)) and record.usage["app"].memory_peak


async def test_a_new_object_is_filled_from_all_its_nodes_with_pods_that_are_gone(shop):
    shop.deploy("ab", days=1)
    shop.record(replica("web", "earlier", "b"), days=14, end=time.time() - 86400, memory_peak_bytes=GI)
    shop.autoscale(autoscaler(mode="Off"))
    async with shop.running():
        await until(shop.targets)
        await until(lambda: peak(shop))
    assert peak(shop) == GI
    assert saved(shop).usage["app"].covered_seconds() == pytest.approx(14 * 86400, abs=300)
    assert shop.conditions() == {"Ready": "Following", "RecommendationProvided": "Estimated"}
    assert not shop.subjects("resize")


async def test_other_namespaces_labels_and_nodes_do_not_count(shop):
    shop.deploy("ab", days=2)
    huge = {"days": 2, "memory_peak_bytes": 9 * GI}
    shop.run(replica("web", "web-elsewhere", "a", namespace="other"), **huge)
    shop.run(replica("web-admin", "web-admin-a", "a"), **huge)
    shop.record(shop.api.find("pods", "web-a"), node="b", **huge)
    shop.record(replica("web", "never-was", "c"), **huge)
    shop.autoscale(autoscaler(mode="Off"))
    async with shop.running():
        await until(lambda: peak(shop))
    assert peak(shop) == 400 * MI
    assert {node for node, _ in shop.fleet.calls} == {"a", "b"}


async def test_no_minute_counts_twice_through_broken_answers_and_restarts(shop, monkeypatch):
    now = time.time() // 60 * 60
    shop.deploy("a", days=0.25)
    shop.record(replica("web", "earlier", "a"), days=0.25)
    shop.autoscale(autoscaler(mode="Off"))

    async def advance_to(minutes_ago):
        monkeypatch.setattr(usage, "horizon", lambda _: int(now) - 60 * minutes_ago)
        await until(lambda: saved(shop) and saved(shop).state.sources["a"].read_until == now - 60 * minutes_ago)

    async def weight(*steps):
        for minutes_ago in steps:
            monkeypatch.setattr(usage, "horizon", lambda _, end=int(now) - 60 * minutes_ago: end)
            shop.fleet.break_after["a"] = 1
            async with shop.running(**SAVING):
                await shop.passes(1)
                shop.fleet.break_after.clear()
                await advance_to(minutes_ago)
                await advance_to(minutes_ago - 1)
        histogram = saved(shop).usage["app"].cpu_histograms[-1]
        shop.api.objects["usagecheckpoints"].clear()
        return histogram.weights.sum()

    assert await weight(200, 10, 3) == pytest.approx(await weight(3), rel=1e-5)


async def test_history_outlasts_its_node_and_the_controller(shop):
    shop.deploy("a", days=3)
    shop.autoscale(autoscaler(mode="Off"))
    async with shop.running():
        await until(lambda: shop.targets() and peak(shop))
    before = shop.targets()
    shop.fleet.series.clear()
    for name in ("web-a", "agent-a"):
        shop.api.delete("pods", shop.api.find("pods", name)["metadata"]["uid"])
    shop.put("pods", replica("web", "web-b", "b"))
    shop.api.put(AUTOSCALERS, shop.api.find(AUTOSCALERS, "web") | {"status": {}})
    async with shop.running():
        await until(shop.targets)
    assert shop.targets() == before
    (owner,) = shop.api.find("usagecheckpoints", "web")["metadata"]["ownerReferences"]
    assert owner["uid"] == shop.api.find(AUTOSCALERS, "web")["metadata"]["uid"]


async def test_nothing_is_recommended_from_half_a_history_but_a_dead_agent_is_not_waited_for(shop, monkeypatch):
    monkeypatch.setattr(usage, "CATCH_UP_WAIT", 0.01)
    shop.deploy("ab")
    shop.fleet.slow.add("b")
    shop.autoscale(autoscaler())
    async with shop.running():
        await until(lambda: shop.conditions().get("RecommendationProvided") == "ReadingHistory")
        assert not shop.targets()
        shop.api.delete("pods", shop.api.find("pods", "agent-b")["metadata"]["uid"])
        await until(lambda: shop.size()[0] < 2000)
    assert shop.size()[2:] == (4000, 4096)  # With b's usage unknown, no limit falls.


@pytest.mark.parametrize(("phase", "limits_fall"), [("Running", False), ("Succeeded", True), ("Pending", True)])
async def test_no_limit_falls_while_an_agent_answers_with_nothing_of_a_running_pod(shop, phase, limits_fall):
    shop.deploy("a")
    shop.put("pods", unrecorded := replica("web", "web-b", "b", phase=phase))
    shop.record(unrecorded, end=time.time() - 2 * 3600)
    shop.autoscale(autoscaler())
    async with shop.running():
        await until(lambda: shop.size()[0] < 2000)
    assert [now < was for now, was in zip(shop.size()[2:], (4000, 4096), strict=True)] == [limits_fall] * 2


async def test_limits_may_fall_again_once_an_agent_records_again(shop):
    def may_lower():
        status = shop.api.find(AUTOSCALERS, "web")["status"]
        return "mayLowerMemoryLimit" in status["recommendation"]["containerRecommendations"][0]

    shop.deploy("a", end=time.time() - 2 * 3600)
    shop.autoscale(autoscaler(mode="Off"))
    async with shop.running():
        await until(shop.targets)
        assert not may_lower()
        shop.record(shop.api.find("pods", "web-a"), days=0.01)
        await until(may_lower)


async def test_too_little_history_is_said_and_not_guessed_from(shop):
    shop.deploy(days=0.9)
    shop.autoscale(autoscaler())
    async with shop.running():
        await until(lambda: shop.conditions().get("RecommendationProvided") == "NotEnoughData")
    assert not shop.targets()


async def test_a_pod_that_came_and_went_between_passes_counts(shop, monkeypatch):
    shop.deploy("a", days=2)
    shop.autoscale(autoscaler(mode="Off"))
    monkeypatch.setattr(usage, "horizon", lambda now: int(now) // 60 * 60 - 600)
    async with shop.running(**SAVING):
        await until(lambda: peak(shop))
        shop.run(replica("web", "brief", "b"), memory_peak_bytes=GI)
        shop.api.delete("pods", "uid-brief")
        await shop.passes()
        monkeypatch.undo()
        await until(lambda: peak(shop) == GI)


@pytest.mark.parametrize(("stored", "is_replaced"), [({"format": 1, "data": "AAAA"}, True), ({"format": 2}, False)])
async def test_a_damaged_checkpoint_is_replaced_and_a_newer_one_is_not(shop, stored, is_replaced):
    shop.deploy(days=2)
    shop.put("usagecheckpoints", {"metadata": {"name": "web"}, **stored}, uid="checkpoint")
    shop.autoscale(autoscaler(mode="Off"))
    async with shop.running():
        await until(lambda: shop.targets() and shop.events("BadCheckpoint"))
        await shop.passes()
    assert bool(shop.api.written("/usagecheckpoints/web")) == is_replaced


def test_a_checkpoint_in_the_first_format_can_still_be_read():
    stored = base64.b64decode(Path(__file__).with_name("checkpoint-1.txt").read_text())
    record = Record.from_bytes(stored)
    assert (record.state.target, record.state.sources["a"].read_until) == (("Deployment", "web"), 120)
    assert record.state.pods["uid"].changed_at == {"app": {"cpu": 100}}
    assert record.usage["app"].memory_peak == GI


async def test_usage_on_a_normalized_node_is_in_standard_cpus(shop):
    ratio = {"node.koordinator.sh/cpu-normalization-ratio": "2"}
    shop.api.put("nodes", {"metadata": {"name": "a", "annotations": ratio}})
    shop.deploy(days=2)
    shop.autoscale(autoscaler(mode="Off"))
    async with shop.running(amplification_mode="active", features={"rightsizing": "collector.controller.rightsizing"}):
        await until(lambda: peak(shop))
    assert saved(shop).usage["app"].cpu_bursts.peak == 600


async def test_a_percentile_pools_minutes_into_its_own_interval_also_after_a_restart(shop):
    def spiky(times):
        return np.where(times % 600 == 0, 2.0, 0.2)

    shop.deploy("ab", days=3, cpu_mean_cores=spiky)
    for name, interval in (("web", "10m"), ("fine", "1m")):
        percentile = {"type": "Percentile", "config": {"cpu-sample-interval": interval}}
        shop.autoscale(autoscaler(name, "Off", percentile, target="web"))
    for _ in range(2):
        async with shop.running(**SAVING):
            await until(lambda: shop.targets() and shop.targets("fine") and peak(shop))
        assert (shop.targets()["app"]["cpu"], shop.targets("fine")["app"]["cpu"]) == ("443m", "2408m")
        shop.fleet.series.clear()
        shop.api.put(AUTOSCALERS, shop.api.find(AUTOSCALERS, "web") | {"status": {}})


async def test_a_pass_does_not_wait_out_the_deadline_of_an_agent_that_hangs(shop, monkeypatch):
    monkeypatch.setattr(agents, "DEADLINE_SECONDS", 3600)
    monkeypatch.setattr(usage, "SILENCE_SECONDS", 0.05)
    shop.deploy("a", days=2)
    shop.deploy("b", app="stuck")
    shop.fleet.hanging.add("b")
    for name in ("web", "stuck"):
        shop.autoscale(autoscaler(name, "Off"))
    async with shop.running():
        await until(shop.targets)
        await shop.passes()
    assert [node for node, _ in shop.fleet.calls].count("b") == 1
    assert shop.conditions("stuck")["RecommendationProvided"] == "ReadingHistory"


@pytest.mark.parametrize("odd", ["times", "asked"])
async def test_an_object_that_brings_out_a_fault_does_not_stop_the_others(shop, odd):
    shop.deploy("a", app="odd", days=0)
    shop.autoscale(autoscaler("odd"))
    ended = {"terminated": {"reason": "OOMKilled", "finishedAt": "2020-01-01T00:00:00Z"}}
    verdict = {"type": "PodResizePending", "status": "True", "reason": "Infeasible"}
    shop.change(
        "odd-a", {"status": {"conditions": [verdict], "containerStatuses": [{"name": "app", "lastState": ended}]}}
    )
    record = Record.new(("Deployment", "odd"), time.time(), usage.horizon(time.time()))
    record.state.pods["uid-odd-a"] = PodNotes(
        asked=(Refusal("app" if odd == "times" else "gone", "memory", 1, False, 0),)
    )
    data = base64.b64encode(record.to_bytes()).decode()
    shop.put("usagecheckpoints", {"metadata": {"name": "odd"}, "format": 1, "data": data})
    async with shop.running() as controller:
        await until(controller.problems.messages)
        shop.deploy("b", days=0)
        shop.autoscale(autoscaler("web", "Auto", proportional()))
        await until(lambda: shop.size("web-b")[0] == 1000)
        shop.api.delete(AUTOSCALERS, f"{AUTOSCALERS}-odd")
        await until(lambda: not controller.problems.messages())


async def test_agents_that_take_one_shared_token_are_read_with_it(shop, tmp_path):
    (tmp_path / "token").write_text(f"{TOKEN_PREFIX}cgpulse/a")
    shop.deploy(days=2)
    shop.autoscale(autoscaler(mode="Off"))
    async with shop.running(token_file=tmp_path / "token"):
        await until(shop.targets)
    assert not shop.api.written("/token")
