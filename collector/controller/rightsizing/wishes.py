"""The changes that goals ask of one pod. The webhook and the leader share this, so neither undoes the other."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from collector.controller.rightsizing.catalog import Catalog
from collector.policy.pods import Pod
from collector.policy.resize import Change, changed
from collector.policy.rightsizing.resize import Decision, Goal, plan_resize
from collector.policy.rightsizing.spec import TargetKey


class Wishes(NamedTuple):
    changes: dict[Change, Decision]
    ruled_out: list[Change]  # By a LimitRange or a quota.


def without_horizontal(catalog: Catalog, target: TargetKey, goals: Mapping[str, Goal]) -> dict[str, Goal]:
    return {
        name: replace(
            goal,
            targets={key: each for key, each in goal.targets.items() if not catalog.horizontal_on(target, name, key)},
        )
        for name, goal in goals.items()
    }


def wishes(catalog: Catalog, pod: Pod, goals: Mapping[str, Goal], now: float, *, is_new: bool = False) -> Wishes:
    decisions = {
        (each.container, each.resource): each
        for each in plan_resize(pod.containers, goals, now, is_new=is_new).changes
        if not (each.resource == "cpu" and pod.wants_exclusive_cpus)
    }
    if not decisions:
        return Wishes({}, [])
    wanted = (Change(each.container, each.resource, each.request, each.limit) for each in decisions.values())
    fitted, ruled_out = catalog.allowance(pod.namespace).fit(pod, wanted, is_new=is_new)
    changes = {
        change: decisions[change.container, change.resource]
        for change in fitted
        if any(changed(container, [change]) != changed(container, []) for container in pod.containers)
    }
    return Wishes(changes, ruled_out)
