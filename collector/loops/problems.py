"""What is degraded right now. Each problem is logged once, and shown by the status until it is over."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

log = logging.getLogger("cgpulse")

RESTART_SECONDS = 10.0
RECOVERED_AFTER_SECONDS = 60.0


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
                return await asyncio.ensure_future(loop())  # A fresh task: a failed TaskGroup can spoil its own.
            except (Exception, asyncio.CancelledError) as error:
                if isinstance(error, asyncio.CancelledError) and (task := asyncio.current_task()) and task.cancelling():
                    raise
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
