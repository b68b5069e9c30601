"""From targets to a pod's new requests and limits."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from collector.policy.durations import format_duration
from collector.policy.pods import Container
from collector.policy.resize import QosClass, qos_class
from collector.policy.resources import Amounts, Resource, Stated, describe
from collector.policy.rightsizing.estimator import MIB, UNITS
from collector.policy.rightsizing.manager import Target
from collector.policy.rightsizing.spec import ContainerPolicy
from collector.policy.rightsizing.summary import DAY, UsageSummary

TOLERANCE = Amounts(100, 100 * MIB)


@dataclass(frozen=True, slots=True)
class LimitGuards:
    """What limits may not go under. With no figure, a limit does not go down."""

    cpu: int | None = None
    memory: int | None = None
    may_lower_memory: bool = False

    @classmethod
    def of(cls, usage: UsageSummary) -> "LimitGuards":
        bursts, peak = usage.cpu_bursts, usage.memory_peak
        memory = None if peak is None else _divide_up(6 * peak, 5 * MIB) * MIB
        return cls(bursts.peak if bursts else None, memory, usage.covered_seconds("memory") >= 7 * DAY)

    def lowest(self, resource: Resource, limit: int) -> tuple[int, str]:
        """The least that this limit may be changed to, and why."""
        if resource == "cpu":
            return (limit, "its bursts are not measured") if self.cpu is None else (self.cpu, "its measured bursts")
        if (self.memory or 0) < limit and not (self.may_lower_memory and self.memory):
            return limit, "under 7 days of history"
        return self.memory or 0, "1.2 times its highest peak"


@dataclass(frozen=True, slots=True)
class Goal:
    """What is wanted for one container, in all of a workload's pods."""

    targets: Mapping[Resource, Target]
    policy: ContainerPolicy = field(default_factory=ContainerPolicy)
    guards: LimitGuards = field(default_factory=LimitGuards)
    changed_at: Mapping[Resource, float] = field(default_factory=dict)  # With no entry, the window has passed.


@dataclass(frozen=True, slots=True)
class Decision:
    """For one resource of one container. If nothing changes, the figures are the present ones."""

    container: str
    resource: Resource
    request: int | None
    limit: int | None
    is_change: bool
    reason: str
    is_urgent: bool = False


@dataclass(frozen=True, slots=True)
class Resize:
    containers: tuple[Container, ...]  # All of the pod's, as they are to be.
    decisions: tuple[Decision, ...]

    @property
    def changes(self) -> tuple[Decision, ...]:
        return tuple(decision for decision in self.decisions if decision.is_change)


def plan_resize(
    containers: Sequence[Container], goals: Mapping[str, Goal], now: float, *, is_new: bool = False
) -> Resize:
    """For all of a pod's containers, init ones included, since they decide its QoS class. Those with no goal stay.

    A pod that `is_new`, that is, being admitted, waits for no window and may leave BestEffort. Otherwise the class
    never changes.
    """
    qos = qos_class(containers)
    decided = [
        (container, _decide(container, resource, goal, qos, math.inf if is_new else now))
        for container in containers
        if (goal := goals.get(container.name))
        for resource in goal.targets
    ]
    decisions = [decision for _, decision in decided]
    if qos == "BestEffort" and not is_new:
        decisions = [_hold(c, d.resource, "a running BestEffort pod cannot be given requests") for c, d in decided]
    elif not any(decision.is_change for decision in decisions):  # Nearly every pod in every pass.
        return Resize(tuple(containers), tuple(decisions))
    elif qos == "Burstable" and qos_class(_applied(containers, decisions)) == "Guaranteed":
        index = next(i for i, (c, d) in enumerate(decided) if _request(c, d.resource) != c.limits[d.resource])
        decisions[index] = _just_under_limit(*decided[index])
    return Resize(_applied(containers, decisions), tuple(decisions))


def _decide(container: Container, resource: Resource, goal: Goal, qos: QosClass, now: float) -> Decision:
    target, current, limit = goal.targets[resource], _request(container, resource), container.limits[resource]
    request, new_limit, note, unit = target.amount, limit, "", UNITS[resource]
    if target.only_raises and request < current:
        return _hold(container, resource, f"only {target.estimator} has an answer, which is no reason for less")
    if limit and request != current:
        if goal.policy.controlled_values == "RequestsOnly" and qos == "Guaranteed":
            return _hold(container, resource, "a Guaranteed pod's request cannot change without its limit")
        if goal.policy.controlled_values == "RequestsOnly":
            request, note = (limit, "; the request is capped at the limit") if request > limit else (request, "")
        else:
            scaled = _divide_up(limit * request, current) if current else max(limit, request)
            scaled = scaled if qos == "Guaranteed" or scaled == limit else _divide_up(scaled, unit) * unit
            lowest, why = goal.guards.lowest(resource, limit)
            # A guard holds a falling limit up, but does not turn a decrease into an increase.
            new_limit = max(scaled, request, min(lowest, limit) if request < current or scaled == limit else lowest)
            note = f"; the limit is kept at {describe(resource, new_limit)} ({why})" if new_limit > scaled else ""
            request = new_limit if qos == "Guaranteed" else request
    is_urgent = current < min(target.urgent_below, request)
    # A guard may shorten a step so that it is not worth making, but does not make one worth it.
    step = min(request, target.amount) if request > current else request
    if not is_urgent and (obstacle := _obstacle(resource, current, step, goal, now)):
        return _hold(container, resource, obstacle + note)
    if not (goal.policy.scale_up if request > current else goal.policy.scale_down).is_on:
        return _hold(container, resource, f"scaling {'up' if request > current else 'down'} is off")
    was = describe(resource, current) if current else "no request"
    reason = f"{was} to {describe(resource, request)}: {target.reason} ({target.estimator}){note}"
    return Decision(container.name, resource, request, new_limit, True, reason, is_urgent)


def _obstacle(resource: Resource, current: int, wanted: int, goal: Goal, now: float) -> str | None:
    is_up = wanted > current
    policy = goal.policy.scale_up if is_up else goal.policy.scale_down
    if current and abs(wanted - current) <= TOLERANCE[resource]:
        return f"{describe(resource, wanted)} is within {describe(resource, TOLERANCE[resource])} of the request"
    if (since := now - goal.changed_at.get(resource, -math.inf)) <= policy.window_seconds:
        window = format_duration(policy.window_seconds)
        return f"it changed {format_duration(max(round(since), 0))} ago, within the window of {window}"
    if current:
        percent, threshold = 100 * wanted // current, policy.thresholds[resource] or 0
        if percent <= threshold if is_up else percent >= threshold:
            side = "above" if is_up else "below"
            return f"{describe(resource, wanted)} is {percent}% of the request, which is not {side} {threshold}%"
    return None


def _just_under_limit(container: Container, decision: Decision) -> Decision:
    """A request equal to its limit would make the pod Guaranteed."""
    request = (decision.limit or 0) - UNITS[decision.resource]
    if request <= _request(container, decision.resource):
        return _hold(container, decision.resource, "the change would make the pod Guaranteed")
    return replace(decision, request=request, reason=f"{decision.reason}; just under it, to stay Burstable")


def _request(container: Container, resource: Resource) -> int:
    """Kubernetes takes the limit for a request that is not given."""
    request = container.requests[resource]
    return (container.limits[resource] or 0) if request is None else request


def _hold(container: Container, resource: Resource, reason: str) -> Decision:
    return Decision(container.name, resource, container.requests[resource], container.limits[resource], False, reason)


def _applied(containers: Sequence[Container], decisions: list[Decision]) -> tuple[Container, ...]:
    def changed(container: Container) -> Container:
        if not (own := [d for d in decisions if d.is_change and d.container == container.name]):
            return container
        requests = Stated(**{decision.resource: decision.request for decision in own}).otherwise(container.requests)
        limits = Stated(**{decision.resource: decision.limit for decision in own}).otherwise(container.limits)
        return replace(container, requests=requests, limits=limits)

    return tuple(map(changed, containers))


def _divide_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
