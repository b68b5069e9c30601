"""Puts one replica of the controller together, and runs it until it is told to stop."""

import asyncio
import contextlib
import gc
import logging
import signal
from collections.abc import AsyncIterator, Mapping
from typing import NamedTuple

from collector.actuator.api import ApiSender
from collector.config import Address, ControllerSettings
from collector.controller.assembly import Assembly
from collector.controller.election import Election
from collector.controller.feature import FEATURES
from collector.controller.health import Health
from collector.controller.registrar import Registrar
from collector.controller.webhook_server import webhook_app
from collector.kube.api import connect_plainly
from collector.loops.problems import Problems
from collector.loops.program import run_program
from collector.serve.access import Guard
from collector.serve.connections import MAX_WEBHOOK_CONNECTIONS
from collector.serve.http import HttpServer, listening
from collector.serve.tls import load_tls, reloading

log = logging.getLogger("cgpulse")


class Replica(NamedTuple):
    http: Address
    webhook: Address


@contextlib.asynccontextmanager
async def running(settings: ControllerSettings, features: Mapping[str, str]) -> AsyncIterator[Replica]:
    """Gives the replica once it listens."""
    guard, tls, problems = Guard(settings, settings.http), load_tls(settings), Problems()
    async with connect_plainly(settings.kubeconfig) as client:
        election = Election(ApiSender(client), settings.namespace, settings.name, settings.lease_duration, problems)
        assembly = Assembly(settings, client, problems, election.time_to_write, features)
        registrar = Registrar(settings, assembly, [name for name, frame in assembly.frames.items() if frame.webhooks])
        election.owner = lambda: registrar.stored_in
        health = Health(assembly, election, registrar)
        http = HttpServer(health, health, guard)
        http.add_page("/metrics", lambda request, scope: health.render(scope))
        app = webhook_app(assembly, registrar.accepts)
        async with (
            http.listen(settings.http, tls) as http_address,
            listening(
                app, settings.webhook, reloading(registrar.context), "--webhook", MAX_WEBHOOK_CONNECTIONS
            ) as webhook_address,
            asyncio.TaskGroup() as group,
        ):
            loops = (
                assembly.follow(),
                problems.keep_running("certificates", registrar.run),
                election.run(assembly.lead),
                _warm_up(health, assembly),
            )
            tasks = [group.create_task(loop) for loop in loops]
            yield Replica(http_address, webhook_address)
            for task in tasks:
                task.cancel()


async def _warm_up(health: Health, assembly: Assembly) -> None:
    while not health.check_readiness():  # noqa: ASYNC110
        await asyncio.sleep(0.1)
    log.info("Ready.")
    while True:
        gc.freeze()  # A search of the mirrors for cycles would hold up the webhooks, also while they fill.
        if assembly.mirrors.is_listed():
            return
        await asyncio.sleep(0.1)


async def _serve(settings: ControllerSettings, features: Mapping[str, str]) -> None:
    stop = asyncio.Event()
    async with running(settings, features) as (http, webhook):
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        log.info("HTTP on %s, webhooks on %s.", http, webhook)
        await stop.wait()


def run(settings: ControllerSettings, features: Mapping[str, str] = FEATURES) -> None:
    run_program(_serve(settings, features), settings.log_level)
