"""What is degraded right now. Each problem is logged once, and shown by the status until it is over."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from collector.printable import for_terminal

log = logging.getLogger("cgpulse")

RESTART_SECONDS = 10.0
RECOVERED_AFTER_SECONDS = 60.0


class _PrintableFormatter(logging.Formatter):
    """A name in a message can neither forge a line nor steer the terminal of whoever reads the log."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return for_terminal(super().formatMessage(record))

    def format(self, record: logging.LogRecord) -> str:
        return "\n  ".join(map(for_terminal, super().format(record).split("\n")))  # A traceback is indented.


def start_logging(level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_PrintableFormatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    for name in ("cgpulse", "collector"):  # Libraries stay quiet: their debug logs can hold tokens.
        logging.getLogger(name).setLevel(level.upper())


class Problems:
    def __init__(self) -> None:
        self._messages: dict[str, str] = {}

    def report(self, topic: str, message: str) -> None:
        """The message names the cause and the cure."""
        if topic not in self._messages:
            log.warning("%s", message)
        self._messages[topic] = message

    def clear(self, topic: str) -> None:
        if self._messages.pop(topic, None):
            log.info("Recovered: %s", topic)

    def has(self, topic: str) -> bool:
        return topic in self._messages

    def messages(self) -> list[str]:
        return list(self._messages.values())

    async def keep_running(self, job: str, loop: Callable[[], Awaitable[None]]) -> None:
        """For a loop that sampling can do without. An input that breaks it would break it again after a crash."""
        while True:
            recovery = asyncio.get_running_loop().call_later(RECOVERED_AFTER_SECONDS, self.clear, job)
            try:
                return await loop()
            except Exception as error:
                if job not in self._messages:
                    log.exception("A fault in %s:", job)
                self.report(
                    job,
                    f"The loop for {job} failed with {type(error).__name__}, and is started again. "
                    "Please report the traceback in the log.",
                )
            finally:
                recovery.cancel()
            await asyncio.sleep(RESTART_SECONDS)
