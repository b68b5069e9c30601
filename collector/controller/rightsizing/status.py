"""An autoscaler's status: written by the leader, and read back by the webhook of every replica."""

import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from collector.controller.rightsizing.objects import Autoscaler
from collector.policy.pods import Json, api_time
from collector.policy.resources import RESOURCES, Resource, Stated, format_amount
from collector.policy.rightsizing.manager import BUILT_IN, Recommendation, Target
from collector.policy.rightsizing.resize import Goal, LimitGuards

OWN_CONDITIONS = ("Ready", "RecommendationProvided", "ResourcesLeftAlone", "Conflict", "FieldsIgnored")


class Condition(NamedTuple):
    type: str
    is_true: bool
    reason: str
    message: str


@dataclass(slots=True)
class Report:
    """What one pass has to say of an autoscaler."""

    conditions: list[Condition]
    recommendations: dict[str, tuple[Recommendation, LimitGuards]] = field(default_factory=dict)  # By container.


def render(report: Report, autoscaler: Autoscaler, own_types: Collection[str]) -> dict[str, Any]:
    """Times move only with what they date, and what others wrote stays. So an equal report gives an equal status."""
    old, now = autoscaler.status, api_time(time.time())
    containers = [_container(name, *found) for name, found in report.recommendations.items() if found[0].targets]
    status = {
        "conditions": _conditions(report, old.get("conditions") or (), autoscaler.generation, now),
        "recommendation": containers and {"containerRecommendations": containers},
        "currentEstimators": _estimators(report, old.get("currentEstimators") or (), own_types, now),
    }
    return {key: value for key, value in status.items() if value}


def published_goals(autoscaler: Autoscaler, status: Json) -> dict[str, Goal]:
    """Empty unless the status answers the present spec."""
    goals = {}
    ready: Json = next((each for each in status.get("conditions") or () if each["type"] == "Ready"), {})
    if not autoscaler.spec or (ready.get("status"), ready.get("observedGeneration")) != ("True", autoscaler.generation):
        return {}
    for entry in (status.get("recommendation") or {}).get("containerRecommendations") or ():
        if policy := autoscaler.spec.policy_for(entry["containerName"]):
            target, urgent, floors = (
                Stated.from_api(entry.get(key)) for key in ("target", "urgentBelow", "limitFloor")
            )
            targets = {
                resource: Target(
                    amount,
                    amount,
                    "the status",
                    "recommended",
                    urgent_below=urgent[resource] or 0,
                    only_raises=_is_from_urgent_alone(status, entry["containerName"], resource),
                )
                for resource in policy.controlled_resources
                if (amount := target[resource])
            }
            guards = LimitGuards(floors.cpu, floors.memory, bool(entry.get("mayLowerMemoryLimit")))
            goals[entry["containerName"]] = Goal(targets, policy, guards)
    return goals


def _is_from_urgent_alone(status: Json, container: str, resource: Resource) -> bool:
    types = {
        estimator.get("type")
        for estimator in status.get("currentEstimators") or ()
        for entry in (estimator.get("recommendation") or {}).get("containerRecommendations") or ()
        if entry.get("containerName") == container and resource in (entry.get("target") or ())
    }
    return bool(types) and all(each in BUILT_IN and BUILT_IN[each].is_urgent for each in types)


def quantities(amounts: Stated) -> dict[str, str]:
    return {name: format_amount(name, amount) for name in RESOURCES if (amount := amounts[name])}


def _container(name: str, recommendation: Recommendation, guards: LimitGuards) -> Json:
    urgent = Stated(**{resource: target.urgent_below for resource, target in recommendation.targets.items()})
    entry = {
        "containerName": name,
        "target": quantities(recommendation.target),
        "uncappedTarget": quantities(recommendation.uncapped_target),
        "urgentBelow": quantities(urgent),
        "limitFloor": quantities(Stated(guards.cpu, guards.memory)),
        "mayLowerMemoryLimit": guards.may_lower_memory,
    }
    return {key: value for key, value in entry.items() if value}


def _conditions(report: Report, old: Collection[Json], generation: int, now: str) -> list[Json]:
    since = {(each["type"], each["status"]): each.get("lastTransitionTime") for each in old}
    own = [
        {
            "type": each.type,
            "status": str(each.is_true),
            "reason": each.reason,
            "message": each.message,
            "observedGeneration": generation,
            "lastTransitionTime": since.get((each.type, str(each.is_true))) or now,
        }
        for each in report.conditions
    ]
    return [*own, *(each for each in old if each["type"] not in OWN_CONDITIONS)]


def _estimators(report: Report, old: Collection[Json], own_types: Collection[str], now: str) -> list[Json]:
    answers: dict[str, list[Json]] = {}
    for container, (recommendation, _) in report.recommendations.items():
        for name, amounts in recommendation.by_estimator.items():
            if name in own_types and (target := quantities(amounts)):
                answers.setdefault(name, []).append({"containerName": container, "target": target})
    new: dict[str, Mapping[str, Any]] = {
        name: {"type": name, "lastUpdateTime": now, "recommendation": {"containerRecommendations": containers}}
        for name, containers in answers.items()
    }
    entries = []
    for entry in old:  # In their order, or two writers would keep reordering each other's.
        if entry.get("type") not in own_types:
            entries.append(entry)
        elif fresh := new.pop(entry["type"], None):
            entries.append(entry if entry.get("recommendation") == fresh["recommendation"] else fresh)
    return [*entries, *new.values()]
