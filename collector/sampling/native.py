"""The C extension, typed. This is the only module that touches cffi."""

import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from enum import IntEnum
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from collector.sampling import layout
from collector.sampling._native import ffi, lib
from collector.sampling.files import File
from collector.sampling.metrics import COLUMNS, Cadence, Metric, Table
from collector.sampling.plan import Plan

Floats = NDArray[np.float64]
Times = NDArray[np.int64]

LANES = ("fast", "detail", "inventory", "slow")
FAILURES = ("missing", "unreadable", "garbled")
BUCKET_BOUNDS = tuple(lib.cgp_bucket_bounds_ns[i] / 1e9 for i in range(lib.CGP_BUCKETS - 1))


class SamplerFull(Exception):
    """There is no room or memory for another target."""


class NoticeKind(IntEnum):
    DEVICE_SEEN = lib.CGP_DEVICE_SEEN
    DEVICE_GONE = lib.CGP_DEVICE_GONE
    FIRST_FAILURE = lib.CGP_FIRST_FAILURE
    TURNED_SLOW = lib.CGP_TURNED_SLOW


class Notice(NamedTuple):
    kind: NoticeKind
    handle: int
    table: Table
    key: bytes
    file: File
    failure: str
    errno: int


class Histogram(NamedTuple):
    counts: list[int]  # Cumulative, one for each of BUCKET_BOUNDS and one for all.
    sum: float


class LaneStats(NamedTuple):
    late_sweeps: int
    reads: int
    reopens: int  # Reads whose descriptor could not be kept.
    duration: Histogram
    lateness: Histogram


class Stats(NamedTuple):
    lanes: dict[str, LaneStats]
    descriptors: int
    slow_tables: int
    unread_tables: int
    failures: dict[tuple[str, str], int]  # By file name and one of FAILURES; only those that happened.


class Summaries(NamedTuple):
    """An entry for each target. NaN where it has no samples in the window."""

    covered_seconds: Floats
    mean: Floats
    max: Floats
    quantiles: Floats  # [quantile, target]


class Selection:
    """Some metrics of one table, of some targets. Keep it to read them again."""

    def __init__(self, metrics: Sequence[Metric], handles: Sequence[int]) -> None:
        self.metrics = tuple(metrics)
        self.size = len(handles)
        self._arrays = ffi.new("uint8_t[]", [m.column for m in metrics]), ffi.new("uint64_t[]", list(handles))
        columns, rows = self._arrays
        self._c = ffi.new("struct cgp_selection *", [metrics[0].table, columns, len(metrics), rows, self.size])


class LabelSets:
    """The escaped labels of some targets, each with its closing brace."""

    def __init__(self, label_sets: Sequence[bytes]) -> None:
        self._text = b"".join(label_sets)
        self._ends = ffi.new("uint32_t[]", list(accumulate(map(len, label_sets))))

    def __iter__(self) -> Iterator[bytes]:
        return iter([self._text[start:end] for start, end in pairwise([0, *self._ends])])

    def render(self, head: bytes, values: Floats) -> memoryview:
        """A Prometheus line for each value that is not NaN. `head` runs up to the targets' own labels."""
        count = len(self._ends)
        if values.shape != (count,):
            raise ValueError(f"{values.shape} values for {count} label sets")
        out = np.empty(len(self._text) + count * (len(head) + lib.CGP_MAX_VALUE_TEXT), np.uint8)
        numbers = _view("double", np.ascontiguousarray(values, np.float64))
        return out.data[: lib.cgp_render(_view("char", out), head, len(head), self._text, self._ends, numbers, count)]


def _view(c_type: str, array: NDArray[Any]) -> Any:
    return ffi.from_buffer(f"{c_type}[]", array)


def _histogram(c: Any) -> Histogram:
    return Histogram(list(accumulate(c.counts)), c.sum_ns / 1e9)


def _dispose(c: Any, descriptors: Iterable[int]) -> None:
    if lib.cgp_stop(c, 500_000_000):  # A thread that is stuck in a read still needs all of it.
        lib.cgp_destroy(c)
        for descriptor in descriptors:
            os.close(descriptor)


def trim_heap() -> None:
    lib.cgp_trim_heap()


class Sampler:
    """Change it from one thread only. `read` and the other readers are safe on any, except during `shrink`."""

    def __init__(
        self, plan: Plan, interval: float, detail_interval: float, descriptor_budget: int, *, skip: bool
    ) -> None:
        self.plan = plan
        self.descriptor_budget = descriptor_budget
        self.intervals_ns = {
            Cadence.FAST: round(interval * 1e9),
            Cadence.DETAIL: round(detail_interval * 1e9),
            Cadence.INVENTORY: max(layout.INVENTORY_INTERVAL_NS, round(detail_interval * 1e9)),
        }
        self.on_work: Callable[[], object] = lambda: None  # Should see to it that `flush` is called soon.
        self._folders = layout.folders(plan)
        self._files = [[file for _, file in layout.sources(files)] for files in (plan.ordinary, plan.root)]
        self.started_ns = 0
        self._unreleased: list[int] = []
        self._notices = ffi.new("struct cgp_notice[]", 64)
        dir_fds = [os.open(folder, os.O_PATH | os.O_DIRECTORY) for folder in self._folders]
        self.event_fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        config = layout.configure(plan, self.intervals_ns) | {
            "skip": skip,
            "descriptor_budget": descriptor_budget,
            "dir_fds": dir_fds,
            "proc_fd": dir_fds[-1],
            "event_fd": self.event_fd,
        }
        self._c = lib.cgp_create(ffi.new("struct cgp_config *", config))
        if not self._c:
            raise MemoryError
        weakref.finalize(self, _dispose, self._c, [*dir_fds, self.event_fd]).atexit = False

    def start(self) -> None:
        self.started_ns = self.now()
        if error := lib.cgp_start(self._c):
            raise OSError(error, f"Cannot start the sampling threads: {os.strerror(error)}")

    def stop(self) -> None:
        """Ends the threads. The rings stay readable for as long as this object lives."""
        lib.cgp_stop(self._c, 500_000_000)

    def step(self, now_ns: int) -> None:
        """In place of `start`: sets the sampler's clock, and does on this thread what is due."""
        lib.cgp_step(self._c, now_ns)

    def now(self) -> int:
        return int(lib.cgp_now(self._c))

    def flush(self) -> None:
        lib.cgp_flush(self._c)

    def set_descriptor_budget(self, budget: int) -> None:
        self.descriptor_budget = budget
        lib.cgp_set_descriptor_budget(self._c, budget)

    def add_cgroup(self, path: bytes, inodes: Mapping[Path, int], parent: int) -> int:
        # The last two dirs are /proc. Only the root reads the node's files there, and its network is pid 1's.
        by_dir = [*(inodes.get(folder, 0) for folder in self._folders[:-2]), *[int(not path)] * 2]
        return self._added(lib.cgp_add_cgroup(self._c, path, ffi.new(f"uint64_t[{lib.CGP_MAX_DIRS}]", by_dir), parent))

    def add_device(self, owner: int, table: Table, key: bytes) -> int:
        return self._added(lib.cgp_add_device(self._c, owner, table, key))

    def add_pushed(self) -> int:
        return self._added(lib.cgp_add_pushed(self._c))

    def _added(self, handle: int) -> int:
        if not handle:
            raise SamplerFull
        self.on_work()
        return handle

    def set_inode(self, handle: int, folder: Path, inode: int) -> None:
        """The cgroup has appeared in another hierarchy, or with 0, has left it."""
        lib.cgp_set_inode(self._c, handle, self._folders.index(folder), inode)
        self.on_work()

    def watch_network(self, handle: int, pid: int) -> None:
        lib.cgp_set_inode(self._c, handle, len(self._folders) - 1, pid)
        self.on_work()

    def refresh(self, handle: int, table: Table) -> None:
        """Has a table's files closed, and read again at once. Those of the fast table wait for its sweep."""
        lib.cgp_refresh(self._c, handle, table)
        self.on_work()

    def push(self, handle: int, table: Table, read_ns: int, values: Mapping[str, float]) -> None:
        lib.cgp_push(self._c, handle, table, read_ns, [values.get(metric.name, np.nan) for metric in COLUMNS[table]])

    def remove(self, handle: int) -> None:
        lib.cgp_remove(self._c, handle)
        self.on_work()

    def release(self, handle: int) -> None:
        """Frees a removed target's rings: now, or at a later call if a lane is still reading it."""
        self._unreleased = [held for held in (*self._unreleased, handle) if not lib.cgp_release(self._c, held)]

    def shrink(self) -> None:
        """Gives back the memory of released targets."""
        self.release(0)
        lib.cgp_shrink(self._c)

    def notices(self) -> Iterator[Notice]:
        while count := lib.cgp_take_notices(self._c, self._notices, len(self._notices)):
            for c in self._notices[0:count]:
                file = self._files[c.is_root][c.file]
                kind, table, key = NoticeKind(c.kind), Table(c.table), ffi.string(c.key)
                yield Notice(kind, c.handle, table, key, file, FAILURES[c.failure], c.error)

    def notify_at(self, sequence: int) -> None:
        """Makes `event_fd` readable once this sweep is complete. Replaces the earlier request."""
        lib.cgp_notify_at(self._c, sequence)

    def stats(self) -> Stats:
        c = ffi.new("struct cgp_stats *")
        lib.cgp_get_stats(self._c, c)
        lanes = {
            name: LaneStats(x.late_sweeps, x.reads, x.reopens, _histogram(x.duration), _histogram(x.lateness))
            for name, x in zip(LANES, c.lanes, strict=True)
        }
        counts = np.frombuffer(ffi.buffer(c.failures), np.uint64).reshape(2, -1, len(FAILURES))
        failures: dict[tuple[str, str], int] = {}
        for is_root, file, failure in zip(*counts.nonzero(), strict=True):
            key = self._files[is_root][file].name, FAILURES[failure]
            failures[key] = failures.get(key, 0) + int(counts[is_root, file, failure])
        return Stats(lanes, c.descriptors, c.slow_tables, c.unread_tables, failures)

    def sequence(self) -> int:
        """The number of the newest fast sweep."""
        return int(lib.cgp_sequence(self._c))

    def sweep_ends(self, sequences: range) -> Times:
        """When those sweeps ended; 0 for any that has left the rings or is yet to come."""
        ends = np.empty(len(sequences), np.int64)
        lib.cgp_sweep_ends(self._c, sequences.start, sequences.step, len(ends), _view("int64_t", ends))
        return ends

    def read(self, selection: Selection, instants_ns: Times) -> tuple[Times, Floats]:
        """What was known at each ascending instant: read times [target, instant], values [metric, target, instant]."""
        read_ns = np.empty((selection.size, len(instants_ns)), np.int64)
        values = np.empty((len(selection.metrics), *read_ns.shape))
        instants = _view("int64_t", np.ascontiguousarray(instants_ns, np.int64))
        lib.cgp_read(self._c, selection._c, instants, len(instants), _view("int64_t", read_ns), _view("double", values))
        return read_ns, values

    def read_at(self, selection: Selection, instant_ns: int = 2**63 - 1) -> tuple[Times, Floats]:
        """What was known at one instant, by default the newest: read times [target], values [metric, target]."""
        read_ns, values = np.empty(selection.size, np.int64), np.empty((len(selection.metrics), selection.size))
        lib.cgp_read(self._c, selection._c, [instant_ns], 1, _view("int64_t", read_ns), _view("double", values))
        return read_ns, values

    def read_sweep(self, selection: Selection, sequence: int) -> Iterator[tuple[int, float]]:
        """Each target's read time and first metric as of that sweep's end. Without numpy, for the fast cadence."""
        end, read_ns = ffi.new("int64_t[1]"), ffi.new("int64_t[]", selection.size)
        values = ffi.new("double[]", len(selection.metrics) * selection.size)
        lib.cgp_sweep_ends(self._c, sequence, 1, 1, end)
        lib.cgp_read(self._c, selection._c, end, 1, read_ns, values)
        return zip(read_ns, values, strict=False)

    def summarize(
        self, selection: Selection, from_ns: int, to_ns: int, quantiles: Sequence[float], *, as_rate: bool
    ) -> Summaries:
        """Statistics of the selection's first metric, weighted by time."""
        out = np.empty((selection.size, lib.CGP_FIRST_QUANTILE + len(quantiles)))
        wanted, count = list(quantiles), len(quantiles)
        if lib.cgp_summarize(self._c, selection._c, as_rate, from_ns, to_ns, wanted, count, _view("double", out)):
            raise MemoryError
        covered, mean, highest = out.T[: lib.CGP_FIRST_QUANTILE]
        return Summaries(covered, mean, highest, out.T[lib.CGP_FIRST_QUANTILE :])

    def longest_streaks(self, selection: Selection, from_ns: int, to_ns: int) -> Floats:
        """The selection's two counters are hits and trials. Gives the most trials in a row that were all hits."""
        if len(selection.metrics) != 2:
            raise ValueError(f"{len(selection.metrics)} metrics for hits and trials")
        out = np.empty(selection.size)
        lib.cgp_longest_streaks(self._c, selection._c, from_ns, to_ns, _view("double", out))
        return out
