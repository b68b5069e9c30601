"""Bounds the calls to agents, without letting those that hang hold up the rest."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator

CALLS_AT_ONCE = 32
MAX_OPEN_CALLS = 128  # With those that hang.
STALL_SECONDS = 0.2
LATE_LOOP_SECONDS = 0.01


class Turns:
    def __init__(self) -> None:
        self._turns = asyncio.Semaphore(CALLS_AT_ONCE)
        self._open_calls = asyncio.Semaphore(MAX_OPEN_CALLS)
        self._answered_at = -math.inf

    @contextlib.asynccontextmanager
    async def take(self) -> AsyncIterator[None]:
        """A call that hangs goes on, but gives up its turn.

        While others are being answered, or the loop is late, it may only be waiting for our own CPU. More calls would
        then make all of them miss their deadlines.
        """
        loop = asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def end() -> None:
            timer.cancel()
            self._turns.release()

        def check() -> None:
            nonlocal timer
            now = loop.time()
            if now - self._answered_at >= STALL_SECONDS and now - timer.when() < LATE_LOOP_SECONDS:
                end()
            else:
                timer = loop.call_later(STALL_SECONDS, check)

        async with self._open_calls:
            await self._turns.acquire()
            timer = loop.call_later(STALL_SECONDS, check)
            try:
                yield
                self._answered_at = loop.time()
            finally:
                if not timer.cancelled():
                    end()
