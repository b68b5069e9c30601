"""Eviction, with replies and shortages that the lab cannot make."""

import asyncio
import itertools
import time

import grpc
import pytest
from aiohttp import web

from collector.actuator.api import ApiWriter
from collector.actuator.kube_events import KubeEvents
from collector.kube.api import connect_plainly
from collector.managers import evictor, lender, memory
from collector.policy.eviction_api import Reply
from collector.policy.notice import Notice
from tests.support import objects
from tests.support.agent import until
from tests.support.objects import GI, MI

NEVER = 3600
TERMINATING = {"deletionTimestamp": "2027-01-01T00:00:00Z"}


def refuse(kind, **response):
    return lambda what, body: web.Response(**response) if what == kind else None


async def test_the_node_is_lowered_first_and_only_as_many_borrowers_go_as_must(host):
    host.use_memory(11 * GI)
    host.add_pod("web", 6 * GI, requests={"memory": "1Gi"})
    host.add_pod("big", 2 * GI, lent_memory="5Gi")
    host.add_pod("small", GI, lent_memory="5Gi")
    async with host.running():
        await until(host.evicted)
        await host.idle()
    assert host.evicted() == ["big"]
    writes = [(what, body) for what, body in host.api.writes if what != "events"]
    assert writes[-1][1]["deleteOptions"] == {"preconditions": {"uid": "uid-big"}, "gracePeriodSeconds": 30}
    assert writes[-2][1]["status"]["allocatable"]["mixer.io/ext-memory"] == str(8 * GI)


async def test_a_surge_is_met_between_two_passes_from_memavailable_alone(host, monkeypatch):
    monkeypatch.setattr(evictor, "PASS_SECONDS", NEVER)
    host.add_pod("job", GI, lent_memory="4Gi")
    async with host.running(memory_grace=NEVER):
        await host.lends(8000, 15 * GI)
        host.leave_available(500 * MI)
        await until(host.evicted)
    assert host.written("eviction")[0]["deleteOptions"]["gracePeriodSeconds"] == 2


async def test_a_lasting_surge_evicts_before_the_room_is_gone_and_one_large_allocation_does_not(host):
    host.add_pod("job", lent_memory="4Gi")
    async with host.running(memory_grace=10):
        await host.idle(80)
        host.leave_available(10 * GI)
        await host.idle(80)
        assert not host.evicted()
        for available in range(10 * GI, 4 * GI, -40 * MI):
            host.leave_available(available)
            await host.idle(1)
        await until(host.evicted)
    assert host.written("eviction")[0]["deleteOptions"]["gracePeriodSeconds"] == 2


async def test_an_emergency_ends_the_grace_period_of_as_many_terminating_borrowers_as_it_must(host):
    host.add_pod("web", requests={"memory": "1Gi"}, metadata=TERMINATING)
    big = host.add_pod("big", 2 * GI, lent_memory="4Gi", metadata=TERMINATING)
    host.add_pod("small", GI, lent_memory="1Gi", metadata=TERMINATING)
    host.use_memory(15 * GI)
    async with host.running(memory_grace=0):
        await host.idle(120)
        assert not host.cri.stopped
        host.leave_available(500 * MI)
        await until(lambda: host.cri.stopped)
        await host.idle()
        assert "only 500Mi of the node's memory is available" in (await host.reasons("eviction"))[0]
    assert [(each.container_id, each.timeout) for each in host.cri.stopped] == [(big, 0)]
    assert not host.evicted()


@pytest.mark.parametrize(
    ("mode", "calls", "told"), [("dry-run", 0, "Dry run: Killing"), ("active", 1, "did not stop it")]
)
async def test_a_kill_that_is_not_made_is_told_once(host, mode, calls, told):
    host.cri.failing["StopContainer"] = grpc.StatusCode.INTERNAL
    host.add_pod("job", GI, lent_memory="4Gi", metadata=TERMINATING)
    host.leave_available(500 * MI)
    async with host.running(mode):
        while not await host.reasons("eviction"):
            await host.idle(5)
        await host.idle()
        [reason] = await host.reasons("eviction")
    assert (host.cri.calls["StopContainer"], told in reason) == (calls, True)


async def test_while_a_pod_leaves_one_write_of_the_node_does_not_lead_to_the_next(host, monkeypatch):
    monkeypatch.setattr(lender, "PASS_SECONDS", NEVER)
    available = itertools.count(8 * GI, -MI)
    host.api.write_refusal = lambda what, body: host.leave_available(next(available))
    host.leave_available(9 * GI)
    host.add_pod("job", lent_memory="10Gi")
    async with host.running(usage_window=60):
        await until(host.evicted)
        await host.idle()
    assert len(host.written("status")) <= 3


async def test_memory_is_watched_closely_only_while_a_pod_borrows_it(host, monkeypatch):
    watches, watch = [], memory.Memory.watch
    monkeypatch.setattr(memory.Memory, "watch", lambda *arguments: watches.append(1) or watch(*arguments))
    host.add_pod("cruncher", lent_cpu=500)
    async with host.running():
        await host.idle()
        assert not watches
        host.add_pod("job", lent_memory="1Gi")
        await until(lambda: watches)


async def test_without_the_patch_memory_is_still_taken_back_but_cpu_is_not(host):
    host.api.write_refusal = refuse("status", status=500)
    host.add_pod("cruncher", lent_cpu=9000)
    host.add_pod("hoarder", lent_memory="15Gi")
    async with host.running(cpu_grace=0):
        await until(host.evicted)
        await host.idle()
        assert host.evicted() == ["hoarder"]
        host.api.write_refusal = lambda what, body: None
        await until(lambda: host.evicted() == ["hoarder", "cruncher"])


async def test_with_the_watch_broken_only_an_urgent_shortage_evicts(host):
    host.add_pod("job", lent_memory="10Gi")
    async with host.running(memory_grace=0):
        await host.lends(8000, 14 * GI)
        with host.watches_broken():
            await until(lambda: "Cannot watch" in host.problems)
            host.use_memory(8 * GI)
            await host.idle(100)
            assert not host.evicted()
            host.use_memory(16 * GI - 100 * MI)
            await until(host.evicted)


async def test_an_overloaded_api_server_is_left_alone_for_as_long_as_it_asks(host):
    asked_at = []

    def shed(what, body):
        if what == "eviction":
            asked_at.append(time.monotonic())
            return web.Response(status=429, text="Too many requests", headers={"Retry-After": "2"})
        return None

    host.api.write_refusal = shed
    host.leave_available(100 * MI)
    host.add_pod("job", lent_memory="4Gi")
    async with host.running():
        await until(lambda: len(asked_at) == 2)
        assert "pause for 2 s" in (await host.reasons("eviction"))[0]
    assert asked_at[1] - asked_at[0] >= 2


@pytest.mark.parametrize(("status", "told"), [(403, "ReclaimBlocked"), (500, "EvictionFailed")])
async def test_a_refused_pod_stays_in_the_ledger_and_is_not_asked_for_again_at_once(host, status, told):
    host.api.write_refusal = refuse("eviction", status=status, text="<html>no</html>")
    host.add_pod("job", lent_memory="15Gi")
    async with host.running():
        await until(lambda: told in [event["reason"] for event in host.written("events")])
        await host.lends(8000, 15 * GI)
        assert ("create pods/eviction" in host.problems) == (status == 403)
    assert host.evicted() == ["job"]


async def test_a_reply_that_cannot_be_read_counts_as_none(host):
    async with connect_plainly(host.api.kubeconfig) as client:
        host.api.write_refusal = lambda what, body: web.Response(
            status=201, text="x", headers={"Content-Encoding": "gzip"}
        )
        assert await ApiWriter(client, "node-1").evict(objects.pod(), 1) == Reply()


async def test_a_repeated_kubernetes_event_is_sent_once(host):
    pod = objects.pod("j" * 199 + "." + "j" * 53)
    async with connect_plainly(host.api.kubeconfig) as client:
        events = KubeEvents(ApiWriter(client, "node-1"), "node-1")
        for size in range(100):
            events.announce(Notice("Warning", "LentMemoryExceeded", f"It uses {size}Mi"), pod)
            events.announce(Notice("Normal", "UpdateNode", "Advertising 1000m"), None)
        events.announce(Notice("Normal", "UpdateNode", "Advertising 2000m"), None)
        task = asyncio.create_task(events.run())
        await until(lambda: "2000m" in str(host.api.writes))
        task.cancel()
    warning, *updates = host.written("events")
    assert [each["message"] for each in updates] == ["Advertising 1000m", "Advertising 2000m"]
    assert warning["involvedObject"]["uid"] == pod.uid
    assert len(warning["metadata"]["name"]) <= 253
    assert ".." not in warning["metadata"]["name"]
