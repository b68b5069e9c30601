"""statfs off the event loop, since on a dead network mount it never returns."""

import asyncio
import contextlib
import os
import threading
from collections import deque
from collections.abc import Collection, Iterable
from pathlib import Path

from collector.loops.pacing import wait_for_event

PATIENCE_SECONDS = 1.0
MAX_STUCK_THREADS = 8


class _Round(threading.Thread):
    """Works through a queue. It is a daemon, so that being stuck does not hold up the agent's exit."""

    def __init__(self, queue: deque[Path]) -> None:
        super().__init__(name="statfs", daemon=True)
        self.queue = queue
        self.current: Path | None = None
        self.abandoned = False
        self.results: dict[Path, os.statvfs_result | OSError] = {}
        self.done = asyncio.Event()
        self._loop = asyncio.get_running_loop()

    def run(self) -> None:
        with contextlib.suppress(IndexError):
            while not self.abandoned:
                self.current = path = self.queue.popleft()
                try:
                    self.results[path] = os.statvfs(path)
                except OSError as error:
                    self.results[path] = error
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self.done.set)

    async def finishes(self) -> bool:
        """False once a single call has taken too long."""
        while not self.done.is_set():
            before = len(self.results)
            await wait_for_event(self.done, PATIENCE_SECONDS)
            if len(self.results) == before and self.current is not None and self.current not in self.results:
                self.abandoned = True
                return False
        return True


class Statfs:
    """A path that is stuck holds one thread, and is left out until that call returns."""

    def __init__(self) -> None:
        self._abandoned: list[_Round] = []

    @property
    def stuck(self) -> set[Path]:
        self._abandoned = [worker for worker in self._abandoned if worker.is_alive()]
        return {worker.current for worker in self._abandoned if worker.current}

    async def measure(self, local: Iterable[Path], remote: Collection[Path]) -> dict[Path, os.statvfs_result | OSError]:
        """At the limit of stuck threads no remote path is tried, since one dead server may be mounted many times."""
        stuck = self.stuck
        queue = deque(path for path in (*local, *remote) if path not in stuck)
        results: dict[Path, os.statvfs_result | OSError] = {}
        while queue := deque(path for path in queue if len(self._abandoned) < MAX_STUCK_THREADS or path not in remote):
            worker = _Round(queue)
            worker.start()
            if not await worker.finishes():
                self._abandoned.append(worker)
            results |= worker.results.copy()
        return results
