"""When a loop goes on: waiting for news, looking again, and keeping to a rate."""

import asyncio
import contextlib
import math
import time

SOONEST_SECONDS = 0.05


async def wait_for_event(event: asyncio.Event, seconds: float | None) -> bool:
    """Whether it is set by then."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()


class TokenBucket:
    """Allows a burst, and then one more each `refill_seconds`. Times are the caller's, of one monotonic clock."""

    def __init__(self, burst: int, refill_seconds: float) -> None:
        self._burst = burst
        self._refill_seconds = refill_seconds
        self._tokens: float = burst
        self._taken_at = -math.inf

    def take(self, now: float) -> float:
        """Takes a token even if there is none, and returns the seconds until that one is due."""
        self._tokens, self._taken_at = self._tokens_at(now) - 1, now
        return max(0, -self._tokens) * self._refill_seconds

    def admit(self, now: float) -> bool:
        """Takes a token if there is one."""
        if has_one := self._tokens_at(now) >= 1:
            self.take(now)
        return has_one

    def _tokens_at(self, now: float) -> float:
        return min(self._burst, self._tokens + (now - self._taken_at) / self._refill_seconds)


class Pacer:
    """For looking again at something that is not ready: soon at first, then less and less often."""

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
        if await wait_for_event(self._woken, pause):
            self._woken.clear()
            self._news_at = time.monotonic()
