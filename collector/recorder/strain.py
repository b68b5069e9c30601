"""Finds sustained throttling and spikes of pressure, from a few readings of each counter."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from collector.sampling.layout import SECOND
from collector.sampling.metrics import BY_NAME
from collector.sampling.native import Floats, Selection
from collector.sampling.targets import Kind, Target
from collector.series import windows
from collector.series.subjects import Subjects, lineage

THROTTLING_SECONDS = 60
THROTTLED_SHARE = 0.25
THROTTLED_PERIODS = 20  # So that the few periods of a mostly idle container do not count as sustained.
PRESSURE_SECONDS = 10
PRESSURE_SHARES = {"memory": 0.1, "io": 0.5, "cpu": 0.5}  # The likelier cause first.

_PERIODS = [BY_NAME["cpu_throttled_periods"], BY_NAME["cpu_periods"]]
_PRESSURES = [BY_NAME[f"pressure_{resource}_waiting_seconds"] for resource in PRESSURE_SHARES]
_THRESHOLDS = np.array([*PRESSURE_SHARES.values()])[:, None] * PRESSURE_SECONDS
_CPU = [*PRESSURE_SHARES].index("cpu")
_SIXTHS = np.arange(6, -1, -1)
_WORDS = {"memory": "memory", "io": "I/O", "cpu": "a CPU"}


class Strain(NamedTuple):
    kind: str
    target: Target
    reason: str
    figures: dict[str, float]


class StrainWatch:
    def __init__(self, subjects: Subjects) -> None:
        self._subjects = subjects
        self._sampler = subjects.targets.sampler
        self._workloads: list[Target] | None = None

    def find(self) -> Iterator[Strain]:
        """Of each kind, the worst first."""
        if (workloads := self._subjects.workloads()) is not self._workloads:
            self._choose(workloads)
        throttled, periods = self._increase(self._periods, THROTTLING_SECONDS)
        waited = self._increase(self._pressures, PRESSURE_SECONDS)
        yield from self._throttling(throttled, periods)
        yield from self._pressure(waited)

    def _choose(self, workloads: list[Target]) -> None:
        self._workloads = workloads
        wholes = [each for each in self._subjects.cgroups() if each.kind in (Kind.NODE, Kind.POD)]
        self._targets = [each for each in (*wholes, *workloads) if not each.ended_ns]
        self._periods = windows.select(_PERIODS, self._targets)
        self._pressures = windows.select(_PRESSURES, self._targets)

    def _increase(self, selection: Selection, seconds: int) -> Floats:
        """[metric, target]. A cgroup that is younger than the window counts from the first instant that it has."""
        instants = self._sampler.now() - _SIXTHS * seconds * SECOND // 6
        read_ns, values = self._sampler.read(selection, instants)
        earliest = functools.reduce(np.fmin, np.moveaxis(values[:, :, :-1], 2, 0))
        # Samples that are seconds apart can span much more than the window.
        spanned = np.where(read_ns[:, 0] > 0, read_ns[:, -1] - read_ns[:, 0], 0) / (seconds * SECOND)
        increase: Floats = (values[:, :, -1] - earliest) / np.where(spanned > 1.2, spanned, 1)
        return increase

    def _throttling(self, throttled: Floats, periods: Floats) -> Iterator[Strain]:
        rows = np.flatnonzero(throttled >= np.maximum(THROTTLED_PERIODS, THROTTLED_SHARE * periods)).tolist()
        # A pod's limit is the sum of its containers', so it is often reached along with theirs.
        parents = {self._targets[row].parent for row in rows}
        for row in sorted(rows, key=lambda row: -throttled[row]):
            if self._targets[row] not in parents:
                share = throttled[row] / periods[row]
                yield Strain(
                    "throttling",
                    self._targets[row],
                    f"Held at its CPU limit in {share:.0%} of {periods[row]:.0f} periods in {THROTTLING_SECONDS} s.",
                    {"throttled_periods": throttled[row], "periods": periods[row], "throttled_ratio": share},
                )

    def _pressure(self, waited: Floats) -> Iterator[Strain]:
        is_high = waited >= _THRESHOLDS
        if not is_high.any():
            return
        is_high[_CPU] &= ~self._is_from_throttling(waited[_CPU])
        for resource, seconds, high in zip(PRESSURE_SHARES, waited, is_high, strict=True):
            for row in sorted(np.flatnonzero(high).tolist(), key=seconds.__getitem__, reverse=True):
                target, share = self._targets[row], min(1, seconds[row] / PRESSURE_SECONDS)
                if target.kind is not Kind.POD:
                    yield Strain(
                        "pressure",
                        target,
                        f"Some of its tasks waited for {_WORDS[resource]} during {share:.0%} of {PRESSURE_SECONDS} s.",
                        {f"{resource}_waiting_ratio": share},
                    )

    def _is_from_throttling(self, waited: Floats) -> NDArray[np.bool_]:
        """Waiting out a limit is CPU pressure too, in the cgroup, below it and above it.

        Borrowers are throttled all day, so above one the pressure still counts if the others' waits add up to it.
        """
        throttled, _ = self._increase(self._periods, 2 * PRESSURE_SECONDS)  # Pressure is read later than throttling.
        held = {self._targets[row] for row in np.flatnonzero(throttled > 0)}
        above_held = {above for target in held for above in lineage(target)}
        is_held = np.array([not held.isdisjoint(lineage(target)) for target in self._targets])
        is_above = np.array([target in above_held for target in self._targets])
        is_workload = np.array([target.kind not in (Kind.NODE, Kind.POD) for target in self._targets])
        others_waited = np.nansum(waited[is_workload & ~is_held & ~is_above])
        explained: NDArray[np.bool_] = is_held | (is_above & (others_waited < _THRESHOLDS[_CPU]))
        return explained
