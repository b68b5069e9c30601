"""cgpulse controller: what needs the whole cluster."""

import click

from collector.cli.settings import with_controller_settings
from collector.cli.signals import exit_on_signals
from collector.config import ControllerSettings


@click.command("controller")
@with_controller_settings()
def command(settings: ControllerSettings) -> None:
    """Right-size, share and amplify, for a whole cluster.

    Each option is also a variable and a key of the YAML file: --sharing-mode is CGPULSE_SHARING_MODE, and mode below
    sharing. A flag beats a variable, which beats the file.
    """
    exit_on_signals()
    from collector.controller.replica import run

    run(settings)
