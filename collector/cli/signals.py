"""How a command ends when it is told to."""

import os
import signal
import sys


def exit_on_signals() -> None:
    """Until a server is ready it has nothing to save or undo. As a container's PID 1 it would ignore the default."""
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: os._exit(0))


def unwind_on_signals() -> None:
    """By default these would end the process at once, and leave its children and temporary files behind."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
