"""The highest value of some figures in each of the latest slots of time."""

import numpy as np

from collector.policy.rightsizing.histogram import Array


class Peaks:
    """`values` has a row for each figure, and a column for each slot up to slot number `last`. NaN is no value."""

    __slots__ = ("last", "seconds", "values")

    def __init__(self, figures: int, slots: int, seconds: int) -> None:
        self.seconds, self.last = seconds, 0
        self.values = np.full((figures, slots), np.nan, np.float32)

    @property
    def first(self) -> int:
        return self.last - self.values.shape[1] + 1

    def advance(self, time: float) -> int:
        """Forgets the slots that are too old at this time, and returns by how many it moved."""
        moved = max(int(time // self.seconds) - self.last, 0)
        if moved:
            self.values[:, :-moved] = self.values[:, moved:]
            self.values[:, -moved:] = np.nan
            self.last += moved
        return moved

    def add(self, times: Array, figures: Array) -> None:
        """Times in order, up to the one that was advanced to, with a row of `figures` for each figure."""
        first, last = int(times[0] // self.seconds) - self.first, int(times[-1] // self.seconds) - self.first
        if last < 0:
            return
        if first == last:  # A controller's every pass, for which the search below would be most of the cost.
            self.values[:, last] = np.fmax(self.values[:, last], np.fmax.reduce(figures, axis=1))
            return
        slots = np.arange(max(first, 0), last + 1)
        starts = times.searchsorted((slots + self.first) * self.seconds)
        has_rows = np.diff(starts, append=len(times)) > 0
        slots, highest = slots[has_rows], np.fmax.reduceat(figures, starts[has_rows], axis=1)
        self.values[:, slots] = np.fmax(self.values[:, slots], highest)
