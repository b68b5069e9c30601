"""Keeps the running members of one node at its slot, by resizing them in place."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from collector.policy.limit_ranges import UNBOUNDED, LimitRanges
from collector.policy.notice import Notice
from collector.policy.pods import Container, Pod
from collector.policy.resize import Change, Held, Support, changed, plan_resize, qos_class
from collector.policy.resources import RESOURCES, Amounts, Resource
from collector.policy.sharing import DEFAULTS, SharingSettings, Slot, slots_taken

WorkingSets = Mapping[str, Mapping[str, int]]  # In bytes, by pod UID and container name.


@dataclass(frozen=True, slots=True)
class Tenure:
    """A node's slot, and since when each of its resources has been at least that large."""

    limits: Amounts
    since: Mapping[Resource, float]

    @classmethod
    def after(cls, previous: "Tenure | None", limits: Amounts, now: float) -> "Tenure":
        since = {r: previous.since[r] if previous and limits[r] <= previous.limits[r] else now for r in RESOURCES}
        return cls(limits, since)


@dataclass(frozen=True, slots=True)
class Resize:
    pod: Pod
    changes: tuple[Change, ...]


@dataclass(frozen=True, slots=True)
class Upkeep:
    tenure: Tenure  # For the next call.
    decreases: tuple[Resize, ...]
    increases: tuple[Resize, ...]  # To be sent only once all the decreases are.
    deferred: tuple[tuple[Pod, tuple[Held, ...]], ...]
    not_applicable: tuple[tuple[Pod, Notice], ...]
    raise_at: float | None  # When an increase that is waiting will be due.

    @property
    def pods_held_by_usage(self) -> list[Pod]:
        return [pod for pod, held in self.deferred if any(each.cause == "usage" for each in held)]


def plan_upkeep(
    slot: Slot,
    members: Iterable[Pod],
    tenure: Tenure | None,
    now: float,
    settings: SharingSettings = DEFAULTS,
    *,
    working_sets: WorkingSets | None = None,
    support: Support = Support.FULL,
    ranges: LimitRanges = UNBOUNDED,
) -> Upkeep:
    """What to send for the members that are bound to one node. With no slot there is nothing to plan."""
    tenure = Tenure.after(tenure, slot.limits, now)
    decreases, increases, deferred, not_applicable, resizable = [], [], [], [], []
    for pod in members:
        if pod.is_terminating or pod.is_finished:
            continue
        wanted = list(_wanted(pod, slot.limits, ranges))
        plan = plan_resize(pod, wanted, support, (working_sets or {}).get(pod.uid, {})) if wanted else None
        if plan and (notice := _not_applicable(pod, plan.held)):
            not_applicable.append((pod, notice))
            continue
        resizable.append(Resize(pod, plan.changes if plan else ()))
        if plan and plan.held:
            deferred.append((pod, plan.held))

    # A member that is stuck above its slot still has the room that an increase would give away.
    their_slots = slot.count - sum(slots_taken(pod) for pod, _ in not_applicable)
    stuck = {each.change.resource for pod, held in deferred for each in held if _is_decrease(pod, each.change)}
    full = {r for r in stuck if _total(resizable, r) > slot.limits[r] * their_slots}
    due = {r: tenure.since[r] + settings.hold for r in RESOURCES if r not in full}
    waits = []
    for resize in resizable:
        pod = resize.pod
        if lower := tuple(change for change in resize.changes if _is_decrease(pod, change)):
            decreases.append(Resize(pod, lower))
        higher = [change for change in resize.changes if change not in lower and change.resource in due]
        waits += [due[change.resource] for change in higher if due[change.resource] > now]
        if ready := tuple(change for change in higher if due[change.resource] <= now):
            increases.append(Resize(pod, ready))
    return Upkeep(
        tenure, tuple(decreases), tuple(increases), tuple(deferred), tuple(not_applicable), min(waits, default=None)
    )


def deferral_notice(held: Iterable[Held]) -> Notice:
    said = "; ".join(f"{each.change} waits, because {each.reason}" for each in held)
    return Notice("Warning", "ShareDeferred", f"Not yet at its slot of the shared slice. {said}.")


def _wanted(pod: Pod, limits: Amounts, ranges: LimitRanges) -> Iterator[Change]:
    for resource in RESOURCES:
        bounds = ranges.per_container(resource, slots_taken(pod))
        if (limit := bounds.nearest_limit(limits[resource])) is None:
            continue
        least = bounds.least_request(limit)
        for container in _running(pod):
            if container.limits[resource] != limit:
                request = container.requests[resource]
                is_kept = request is not None and least <= request < limit
                yield Change(container.name, resource, None if is_kept else least, limit)


def _not_applicable(pod: Pod, held: Iterable[Held]) -> Notice | None:
    reason = next((each.reason for each in held if each.cause in ("unsupported", "qos")), None)
    if (quality := qos_class(changed(container, []) for container in pod.containers)) != "Burstable":
        reason = f"it would no longer be {quality}. Create it again while the webhook is up"
    if reason is None:
        return None
    message = f"It keeps its slots of the shared slice, but its limits cannot follow them: {reason}."
    return Notice("Warning", "ShareNotApplicable", message)


def _running(pod: Pod) -> Iterator[Container]:
    return (container for container in pod.containers if container.role != "init")


def _is_decrease(pod: Pod, change: Change) -> bool:
    """A first limit is lower than none."""
    limit = next(each for each in pod.containers if each.name == change.container).limits[change.resource]
    return not limit or (change.limit or 0) < limit


def _total(resizes: Iterable[Resize], resource: Resource) -> float:
    """The sum of the limits, were all these changes made."""
    return sum(
        changed(container, resize.changes).limits[resource] or float("inf")
        for resize in resizes
        for container in _running(resize.pod)
    )
