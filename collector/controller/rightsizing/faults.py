"""Keeps a fault that one object brings out from stopping the work for all the others."""

import contextlib
import logging
from collections.abc import Iterator

from collector.controller.feature import Loop
from collector.loops.problems import Problems

log = logging.getLogger(__name__)

_TOPIC = "right-sizing an object"


class Faults:
    def __init__(self, problems: Problems) -> None:
        self._problems = problems
        self._has_failed = False

    @contextlib.contextmanager
    def contained(self, subject: object) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._problems.has(_TOPIC):
                log.exception("A fault in right-sizing %s:", subject)
            self._has_failed = True
            self._problems.report(
                _TOPIC,
                f"Right-sizing {subject} failed with {type(error).__name__}. The rest goes on. "
                "Please report the traceback in the log.",
            )

    async def outlast(self, subject: str, work: Loop) -> None:
        """For a backlog's worker, which goes on with the next job."""
        while True:
            with self.contained(subject):
                await work()

    def end_pass(self) -> None:
        if not self._has_failed:
            self._problems.clear(_TOPIC)
        self._has_failed = False
