"""The cgpulse command. A subcommand is a module here that defines `command`, and a line in `COMMANDS`."""

import importlib
import os
import signal
from typing import Any

import click

from collector.cli.text import for_terminal
from collector.errors import UserError

# The summaries are here so that --help imports no subcommand.
COMMANDS = {
    "run": "Sample this host's cgroups and serve them to Prometheus and gRPC.",
    "controller": "Right-size, share and amplify, for a whole cluster.",
    "top": "Show a node's pods and cgroups live, against their limits.",
    "watch": "Print an agent's samples as they are taken.",
    "history": "Export the minutes that an agent has kept, as CSV.",
    "events": "List OOM kills, throttling, pressure spikes and the agent's decisions.",
    "explain": "Draw the minute before a pod's latest event, and say what it shows.",
    "status": "Show an agent's health at a glance.",
    "forecast": "Bound the coming peak of each series in a CSV file of usage.",
    "recommend": "Recommend requests from Prometheus, a CSV file or the agents' history.",
    "cleanup": "End lending across the cluster, and undo what it wrote.",
    "doctor": "Say what this host offers, what is missing, and how to get it.",
}


class _LazyGroup(click.Group):
    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.commands:
            return None
        command: click.Command = importlib.import_module(f"{__name__}.{cmd_name}").command
        return command

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> Any:
        os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # Or gRPC's core logs each failed handshake by itself.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Or importing numpy starts a thread for each CPU.
        # click itself ends quietly on a closed pipe.
        try:
            return super().invoke(ctx)
        except UserError as error:
            raise click.ClickException("\n".join(map(for_terminal, str(error).split("\n")))) from None
        except KeyboardInterrupt:
            ctx.exit(128 + signal.SIGINT)


@click.group(
    "cgpulse",
    cls=_LazyGroup,
    commands=[click.Command(name) for name in COMMANDS],  # Stand-ins, from which click suggests names.
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
@click.version_option(package_name="cgpulse", message="cgpulse %(version)s")
def main() -> None:
    """Every cgroup of a node, ten times a second."""
