"""VPA's histogram, with one sample for each replica and interval: mean CPU, or peak memory."""

import math
from typing import NamedTuple

import numpy as np

from collector.policy.resources import Resource
from collector.policy.rightsizing.histogram import Array, Buckets, Histogram

_DAY = 86400
_BUCKETS = {"cpu": Buckets(10, 1.05, 176), "memory": Buckets(1e7, 1.05, 176)}
_HALF_LIFE = {"cpu": _DAY, "memory": 2 * _DAY}
_WEIGHT = 0.1
_EMPTY = 0.0001
_MAX_OPEN = 1000


class Sampling(NamedTuple):
    resource: Resource
    interval: int = 60  # Seconds.


class OpenSample(NamedTuple):
    """A replica's latest interval, to which more rows may come."""

    slot: int
    value: float
    rows: int


class SampledHistogram:
    __slots__ = ("closed", "end", "open", "sampling", "start")

    def __init__(self, sampling: Sampling) -> None:
        self.sampling = sampling
        self.closed = Histogram(_BUCKETS[sampling.resource], _HALF_LIFE[sampling.resource])
        self.open: dict[str, OpenSample] = {}
        self.start, self.end = math.inf, -math.inf

    @property
    def span_seconds(self) -> float:
        return max(self.end - self.start, 0)

    def add(self, times: Array, values: Array, step: float, replica: str) -> None:
        """Rows in order of time, with no NaN."""
        self.start, self.end = min(self.start, float(times[0])), max(self.end, float(times[-1]) + step)
        interval = self.sampling.interval
        if step >= interval:
            self.closed.add(times, self.closed.buckets.of(values), _WEIGHT * step / interval, times[-1])
            return
        slots, firsts, rows = np.unique(times // interval, return_index=True, return_counts=True)
        is_mean = self.sampling.resource == "cpu"
        samples = np.add.reduceat(values, firsts) / rows if is_mean else np.maximum.reduceat(values, firsts)
        if earlier := self.open.pop(replica, None):
            if earlier.slot == slots[0]:
                mean = (earlier.value * earlier.rows + samples[0] * rows[0]) / (earlier.rows + rows[0])
                samples[0] = mean if is_mean else max(earlier.value, samples[0])
                rows[0] += earlier.rows
            else:
                self._close(self.closed, [earlier])
        self.closed.add(slots[:-1] * interval, self.closed.buckets.of(samples[:-1]), _WEIGHT, slots[-1] * interval)
        self.open[replica] = OpenSample(int(slots[-1]), float(samples[-1]), int(rows[-1]))
        # The replica that was heard from longest ago comes first.
        while (name := next(iter(self.open))) != replica and (
            len(self.open) > _MAX_OPEN or (self.open[name].slot + 1) * interval < times[-1] - _DAY
        ):
            self._close(self.closed, [self.open.pop(name)])

    def percentile(self, share: float) -> float | None:
        """The upper edge of the first bucket at which the running weight reaches this share."""
        histogram = self.closed
        if self.open:
            histogram = histogram.copy()
            self._close(histogram, list(self.open.values()))
        running = np.where(histogram.weights < _EMPTY, 0, histogram.weights).cumsum()
        if not running[-1]:
            return None
        bucket = int(running.searchsorted(share * running[-1] * (1 - 1e-12)))  # Rounding must not break a tie.
        return histogram.buckets.start(min(bucket + 1, histogram.buckets.count - 1))

    def _close(self, histogram: Histogram, samples: list[OpenSample]) -> None:
        slots, values, _ = np.array(samples).T
        times = slots * self.sampling.interval
        histogram.add(times, histogram.buckets.of(values), _WEIGHT, times.max())
