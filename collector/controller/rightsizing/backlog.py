"""Work that waits for the API's rate limit or for a plug-in, so that a pass does not."""

import asyncio
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable

from collector.loops.breathing import breathe

Job = Callable[[], Awaitable[object]]


class Backlog:
    """Holds one job for each key. A newer one takes the place of the older, and keeps its turn."""

    def __init__(self) -> None:
        self._jobs = OrderedDict[Hashable, Job]()
        self._has_jobs = asyncio.Event()

    def __len__(self) -> int:
        return len(self._jobs)

    @property
    def next_key(self) -> Hashable | None:
        return next(iter(self._jobs), None)

    def put(self, key: Hashable, job: Job, *, is_urgent: bool = False) -> None:
        self._jobs[key] = job
        if is_urgent:
            self._jobs.move_to_end(key, last=False)
        self._has_jobs.set()

    def drop(self, key: Hashable) -> None:
        self._jobs.pop(key, None)

    async def work(self) -> None:
        """Several tasks may do so."""
        while True:
            while not self._jobs:
                self._has_jobs.clear()
                await self._has_jobs.wait()
            await self._jobs.popitem(last=False)[1]()
            await breathe()
