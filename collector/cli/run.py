"""cgpulse run: the agent."""

import os
import signal

import click

from collector.cli.settings import with_settings
from collector.config import SETTINGS, Settings


def exit_on_signals() -> None:
    """Until a server is ready it has nothing to save or undo. As a container's PID 1 it would ignore the default."""
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: os._exit(0))


@click.command("run")
@with_settings(*SETTINGS)
def command(settings: Settings) -> None:
    """Sample this host's cgroups and serve them to Prometheus and gRPC.

    Each option is also a variable and a key of the YAML file: --detail-interval is CGPULSE_DETAIL_INTERVAL and
    detail_interval. A flag beats a variable, which beats the file.
    """
    exit_on_signals()
    from collector.agent import run

    run(settings)
