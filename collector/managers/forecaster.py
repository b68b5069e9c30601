"""The built-in forecast: the forecaster, run on the online series of the stored history."""

import asyncio
import contextlib
import math
import time

import numpy as np

from collector.history.archive import Archive, Unavailable
from collector.history.rows import INDEX, MINUTE
from collector.history.store import Wanted
from collector.loops.worker import Worker
from collector.managers.view import View
from collector.policy.forecast import DAY, MAX_HISTORY, MAX_HORIZON, forecast_peak
from collector.policy.resources import PER_BASE_UNIT, RESOURCES, Resource, Stated
from collector.sampling.native import Floats

_COLUMNS = [INDEX["cpu_mean_cores"], INDEX["memory_peak_bytes"]]  # Shorter bursts of CPU are the throttle's job.
_PER_UNIT = np.array([[PER_BASE_UNIT[resource]] for resource in RESOURCES])


class Forecaster:
    """The series is read once and then only extended, and a bound is kept until there is a new minute to learn from."""

    def __init__(self, view: View, archive: Archive) -> None:
        self._view = view
        self._archive = archive
        self._series: Floats = np.empty((3, 0))  # Minutes' starts, millicores and bytes.
        self._read_at = -math.inf
        self._bounds: dict[float, Stated] = {}  # By horizon.
        self._turn = asyncio.Lock()
        self._worker = Worker("forecast")  # Always one thread, since each keeps the memory that it has used.

    async def bounds(self, horizon: float) -> Stated:
        """On the online peak over that many seconds. Unstated where nothing at all is known."""
        async with self._turn:
            if self._view.now() - self._read_at >= MINUTE:
                self._read_at, self._bounds = self._view.now(), {}
                await self._extend()
            if known := self._bounds.get(horizon):
                return known
            now, live = time.time(), self._view.live(self._view.settings.usage_window)
            present = np.array([[now], [live and live.cpu], [live and live.memory]], float)
            series, priors = np.hstack([self._series, present]), [self._requested(each) for each in RESOURCES]
            bounds = await self._worker.run(lambda: _forecast(series, horizon, now, priors))
            if self._series.size:  # Until then it rests on live usage alone, and costs next to nothing.
                self._bounds[horizon] = bounds
            return bounds

    async def _extend(self) -> None:
        now, starts = time.time(), self._series[0]
        self._series = self._series[:, (starts > now - MAX_HISTORY) & (starts <= now)]
        after = self._series[0, -1] + 1 if self._series.size else now - MAX_HISTORY
        with contextlib.suppress(Unavailable):  # The keeper reports that. A gap only raises the bound.
            for start in range(int(after), int(now), DAY):  # Unpacking it all at once would take 10 MiB.
                wanted = Wanted(start, min(start + DAY, now), {"kind": ["online"]})
                async for found in self._archive.read(wanted, lambda subject: True):
                    minutes = np.vstack([found.starts, found.rows[_COLUMNS] * _PER_UNIT])
                    self._series = np.hstack([self._series, minutes])

    def _requested(self, resource: Resource) -> int:
        """What online pods ask for stands in for the history that a new node lacks."""
        containers = (each for pod in self._view.pods if not pod.is_finished for each in pod.containers)
        return sum(each.requests[resource] or 0 for each in containers if each.role != "init")


def _forecast(series: Floats, horizon: float, now: float, priors: list[int]) -> Stated:
    if horizon > MAX_HORIZON:
        return Stated()
    found = (
        forecast_peak(series[0], values, horizon, now=now, prior=prior or None)
        for values, prior in zip(series[1:], priors, strict=True)
    )
    return Stated(*(math.ceil(each.bound) if each else None for each in found))
