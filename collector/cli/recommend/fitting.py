"""What a target can come to in its pod, which keeps its QoS class and must pass its namespace's LimitRanges."""

from collections.abc import Sequence
from typing import NamedTuple

from collector.cli.recommend.templates import Template
from collector.cli.recommend.tracks import Spec
from collector.policy.pods import Container
from collector.policy.resize import Change, qos_class
from collector.policy.resources import Resource, describe
from collector.policy.rightsizing.allowance import Allowance
from collector.policy.rightsizing.estimator import UNITS
from collector.policy.rightsizing.resize import LimitGuards


class Fit(NamedTuple):
    request: int
    limit: int | None = None  # None if it stays.
    note: str | None = None  # Why the request is not the target.
    held: str | None = None  # Why nothing changes. The request is then the target.


def fit(name: str, resource: Resource, target: int, spec: Spec, template: Template | None, guards: LimitGuards) -> Fit:
    if template and (held := template.reason_to_keep(name, resource)):
        return Fit(target, held=held)
    if template and not template.container(name):
        template = None
    # Without the pod's other containers, one whose requests are its limits is taken to be of a Guaranteed pod.
    containers = template.pod.containers if template else [Container(name, requests=spec.requests, limits=spec.limits)]
    is_guaranteed = qos_class(containers) == "Guaranteed" and None not in (spec.requests.cpu, spec.requests.memory)
    result, limit = Fit(target), spec.limits[resource]
    if limit and is_guaranteed:
        result = _following_its_limit(resource, target, limit, guards)
    elif limit and target >= limit and target != spec.requests[resource]:
        result = Fit(target, _raised_limit(resource, target, containers, guards))
    return _within_ranges(result, target, name, resource, template) if template and not result.held else result


def _raised_limit(resource: Resource, request: int, containers: Sequence[Container], guards: LimitGuards) -> int:
    """Of a Burstable pod. It is above the request wherever an equal one could make the pod Guaranteed."""
    if resource == "memory":
        return max(request + UNITS.memory, guards.memory or 0)
    is_near = all(
        each.limits.cpu and each.limits.memory and each.limits.memory == each.requests.memory for each in containers
    )
    return request + UNITS.cpu * is_near


def _following_its_limit(resource: Resource, target: int, limit: int, guards: LimitGuards) -> Fit:
    lowest, why = guards.lowest(resource, limit)
    if target == limit:
        return Fit(target)
    if target < limit <= lowest:
        return Fit(target, held=f"the pod is Guaranteed, and the limit cannot go down ({why})")
    amount = max(target, lowest)
    note = f"the pod is Guaranteed, so its {resource} request follows the limit ({why})"
    return Fit(amount, amount, note if amount > target else None)


def _within_ranges(wanted: Fit, target: int, name: str, resource: Resource, template: Template) -> Fit:
    """The API server takes any template, and then refuses its pods."""
    change = Change(name, resource, wanted.request, wanted.limit)
    fitted, _ = Allowance(template.ranges).fit(template.pod, [change], is_new=False)
    if not fitted:
        return Fit(target, held="a LimitRange would refuse the pod")
    request, limit = fitted[0].request or 0, fitted[0].limit
    note = f"a LimitRange allows no {resource} request nearer to {describe(resource, wanted.request)}"
    return Fit(request, limit, wanted.note if request == wanted.request else note)
