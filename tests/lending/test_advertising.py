"""What the Node is told, under faults that the lab cannot make."""

import asyncio
import itertools
import json
import time

import grpc
import pytest
from aiohttp import web

from collector.managers import advertisement, forecaster, sight
from collector.policy.resources import UNSTATED
from collector.runtime import tracker
from tests.support.agent import until
from tests.support.desk import cgpulse
from tests.support.history import MIDNIGHT, ONLINE, minute, write_history
from tests.support.objects import GI

LENT = {"mixer.io/ext-cpu": "5000", "mixer.io/ext-memory": str(9 * GI)}


async def test_borrowers_memory_is_not_online_usage_and_a_steady_node_is_written_once(host):
    host.add_pod("job", GI, lent_cpu=1000, lent_memory="2Gi")
    async with host.running():
        await host.lends(8000, 15 * GI)
        host.use_memory(3 * GI)  # Within the dead band.
        await host.idle()
    assert [what for what, _ in host.api.writes] == ["status", "events"]


async def test_exclusive_cpus_are_not_lent_even_when_idle(host):
    host.add_pod("db", cpuset="2-3", requests={"cpu": "2"}, status={"qosClass": "Guaranteed"})
    async with host.running():
        await host.lends(6000, 14 * GI)


async def test_memory_that_only_the_kernel_misses_is_not_lent(host):
    host.leave_available(5 * GI)
    async with host.running():
        await host.lends(8000, 5 * GI)


async def test_a_reserve_annotation_applies_and_a_bad_one_is_reported_once(host):
    host.change_node({"reserve.node.gocrane.io/cpu": "25%", "reserve.node.gocrane.io/memory": "lots"})
    async with host.running():
        await host.lends(6000, 14 * GI)
        await host.idle()
        assert sum("'lots'" in reason for reason in await host.reasons("lending")) == 1
    assert [event["reason"] for event in host.written("events")] == ["InvalidReserve", "UpdateNode"]


async def test_stale_samples_leave_only_what_is_placed(host):
    host.add_pod("job", lent_cpu=1500, lent_memory="1Gi")
    async with host.running(state_expiration=1):
        await host.lends(8000, 14 * GI)
        host.session.sampler.stop()
        await host.lends(1500, GI)
    assert not host.evicted()


async def test_nothing_new_is_lent_while_the_runtime_does_not_answer(host):
    host.add_pod("job", lent_cpu=1500, lent_memory="1Gi")
    async with host.running():
        await host.lends(8000, 14 * GI)
        host.cri.failing["ListContainers"] = grpc.StatusCode.UNAVAILABLE
        await host.lends(1500, GI)
        assert "runtime does not answer" in (await host.client.status()).colocation.cpu.reason
        host.cri.failing.clear()
        await host.lends(8000, 14 * GI)


async def test_the_runtime_is_asked_before_more_is_lent_since_its_death_may_not_have_shown(host, monkeypatch):
    monkeypatch.setattr(tracker, "RELIST_SECONDS", 3600)
    host.use_memory(8 * GI)
    async with host.running():
        await host.lends(8000, 8 * GI)
        await asyncio.to_thread(host.cri.stop)
        host.use_memory(2 * GI)
        await host.lends(0, 0)
    assert len(host.written("status")) == 2


async def test_a_container_that_nobody_names_stops_lending_only_while_it_runs(host, monkeypatch):
    monkeypatch.setattr(sight, "NAMING_NS", 300_000_000)
    host.add_pod("web")
    stranger = f"/kubepods/poduid-web/{'a' * 64}"
    host.tree.add(stranger)
    async with host.running():
        await host.idle()
        await host.lends(8000, 14 * GI)
        usage = itertools.count(1000, 1000)
        await until(lambda: host.tree.add(stranger, usage_usec=next(usage)) or host.lent == (0, 0))
        await host.lends(8000, 14 * GI)


async def test_nothing_is_written_while_the_pods_cannot_be_watched(host):
    async with host.running():
        await host.lends(8000, 14 * GI)
        with host.watches_broken():
            await until(lambda: "Cannot watch" in host.problems)
            host.add_pod("unseen", lent_memory="9Gi")
            host.use_memory(12 * GI)
            await host.idle()
            assert len(host.written("status")) == 1
            host.api.write_refusal = lambda what, body: web.Response(status=503) if what == "eviction" else None
        await until(lambda: len(host.written("status")) > 1)
    assert host.written("status")[1]["status"]["allocatable"] == {"mixer.io/ext-memory": str(9 * GI)}


async def test_a_write_that_was_undone_during_an_outage_of_the_watch_is_made_again(host):
    def accept_and_lose(what, body):
        if what == "status" and len(host.written("status")) == 1:
            node = host.api.objects["nodes"]["uid-node"]
            status = {part: node["status"].get(part, {}) | values for part, values in body["status"].items()}
            return web.json_response(node | {"status": status})
        return None

    host.api.write_refusal = accept_and_lose
    async with host.running():
        await until(lambda: host.written("events"))
        host.api.send("nodes", {"type": "ERROR", "object": {"code": 410}})
        await host.lends(8000, 14 * GI)


async def test_the_end_of_an_outage_ends_the_wait_after_a_failed_write(host, monkeypatch):
    monkeypatch.setattr(advertisement, "FIRST_RETRY_SECONDS", 3600)
    host.api.write_refusal = lambda what, body: web.Response(status=503)
    async with host.running():
        await until(lambda: host.written("status"))
        with host.watches_broken():
            await until(lambda: "Cannot watch" in host.problems)
            host.api.write_refusal = lambda what, body: None
        await host.lends(8000, 14 * GI)


async def test_nothing_is_lent_until_there_is_a_forecast_and_then_at_once(host, monkeypatch):
    forecast = forecaster._forecast
    monkeypatch.setattr(forecaster, "_forecast", lambda *arguments: UNSTATED)
    async with host.running(forecast="history", forecast_refresh=3600):
        await host.lends(0, 0)
        monkeypatch.setattr(forecaster, "_forecast", forecast)
        await until(lambda: host.lent[1])
    assert host.lent[1] < 11 * GI


async def test_nothing_is_written_while_the_watch_is_silent(host, monkeypatch):
    async with host.running():
        await host.lends(8000, 14 * GI)
        monkeypatch.setattr(advertisement, "SILENT_SECONDS", 0.5)
        await host.idle()
        host.use_memory(8 * GI)
        await host.idle()
        assert host.lent == (8000, 14 * GI)
        monkeypatch.setattr(advertisement, "SILENT_SECONDS", 100)
        await host.lends(8000, 8 * GI)


async def test_a_refused_patch_is_a_problem_that_names_the_right_until_it_succeeds(host):
    host.api.write_refusal = lambda what, body: web.json_response({"message": "forbidden"}, status=403)
    async with host.running():
        await until(lambda: "Let the agent patch nodes/status" in host.problems)
        assert not host.written("events")
        host.api.write_refusal = lambda what, body: None
        await host.lends(8000, 14 * GI)
        await until(lambda: "nodes/status" not in host.problems)


async def test_nothing_is_lent_that_a_later_start_would_not_know_to_withdraw(host):
    host.state_dir.write_text("not a folder")
    async with host.running():
        await until(lambda: "could not be undone" in host.problems)
    assert not host.api.writes


@pytest.mark.parametrize("mode", ["disabled", "dry-run"])
async def test_leaving_active_withdraws_once_and_then_leaves_another_programs_resources_alone(host, mode):
    async with host.running():
        await host.lends(8000, 14 * GI)
    host.api.write_refusal = lambda what, body: web.Response(status=403)
    async with host.running(mode):
        await until(lambda: "cgpulse cleanup" in host.problems)
        host.api.write_refusal = lambda what, body: None
        await host.lends(None, None)
        await until(lambda: not list(host.state_dir.glob("advertised-*")))
        assert "cgpulse cleanup" not in host.problems
    host.change_node(capacity=LENT, allocatable=LENT)
    async with host.running(mode):
        await host.idle()
    assert host.lent == (5000, 9 * GI)


async def test_a_new_node_assumes_that_its_pods_will_use_what_they_request(host):
    host.add_pod("web", requests={"cpu": "3", "memory": "1Gi"})
    async with host.running(forecast="history"):
        await until(lambda: host.lent[0])
    cpu, memory = host.lent
    assert cpu == pytest.approx(5000, abs=50)
    assert memory == pytest.approx(16 * GI - 2.9 * 2 * GI, rel=0.01)


async def test_the_stored_history_holds_back_what_online_pods_usually_take(host):
    newest = int(time.time() - MIDNIGHT) // 60 - 1
    numbers = range(newest - 5 * 1440, newest + 1, 5)
    write_history(host.state_dir, (minute(n, [ONLINE], cpu_mean_cores=3, memory_peak_bytes=6 * GI) for n in numbers))
    async with host.running(forecast="history"):
        await until(lambda: host.lent[0])
        assert "the forecast takes" in (await host.reasons("lending"))[0]
    cpu, memory = host.lent
    assert 4500 < cpu <= 5000
    assert 9 * GI < memory <= 10 * GI


async def test_status_shows_what_a_dry_run_would_lend(host):
    host.add_pod("job", GI, lent_cpu=1500, lent_memory="2Gi")
    async with host.running("dry-run"):
        await host.idle()
        text, data = [
            (await asyncio.to_thread(cgpulse, "status", "--grpc", host.grpc, "-o", output)).stdout
            for output in ("text", "json")
        ]
        assert len(await host.reasons("lending")) == 1
    assert "Colocation   dry-run" in text
    assert "used 0.00, forecast -, would lend 8.00, placed 1.50" in text
    assert "used 1.0 GiB, forecast -, would lend 15.0 GiB, placed 2.0 GiB" in text
    figures = {"ceiling": 16 * GI, "used": GI, "lent": 15 * GI, "placed": 2 * GI, "leaving": 0, "borrowed": GI}
    assert json.loads(data)["colocation"]["memory"]["figures"] == figures
    assert not host.api.writes
