"""Runs the agent or the controller as a process: its log, its event loop and its exit."""

import asyncio
import logging
from collections.abc import Coroutine
from typing import Any

from collector.errors import first_user_error
from collector.loops.worker import Unwaited
from collector.wording import for_terminal


class _PrintableFormatter(logging.Formatter):
    """A name in a message can neither forge a line nor steer the terminal of whoever reads the log."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return for_terminal(super().formatMessage(record))

    def format(self, record: logging.LogRecord) -> str:
        return "\n  ".join(map(for_terminal, super().format(record).split("\n")))  # A traceback is indented.


def _start_logging(level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_PrintableFormatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    for name in ("cgpulse", "collector"):  # Libraries stay quiet: their debug logs can hold tokens.
        logging.getLogger(name).setLevel(level.upper())


def run_program(main: Coroutine[Any, Any, None], log_level: str) -> None:
    """As asyncio.run, which would wait at the end for `to_thread` and for each lookup in a DNS that is down."""
    _start_logging(log_level)
    with first_user_error(), asyncio.Runner() as runner:
        runner.get_loop().set_default_executor(Unwaited())
        runner.run(main)
