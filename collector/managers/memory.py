"""The node's memory, as fresh as an eviction needs it.

The fast samples will not do. They count page cache, so reading a file looks like a surge, and a surge that displaces
the cache looks like nothing. MemAvailable has neither fault and costs one read, so it says when to measure properly.
"""

import asyncio
import contextlib
import math
import os
import re
from collections import deque
from pathlib import Path
from typing import NamedTuple

from collector.managers.view import View
from collector.policy.eviction import NodeMemory
from collector.sampling.layout import SECOND
from collector.sampling.metrics import BY_NAME, Cadence
from collector.series import windows

GLANCE_SECONDS = 0.1
NOTABLE_FALL = 0.01  # Of allocatable.
TREND_SECONDS = 0.5  # One allocation is not a trend.
_REFRESH_POLLS = (0.002, 0.004, 0.008, 0.016, 0.032)
_WORKING_SET = BY_NAME["memory_working_set_bytes"]
_AVAILABLE = re.compile(rb"MemAvailable: +(\d+) kB")


class Measured(NamedTuple):
    online: float
    borrowed: dict[str, float]  # By container id.
    node: NodeMemory


class _Point(NamedTuple):
    at: float
    used: float
    online: float

    def rise_since(self, past: "_Point") -> float:
        return (self.online - past.online) / (self.at - past.at)


class Memory:
    def __init__(self, view: View, proc_root: Path) -> None:
        self._view = view
        self._sampler = view.session.sampler
        self._meminfo = proc_root / "meminfo"
        self._meminfo_fd = 0  # Kept open, so that a shortage of descriptors does not blind it.
        self._trend = deque[_Point](maxlen=128)

    async def watch(self, seconds: float) -> bool:
        """Returns after that long, or with True as soon as memory has fallen notably."""
        floor = self._kernel_estimate() - NOTABLE_FALL * self._allocatable()
        sweeps = round(GLANCE_SECONDS * SECOND) // self._sampler.intervals_ns[Cadence.FAST]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while True:
                    if sweeps:  # The throttle wakes Python then anyway, and waking is most of the cost.
                        await self._view.session.wait_for_sweep(self._sampler.sequence() + sweeps)
                    else:
                        await asyncio.sleep(GLANCE_SECONDS)
                    if self._kernel_estimate() < floor:
                        return True
        return False

    async def refresh(self) -> None:
        """Has the node's and the borrowers' working sets read together, now. It does not wait for a slow read."""
        targets, asked_ns = [self._view.root, *(each.target for each in self._view.borrowers)], self._sampler.now()
        for target in targets:
            self._sampler.refresh(target.handle, _WORKING_SET.table)
        selection = windows.select([_WORKING_SET], targets)
        for pause in _REFRESH_POLLS:
            await asyncio.sleep(pause)
            if self._sampler.read_at(selection)[0].min() >= asked_ns:
                return

    def measure(self) -> Measured | None:
        """From the newest samples. None if they are too old."""
        view, total, now = self._view, self._allocatable(), self._view.now()
        read_ns, values = self._sampler.read_at(windows.select([_WORKING_SET], [view.root]))
        working_set, read_at = values.item(), read_ns.item() / SECOND
        if not total or math.isnan(working_set) or now - read_at > view.settings.state_expiration:
            return None
        # The working set leaves out some of the kernel's own memory, which is just as gone.
        used, at = max((working_set, read_at), (total - self._kernel_estimate(), now))
        borrowed = view.borrowed("memory")
        newest = _Point(at, used, max(0, used - sum(borrowed.values())))
        past = self._before(newest)
        earlier = past and self._before(past)
        self._trend.append(newest)
        falling = (used - past.used) / (at - past.at) if past else 0
        # Evicting ahead of a shortage takes a rise that has lasted for two spans, which no single allocation does.
        rising = min(newest.rise_since(past), past.rise_since(earlier)) if past and earlier else 0
        return Measured(newest.online, borrowed, NodeMemory(total, max(0, total - used), falling, rising))

    def _before(self, point: _Point) -> _Point | None:
        return next((each for each in reversed(self._trend) if point.at - each.at >= TREND_SECONDS), None)

    def _allocatable(self) -> int:
        """Pods are killed at about this much, whatever the machine has."""
        return (self._view.node and self._view.node.raw_allocatable.memory) or 0

    def _kernel_estimate(self) -> float:
        try:
            self._meminfo_fd = self._meminfo_fd or os.open(self._meminfo, os.O_RDONLY)
            found = _AVAILABLE.search(os.pread(self._meminfo_fd, 256, 0))
        except OSError:  # The sampler reports that.
            found = None
        return int(found[1]) * 1024 if found else math.inf
