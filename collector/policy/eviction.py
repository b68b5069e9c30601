"""Which borrowers to evict, and when.

Call `plan_evictions`, advertise with its `leaving`, and wait each eviction's `delay`. Then every eviction of the plan
must end in `eviction_api.after_reply` or in `ReclaimState.without`. Further passes may run meanwhile.
"""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

from collector.policy.enforcement import desired_memory_limit
from collector.policy.ledger import Ledger
from collector.policy.notice import Notice
from collector.policy.ordering import by_priority, by_start_time, by_usage, ordered_by
from collector.policy.pods import Pod
from collector.policy.resources import NOTHING, RESOURCES, Amounts, Resource, Stated, describe

CRITICAL_PRIORITY = 2_000_000_000
HANDLING_SECONDS = 2  # What an eviction takes besides its grace period: seeing the need, the API server, the kubelet.


@dataclass(frozen=True, slots=True)
class EvictionSettings:
    """Durations are in seconds."""

    memory_grace: float = 10
    cpu_grace: float = 300
    over_limit_grace: float = 30
    max_evictions: int = 5
    rate_window: float = 60
    scheduler_delay: float = 1
    max_pod_grace: int = 30
    urgent_available: float = 0.05  # Of the node's memory.
    urgent_pod_grace: int = 2
    first_backoff: float = 10
    max_backoff: float = 160
    overload_pause: float = 10


DEFAULTS = EvictionSettings()


@dataclass(frozen=True, slots=True)
class NodeMemory:
    """In bytes, with borrowers' use included."""

    total: float
    available: float
    falling_per_second: float = 0
    online_rising_per_second: float = 0

    def urgency(self, settings: EvictionSettings = DEFAULTS) -> str | None:
        """Why memory cannot wait, if it cannot. Cheap enough for every sweep."""
        if self.available < settings.urgent_available * self.total:
            return f"only {describe('memory', self.available)} of the node's memory is available"
        if self.falling_per_second > 0 and self.available <= self.falling_per_second * settings.memory_grace:
            return f"the node's memory would run out in {self.available / self.falling_per_second:.1f} s"
        return None

    def room_ahead(self, online: float, settings: EvictionSettings = DEFAULTS) -> int:
        """What an online surge will leave of the node by the time that an eviction begun now has freed anything.

        The reserve is all the warning that `room` gives, and a fast surge crosses it within the grace period.
        """
        rising = max(0, min(self.online_rising_per_second, self.falling_per_second))  # Not a borrower's start or end.
        return max(0, math.floor(self.total - online - rising * (settings.urgent_pod_grace + HANDLING_SECONDS)))


@dataclass(frozen=True, slots=True)
class Pressure:
    room: Stated  # From `lending.room`, which leaves it unstated when the samples are too old.
    cpu_by_container: Mapping[str, float] = field(default_factory=dict)  # Millicores, by id.
    memory_by_container: Mapping[str, float] = field(default_factory=dict)  # The working set, by id.
    memory: NodeMemory | None = None


@dataclass(frozen=True, slots=True)
class Eviction:
    pod: Pod
    resource: Resource
    reason: str
    grace_seconds: int
    delay: float  # After the Node's patch, so that the scheduler does not refill the gap. 0 when urgent.

    @property
    def needs_patch(self) -> bool:
        """Whether to give up if the Node could not be patched. Throttling copes with CPU; nothing does with memory."""
        return self.resource == "cpu"


@dataclass(frozen=True, slots=True)
class Backoff:
    until: float
    seconds: float


@dataclass(frozen=True, slots=True)
class ReclaimState:
    """Pods are known by UID."""

    short_since: Mapping[Resource, float] = field(default_factory=dict)
    over_limit_since: Mapping[str, float] = field(default_factory=dict)
    picked: frozenset[str] = frozenset()  # Not yet answered.
    evicted: frozenset[str] = frozenset()
    picked_at: tuple[tuple[str, float], ...] = ()  # What counts towards the rate.
    backoffs: Mapping[str, Backoff] = field(default_factory=dict)
    paused_until: float = -math.inf
    is_blocked: bool = False

    def without(self, eviction: Eviction) -> "ReclaimState":
        """The eviction did not happen: its pod is not leaving, and does not count towards the rate."""
        uid = eviction.pod.uid
        return replace(self, picked=self.picked - {uid}, picked_at=tuple(p for p in self.picked_at if p[0] != uid))

    def leaving(self, pods: Collection[Pod]) -> Amounts:
        return Ledger.of(pod for pod in pods if pod.uid in self.picked or pod.uid in self.evicted).total


@dataclass(frozen=True, slots=True)
class EvictionPlan:
    evictions: tuple[Eviction, ...]
    leaving: Amounts
    reason: str
    state: ReclaimState
    notices: tuple[Notice, ...] = ()  # For the Node. Each is given once, when its trouble begins.


def plan_evictions(
    pods: Collection[Pod],
    pressure: Pressure,
    state: ReclaimState,
    now: float,
    *,
    dry_run: bool = False,
    settings: EvictionSettings = DEFAULTS,
) -> EvictionPlan:
    """A dry run picks by the same path but remembers no pick, so it names the same pods while the shortage lasts."""
    borrowers = [pod for pod in pods if pod.is_borrower and not pod.is_finished]
    staying = [pod for pod in borrowers if not pod.is_terminating and pod.uid not in state.evicted]
    room = {resource: amount for resource in RESOURCES if (amount := pressure.room[resource]) is not None}
    state = _with_timers(_without_the_departed(state, borrowers, now, settings), staying, room, pressure, now)
    if now < state.paused_until:
        reason = f"The API server asked for a pause, which ends in {state.paused_until - now:.0f} s"
        return EvictionPlan((), state.leaving(borrowers), reason, state)

    picker = _Picker([pod for pod in staying if pod.uid not in state.picked], pressure, state, now, settings)
    picker.pick_those_over_their_limit()
    graces = {"cpu": settings.cpu_grace, "memory": 0 if picker.urgency else settings.memory_grace}
    due = {name: room[name] for name, since in state.short_since.items() if now - since >= graces[name]}
    uncovered = picker.pick_until_within(due)

    evictions = tuple(picker.evictions)
    notices: tuple[Notice, ...] = ()
    if uncovered:
        reason = f"No more borrowers can be evicted, and those that stay hold {' and '.join(uncovered)} too much"
        notices = () if state.is_blocked else (Notice("Warning", "ReclaimBlocked", reason),)
    elif picker.is_rate_limited:
        reason = f"No more than {settings.max_evictions} borrowers are evicted in {settings.rate_window:g} s"
    elif evictions:
        reason = f"Evicting {', '.join(eviction.pod.key for eviction in evictions)}"
    elif state.short_since:
        reason = "; ".join(
            f"Borrowers have held more {name} than there is room for since {now - since:.0f} s ago"
            for name, since in state.short_since.items()
        )
    else:
        reason = "Borrowers fit in the room that is left" if room else "There are no fresh samples to judge by"
    state = replace(state, is_blocked=bool(uncovered))
    if dry_run:
        return EvictionPlan(evictions, NOTHING, reason, state, notices)
    uids = [eviction.pod.uid for eviction in evictions]
    state = replace(state, picked=state.picked.union(uids), picked_at=(*state.picked_at, *((uid, now) for uid in uids)))
    return EvictionPlan(evictions, state.leaving(borrowers), reason, state, notices)


def pods_to_hurry(
    pods: Collection[Pod],
    pressure: Pressure,
    terminating_since: Mapping[str, float],
    now: float,
    settings: EvictionSettings = DEFAULTS,
) -> dict[str, str]:
    """By UID, why a terminating borrower may not use the rest of its grace period.

    `plan_evictions` counts on their memory coming free, which in an emergency is too late.
    """
    urgency, room = pressure.memory and pressure.memory.urgency(settings), pressure.room.memory
    if not urgency or room is None:
        return {}
    ending = [pod for pod in pods if pod.uid in terminating_since and not (pod.is_finished or _is_protected(pod))]
    held, reasons = Ledger.of(pods).total.memory, {}
    for pod in _in_order(ending, "memory", pressure):
        if held <= room:
            break
        held -= pod.lent_request.memory
        if (seconds := now - terminating_since[pod.uid]) >= settings.urgent_pod_grace:
            reasons[pod.uid] = f"It has been terminating for {seconds:.0f} s, and {urgency}"
    return reasons


def is_evictable(pod: Pod) -> bool:
    return pod.is_borrower and not (_is_protected(pod) or pod.is_terminating or pod.is_finished)


def _is_protected(pod: Pod) -> bool:
    return bool(pod.mirror_hash) or pod.workload.kind == "DaemonSet" or pod.priority >= CRITICAL_PRIORITY


def _in_order(candidates: Iterable[Pod], resource: Resource, pressure: Pressure) -> list[Pod]:
    used = pressure.cpu_by_container if resource == "cpu" else pressure.memory_by_container
    pods = [pod for pod in candidates if pod.lent_request[resource] > 0]
    figures = {pod.key: [used[c.id] for c in pod.containers if c.id and c.id in used] for pod in pods}
    usage = {key: sum(values) for key, values in figures.items() if values}
    return ordered_by(pods, by_priority, by_usage(usage), by_start_time)


def _without_the_departed(
    state: ReclaimState, borrowers: list[Pod], now: float, settings: EvictionSettings
) -> ReclaimState:
    present = {pod.uid for pod in borrowers}
    return replace(
        state,
        picked=state.picked & present,
        evicted=state.evicted & present,
        picked_at=tuple(pick for pick in state.picked_at if now - pick[1] < settings.rate_window),
        backoffs={uid: backoff for uid, backoff in state.backoffs.items() if uid in present},
    )


def _with_timers(
    state: ReclaimState, staying: list[Pod], room: Mapping[Resource, int], pressure: Pressure, now: float
) -> ReclaimState:
    # Picked pods still count here, so that a refusal does not restart the wait.
    held = Ledger.of(staying).total
    over = [pod.uid for pod in staying if "memory" in room and _is_over_its_limit(pod, pressure)]
    return replace(
        state,
        short_since={name: state.short_since.get(name, now) for name in room if held[name] > room[name]},
        over_limit_since={uid: state.over_limit_since.get(uid, now) for uid in over},
    )


def _is_over_its_limit(pod: Pod, pressure: Pressure) -> bool:
    return any(
        pressure.memory_by_container.get(container.id or "", 0) > (desired_memory_limit(container) or math.inf)
        for container in pod.containers
        if container.state == "running"
    )


class _Picker:
    """The picks of one pass, and the ledger as they leave it."""

    def __init__(
        self, staying: list[Pod], pressure: Pressure, state: ReclaimState, now: float, settings: EvictionSettings
    ) -> None:
        self._pressure, self._state, self._now, self._settings = pressure, state, now, settings
        self._ledger = Ledger.of(staying)
        resting = {uid for uid, backoff in state.backoffs.items() if now < backoff.until}
        self._candidates = {pod.uid: pod for pod in staying if is_evictable(pod) and pod.uid not in resting}
        self.urgency = pressure.memory.urgency(settings) if pressure.memory else None
        self.evictions: list[Eviction] = []
        self.is_rate_limited = False

    def pick_those_over_their_limit(self) -> None:
        since, grace = self._state.over_limit_since, self._settings.over_limit_grace
        for pod in self._in_order("memory") if since else ():
            if (seconds := self._now - since.get(pod.uid, math.inf)) >= grace:
                self._pick(pod, "memory", f"it has been over its lent memory limit for {seconds:.0f} s")

    def pick_until_within(self, due: dict[Resource, int]) -> list[str]:
        """Returns the shortfalls for which no candidate is left."""
        uncovered = []
        while resource := self._ledger.more(due):
            room = due.pop(resource)
            for pod in self._in_order(resource):
                held = self._ledger.total[resource]
                why = f"borrowers hold {describe(resource, held)} and there is room for {describe(resource, room)}"
                if held <= room or not self._pick(pod, resource, why):
                    break
            if (excess := self._ledger.total[resource] - room) > 0 and not self._in_order(resource):
                uncovered.append(f"{describe(resource, excess)} of {resource}")
        return uncovered

    def _in_order(self, resource: Resource) -> list[Pod]:
        return _in_order(self._candidates.values(), resource, self._pressure)

    def _pick(self, pod: Pod, resource: Resource, why: str) -> bool:
        settings = self._settings
        grace, delay = min(pod.grace_seconds, settings.max_pod_grace), settings.scheduler_delay
        if self.urgency and resource == "memory":
            grace, delay, why = min(grace, settings.urgent_pod_grace), 0, f"{why}, and {self.urgency}"
        elif len(self._state.picked_at) + len(self.evictions) >= settings.max_evictions:
            self.is_rate_limited = True
            return False
        reason = f"Taking back {describe(resource, pod.lent_request[resource])} of {resource}: {why}"
        self.evictions.append(Eviction(pod, resource, reason, grace, delay))
        self._ledger = self._ledger.reduce(pod.lent_request)
        del self._candidates[pod.uid]
        return True
