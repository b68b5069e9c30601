import json
import logging

import pytest

from collector.series.cooldowns import BURST
from tests.support.recorded import MIB, RecordedNode
from tests.support.trees import write_files


async def tracks(node, event):
    recording = await node.events.recording(node.events.entries[event.id])
    return {track.target.path: {each.metric: each for each in track.series} for track in recording.tracks}


async def test_an_event_keeps_the_minute_before_it_for_the_container_its_pod_the_node_and_the_busiest(node):
    web = node.add_container("web", memory_limit=100 * MIB)
    others = [node.add(f"/other{number}") for number in range(6)]
    others[0].hold(500)
    others[1].hold(400)

    def live(now):
        web.hold(round(now))
        if round(now * 10) % 10 == 0:
            for number, other in enumerate(others):
                other.work(number)

    await node.run(70, live)
    node.kill(web)
    node.end(web, 137, is_oom=True)
    await node.run(3)
    found = await tracks(node, *node.recorded())
    assert list(found) == ["/web/1", "/web", "/", "/other5", "/other4", "/other3", "/other0", "/other1"]
    ramp = found["/web/1"]["memory_usage_bytes"].values
    assert len(ramp) == pytest.approx(600, abs=2)
    assert (ramp[0], ramp[-1]) == (10 * MIB, 70 * MIB)


async def test_sustained_throttling_is_one_event_and_one_log_line(node, caplog):
    caplog.set_level(logging.INFO)
    web = node.add_container("web", cores=0.5)

    def strain(now):
        for cgroup in (web, node.cgroups["/web"]):
            cgroup.work(0.5, 1, 1, cpu=0.9)

    await node.run(50, strain)
    [event] = node.recorded()
    assert (event.kind, event.subject.container, event.figures["throttled_ratio"]) == ("throttling", "app", 1)
    [line] = [record.getMessage() for record in caplog.records if record.name == "cgpulse.events"]
    logged = json.loads(line.removeprefix("event "))
    assert (logged["id"], logged["pod"], logged["reason"]) == (event.id, "web", event.reason)


@pytest.mark.parametrize("is_throttled", [lambda now: now < 1, lambda now: round(now * 10) % 5 == 0])
async def test_brief_or_light_throttling_is_no_event(node, is_throttled):
    web = node.add_container("web", cores=0.5)
    await node.run(70, lambda now: web.work(0.3, 1, int(is_throttled(now))))
    assert node.recorded() == []


@pytest.mark.parametrize(("resource", "calm", "high"), [("memory", 0.05, 0.2), ("io", 0.3, 0.8), ("cpu", 0.3, 0.8)])
async def test_a_spike_of_pressure_is_an_event(node, resource, calm, high):
    web = node.add_container("web")
    await node.run(15, lambda now: web.work(**{resource: calm}))
    assert node.recorded() == []
    await node.run(15, lambda now: web.work(**{resource: high}))
    [event] = node.recorded()
    assert event.kind == "pressure"
    assert calm < event.figures[f"{resource}_waiting_ratio"] <= high


async def test_a_flood_of_one_kind_is_bounded_and_leaves_room_for_another(node):
    pods = [node.add_container(f"pod{number}") for number in range(BURST + 5)]
    await node.run(6, lambda now: [pod.work(memory=1) for pod in pods])
    node.kill(pods[-1])
    await node.run(2)
    assert (len(node.recorded("pressure")), len(node.recorded("oom_kill"))) == (BURST, 1)


async def test_samples_that_are_far_apart_do_not_inflate_pressure(tree, tmp_path):
    node = RecordedNode(tree, tmp_path / "events", interval=30)
    web = node.add_container("web")
    await node.run(100, lambda now: web.work(memory=0.05))
    assert node.recorded() == []
    node.close()


async def test_short_bursts_that_are_throttled_every_few_seconds_are_an_event(node):
    web = node.add_container("web", cores=0.25)
    await node.run(60, lambda now: web.work(0.25, 1, 1) if round(now * 10) % 40 < 2 else None)
    assert [event.kind for event in node.recorded()] == ["throttling"]


@pytest.mark.parametrize(("others_wait", "pressed"), [(0.02, []), (0.3, ["/"])])
async def test_a_throttled_borrower_hides_the_nodes_cpu_pressure_only_if_it_is_the_cause(
    tree, tmp_path, others_wait, pressed
):
    write_files(tree.proc, {"pressure/cpu": "some total=0"})
    node = RecordedNode(tree, tmp_path / "events")
    borrower = node.add_container("batch", cores=0.5)
    online = [node.add_container(name) for name in ("web", "db")]

    def live(now):
        write_files(node.tree.proc, {"pressure/cpu": f"some total={round(now * 0.9e6)}"})
        borrower.work(0.5, 1, 1, cpu=0.9)
        for each in online:
            each.work(0.2, cpu=others_wait)

    await node.run(15, live)
    assert [event.subject.path for event in node.recorded("pressure")] == pressed
    node.close()
