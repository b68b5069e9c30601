"""The ResourceAmplification plug-in, and what it and normalization make of one node's annotations."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction

from collector.policy.amplified_status import MAX_RATIO, RATIO_ANNOTATION, amplified
from collector.policy.node_configs import Config, parse_ratios
from collector.policy.nodes import (
    MAX_NORMALIZATION,
    NORMALIZATION_ANNOTATION,
    RAW_ALLOCATABLE_ANNOTATION,
    Node,
    parse_record,
)
from collector.policy.normalization import BadRatio, format_ratio, normalization_ratio, round_ratio
from collector.policy.notice import Notice
from collector.policy.pods import Pod
from collector.policy.quantity import parse_decimal
from collector.policy.resources import NOTHING, RESOURCES, Resource, describe


class ResourceAmplification:
    """Koordinator's steps, by their names."""

    name = "ResourceAmplification"

    def __init__(self) -> None:
        self.config = Config()

    def setup(self, data: Mapping[str, str] | None) -> tuple[Notice, ...]:
        """Call it with the ConfigMap's `data` whenever that changes, or None if there is no such ConfigMap."""
        self.config = self.config.updated(data)
        return self.config.warnings

    def calculate(self, node: Node) -> dict[str, Fraction]:
        """Raises BadRatio."""
        if not self.config.amplification:
            raise BadRatio("There are no good settings yet. Correct the ConfigMap.")
        strategy = self.config.amplification.for_node(node.labels)
        ratios = dict(strategy.resource_amplification_ratio or {}) if strategy.enable else {}
        # A node can write its own annotations, and one that no agent would enforce must not amplify it either.
        normalization = parse_decimal(text := node.annotations.get(NORMALIZATION_ANNOTATION, "1"))
        if normalization is None or not 0 < normalization <= MAX_NORMALIZATION:
            raise BadRatio(
                f"{NORMALIZATION_ANNOTATION} is {text[:40]!r}, not a positive number up to {MAX_NORMALIZATION}. "
                "Remove it."
            )
        if "cpu" in ratios or normalization != 1:
            ratios["cpu"] = ratios.get("cpu", 1) * normalization
        ratios = {resource: round_ratio(ratio) for resource, ratio in ratios.items()}
        for resource, ratio in ratios.items():
            if not 1 <= ratio <= MAX_RATIO:
                raise BadRatio(f"The ratio of {resource[:63]} comes to {float(ratio):g}. Make it 1 to {MAX_RATIO}.")
        return ratios

    def prepare(self, node: Node, ratios: Mapping[str, Fraction]) -> Node:
        pairs = ",".join(f"{json.dumps(resource)}:{format_ratio(ratios[resource])}" for resource in sorted(ratios))
        return _annotated(node, RATIO_ANNOTATION, f"{{{pairs}}}" if ratios else None)

    def need_sync_meta(self, old: Node, new: Node) -> tuple[bool, str]:
        before, after = (node.annotations.get(RATIO_ANNOTATION, "") for node in (old, new))
        if before == after:
            return False, "ratio remains unchanged" if before else "ratio remains empty"
        return True, "ratio changed" if before and after else "new ratio is empty" if before else "old ratio is empty"

    def reset(self, node: Node) -> dict[str, Fraction]:
        """Nothing: ratios do not depend on metrics, so stale metrics do not withdraw them."""
        return {}


@dataclass(frozen=True, slots=True)
class Plan:
    node: Node  # With the annotations that it should have.
    changes: Mapping[str, str | None]  # A merge patch of its annotations.
    warnings: tuple[Notice, ...] = ()


def plan_node(plugin: ResourceAmplification, node: Node) -> Plan:
    """Both annotations change together or, if the plug-in fails, not at all: quotas must not shrink for nothing."""
    if not (plugin.config.amplification and plugin.config.normalization):
        return Plan(node, {})
    new, warnings = node, []
    if parse_record(node.annotations.get(RAW_ALLOCATABLE_ANNOTATION, "{}")) is None:
        message = f"Nothing is amplified, lent or shared while {RAW_ALLOCATABLE_ANNOTATION} is unreadable. Remove it."
        warnings.append(Notice("Warning", "RawAllocatableUnreadable", message))
    try:
        ratio = normalization_ratio(node, plugin.config.normalization)
        new = _annotated(node, NORMALIZATION_ANNOTATION, format_ratio(ratio))
    except BadRatio as error:
        warnings.append(Notice("Warning", "CPUNormalizationFailed", str(error)))
    try:
        new = plugin.prepare(new, plugin.calculate(new))
    except BadRatio as error:
        return Plan(node, {}, (*warnings, Notice("Warning", "ResourceAmplificationFailed", str(error))))
    keys = (NORMALIZATION_ANNOTATION, RATIO_ANNOTATION)
    changes = {key: new.annotations.get(key) for key in keys if new.annotations.get(key) != node.annotations.get(key)}
    return Plan(new, changes, tuple(warnings))


def lowered(node: Node) -> dict[Resource, int]:
    """What its ratio annotation will make of the node's allocatable, for each resource of which that is less."""
    ratios = parse_ratios(node.annotations.get(RATIO_ANNOTATION, "{}")) or {}
    return {
        resource: after
        for resource in RESOURCES
        if (raw := node.raw_allocatable[resource]) is not None
        if (after := amplified(raw, ratios.get(resource))) < (node.allocatable[resource] or 0)
    }


def overcommitted(node: Node, pods: Iterable[Pod]) -> Notice | None:
    """If its ratio annotation lowers the node's allocatable to less than what these pods of it request."""
    placed = sum((pod.request for pod in pods if not pod.is_finished), NOTHING)
    short = [
        f"{describe(each, after)} of {each} is under the {describe(each, placed[each])} that its pods request"
        for each, after in lowered(node).items()
        if after < placed[each]
    ]
    if not short:
        return None
    message = f"Allocatable {' and '.join(short)}. If its kubelet restarts, it fails those that do not fit. Move some."
    return Notice("Warning", "AllocatableUnderRequests", message)


def _annotated(node: Node, key: str, text: str | None) -> Node:
    others = {name: value for name, value in node.annotations.items() if name != key}
    return replace(node, annotations=others if text is None else others | {key: text})
