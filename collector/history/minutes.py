"""Cuts the rings into the wall clock's minutes.

It moves along the monotonic clock, so whatever the wall clock does, each sample goes into exactly one minute.
"""

import numpy as np

from collector.history.measure import Stretch, online_row
from collector.history.roster import Roster
from collector.history.rows import INDEX, MINUTE, Key, Minute, Subject, make_rows
from collector.policy.resources import UNSTATED
from collector.recorder.oom import Kill
from collector.sampling.layout import SECOND
from collector.sampling.native import Floats
from collector.sampling.targets import Kind, Target
from collector.series import windows
from collector.series.online import Spans, online_cpu, online_memory
from collector.series.subjects import Subjects

MINUTE_NS = MINUTE * SECOND
_JUMP_NS = SECOND // 2  # Less is the noise of reading two clocks.
_LONGEST_BRIDGE_NS = 2 * MINUTE_NS  # A mean over a longer pause says little about each of its minutes.


class Minutes:
    def __init__(self, subjects: Subjects, roster: Roster, now_ns: int, offset_ns: int) -> None:
        """`offset_ns` is the wall clock less the monotonic."""
        self._cgroups = subjects
        self._targets = subjects.targets
        self._sampler = subjects.targets.sampler
        self._roster = roster
        self._kills: list[tuple[int, Subject, Floats]] = []  # With when each happened.
        self._offset_ns = offset_ns
        self._begin(now_ns)

    @property
    def end_ns(self) -> int:
        """Of the open minute."""
        return self._from_ns + MINUTE_NS - (self._from_ns + self._offset_ns) % MINUTE_NS

    def count_kill(self, kill: Kill) -> None:
        """One that is found only after its minute was closed goes into the next."""
        if kill.target.kind is Kind.CONTAINER:
            row = self._with_requests(make_rows(1, covered_seconds=0, oom_kills=kill.times), [kill.target])
            self._kills.append((kill.at_ns, self._roster.subject(kill.target), row))

    def advance(self, to_ns: int, offset_ns: int) -> list[Minute]:
        """The minutes that are over. Of the open one, it takes what would leave the rings with an ended cgroup."""
        if abs(offset_ns - self._offset_ns) > _JUMP_NS:
            self._offset_ns = offset_ns
        minutes = []
        oldest_ns = self._sampler.now() - _LONGEST_BRIDGE_NS
        while self.end_ns <= to_ns:
            if self._from_ns < oldest_ns and (next_ns := min(self._next_sweep_ns(), oldest_ns)) >= self.end_ns:
                self._begin(next_ns)  # The process was stopped or starved. The rings count sweeps, not seconds.
            else:
                minutes += self.close(self.end_ns)
        if any(each.ended_ns for each in self._containers(to_ns)):
            self._take(to_ns, is_end=False)
        return minutes

    def close(self, to_ns: int) -> list[Minute]:
        """Ends the open minute there. Nothing, if nothing was measured in it."""
        end_ns = max(to_ns, self._taken_ns)
        try:
            self._take(end_ns, is_end=True)
            return self._sum_up(to_ns)
        finally:  # A minute that fails is lost. Tried again, it would count some of its rows twice.
            self._begin(end_ns)
            self._roster.next_minute()

    def _next_sweep_ns(self) -> int:
        """The first that the rings hold since the open minute began, or its start if rows have been taken."""
        if self._taken_ns > self._from_ns:
            return self._from_ns
        return int(windows.instants(self._sampler, self._from_ns, 2**63 - 1).min(initial=2**63 - 1))

    def _sum_up(self, to_ns: int) -> list[Minute]:
        if self._online_cpu:
            self._subjects.append(Subject(Key("online")))
            self._rows.append(online_row(self._online_cpu, self._online_memory))
        for at_ns, subject, row in self._kills:
            if at_ns <= to_ns:
                self._subjects.append(subject)
                self._rows.append(row)
        self._kills = [kill for kill in self._kills if kill[0] > to_ns]
        rows = np.hstack(self._rows)
        is_measured = ~np.isnan(rows[[INDEX["cpu_mean_cores"], INDEX["memory_peak_bytes"]]]).all(axis=0)
        is_measured |= rows[INDEX["oom_kills"]] > 0
        subjects = [subject for subject, counts in zip(self._subjects, is_measured.tolist(), strict=True) if counts]
        middle_ns = (self._from_ns + self._taken_ns) // 2  # After a jump, its start may lie just in the minute before.
        minute = Minute((middle_ns + self._offset_ns) // MINUTE_NS * MINUTE, subjects, rows[:, is_measured])
        return [minute] if subjects else []

    def _begin(self, from_ns: int) -> None:
        self._from_ns = self._taken_ns = from_ns
        self._subjects: list[Subject] = []
        self._rows: list[Floats] = []
        self._online_cpu: list[Spans] = []
        self._online_memory: list[Floats] = []

    def _containers(self, to_ns: int) -> list[Target]:
        """Those whose rows are still to be taken."""
        since = self._targets.since(self._taken_ns)
        return [each for each in since if each.kind is Kind.CONTAINER and each.added_ns <= to_ns]

    def _take(self, to_ns: int, *, is_end: bool) -> None:
        if to_ns <= self._taken_ns and not is_end:
            return
        containers, node = self._containers(to_ns), self._targets.cgroups.get("/")
        if is_end:
            targets = [node, *containers] if node else containers
        else:
            targets = [each for each in containers if each.ended_ns and each.ended_ns <= to_ns]
        targets.sort(key=lambda each: each.id)
        rows = self._with_requests(Stretch(self._cgroups, targets, self._from_ns, to_ns).rows(), targets)
        subjects = [self._roster.subject(each) for each in targets]
        if node and self._roster.knows_borrowers:
            self._take_online(node, containers, to_ns)
        self._subjects += subjects
        self._rows.append(rows)
        self._taken_ns = to_ns

    def _with_requests(self, rows: Floats, targets: list[Target]) -> Floats:
        requests = [each.requests if each else UNSTATED for each in map(self._roster.container, targets)]
        rows[INDEX["cpu_request_cores"]] = np.array([each.cpu for each in requests], float) / 1000
        rows[INDEX["memory_request_bytes"]] = np.array([each.memory for each in requests], float)
        return rows

    def _take_online(self, node: Target, containers: list[Target], to_ns: int) -> None:
        roster, window = self._roster, (self._taken_ns, to_ns)
        pinned = {each: cpus for each in containers if (cpus := roster.exclusive_cpus(each))}
        of_cpu, of_memory = ([each for each in containers if roster.borrows(each, r)] for r in ("cpu", "memory"))
        memory = online_memory(self._sampler, node, of_memory, *window)
        self._online_cpu.append(online_cpu(self._sampler, node, of_cpu, pinned, *window))
        self._online_memory.append(memory)
