"""cgpulse top: a node's pods and cgroups, live."""

import asyncio
import contextlib
import gc
import logging
import os
import signal
import socket
import sys
from pathlib import Path

import click

from collector.cli.options import with_endpoint, with_selector
from collector.cli.reach import Endpoint
from collector.client import AsyncClient, Selector
from collector.config import CONFIG_VARIABLE, Address, load_settings
from collector.errors import UserError, first_user_error


@click.command("top")
@with_selector
@with_endpoint
def command(endpoint: Endpoint, selector: Selector) -> None:
    """Show a node's pods and cgroups live, against their limits. Press ? for the keys.

    If no agent is named and none runs at the default address, it samples this host by itself.
    """
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise UserError("top needs a terminal. For a pipe or a file, use `cgpulse watch`.")
    logging.disable()  # The screen says what is wrong, and a log line would tear it.
    with first_user_error():
        code = asyncio.run(_show(endpoint, selector))
    sys.exit(code)


async def _show(endpoint: Endpoint, selector: Selector) -> int:
    from collector.cli.top.app import Top
    from collector.cli.top.feed import Feed

    async with contextlib.AsyncExitStack() as stack:
        if endpoint.is_default and not _is_listening(Address.parse(endpoint.address)):
            endpoint = await _sample_here(stack)
        client = await stack.enter_async_context(endpoint.connect(AsyncClient))
        app = Top(Feed(client, await client.status(), selector), client.address)
        for number in (signal.SIGTERM, signal.SIGHUP):  # The terminal must be put back first.
            asyncio.get_running_loop().add_signal_handler(number, app.exit, None, 128 + number)
        gc.freeze()  # The libraries stay, and need not be searched for cycles again.
        if error := await app.run_async():
            raise error
        return app.return_code or 0


def _is_listening(address: Address) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((address.host, address.port)) == 0


async def _sample_here(stack: contextlib.AsyncExitStack) -> Endpoint:
    from collector.cli.top.private_agent import running_privately

    file = os.environ.get(CONFIG_VARIABLE)
    settings = load_settings({}, os.environ, Path(file) if file else None)
    return Endpoint(await stack.enter_async_context(running_privately(settings)), description="no agent, own samples")
