"""Looking again at something that is not ready: soon at first, then less and less often."""

import asyncio
import contextlib
import time

SOONEST_SECONDS = 0.05


class Pacer:
    def __init__(self) -> None:
        self._woken = asyncio.Event()
        self._news_at = time.monotonic()

    def wake(self) -> None:
        self._woken.set()

    async def rest(self, longest_seconds: float | None, *, waiting: bool) -> None:
        """Until a wake, or for the longest pause. While `waiting`, for a quarter of the time since the last wake."""
        await asyncio.sleep(SOONEST_SECONDS)  # Bounds the rate under churn, and lets one look serve a burst.
        pause = longest_seconds
        if waiting and pause:
            pause = min(pause, (time.monotonic() - self._news_at) / 4)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(pause):
                await self._woken.wait()
        if self._woken.is_set():
            self._woken.clear()
            self._news_at = time.monotonic()
