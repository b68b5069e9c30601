"""Finds each OOM kill once, from three witnesses of which any may miss it.

A cgroup's own counter is exact, but goes with the cgroup, often before it is read. The runtime says why a container
exited. And the counters above it (each ancestor's on v2, the node's on v1) last, but do not say whose kill it was.
"""

import asyncio
import math
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from collector.sampling.layout import SECOND
from collector.sampling.metrics import BY_NAME, Cadence
from collector.sampling.native import Floats, Selection
from collector.sampling.targets import MAX_ENDED_RINGS, RINGS_OUTLIVE_NS, Exit, Kind, Target
from collector.series import windows
from collector.series.subjects import Subjects, enclosing, lineage

ASK_RUNTIME_FOR_NS = 20 * SECOND

_COUNTERS = [BY_NAME[name] for name in ("oom_kills", "oom_kills_subtree", "oom_kills_together")]
_NODE_COUNTER = [BY_NAME["node_oom_kills"]]
_SLACK_NS = SECOND // 4  # For a sweep to finish, and for discovery to notice a removal.
_KILLED_BY_SIGNAL = 128 + 9

AskExit = Callable[[Target], Awaitable[Exit | None]]  # None: ask again later.
Evidence = Literal["counter", "runtime", "coincidence", "ancestor"]


class Kill(NamedTuple):
    target: Target
    at_ns: int
    times: int
    evidence: Evidence


@dataclass(slots=True)
class _Ledger:
    """Of one cgroup. NaN until its counter has been read."""

    own: float
    below: float  # Its subtree's counter.
    explained: float  # How much of `below` has been traced to a cgroup, or was there at the start.
    kills_together: bool = False
    is_final: bool = False
    last_kill_ns: int = 0
    doubt: tuple[int, float] | None = None  # Since when `below` and `explained` differ, and `below` then.
    agreed_ns: int = 0  # While they differ: the last look at which they did not.
    lags_until_ns: int = 0  # Before this, `below` may lack a kill that a cgroup's own counter has shown.


@dataclass(eq=False, slots=True)
class _Death:
    target: Target
    at_ns: int
    ledger: _Ledger
    exit: Exit | None
    is_counted: bool = False
    explains_a_rise: bool = False  # Of a counter above it, which it can do only once.

    @property
    def says_oom(self) -> bool:
        return bool(self.exit and self.exit.is_oom)


class OomWatch:
    def __init__(self, subjects: Subjects, ask_exit: AskExit | None) -> None:
        self._subjects = subjects
        self._sampler = subjects.targets.sampler
        self._ask_exit = ask_exit
        self._detail_ns = self._sampler.intervals_ns[Cadence.DETAIL]
        self._reach_ns = self._detail_ns + _SLACK_NS  # How far apart two witnesses may see one kill.
        self._cgroups: list[Target] = []
        self._selections: tuple[Selection, Selection] | None = None
        self._last_read = b""
        self._root_counts_itself = False
        self._last_look_ns = 0
        self._ledgers: dict[Target, _Ledger] = {}
        self._doubted: set[Target] = set()
        self._unnamed: list[tuple[Kill, int]] = []  # With when each was found.
        # Apart, so that a storm of other cgroups does not hide a container's kill.
        self._container_deaths: deque[_Death] = deque(maxlen=MAX_ENDED_RINGS)
        self._other_deaths: deque[_Death] = deque(maxlen=MAX_ENDED_RINGS)
        subjects.targets.on_removed.append(self._died)

    @property
    def has_open_questions(self) -> bool:
        return bool(self._doubted or self._unnamed) or any(death.exit is None for death in self._container_deaths)

    async def new_kills(self) -> list[Kill]:
        if unanswered := [death for death in self._container_deaths if death.exit is None]:
            await asyncio.gather(*map(self._ask, unanswered))
        now_ns = self._sampler.now()
        kills = [*self._from_own_counters(now_ns), *self._from_runtime(), *self._from_ancestors(now_ns)]
        oldest_ns = now_ns - RINGS_OUTLIVE_NS - 3 * self._detail_ns
        for deaths in (self._container_deaths, self._other_deaths):
            while deaths and deaths[0].at_ns < oldest_ns and not deaths[0].target.handle:
                deaths.popleft()
        self._last_look_ns = now_ns
        return self._once_named(kills, now_ns)

    def _once_named(self, kills: list[Kill], now_ns: int) -> list[Kill]:
        """Holds back a kill that was found before the runtime named its pod, or it would count under a bare path."""
        found, self._unnamed, ready = [*self._unnamed, *((kill, now_ns) for kill in kills)], [], []
        for kill, found_ns in found:
            names = kill.target.identity
            if self._ask_exit and names.pod_uid and not names.pod and now_ns - found_ns < ASK_RUNTIME_FOR_NS:
                self._unnamed.append((kill, found_ns))
            else:
                ready.append(kill)
        return ready

    async def _ask(self, death: _Death) -> None:
        assert self._ask_exit
        is_last_try = self._sampler.now() - death.at_ns > ASK_RUNTIME_FOR_NS
        death.exit = await self._ask_exit(death.target) or (Exit(None) if is_last_try else None)

    def _died(self, target: Target) -> None:
        assert target.ended_ns
        has_runtime = self._ask_exit and target.kind is Kind.CONTAINER and target.identity.pod_uid
        deaths = self._container_deaths if target.kind is Kind.CONTAINER else self._other_deaths
        deaths.append(_Death(target, target.ended_ns, self._ledger(target), None if has_runtime else Exit(None)))

    def _ledger(self, target: Target) -> _Ledger:
        if target not in self._ledgers:
            start = 0 if self._subjects.is_new(target) else math.nan
            self._ledgers[target] = _Ledger(start, math.nan, start)
        return self._ledgers[target]

    def _read_if_changed(self) -> Floats | None:
        if (cgroups := self._subjects.cgroups()) is not self._cgroups or not self._selections:
            self._cgroups, self._last_read = cgroups, b""
            self._selections = windows.select(_COUNTERS, cgroups), windows.select(_NODE_COUNTER, cgroups[:1])
            self._ledgers = {target: ledger for target, ledger in self._ledgers.items() if target.handle}
            self._doubted &= self._ledgers.keys()
        values, of_node = (self._sampler.read_at(selection)[1] for selection in self._selections)
        # The real root has no such counter, nor has any on v1. A sidecar's root on v2 has, and sees only its own kills.
        self._root_counts_itself |= not np.isnan(values[1, :1]).all()
        if not self._root_counts_itself:
            values[1, :1] = of_node[0]
        earlier, self._last_read = self._last_read, values.tobytes()
        return None if self._last_read == earlier else values

    def _from_own_counters(self, now_ns: int) -> list[Kill]:
        if (values := self._read_if_changed()) is None:
            return []
        kills = []
        for target, (own, below, together) in zip(self._cgroups, values.T.tolist(), strict=True):
            ledger = self._ledger(target)
            if target.ended_ns and math.isnan(own) and not ledger.is_final:
                own = windows.last_present(self._sampler, windows.select(_COUNTERS, [target]), target.ended_ns)[0, 0]
                ledger.is_final = True
            if not math.isnan(together):
                ledger.kills_together = bool(together)
            if not math.isnan(below):
                ledger.below = below
                ledger.explained = below if math.isnan(ledger.explained) else ledger.explained
            earlier, ledger.own = ledger.own, ledger.own if math.isnan(own) else own
            if own > earlier:
                kills.append((target, int(own - earlier)))
        # Only now, so that each ancestor has its baseline.
        counted = [kill for target, processes in kills if (kill := self._own_kill(target, processes, now_ns))]
        self._note_doubts(now_ns)
        return counted

    def _own_kill(self, target: Target, processes: int, now_ns: int) -> Kill | None:
        self._explain(target, processes)
        for above in lineage(target):
            self._ledger(above).lags_until_ns = now_ns + self._reach_ns
        owner = enclosing(target, Kind.CONTAINER) or target
        ledger, at_ns = self._ledger(owner), self._last_rise_ns(target, "oom_kills")
        # A kill of the whole group counts each process, on some kernels the first one twice, and may span two reads.
        is_same_kill = ledger.kills_together and at_ns - ledger.last_kill_ns < 1.5 * self._detail_ns
        ledger.last_kill_ns = at_ns
        return None if is_same_kill else Kill(owner, at_ns, 1 if ledger.kills_together else processes, "counter")

    def _from_runtime(self) -> list[Kill]:
        # The runtime also says OOMKilled if only a child was killed, however long ago.
        return [
            self._fatal_kill(death, "runtime")
            for death in self._container_deaths
            if death.says_oom and not death.ledger.last_kill_ns and not death.ledger.own > 0
        ]

    def _note_doubts(self, now_ns: int) -> None:
        for target, ledger in self._ledgers.items():
            if ledger.doubt:
                continue
            difference = ledger.below - ledger.explained
            if math.isnan(difference) or not (difference or now_ns < ledger.lags_until_ns):
                ledger.agreed_ns = 0
            else:
                ledger.doubt, ledger.agreed_ns = (now_ns, ledger.below), ledger.agreed_ns or self._last_look_ns
                self._doubted.add(target)

    def _from_ancestors(self, now_ns: int) -> list[Kill]:
        """The counters are read at different moments, so a difference counts only once it has outlasted a sweep."""
        if not self._doubted:
            return []
        kills = []
        for witness in sorted(self._doubted, key=lambda target: -target.id):  # Children first.
            ledger = self._ledgers[witness]
            assert ledger.doubt
            since_ns, below_then = ledger.doubt
            if now_ns - since_ns < self._reach_ns:
                continue
            if (processes := int(below_then - ledger.explained)) > 0:
                suspects = self._deaths_below(witness, since_ns)
                if any(death.exit is None for death in suspects) or self._is_in_doubt_below(witness, since_ns):
                    continue
                kills += self._blame(witness, suspects, processes)
                self._explain(witness, processes)
            elif ledger.below == below_then and since_ns >= ledger.lags_until_ns:
                ledger.explained = ledger.below  # Such as with the mount option memory_localevents.
            # Renewed at once, or an ancestor would take the rest for its own.
            ledger.doubt = (now_ns, ledger.below) if ledger.below > ledger.explained else None
            if not ledger.doubt:
                self._doubted.remove(witness)
        self._note_doubts(now_ns)
        return kills

    def _is_in_doubt_below(self, witness: Target, since_ns: int) -> bool:
        """A nearer witness of the same kill may have been read a sweep later."""
        return any(
            self._ledgers[other].agreed_ns <= since_ns + self._reach_ns and witness in lineage(other)
            for other in self._doubted
            if other is not witness
        )

    def _deaths_below(self, witness: Target, seen_ns: int) -> list[_Death]:
        """The innermost cgroups that went while the witness's counter rose, or were killed while it differed."""
        counter = "node_oom_kills" if self._counts_whole_host(witness) else "oom_kills_subtree"
        agreed_ns = self._ledgers[witness].agreed_ns
        last_ns = self._last_rise_ns(witness, counter, seen_ns)
        first_ns = min(self._first_rise_ns(witness, counter, agreed_ns, seen_ns), last_ns)
        deaths = [
            death
            for death in (*self._container_deaths, *self._other_deaths)
            if (
                first_ns - self._reach_ns <= death.at_ns <= last_ns + self._reach_ns
                or (death.is_counted and death.at_ns >= agreed_ns - self._reach_ns)
            )
            and self._is_next_above(witness, death.target)
        ]
        parents = {death.target.parent for death in deaths}
        return [
            death
            for death in deaths
            if death.target.kind is Kind.CONTAINER
            or not (death.target in parents or enclosing(death.target, Kind.CONTAINER))
        ]

    def _is_next_above(self, witness: Target, ended: Target) -> bool:
        """Whether no cgroup between them is left that counts the kills below it."""
        is_summed = not self._sampler.plan.hierarchies.has_local_events
        for above in lineage(ended):
            if above is witness:
                return True
            if is_summed and not above.ended_ns and not math.isnan(self._ledger(above).below):
                break
        return False

    def _blame(self, witness: Target, suspects: list[_Death], processes: int) -> list[Kill]:
        """Shares out a rise: to kills that are counted already, to cgroups that can be named, and to the witness."""
        is_node = self._counts_whole_host(witness)
        counted = [death for death in suspects if self._has_counted(death, is_node)]
        known = [death for death in counted if death.is_counted and not death.explains_a_rise][:processes]
        # A kill of a whole group takes any number of processes.
        left = 0 if any(death.ledger.kills_together for death in counted) else processes - len(known)
        # The node's counter also has kills outside the agent's cgroup root, so it takes more than timing.
        candidates = [
            death
            for death in suspects
            if death not in counted and (not is_node or death.says_oom or self._could_be_oom(death))
        ]
        # OOMKilled may stand for a child's kill long ago, so those that look killed come first.
        candidates.sort(key=lambda death: (self._could_be_oom(death), death.says_oom), reverse=True)
        is_only_one = len(candidates) == 1 and not counted
        named = [death for death in candidates[:left] if death.says_oom or is_only_one]
        for death in (*known, *named):
            death.explains_a_rise = True
        kills = [self._fatal_kill(death, "runtime" if death.says_oom else "coincidence") for death in named]

        def may_go_whole(death: _Death) -> bool:
            """A container on v2 mostly does, and may be killed before its setting is read."""
            return death.ledger.kills_together or bool(death.target.identity.pod_uid and not is_node)

        left = 0 if any(map(may_go_whole, (*counted, *named))) else left - len(named)
        unnamed = [death for death in candidates if death not in named]
        if left and (unnamed or not (suspects or is_node)):
            times = 1 if witness.identity.pod_uid or any(map(may_go_whole, unnamed)) else left
            at_ns = max((death.at_ns for death in unnamed), default=0)
            at_ns = at_ns or self._last_rise_ns(witness, "oom_kills_subtree")
            kills.append(Kill(enclosing(witness, Kind.CONTAINER) or witness, at_ns, times, "ancestor"))
        return kills

    def _counts_whole_host(self, witness: Target) -> bool:
        return witness.kind is Kind.NODE and not self._root_counts_itself

    def _has_counted(self, death: _Death, by_node: bool) -> bool:
        saw_last_moments = death.ledger.last_kill_ns > death.at_ns - 2 * self._detail_ns
        return death.is_counted or (saw_last_moments and (by_node or death.ledger.kills_together))

    def _could_be_oom(self, death: _Death) -> bool:
        usage, limit = (
            windows.last_present(self._sampler, windows.select([BY_NAME[name]], [death.target]), death.at_ns).item()
            for name in ("memory_usage_bytes", "memory_limit_bytes")
        )
        if death.exit and death.exit.code is not None:  # Deleting a pod ends in the same signal.
            return bool(death.exit.code == _KILLED_BY_SIGNAL and usage >= limit / 2)
        return math.isfinite(limit)

    def _fatal_kill(self, death: _Death, evidence: Evidence) -> Kill:
        death.is_counted, death.ledger.last_kill_ns = True, death.at_ns
        return Kill(death.target, death.at_ns, 1, evidence)

    def _explain(self, target: Target, processes: int) -> None:
        for above in lineage(target):
            self._ledger(above).explained += processes

    def _last_rise_ns(self, target: Target, counter: str, before_ns: int | None = None) -> int:
        """When the counter was first read with its last value."""
        to_ns = before_ns or self._sampler.now()
        instants = np.append(windows.instants(self._sampler, 0, to_ns), to_ns)
        for _, read_ns, values in windows.series(self._sampler, target, [BY_NAME[counter]], instants):
            return int(read_ns[np.nanargmax(values)])
        return to_ns

    def _first_rise_ns(self, target: Target, counter: str, from_ns: int, to_ns: int) -> int:
        """When the counter was first read with more than it had at `from_ns`."""
        instants = np.concatenate(([from_ns], windows.instants(self._sampler, from_ns, to_ns), [to_ns]))
        for _, read_ns, values in windows.series(self._sampler, target, [BY_NAME[counter]], instants):
            return int(read_ns[np.argmax(values > values[0])])
        return from_ns
