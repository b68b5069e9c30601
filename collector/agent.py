"""Puts the agent together, and runs it until it is told to stop."""

import asyncio
import contextlib
import functools
import gc
import logging
import os
import signal
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any, NamedTuple

from collector.config import Address, Settings
from collector.history.archive import Archive
from collector.history.keeper import keep_history
from collector.history.roster import Roster
from collector.kube.cluster import Cluster
from collector.loops.program import run_program
from collector.managers.withdrawal import withdraw_leftovers
from collector.recorder.recorder import Recorder
from collector.runtime.cadvisor import CadvisorSource
from collector.runtime.exits import ask_exit
from collector.runtime.node import Node
from collector.sampling.plan import Plan
from collector.sampling.session import Session, plan_for
from collector.series.events import EventLog
from collector.serve.access import Guard
from collector.serve.burst_families import BurstFamilies
from collector.serve.event_service import EventService
from collector.serve.exposition import Exposition
from collector.serve.facts import render_machine, render_pods
from collector.serve.health import Health
from collector.serve.history_service import HistoryService
from collector.serve.http import HttpServer, scraper_of
from collector.serve.resource import render_resources
from collector.serve.rpc import RpcServer
from collector.serve.service import SampleService
from collector.serve.tls import load_tls

log = logging.getLogger("cgpulse")


class Agent(NamedTuple):
    session: Session
    http: Address
    grpc: Address


@contextlib.asynccontextmanager
async def running(settings: Settings) -> AsyncIterator[Agent]:
    """Gives the agent once it is ready. A loop that fails ends the whole, unless `keep_running` has it."""
    tls = load_tls(settings)
    reads_cadvisor = settings.source == "cadvisor"
    plan = Plan() if reads_cadvisor else plan_for(settings.cgroup_root, settings.proc_root, settings.pod_uid)
    session = Session.for_plan(
        plan, settings.interval, settings.detail_interval, settings.sys_root, settings.memory_limit
    )
    node = CadvisorSource(settings, session) if reads_cadvisor else Node(settings, session)
    health = Health(session)
    exposition = Exposition(session.targets, settings.pod_labels)
    exposition.add("agent", health.render)
    exposition.add("machine", lambda scope: render_machine(node.machine(), scope))
    exposition.add("pods", lambda scope: render_pods(session.targets, scope))
    events = EventLog(settings.state_dir / "events", session.sampler, settings.node_name, session.problems)
    await events.load()
    session.targets.stored_namespaces.append(events.namespaces)
    cri = node.cri if isinstance(node, Node) else None
    recorder = Recorder(session.targets, events, functools.partial(ask_exit, cri, session.targets) if cri else None)
    BurstFamilies(recorder, events).add_to(exposition)
    cluster = Cluster.for_settings(settings, session.problems, settings.colocation.for_lending.profile)
    roster = Roster(cluster, node.cpuset_size if isinstance(node, Node) else lambda container: 0)
    archive = Archive(settings.state_dir / "history", settings.history_size, session.problems)
    session.targets.stored_namespaces.append(lambda: archive.namespaces)
    samples = SampleService(session, health, settings.node_name)

    # These start once every cgroup has its first sample.
    later: list[Callable[[], Coroutine[Any, Any, None]]] = [
        functools.partial(session.problems.keep_running, "the flight recorder", recorder.run),
        functools.partial(keep_history, session, recorder, roster, archive),
        functools.partial(withdraw_leftovers, settings, session, events),
    ]
    if settings.switches:
        from collector.managers.switches import Switches

        switches = Switches(settings, session, cluster, roster, archive, events, health.registry, cri)
        later.append(switches.run)
        if switches.node_manager:
            samples.colocation = switches.node_manager.report.status
    if _was_active_before(settings) and session.discovery:
        from collector.managers.undo import lift_leftovers

        later.append(functools.partial(lift_leftovers, settings.checkpoint_file, session, cluster, events, cri))

    http = _http_server(settings, session, health, exposition)
    services = [samples, EventService(events), HistoryService(archive, settings.node_name)]
    rpc = RpcServer(services, session.targets, Guard(settings, settings.grpc))

    async with (
        http.listen(settings.http, tls) as http_address,
        rpc.listen(settings.grpc, tls) as grpc_address,
        asyncio.TaskGroup() as group,
    ):
        tasks = [group.create_task(loop) for loop in (session.run(), node.run(), events.run(), cluster.run())]
        await node.wait_until_complete()  # First, since it adds targets.
        await session.wait_until_complete()
        await recorder.look()
        tasks += [group.create_task(loop()) for loop in later]
        health.is_ready = True
        await rpc.set_ready(True)
        yield Agent(session, http_address, grpc_address)
        for task in tasks:
            task.cancel()


def _http_server(settings: Settings, session: Session, health: Health, exposition: Exposition) -> HttpServer:
    http = HttpServer(session.targets, health, Guard(settings, settings.http))
    http.add_page(
        "/metrics",
        lambda request, scope: exposition.render(
            exposition.groups(",".join(request.query.getall("groups", ()))), scope, scraper_of(request)
        ),
    )
    http.add_page("/metrics/resource", lambda request, scope: render_resources(session.targets, scope))
    return http


def _was_active_before(settings: Settings) -> bool:
    """While either switch is active, its pod manager gives back what the other left."""
    return "active" not in settings.switches.values() and os.access(settings.checkpoint_file, os.F_OK)


async def _serve(settings: Settings) -> None:
    task = asyncio.current_task()
    assert task is not None
    with contextlib.suppress(asyncio.CancelledError):
        async with running(settings) as (session, http, grpc):
            for number in (signal.SIGTERM, signal.SIGINT):
                asyncio.get_running_loop().add_signal_handler(number, task.cancel)
            gc.freeze()  # What exists by now stays, and need not be searched for cycles again.
            count = len(session.targets.cgroups)
            log.info("Sampling %d cgroups (%s). HTTP on %s, gRPC on %s.", count, session.source, http, grpc)
            await asyncio.Event().wait()


def run(settings: Settings) -> None:
    run_program(_serve(settings), settings.log_level)
