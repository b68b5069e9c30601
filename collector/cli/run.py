"""cgpulse run: the agent."""

import click

from collector.cli.settings import with_settings
from collector.cli.signals import exit_on_signals
from collector.config import SETTINGS, Settings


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
