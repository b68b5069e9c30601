"""Kubernetes' rules for resizing a running pod, and the patch that does it."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, Literal

from collector.policy.pods import Container, Json, Pod
from collector.policy.resources import RESOURCES, Resource, describe, format_amount

# `unsupported` and `qos` last as long as the pod. `busy` and `usage` can pass by themselves.
Cause = Literal["unsupported", "qos", "restart", "busy", "usage"]
QosClass = Literal["Guaranteed", "Burstable", "BestEffort"]


class Support(IntEnum):
    """What a cluster can do without restarting a container."""

    NONE = 0
    NO_LOWER_MEMORY_LIMIT = 1  # Kubernetes 1.33.
    FULL = 2

    @classmethod
    def of(cls, git_version: str) -> "Support":
        """From the API server's version, such as "v1.33.2-eks-4096722"."""
        match = re.match(r"v?([0-9]+)\.([0-9]+)", git_version)
        version = (int(match[1]), int(match[2])) if match else (0, 0)
        return cls.FULL if version >= (1, 34) else cls.NO_LOWER_MEMORY_LIMIT if version == (1, 33) else cls.NONE


@dataclass(frozen=True, slots=True)
class Change:
    """New figures for one resource of one container. None keeps a figure, since none can be removed."""

    container: str
    resource: Resource
    request: int | None = None
    limit: int | None = None

    def __str__(self) -> str:
        figures = (("request", self.request), ("limit", self.limit))
        said = ", ".join(f"{name} {describe(self.resource, value)}" for name, value in figures if value is not None)
        return f"{self.container}: {self.resource} {said}"


@dataclass(frozen=True, slots=True)
class Held:
    change: Change
    cause: Cause
    reason: str


@dataclass(frozen=True, slots=True)
class Plan:
    changes: tuple[Change, ...] = ()  # To be sent in one patch.
    held: tuple[Held, ...] = ()


def plan_resize(pod: Pod, wanted: Iterable[Change], support: Support, working_sets: Mapping[str, int]) -> Plan:
    """Parts the changes that can be made in place now from the rest, and drops those that change nothing.

    `working_sets` is in bytes by container name. Without one, a container's memory limit is not lowered.
    """
    containers = {container.name: container for container in pod.containers}
    barrier = _barrier(pod, support)
    changes, held = [], []
    for change in wanted:
        container = containers[change.container]
        if changed(container, [change]) == changed(container, []):
            continue
        if obstacle := barrier or _obstacle(container, change, support, working_sets.get(container.name)):
            held.append(Held(change, *obstacle))
        else:
            changes.append(change)
    before = qos_class(pod.containers)
    if changes and (after := qos_class(changed(container, changes) for container in pod.containers)) != before:
        reason = f"it would turn a {before} pod into a {after} one"
        return Plan((), (*held, *(Held(change, "qos", reason) for change in changes)))
    return Plan(tuple(changes), tuple(held))


def lowers_memory_limit(container: Container, change: Change) -> bool:
    """Whether the change needs the working set. A first limit is lower than none."""
    if change.resource != "memory" or not change.limit:
        return False
    return not container.accepted_limits.memory or change.limit < container.accepted_limits.memory


def least_memory_limit(working_set: int) -> int:
    return -(-working_set * 11 // 10)


def changed(container: Container, changes: Iterable[Change]) -> Container:
    """Its spec after those of the changes that name it."""
    requests, limits = container.requests, container.limits
    for change in changes:
        if change.container == container.name:
            if change.limit is not None:
                limits = replace(limits, **{change.resource: change.limit})
            if change.request is not None:
                requests = replace(requests, **{change.resource: change.request})
    return replace(container, requests=requests.otherwise(limits), limits=limits)  # The API server's default.


def qos_class(containers: Iterable[Container]) -> QosClass:
    """Init containers count too, a missing request is its limit, and a zero is as good as no figure."""
    sizes = ((each.requests.otherwise(each.limits), each.limits) for each in containers)
    pairs = [(requests[name] or 0, limits[name] or 0) for requests, limits in sizes for name in RESOURCES]
    if not any(request or limit for request, limit in pairs):
        return "BestEffort"
    return "Guaranteed" if all(limit and request == limit for request, limit in pairs) else "Burstable"


def undo_resize(pod: Pod) -> tuple[Change, ...]:
    """What takes a pending resize back. A request that it added becomes 0, and a limit that it added has to stay."""
    changes = []
    for container in pod.containers:
        for resource in RESOURCES:
            request = None if container.requests[resource] is None else container.accepted_requests[resource] or 0
            change = Change(container.name, resource, request, container.accepted_limits[resource])
            if changed(container, [change]) != changed(container, []):
                changes.append(change)
    return tuple(changes)


def resize_patch(pod: Pod, changes: Iterable[Change]) -> Json:
    """A strategic merge patch for pods/NAME/resize. The UID keeps it from a newer pod of the same name."""
    by_name: dict[str, dict[str, dict[str, str]]] = {}
    for change in changes:
        for field, value in (("requests", change.request), ("limits", change.limit)):
            if value is not None:
                figures = by_name.setdefault(change.container, {}).setdefault(field, {})
                figures[change.resource] = format_amount(change.resource, value)
    spec: dict[str, list[Any]] = {}
    for container in pod.containers:  # In the pod's order, or the merge would reorder them.
        if container.name in by_name:
            entry = {"name": container.name, "resources": by_name[container.name]}
            spec.setdefault("containers" if container.role == "app" else "initContainers", []).append(entry)
    return {"metadata": {"uid": pod.uid}, "spec": spec}


def _barrier(pod: Pod, support: Support) -> tuple[Cause, str] | None:
    if support is Support.NONE:
        return "unsupported", "the cluster has no in-place resize, which came with Kubernetes 1.33"
    if pod.resize_barrier:
        return "unsupported", pod.resize_barrier
    if pod.is_terminating or pod.is_finished:
        return "busy", "the pod is ending"
    return None


def _obstacle(
    container: Container, change: Change, support: Support, working_set: int | None
) -> tuple[Cause, str] | None:
    if container.role == "init":
        return "unsupported", "an init container cannot be resized"
    if change.resource in container.restarts_on_resize:
        return "restart", f"its resizePolicy restarts it for a change of {change.resource}"
    is_lower_than_spec = change.limit and change.limit < (container.limits.memory or math.inf)
    if change.resource == "memory" and is_lower_than_spec and support < Support.FULL:
        return "restart", "Kubernetes 1.33 lowers a memory limit only with a restart"
    if change.limit and lowers_memory_limit(container, change):
        if working_set is None:
            return "usage", "its working set is not known"
        if change.limit < least_memory_limit(working_set):
            return "usage", f"that is under 1.1 times its working set of {describe('memory', working_set)}"
    return None
