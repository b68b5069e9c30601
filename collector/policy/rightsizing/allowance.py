"""Keeps changes within a namespace's LimitRanges and quotas, past which the API server would refuse the whole pod."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from collector.policy.limit_ranges import UNBOUNDED, Bounds, LimitRanges
from collector.policy.pods import Container, Pod
from collector.policy.quotas import Quota
from collector.policy.resize import Change, changed
from collector.policy.resources import Resource


@dataclass(frozen=True, slots=True)
class Allowance:
    ranges: LimitRanges = UNBOUNDED
    quotas: Sequence[Quota] = ()

    def fit(self, pod: Pod, changes: Iterable[Change], *, is_new: bool) -> tuple[list[Change], list[Change]]:
        """The changes as near as a container's bounds allow, and those that a pod's bounds or a quota rule out.

        Only a pod that `is_new` is held to quotas: for a running one the API server's refusal does no harm.
        """
        containers = {container.name: container for container in pod.containers}
        fitted: list[Change] = []
        ruled_out = []
        for wanted in changes:
            container = containers[wanted.container]
            change = self._clamped(container, wanted)
            is_cut = not is_new and _takes_away(container, wanted, change)
            if not is_cut and self._admits(pod, [*fitted, change], change.resource, is_new):
                fitted.append(change)
            else:
                ruled_out.append(wanted)
        return fitted, ruled_out

    def _clamped(self, container: Container, change: Change) -> Change:
        bounds = self.ranges.bounds("Container", change.resource)
        if bounds == Bounds() or change.request is None:
            return change

        def within(amount: int) -> int:
            return max(amount if bounds.most is None else min(amount, bounds.most), bounds.least)

        limit = change.limit and within(change.limit)
        least = bounds.least_request(limit or container.limits[change.resource] or 0)
        return replace(change, request=max(within(change.request), least), limit=limit)

    def _admits(self, pod: Pod, changes: Sequence[Change], resource: Resource, is_new: bool) -> bool:
        bounds = self.ranges.bounds("Pod", resource)
        if bounds == Bounds() and not (is_new and self.quotas):
            return True
        was_request, was_limit = _totals(pod, (), resource)
        request, limit = _totals(pod, changes, resource)
        if request < min(bounds.least, was_request) or (bounds.most is not None and max(request, limit) > bounds.most):
            return False
        if bounds.ratio and limit > request * bounds.ratio:
            return False
        return not is_new or all(
            left is None or total <= max(left, was)
            for quota in self.quotas
            for left, total, was in (
                (quota.requests[resource], request, was_request),
                (quota.limits[resource], limit, was_limit),
            )
        )


def _takes_away(container: Container, wanted: Change, clamped: Change) -> bool:
    """A maximum that came after the pod would leave it less than it has, and less than is safe."""
    resource = wanted.resource
    return any(
        given is not None and asked is not None and given < min(asked, present or 0)
        for given, asked, present in (
            (clamped.request, wanted.request, container.requests[resource]),
            (clamped.limit, wanted.limit, container.limits[resource]),
        )
    )


def _totals(pod: Pod, changes: Sequence[Change], resource: Resource) -> tuple[int, int]:
    running = [changed(container, changes) for container in pod.containers if container.role != "init"]
    return sum(each.requests[resource] or 0 for each in running), sum(each.limits[resource] or 0 for each in running)
