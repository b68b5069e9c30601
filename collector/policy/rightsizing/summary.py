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
from collector.policy.rightsizing.peaks import Peaks
from collector.policy.rightsizing.sampled import SampledHistogram, Sampling

MINUTE, HOUR, DAY = 60, 3600, 86400
DAYS = 15
MAX_STEP = HOUR
DEFAULT_SAMPLINGS = (Sampling("cpu"), Sampling("memory"))
CPU_BUCKETS = Buckets(0.1, 1.02, 617)  # To 1,000 cores.
CPU_HALF_LIVES = (30 * MINUTE, 6 * HOUR, 7 * DAY)

_QUOTA_PERIOD = 0.1  # The kubelet's default, in seconds.
_SATURATED = 0.9  # Of the limit.
_MAX_TIME = 2.0**35  # Past the year 3000, so probably not in seconds.
_MAX_VALUE = 2.0**60


class Hourly(IntEnum):
    """Figures of which the highest in each hour is kept."""

    MEMORY = 0
    CPU_MEAN = 1
    OOM_BASE = 2  # At a kill, the larger of the request and the working set.


@dataclass(frozen=True, slots=True)
class CpuBursts:
    """From the fast samples of the last 15 days, in millicores."""

    peak: int  # The highest that it ran at. A limit cuts this short.
    p95: int | None  # Of the busiest minute.
    unthrottled_limit: int  # The limit that would end throttling: the peak, or more if it was held back.
    throttled_share: float | None  # Of the quota periods in the worst minute.


class UsageSummary:
    """Takes cores and bytes, as the history has them, and gives millicores and bytes, as policies do.

    Its 15 days end at its newest row, so a workload that is scaled to zero keeps what was learned.
    """

    __slots__ = ("bursts", "cpu_histograms", "hourly", "minutes", "sampled")

    def __init__(self, samplings: Iterable[Sampling] = DEFAULT_SAMPLINGS) -> None:
        self.hourly = Peaks(len(Hourly), DAYS * 24, HOUR)
        self.bursts = Peaks(4, DAYS + 1, DAY)  # The fields of `CpuBursts`.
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
        rows = _Rows(times, columns or {}, now)
        if not len(times := rows.times):
            return
        self._advance(times[-1])
        cpu, memory = rows.checked(cpu_cores) * 1000, rows.checked(memory_bytes)
        base = np.where(rows["oom_kills"] > 0, np.fmax(rows["memory_request_bytes"], memory), np.nan)
        self.hourly.add(times, np.array([memory, cpu, base]))
        if columns:
            self.bursts.add(times, _bursts(rows))
        for resource, values in zip(RESOURCES, (cpu, memory), strict=True):
            known = np.flatnonzero(values == values)
            if not len(known):
                continue
            kept = known if len(known) < len(times) else slice(None)
            self._add_usage(resource, times[kept], values[kept], step, replica)
            if resource == "cpu":
                buckets = CPU_BUCKETS.of((_demand(rows, cpu, step) if columns else cpu)[kept])
                for histogram in self.cpu_histograms:
                    histogram.add(times[kept], buckets, step / MINUTE, times[known[-1]])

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
        start = self.hourly.first * HOUR
        return start + ((bits & -bits).bit_length() - 1) * MINUTE, start + bits.bit_length() * MINUTE

    def span_seconds(self, resource: Resource | None = None) -> int:
        start, end = self.window(resource) or (0, 0)
        return end - start

    def highest(self, figure: Hourly, since: float = 0) -> float | None:
        """Over the hours that end after `since`."""
        hours = self.hourly.values[figure, max(int(since // HOUR) - self.hourly.first, 0) :]
        value = float(np.fmax.reduce(hours, initial=np.nan))
        return None if math.isnan(value) else value

    def daily(self, figure: Hourly) -> NDArray[np.float32]:
        """The highest in each 24 hours, the latest first. NaN where there is none."""
        return np.asarray(np.fmax.reduce(self.hourly.values[figure].reshape(-1, 24), axis=1)[::-1])

    @property
    def memory_peak(self) -> int | None:
        peak = self.highest(Hourly.MEMORY)
        return None if peak is None else math.ceil(peak)

    @property
    def cpu_bursts(self) -> CpuBursts | None:
        """None without fast samples."""
        highest = np.fmax.reduce(self.bursts.values, axis=1).tolist()
        peak, p95, wanted, share = (None if math.isnan(value) else value for value in highest)
        if peak is None:
            return None
        return CpuBursts(whole(peak), None if p95 is None else whole(p95), whole(max(peak, wanted or 0)), share)

    def _minutes(self, resource: Resource | None) -> int:
        return self.minutes[resource] if resource else self.minutes["cpu"] | self.minutes["memory"]

    def _advance(self, time: float) -> None:
        if hours := self.hourly.advance(time):
            self.bursts.advance(time)
            self.minutes = {resource: bits >> hours * 60 for resource, bits in self.minutes.items()}

    def _add_usage(self, resource: Resource, times: Array, values: Array, step: float, replica: str) -> None:
        self.minutes[resource] |= _minute_bits(times, step, self.hourly.first * 60)
        for sampling, sampled in self.sampled.items():
            if sampling.resource == resource:
                sampled.add(times, values, step, replica)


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

    def __init__(self, times: ArrayLike, columns: Mapping[str, ArrayLike], now: float) -> None:
        given = np.asarray(times, dtype=np.float64)
        if given.ndim != 1:
            raise UserError("The times are not one list of numbers. Give a time in seconds for each row.")
        self._count, self._columns = len(given), columns
        self._read: dict[str, Array] = {}
        self._order: slice | NDArray[np.intp] = slice(None)
        latest = min(now, _MAX_TIME)
        if len(given) and not (given[0] >= 0 and given[-1] <= latest and (given[:-1] <= given[1:]).all()):
            usable = np.flatnonzero((given >= 0) & (given <= latest))
            self._order = usable[given[usable].argsort(kind="stable")]
        self.times = given[self._order]

    def __getitem__(self, name: str) -> Array:
        if name not in self._read:
            self._read[name] = self.checked(self._columns.get(name))
        return self._read[name]

    def checked(self, given: ArrayLike | None) -> Array:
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
    length = max(math.ceil(step / MINUTE - 0.05), 1)  # Up, or there would be holes, but not for a clock's jitter.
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


def _bursts(rows: _Rows) -> Array:
    limit, throttled = rows["cpu_limit_cores"], rows["cpu_throttled_periods"]
    # An interval that straddles two quota periods can show up to twice the limit, which is not a need for more.
    ceiling = np.fmin(limit, np.inf)
    peak, p95 = np.minimum(rows["cpu_peak_cores"], ceiling), np.minimum(rows["cpu_p95_cores"], ceiling)
    # Throttled time is summed over CPUs, so over the throttled periods it gives the cores that stood waiting.
    waiting = rows["cpu_throttled_seconds"] / np.where(throttled > 0, throttled * _QUOTA_PERIOD, np.nan)
    wanted = np.where(limit > 0, limit, peak) + waiting
    share = np.minimum(throttled / np.maximum(rows["cpu_periods"], 1), 1)
    return np.array([peak * 1000, p95 * 1000, wanted * 1000, share])


def _demand(rows: _Rows, cpu: Array, step: float) -> Array:
    """Throttled work is only put off, so the mean is true, unless it is at the limit. Then what waited counts too."""
    waited = np.minimum(rows["cpu_throttled_seconds"] * (1000 / step), cpu)
    return np.where((cpu >= rows["cpu_limit_cores"] * (1000 * _SATURATED)) & (waited > 0), cpu + waited, cpu)
