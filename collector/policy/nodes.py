"""What policies need to know of a Node."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction

from collector.policy.pods import Json
from collector.policy.quantity import parse_decimal
from collector.policy.resources import DEFAULT_PROFILE, RESOURCES, UNSTATED, Profile, Stated

LENDING_ANNOTATION = "cgpulse.io/lending"  # While it is "stopped", nothing new is lent.
RAW_ALLOCATABLE_ANNOTATION = "node.koordinator.sh/raw-allocatable"
NORMALIZATION_ANNOTATION = "node.koordinator.sh/cpu-normalization-ratio"
MAX_NORMALIZATION = 5
RESERVE_ANNOTATIONS = {resource: f"reserve.node.gocrane.io/{resource}" for resource in RESOURCES}
_KEPT_PREFIXES = ("node.koordinator.sh/", "reserve.node.gocrane.io/", "cgpulse.io/", "bitflow-resource-limit")


@dataclass(frozen=True, slots=True)
class Node:
    name: str
    uid: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)
    annotations: Mapping[str, str] = field(default_factory=dict)  # Only those that some policy reads.
    addresses: tuple[str, ...] = ()
    allocatable: Stated = UNSTATED
    raw_allocatable: Stated = UNSTATED  # Before amplification. Unstated if its annotation cannot be read.
    lent_capacity: Stated = UNSTATED
    lent_allocatable: Stated = UNSTATED
    capacity: Stated = UNSTATED

    @property
    def normalization(self) -> Fraction:
        """How many standard CPUs one of this node's is worth: 1, unless an annotation says from 1 to 5."""
        ratio = parse_decimal(self.annotations.get(NORMALIZATION_ANNOTATION, ""))
        return ratio if ratio is not None and 1 <= ratio <= MAX_NORMALIZATION else Fraction(1)

    @classmethod
    def from_api(cls, node: Json, profile: Profile = DEFAULT_PROFILE, annotations: tuple[str, ...] = ()) -> "Node":
        """From the API's JSON. `annotations` names further ones to keep. A heartbeat leaves the snapshot equal."""
        metadata, status = node.get("metadata") or {}, node.get("status") or {}
        kept = {
            key: value
            for key, value in (metadata.get("annotations") or {}).items()
            if key.startswith(_KEPT_PREFIXES) or key in annotations
        }
        allocatable = Stated.from_api(status.get("allocatable"))
        return cls(
            name=metadata.get("name", ""),
            uid=metadata.get("uid", ""),
            labels=dict(metadata.get("labels") or {}),
            annotations=kept,
            addresses=tuple(entry["address"] for entry in status.get("addresses") or ()),
            allocatable=allocatable,
            raw_allocatable=_raw_allocatable(kept.get(RAW_ALLOCATABLE_ANNOTATION), allocatable),
            lent_capacity=profile.read(status.get("capacity")),
            lent_allocatable=profile.read(status.get("allocatable")),
            capacity=Stated.from_api(status.get("capacity")),
        )


def parse_record(annotation: str) -> Stated | None:
    """An annotation such as {"cpu":"8","memory":"32Gi"}, or None if it is not one."""
    try:
        quantities = json.loads(annotation)
        record = Stated.from_api(quantities)
    except (ValueError, TypeError, AttributeError, RecursionError):
        return None
    is_sound = isinstance(quantities, dict) and all((record[resource] or 0) >= 0 for resource in RESOURCES)
    return record if is_sound else None


def _raw_allocatable(annotation: str | None, allocatable: Stated) -> Stated:
    if annotation is None:
        return allocatable
    return raw.otherwise(allocatable) if (raw := parse_record(annotation)) else UNSTATED
