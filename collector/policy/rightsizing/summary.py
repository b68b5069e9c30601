"""All that estimators know of one container of a workload, pooled over its replicas, in a fixed amount of memory."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import ArrayLike, NDArray

from collector.errors import UserError
from collector.policy.resources import RESOURCES, Resource
from collector.policy.rightsizing.histogram import Array, Buckets, Histogram
from collector.policy.rightsizing.sampled import SampledHistogram, Sampling

MINUTE, HOUR, DAY = 60, 3600, 86400
HOURS = 15 * 24
MAX_STEP = HOUR
DEFAULT_SAMPLINGS = (Sampling("cpu"), Sampling("memory"))
CPU_BUCKETS = Buckets(0.1, 1.04, 330)  # To 1,000 cores.
CPU_HALF_LIVES = (2 * HOUR, DAY, 7 * DAY)

_QUOTA_PERIOD = 0.1  # The kubelet's default, in seconds.
_MAX_TIME = 2.0**35  # Past the year 3000, so probably not in seconds.
_MAX_VALUE = 2.0**60


class Hourly(IntEnum):
    """Figures of which the highest in each hour is kept."""

    MEMORY = 0
    CPU_MEAN = 1
    CPU_P95 = 2
    CPU_PEAK = 3
    CPU_WANTED = 4  # What a throttled container would have used.
    THROTTLED_SHARE = 5
    OOM_BASE = 6  # At a kill, the larger of the request and the working set.


@dataclass(frozen=True, slots=True)
class CpuBursts:
    """From the fast samples of the last 15 days, in millicores."""

    peak: int  # The highest that it ran at. A limit cuts this short.
    p95: int | None  # Of the busiest minute.
    unthrottled_limit: int  # The limit that would end throttling: the peak, or more if it was held back.
    throttled_share: float | None  # Of the quota periods in the worst minute.

    @property
    def was_throttled(self) -> bool:
        """If so, `unthrottled_limit` is inferred, where otherwise it is measured."""
        return bool(self.throttled_share)


class UsageSummary:
    """Takes cores and bytes, as the history has them, and gives millicores and bytes, as policies do.

    Its 15 days end at its newest row, so a workload that is scaled to zero keeps what was learned.
    """

    __slots__ = ("cpu_histograms", "hourly", "last_hour", "minutes", "sampled")

    def __init__(self, samplings: Iterable[Sampling] = DEFAULT_SAMPLINGS) -> None:
        self.last_hour = 0
        self.hourly = np.full((len(Hourly), HOURS), np.nan, np.float32)  # Oldest first, up to `last_hour`.
        self.minutes: dict[Resource, int] = dict.fromkeys(RESOURCES, 0)  # A bit for each covered minute of `hourly`.
        self.cpu_histograms = tuple(Histogram(CPU_BUCKETS, half_life) for half_life in CPU_HALF_LIVES)
        self.sampled = {sampling: SampledHistogram(sampling) for sampling in samplings}

    def keep(self, samplings: Iterable[Sampling]) -> None:
        """From now on keeps these of VPA's histograms, and the default ones. One that is new starts empty."""
        self.sampled = {s: self.sampled.get(s) or SampledHistogram(s) for s in (*DEFAULT_SAMPLINGS, *samplings)}

    def add(
        self,
        times: ArrayLike,
        cpu_cores: ArrayLike | None = None,
        memory_bytes: ArrayLike | None = None,
        *,
        step: float = MINUTE,
        columns: Mapping[str, ArrayLike] | None = None,
        replica: str = "",
        now: float = _MAX_TIME,
    ) -> None:
        """Adds rows, each the mean CPU and the peak working set of one replica for `step` seconds from its time.

        `columns` are the history's others, by their names there. NaN is a gap. A row that is added twice weighs twice.
        Rows after `now` are dropped, since one from a wrong clock would age all the others. `replica` matters only to
        a sampling that is longer than `step`, which also needs each replica's batches in order.
        """
        if not 0 < step <= MAX_STEP:
            raise UserError(f"Cannot size from rows that are {step:g} s apart. Give a row at least every hour.")
        rows = _Rows(times, now)
        if not len(rows.times):
            return
        self._advance(int(rows.times[-1] // HOUR))
        cpu, memory = rows.column(cpu_cores) * 1000, rows.column(memory_bytes)
        for resource, values in zip(RESOURCES, (cpu, memory), strict=True):
            known = values == values
            if known.all():
                self._add_usage(resource, rows.times, values, step, replica)
            elif known.any():
                self._add_usage(resource, rows.times[known], values[known], step, replica)
        figures = {Hourly.MEMORY: memory, Hourly.CPU_MEAN: cpu}
        if columns:
            figures |= _fast_figures(rows, columns, memory)
        self._raise_hours(rows.times, figures)

    def add_oom_kill(self, time: float, request_bytes: float | None, peak_bytes: float | None = None) -> None:
        """For a kill that is known from elsewhere, such as a pod's status. Adding it again changes nothing."""
        if base := max(request_bytes or 0, peak_bytes or 0):
            self.add([time], columns={"oom_kills": [1], "memory_request_bytes": [base]})

    def covered_seconds(self, resource: Resource | None = None) -> int:
        """The time in which some replica has a row: for the resource, or else for either."""
        return self._minutes(resource).bit_count() * MINUTE

    def window(self, resource: Resource | None = None) -> tuple[int, int] | None:
        """The start of the first covered minute and the end of the last."""
        if not (bits := self._minutes(resource)):
            return None
        start = self._first_hour * HOUR
        return start + ((bits & -bits).bit_length() - 1) * MINUTE, start + bits.bit_length() * MINUTE

    def span_seconds(self, resource: Resource | None = None) -> int:
        start, end = self.window(resource) or (0, 0)
        return end - start

    def highest(self, figure: Hourly, since: float = 0) -> float | None:
        """Over the hours that end after `since`."""
        hours = self.hourly[figure, max(int(since // HOUR) - self._first_hour, 0) :]
        value = float(np.fmax.reduce(hours, initial=np.nan))
        return None if math.isnan(value) else value

    def daily(self, figure: Hourly) -> NDArray[np.float32]:
        """The highest in each 24 hours, the latest first. NaN where there is none."""
        return np.asarray(np.fmax.reduce(self.hourly[figure].reshape(-1, 24), axis=1)[::-1])

    @property
    def memory_peak(self) -> int | None:
        peak = self.highest(Hourly.MEMORY)
        return None if peak is None else math.ceil(peak)

    @property
    def cpu_bursts(self) -> CpuBursts | None:
        """None without fast samples."""
        highest = np.fmax.reduce(self.hourly[Hourly.CPU_P95 : Hourly.THROTTLED_SHARE + 1], axis=1).tolist()
        p95, peak, wanted, share = (None if math.isnan(value) else value for value in highest)
        if peak is None:
            return None
        return CpuBursts(whole(peak), None if p95 is None else whole(p95), whole(max(peak, wanted or 0)), share)

    @property
    def _first_hour(self) -> int:
        return self.last_hour - HOURS + 1

    def _minutes(self, resource: Resource | None) -> int:
        return self.minutes[resource] if resource else self.minutes["cpu"] | self.minutes["memory"]

    def _advance(self, hour: int) -> None:
        if hour > self.last_hour:
            passed = min(hour - self.last_hour, HOURS)
            self.hourly[:, :-passed] = self.hourly[:, passed:]
            self.hourly[:, -passed:] = np.nan
            self.minutes = {name: bits >> (hour - self.last_hour) * 60 for name, bits in self.minutes.items()}
            self.last_hour = hour

    def _add_usage(self, resource: Resource, times: Array, values: Array, step: float, replica: str) -> None:
        self.minutes[resource] |= _minute_bits(times, step, self._first_hour * 60)
        if resource == "cpu":
            buckets = CPU_BUCKETS.of(values)
            for histogram in self.cpu_histograms:
                histogram.add(times, buckets, step / MINUTE, times[-1])
        for sampling, sampled in self.sampled.items():
            if sampling.resource == resource:
                sampled.add(times, values, step, replica)

    def _raise_hours(self, times: Array, figures: dict[Hourly, Array]) -> None:
        first, last = (int(time // HOUR) - self._first_hour for time in (times[0], times[-1]))
        hours = np.arange(max(first, 0), last + 1)
        if not len(hours):
            return
        starts = times.searchsorted((hours + self._first_hour) * HOUR)
        has_rows = np.diff(starts, append=len(times)) > 0
        cells = np.array(list(figures))[:, None], hours[has_rows]
        peaks = np.fmax.reduceat(np.array(list(figures.values())), starts[has_rows], axis=1)
        self.hourly[cells] = np.fmax(self.hourly[cells], peaks)


def step_of(times: ArrayLike) -> float:
    """The usual distance between rows, as `add` wants it. A row stands for an hour at most, and a lone one a minute."""
    distances = np.diff(np.sort(np.asarray(times, dtype=np.float64)))
    distances = distances[distances > 0]
    return min(float(np.median(distances)), MAX_STEP) if len(distances) else MINUTE


def whole(amount: float, unit: int = 1) -> int:
    """Rounds up to a multiple of the unit, but not for the error of a 32-bit float."""
    return math.ceil(amount / unit * (1 - 2**-23)) * unit


class _Rows:
    """Puts columns in order of time, without the rows whose time is no use."""

    def __init__(self, times: ArrayLike, now: float) -> None:
        given = np.asarray(times, dtype=np.float64)
        if given.ndim != 1:
            raise UserError("The times are not one list of numbers. Give a time in seconds for each row.")
        self._count = len(given)
        self._order: slice | NDArray[np.intp] = slice(None)
        latest = min(now, _MAX_TIME)
        if len(given) and not (given[0] >= 0 and given[-1] <= latest and (given[:-1] <= given[1:]).all()):
            usable = np.flatnonzero((given >= 0) & (given <= latest))
            self._order = usable[given[usable].argsort(kind="stable")]
        self.times = given[self._order]

    def column(self, given: ArrayLike | None) -> Array:
        """With NaN for whatever is negative or infinite."""
        if given is None:
            return np.full(len(self.times), np.nan)
        values = np.asarray(given, dtype=np.float64)
        if values.shape != (self._count,):
            raise UserError(f"There are {self._count} times and {values.size} values. Give NaN for a missing value.")
        values = values[self._order]
        return np.where((values >= 0) & (values < _MAX_VALUE), values, np.nan)


def _minute_bits(times: Array, step: float, first_minute: int) -> int:
    """Bit 0 is `first_minute`."""
    length = max(round(step / MINUTE), 1)
    minutes = (times[times.searchsorted((first_minute - length) * MINUTE) :] / MINUTE).astype(np.intp)
    if not len(minutes):
        return 0
    starts = np.zeros(minutes[-1] - minutes[0] + 1, np.bool_)
    starts[minutes - minutes[0]] = True
    bits = int.from_bytes(np.packbits(starts, bitorder="little").tobytes(), "little")
    for _ in range(length - 1):
        bits |= bits << 1
    shift = int(minutes[0]) - first_minute
    return bits << shift if shift >= 0 else bits >> -shift


def _fast_figures(rows: _Rows, columns: Mapping[str, ArrayLike], memory: Array) -> dict[Hourly, Array]:
    def column(name: str) -> Array:
        return rows.column(columns.get(name))

    limit, throttled = column("cpu_limit_cores"), column("cpu_throttled_periods")
    # An interval that straddles two quota periods can show up to twice the limit, which is not a need for more.
    p95, peak = (np.minimum(column(f"cpu_{name}_cores"), np.fmin(limit, np.inf)) for name in ("p95", "peak"))
    # Throttled time is summed over CPUs, so over the throttled periods it gives the cores that stood waiting.
    waiting = column("cpu_throttled_seconds") / np.where(throttled > 0, throttled * _QUOTA_PERIOD, np.nan)
    base = np.fmax(column("memory_request_bytes"), memory)
    return {
        Hourly.CPU_P95: p95 * 1000,
        Hourly.CPU_PEAK: peak * 1000,
        Hourly.CPU_WANTED: (np.where(limit > 0, limit, peak) + waiting) * 1000,
        Hourly.THROTTLED_SHARE: np.minimum(throttled / np.maximum(column("cpu_periods"), 1), 1),
        Hourly.OOM_BASE: np.where(column("oom_kills") > 0, base, np.nan),
    }
