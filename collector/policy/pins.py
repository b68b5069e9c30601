"""The one node to which a pod's spec confines it before it is scheduled."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

HOSTNAME_LABEL = "kubernetes.io/hostname"


class Pin(NamedTuple):
    by: Literal["name", "hostname"]  # A node's hostname label may differ from its name.
    value: str


def read_pin(spec: Mapping[str, Any]) -> Pin | None:
    if hostname := (spec.get("nodeSelector") or {}).get(HOSTNAME_LABEL):
        return Pin("hostname", hostname)
    affinity = (spec.get("affinity") or {}).get("nodeAffinity") or {}
    terms = (affinity.get("requiredDuringSchedulingIgnoredDuringExecution") or {}).get("nodeSelectorTerms") or []
    if len(terms) != 1:  # Terms are alternatives.
        return None
    if hostname := _only_value(terms[0].get("matchExpressions"), HOSTNAME_LABEL):
        return Pin("hostname", hostname)
    name = _only_value(terms[0].get("matchFields"), "metadata.name")
    return Pin("name", name) if name else None


def _only_value(requirements: list[Any] | None, key: str) -> str | None:
    for requirement in requirements or ():
        match requirement:
            case {"key": found, "operator": "In", "values": [str(value)]} if found == key:
                return value
    return None
