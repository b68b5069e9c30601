"""Brings the nodes' minutes into the records, each minute once.

A record has a position for each node on which the API showed one of its pods. No other node is asked or believed.
"""

import asyncio
import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from collector.client import History, Selector
from collector.controller.agents import AgentFailure, Agents
from collector.controller.rightsizing.backlog import Backlog
from collector.controller.rightsizing.catalog import Catalog
from collector.controller.rightsizing.pod_limits import note_proofs
from collector.controller.rightsizing.record import PodNotes, Source
from collector.controller.rightsizing.tracked import Tracked
from collector.loops.breathing import breathe
from collector.loops.pacing import wait_for_event
from collector.policy.pods import Pod, Workload
from collector.policy.rightsizing.summary import DAY, HOUR, MINUTE

SETTLED_SECONDS = 5  # An agent stores a minute about 2 s after its end.
LATE_SECONDS = 15 * MINUTE  # A minute that has not come by then was not recorded.
RECENT_SECONDS = HOUR  # A node that is further behind catches up outside the pass.
CATCH_UP_MINUTES = 150_000  # Of all of a node's containers, in one call. They are held until it ends.
LONGEST_SPAN = 5 * DAY  # One container's minutes must fit in a message.
CATCH_UP_DEADLINE = 60.0
CATCH_UP_WORKERS = 3
RECENT_WORKERS = 128  # As many calls as may be open.
RETRY_WORKERS = 16
SILENCE_SECONDS = 1.0  # When no node has answered for so long, a pass goes on without the rest.
CATCH_UP_WAIT = 1.0  # How long a pass waits for it, which in a small cluster is enough.
GIVE_UP_SECONDS = DAY  # On a node that has none of the pods and does not answer.

_IN_CORES = ("cpu_mean_cores", "cpu_p95_cores", "cpu_peak_cores", "cpu_limit_cores", "cpu_throttled_seconds")
COLUMNS = (*_IN_CORES, "cpu_periods", "cpu_throttled_periods", "memory_peak_bytes", "memory_request_bytes", "oom_kills")
_REQUEST = COLUMNS.index("memory_request_bytes")


class _Rows(NamedTuple):
    container: str
    pod_uid: str
    times: NDArray[np.int64]
    values: NDArray[np.float64]  # A row for each of COLUMNS.


def horizon(now: float) -> int:
    """Minutes that start before it are complete."""
    return int(now - SETTLED_SECONDS) // MINUTE * MINUTE


def note_pods(tracked: Tracked, departed: Sequence[Pod], now: float) -> bool:
    """Brings the record's nodes and pods up to date. Returns whether it learned of an OOM kill."""
    state, until = tracked.record.state, horizon(now)
    present = {pod.node_name for pod in tracked.pods}
    running = {pod.node_name for pod in tracked.pods if pod.phase == "Running"}
    for pod in (*tracked.pods, *departed):
        if pod.node_name:
            new = Source(state.matched_until, recorded_until=state.matched_until)
            state.sources.setdefault(pod.node_name, new).left_at = None
    state.matched_until = max(state.matched_until, until)
    for node, source in list(state.sources.items()):
        if node not in running:
            source.recorded_until = until
        if node not in present:
            source.left_at = source.left_at or now
            if source.read_until >= source.left_at or now - source.left_at > GIVE_UP_SECONDS:
                del state.sources[node]
    notes = {pod.uid: state.pods.get(pod.uid) or PodNotes(state.changed_at) for pod in (*tracked.pods, *departed)}
    kills = [_count_kills(tracked, pod, notes[pod.uid], now) for pod in (*tracked.pods, *departed)]
    state.pods = {pod.uid: notes[pod.uid] for pod in tracked.pods}
    return any(kills)


def is_behind(tracked: Tracked, now: float) -> bool:
    """Whether some of its pods' recent usage is unknown: their agent does not answer, or has nothing of them."""
    present = (source for source in tracked.record.state.sources.values() if source.left_at is None)
    return any(min(source.read_until, source.recorded_until) < now - RECENT_SECONDS for source in present)


def _count_kills(tracked: Tracked, pod: Pod, notes: PodNotes, now: float) -> bool:
    """The status also tells of a container that died before its agent could sample it."""
    is_news = False
    note_proofs(pod, notes)
    for container in pod.containers:
        killed_at, usage = container.oom_killed_at, tracked.record.usage.get(container.name)
        if killed_at and usage and notes.kills.get(container.name) != killed_at:
            notes.kills[container.name] = killed_at
            was_resized = any(each.container == container.name and each.resource == "memory" for each in notes.asked)
            # The request that a container has after a resize is not the one that it was killed with.
            is_of_old_size = was_resized and killed_at <= notes.changed_at[container.name]["memory"]
            if not is_of_old_size and container.name not in notes.unproven:
                usage.add_oom_kill(min(killed_at, now), container.accepted_requests.memory)
                is_news = True
    return is_news


class UsageReader:
    def __init__(self, agents: Agents, catalog: Catalog) -> None:
        self.backlog = Backlog()
        self.recent = Backlog()
        self.retries = Backlog()
        self._agents = agents
        self._catalog = catalog
        self._reading: set[str] = set()
        self._awaited: set[str] = set()  # Those of them that this pass has asked.
        self._has_read = asyncio.Event()
        self._catching_up: set[str] = set()
        self._failed: set[str] = set()
        self._caught_up = asyncio.Event()

    async def read(self, everything: Iterable[Tracked], now: float) -> None:
        until = horizon(now)
        recent: dict[str, list[Tracked]] = defaultdict(list)
        behind: dict[str, list[Tracked]] = defaultdict(list)
        for tracked in everything:
            for node, source in tracked.record.state.sources.items():
                if source.read_until < until:
                    (recent if source.read_until >= until - RECENT_SECONDS else behind)[node].append(tracked)
            await breathe()
        self._failed &= behind.keys()
        failing = self._agents.failures()
        asked = (recent.keys() | behind.keys()) - self._reading
        self._reading |= asked
        self._awaited = asked - failing.keys()
        for node in asked:
            job = functools.partial(self._read_node, node, recent[node], behind[node], until)
            (self.retries if node in failing else self.recent).put(node, job)
        self._has_read.clear()
        while self._awaited and await wait_for_event(self._has_read, SILENCE_SECONDS):
            self._has_read.clear()
        if self._catching_up:
            await wait_for_event(self._caught_up, CATCH_UP_WAIT)

    def has_caught_up(self, tracked: Tracked, now: float) -> bool:
        """As far as its nodes answer."""
        return all(
            source.read_until >= horizon(now) - RECENT_SECONDS or node in self._failed
            for node, source in tracked.record.state.sources.items()
        )

    async def _read_node(self, node: str, recent: list[Tracked], behind: list[Tracked], until: int) -> None:
        try:
            await self._fetch(node, recent, RECENT_SECONDS, until)
            if behind and node not in self._catching_up:
                await self._start_catching_up(node, behind, until)
        finally:
            self._reading.remove(node)
            if node in self._awaited:
                self._awaited.remove(node)
                self._has_read.set()

    async def _start_catching_up(self, node: str, behind: list[Tracked], until: int) -> None:
        # A short question first, so that an agent that hangs does not hold one of the few workers.
        if not await self._fetch(node, behind, RECENT_SECONDS, until):
            self._failed.add(node)
        else:
            self._catching_up.add(node)
            self._caught_up.clear()
            self.backlog.put(node, functools.partial(self._catch_up, node, behind, until))

    async def _catch_up(self, node: str, asking: list[Tracked], until: int) -> None:
        containers = sum(len(pod.containers) for pod in self._catalog.pods.by_node[node])
        span = min(max(CATCH_UP_MINUTES // max(containers, 1) * MINUTE, HOUR), LONGEST_SPAN)
        try:
            while min(_positions(node, asking).values(), default=until) < until - LATE_SECONDS:
                if not await self._fetch(node, asking, span, until, CATCH_UP_DEADLINE):
                    self._failed.add(node)
                    break
                self._failed.discard(node)
        finally:
            self._catching_up.remove(node)
            if not self._catching_up:
                self._caught_up.set()

    async def _fetch(
        self, node: str, asking: list[Tracked], span: int, until: int, seconds: float | None = None
    ) -> bool:
        """Reads on from the earliest position for up to `span`. Adds nothing unless the whole answer arrives."""
        positions = _positions(node, asking)
        end = min(min(positions.values(), default=until) + span, until)
        if not (positions := {tracked: start for tracked, start in positions.items() if start < end}):
            return True
        by_uid = {tracked.uid: tracked for tracked in positions}
        rows: dict[Tracked, list[_Rows]] = defaultdict(list)
        newest = 0

        def take(history: History) -> None:
            nonlocal newest
            newest = max(newest, int(history.times[-1]))
            for uid in self._owners(node, history):
                if (tracked := by_uid.get(uid)) and history.container in tracked.record.usage:
                    values = np.array([history.columns[name] for name in COLUMNS])
                    rows[tracked].append(_Rows(history.container, history.pod_uid, history.times, values))

        selector = Selector(kinds="container", namespaces=sorted({each.template.key.namespace for each in positions}))
        try:
            await self._agents.history(node, selector, COLUMNS, min(positions.values()), end, take, seconds)
        except AgentFailure:
            return False
        # An agent stores a minute for all series at once, so the newest of any tells how far it has come.
        reached = max(newest // MINUTE * MINUTE + MINUTE, min(end, until - LATE_SECONDS))
        for tracked in positions:
            self._add(tracked, node, rows[tracked], reached)
            await breathe()
        return True

    def _owners(self, node: str, history: History) -> list[str]:
        """The API is believed about a pod that it has, and the node about one that is gone."""
        if pod := self._catalog.pods.items.get(history.pod_uid):
            if pod.node_name != node:
                return []
            found = self._catalog.selecting(pod.namespace, pod.labels, pod.workload)
        else:
            workload = Workload(history.workload_kind, history.workload)
            found = self._catalog.selecting(history.namespace, history.pod_labels, workload)
        return [autoscaler.ref.uid for autoscaler in found]

    def _add(self, tracked: Tracked, node: str, batches: list[_Rows], reached: int) -> None:
        """With no await inside, so that a checkpoint never has the minutes without the position."""
        record = tracked.record
        if (source := record.state.sources.get(node)) is None:
            return
        known = self._catalog.nodes and self._catalog.nodes.named(node)
        for container, pod_uid, times, values in batches:
            first, last = times.searchsorted((source.read_until, source.left_at or np.inf))
            if first < last and (usage := record.usage.get(container)):
                times, values = times[first:last], values[:, first:last]
                if known:  # Requests and limits are in standard CPUs.
                    values[: len(_IN_CORES)] *= float(known.normalization)
                # From then on the pods' status gives the request at a kill. This one may be a later or a refused one.
                values[_REQUEST, times.searchsorted(record.state.started_at - MINUTE) :] = np.nan
                columns = dict(zip(COLUMNS, values, strict=True))
                usage.add(
                    times, columns["cpu_mean_cores"], columns["memory_peak_bytes"], columns=columns, replica=pod_uid
                )
                record.version += 1
                source.recorded_until = max(source.recorded_until, int(times[-1]) + MINUTE)
        source.read_until = max(source.read_until, reached)


def _positions(node: str, asking: Iterable[Tracked]) -> dict[Tracked, int]:
    return {each: source.read_until for each in asking if (source := each.record.state.sources.get(node))}
