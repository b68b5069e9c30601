"""Histograms in which old samples fade. Their content does not depend on the order or the batches of the samples."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]


@dataclass(frozen=True, slots=True)
class Buckets:
    """Bucket 0 is `first` wide, and each of the others `ratio` times as wide as the one before."""

    first: float
    ratio: float
    count: int

    def start(self, bucket: int) -> float:
        return self.first * (self.ratio**bucket - 1) / (self.ratio - 1)

    def starts(self) -> Array:
        """With the end of the last."""
        return self.first * (self.ratio ** np.arange(self.count + 1) - 1) / (self.ratio - 1)

    def of(self, values: Array) -> NDArray[np.intp]:
        position = np.log1p(values * ((self.ratio - 1) / self.first)) / math.log(self.ratio)
        return np.minimum(position, self.count - 1).astype(np.intp)


class Histogram:
    """A sample's weight halves with each half-life of its age.

    `weights` are as of the start of half-life number `epoch`, and end at the highest bucket that was ever used.
    """

    __slots__ = ("buckets", "epoch", "half_life", "weights")

    def __init__(self, buckets: Buckets, half_life: float) -> None:
        self.buckets, self.half_life = buckets, half_life
        self.epoch = 0
        self.weights = np.zeros(1)

    def add(self, times: Array, buckets: NDArray[np.intp], weight: float, newest: float) -> None:
        """`newest` is no earlier than any of the times."""
        epoch = int(newest // self.half_life)
        if epoch > self.epoch:
            self.weights *= 2.0 ** (self.epoch - epoch)
            self.epoch = epoch
        added = np.bincount(buckets, np.exp2(times / self.half_life + (math.log2(weight) - self.epoch)))
        if len(added) > len(self.weights):
            self.weights = np.pad(self.weights, (0, len(added) - len(self.weights)))
        self.weights[: len(added)] += added

    def copy(self) -> "Histogram":
        twin = Histogram(self.buckets, self.half_life)
        twin.epoch, twin.weights = self.epoch, self.weights.copy()
        return twin
