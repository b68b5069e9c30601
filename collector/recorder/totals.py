"""CPU time and OOM kills by name, summed over restarts and kept for a while after the last container has gone."""

from dataclasses import dataclass

import numpy as np

from collector.sampling.layout import SECOND
from collector.sampling.metrics import BY_NAME
from collector.sampling.native import Floats
from collector.sampling.targets import RINGS_OUTLIVE_NS, Target
from collector.series import windows
from collector.series.subjects import Name, Subjects, name_of

KEPT_NS = 600 * SECOND
MAX_ENDED_NAMES = 2000
MAX_ENDED_PATHS = 300  # Of those, with neither a pod nor a kill. Each is two series in every scrape.

_CPU = [BY_NAME["cpu_usage_seconds"]]


@dataclass(slots=True)
class _Total:
    serial: int
    in_use_ns: int
    cpu_seconds: float = np.nan
    kills: int = 0


class Totals:
    """Counts from the agent's start, so that a restart of the agent is an ordinary reset to zero.

    `names` and the arrays line up. `names` stays the same object until it changes.
    """

    def __init__(self, subjects: Subjects) -> None:
        self.names: list[Name] = []
        self.serials = np.empty(0, np.int64)  # Each new name gets a higher one.
        self.last_serial = 0
        self.cpu_seconds: Floats = np.empty(0)
        self.kills: Floats = np.empty(0)
        self._subjects = subjects
        self._sampler = subjects.targets.sampler
        self._totals: dict[Name, _Total] = {}
        self._members: list[Target] = []
        self._selection = windows.select(_CPU, [])
        self._rows = np.empty(0, np.intp)
        self._counted: Floats = np.empty(0)  # Each member's counter, as far as it is in its name's total.
        self._finished: set[Target] = set()
        self._expires_ns = 0
        self._updated_ns = 0

    def update(self) -> None:
        """Call it more often than an ended cgroup's rings are freed."""
        if self._subjects.workloads() is not self._members or self._sampler.now() >= self._expires_ns:
            self._rebuild()
        self._add_cpu(self._sampler.read_at(self._selection)[1][0])
        self._updated_ns = self._sampler.now()

    def add_kills(self, target: Target, count: int) -> None:
        self._total(name_of(target)).kills += count
        self._rebuild()

    def _add_cpu(self, counters: Floats) -> None:
        counters = np.fmax(counters, self._counted)
        increase = np.fmax(counters - self._counted, 0)  # 0 where either is absent.
        self.cpu_seconds += np.bincount(self._rows, increase, len(self.names))
        self._counted = counters

    def _total(self, name: Name) -> _Total:
        if name not in self._totals:
            self.last_serial += 1
            self._totals[name] = _Total(self.last_serial, 0)
        self._totals[name].in_use_ns = self._sampler.now()
        return self._totals[name]

    def _rebuild(self) -> None:
        now_ns = self._sampler.now()
        for name, cpu_seconds in zip(self.names, self.cpu_seconds.tolist(), strict=True):
            self._totals[name].cpu_seconds = cpu_seconds
        counted = dict(zip(self._members, self._counted.tolist(), strict=True))
        self._members = self._subjects.workloads()
        member_names = [name_of(member) for member in self._members]
        for total in map(self._total, member_names):
            total.cpu_seconds = total.cpu_seconds if total.cpu_seconds >= 0 else 0
        self._forget_ended(set(member_names), now_ns)

        self.names, totals = list(self._totals), self._totals.values()
        self.serials = np.array([total.serial for total in totals], np.int64)
        self.cpu_seconds = np.array([total.cpu_seconds for total in totals], float)
        self.kills = np.array([total.kills for total in totals], float)
        rows = {name: row for row, name in enumerate(self.names)}
        self._rows = np.array([rows[name] for name in member_names], np.intp)
        self._selection = windows.select(_CPU, self._members)
        self._counted = np.array(
            [counted[each] if each in counted else self._baseline(each) for each in self._members], float
        )
        self._add_cpu(np.array([self._final_counter(member) for member in self._members], float))
        self._finished = {member for member in self._members if member.ended_ns}

    def _baseline(self, target: Target) -> float:
        """An older cgroup that joins only now has just lost its children, whose time is counted already."""
        return 0 if self._subjects.is_new(target) and self._updated_ns - target.added_ns < RINGS_OUTLIVE_NS else np.nan

    def _final_counter(self, target: Target) -> float:
        if not target.ended_ns or target in self._finished:
            return np.nan
        return float(windows.last_present(self._sampler, windows.select(_CPU, [target]), target.ended_ns).item())

    def _forget_ended(self, in_use: set[Name], now_ns: int) -> None:
        ended = [(name, total) for name, total in self._totals.items() if name not in in_use]
        ended.sort(key=lambda item: (item[1].kills > 0, bool(item[0].pod), item[1].in_use_ns), reverse=True)
        room = min(MAX_ENDED_NAMES, MAX_ENDED_PATHS + sum(bool(name.pod or total.kills) for name, total in ended))
        self._expires_ns = 2**63
        for rank, (name, total) in enumerate(ended):
            if rank >= room or now_ns >= total.in_use_ns + KEPT_NS:
                del self._totals[name]
            else:
                self._expires_ns = min(self._expires_ns, total.in_use_ns + KEPT_NS)
