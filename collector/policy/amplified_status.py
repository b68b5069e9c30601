"""The node webhook's function: applies a node's ratios to its allocatable. Its own output it leaves as it is."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction

from collector.policy.node_configs import parse_ratios
from collector.policy.nodes import RAW_ALLOCATABLE_ANNOTATION, Node, parse_record
from collector.policy.pods import Json
from collector.policy.quantity import MAX_QUANTITY
from collector.policy.resources import RESOURCES, UNSTATED, Resource, Stated, format_amount

RATIO_ANNOTATION = "node.koordinator.sh/resource-amplification-ratio"
AMPLIFIED_ANNOTATION = "cgpulse.io/amplified-allocatable"
MAX_RATIO = 100  # More is a percentage taken for a ratio.


@dataclass(frozen=True, slots=True)
class Mutation:
    """False when nothing is to change."""

    allocatable: Mapping[str, str] = field(default_factory=dict)
    annotations: Mapping[str, str | None] = field(default_factory=dict)  # None deletes one.

    def __bool__(self) -> bool:
        return bool(self.allocatable or self.annotations)

    def applied_to(self, node: Json) -> Json:
        if not self:
            return node
        metadata, status = node["metadata"], node["status"]
        annotations = {
            key: text for key, text in (metadata["annotations"] | self.annotations).items() if text is not None
        }
        return {
            **node,
            "metadata": metadata | {"annotations": annotations},
            "status": status | {"allocatable": status["allocatable"] | self.allocatable},
        }


def amplified(raw: int, ratio: Fraction | None) -> int:
    return min(math.floor(raw * ratio), MAX_QUANTITY) if ratio and ratio > 1 else raw


def amplify_status(incoming: Node, stored: Node | None) -> Mutation:
    """For an update of nodes/status. Without a stored node it is a creation, which passes."""
    annotations = incoming.annotations
    ratios = parse_ratios(annotations.get(RATIO_ANNOTATION, "{}"))
    recorded = parse_record(annotations.get(RAW_ALLOCATABLE_ANNOTATION, "{}"))
    if stored is None or incoming.allocatable == UNSTATED or ratios is None or recorded is None:
        return Mutation()
    if any(ratios.get(resource, 1) > MAX_RATIO for resource in RESOURCES):
        return Mutation()
    last = (parse_record(annotations.get(AMPLIFIED_ANNOTATION, "{}")) or UNSTATED).otherwise(stored.allocatable)
    raw: dict[Resource, int] = {}
    for resource in RESOURCES:
        if (sent := incoming.allocatable[resource]) is not None:
            if sent < 0:
                return Mutation()
            known = recorded[resource]
            # No kubelet offers more than the capacity, so this is an amplified figure whose record was removed.
            if known is None and sent == last[resource] and sent > (incoming.capacity[resource] or sent):
                return Mutation()
            raw[resource] = known if known is not None and sent == last[resource] else sent
    out = {resource: amplified(amount, ratios.get(resource)) for resource, amount in raw.items()}

    records: dict[str, str | None] = {}
    for key, amounts in ((RAW_ALLOCATABLE_ANNOTATION, raw), (AMPLIFIED_ANNOTATION, out)):
        if RATIO_ANNOTATION not in annotations:
            records |= {key: None} if key in annotations else {}
        elif parse_record(annotations.get(key, "")) != Stated(amounts.get("cpu"), amounts.get("memory")):
            records[key] = json.dumps(_quantities(amounts), separators=(",", ":"))
    changed = {resource: amount for resource, amount in out.items() if amount != incoming.allocatable[resource]}
    return Mutation(_quantities(changed), records)


def _quantities(amounts: Mapping[Resource, int]) -> dict[str, str]:
    return {name: format_amount(name, amount) for name, amount in amounts.items()}
