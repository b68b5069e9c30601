"""The assigner: a group's slice of a node is cut into equal slots, and each container gets one as its limits."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from fractions import Fraction

from collector.errors import UserError
from collector.policy.limit_ranges import UNBOUNDED, Bounds, LimitRanges
from collector.policy.nodes import Node
from collector.policy.notice import Notice
from collector.policy.pins import HOSTNAME_LABEL, Pin
from collector.policy.pods import Json, Pod
from collector.policy.quantity import parse_decimal
from collector.policy.resources import RESOURCES, Amounts, Stated, describe, format_amount

SMALLEST_SLOT = Amounts(10, 16 << 20)
PROVISIONAL_SLOT = Amounts(100, 512 << 20)  # For a pod whose node is not known yet.


@dataclass(frozen=True, slots=True)
class Group:
    namespace: str
    labels: Mapping[str, str]

    def __post_init__(self) -> None:
        if not self.labels:
            raise UserError("A sharing group with no labels would be the whole namespace. Give it at least one.")

    @classmethod
    def selected_by(cls, configuration: Json) -> list["Group"]:
        """From the chart's MutatingWebhookConfiguration, which selects just the members."""
        return [
            cls(namespace, labels)
            for webhook in configuration.get("webhooks") or ()
            if (labels := webhook.get("objectSelector", {}).get("matchLabels"))
            for expression in webhook.get("namespaceSelector", {}).get("matchExpressions") or ()
            if expression["operator"] == "In"
            for namespace in expression["values"]
        ]

    @property
    def label_selector(self) -> str:
        return ",".join(map("=".join, self.labels.items()))

    def __contains__(self, pod: Pod) -> bool:
        return pod.namespace == self.namespace and self.labels.items() <= pod.labels.items() and not pod.is_borrower


@dataclass(frozen=True, slots=True)
class SharingSettings:
    fraction: Fraction = Fraction(1, 10)  # Outside (0, 1] it means no limit.
    annotation: str = "bitflow-resource-limit"  # Overrides the fraction on one Node.
    initial_slots: int = 2
    factor: Fraction = Fraction(2)
    hold: float = 30.0  # How long a larger slot must last before limits are raised to it.
    respawn_window: float = 120.0

    def __post_init__(self) -> None:
        if self.initial_slots < 1:
            raise UserError(f"A slice cannot have {self.initial_slots} slots. Start with 1 or more.")

    @property
    def growth(self) -> Fraction:
        return Fraction(str(self.factor)) if self.factor > 1 else Fraction(2)


DEFAULTS = SharingSettings()


@dataclass(frozen=True, slots=True)
class Respawning:
    """Holds slots for a pod that is expected shortly, so that limits do not grow and shrink again."""

    name: str
    node_name: str
    containers: int
    since: float


@dataclass(frozen=True, slots=True)
class Slot:
    limits: Amounts
    count: int
    exact: Amounts  # Before it was raised to the smallest slot.


def node_fraction(node: Node, settings: SharingSettings = DEFAULTS) -> Fraction | None:
    """The group's fraction of the node, or None for no limit."""
    annotated = _number(node.annotations.get(settings.annotation, ""))
    fraction = Fraction(str(settings.fraction)) if annotated is None else annotated
    return fraction if 0 < fraction <= 1 else None


def _number(text: str) -> Fraction | None:
    digits, has_exponent, exponent = text.strip().lower().partition("e")
    number, power = parse_decimal(digits), parse_decimal(exponent) if has_exponent else Fraction(0)
    if number is None or power is None or power.denominator != 1 or abs(power) > 308:
        return None
    return number * Fraction(10) ** power.numerator


def slot_count(needed: int, settings: SharingSettings = DEFAULTS) -> int:
    slots, growth = settings.initial_slots, settings.growth
    while slots < needed:
        slots = max(slots + 1, math.floor(slots * growth + Fraction(1, 2)))
    return slots


def node_slot(node: Node, needed: int, settings: SharingSettings = DEFAULTS) -> Slot | None:
    """The slot when `needed` containers share the slice. None with no limit, or if raw allocatable is unknown."""
    fraction, raw = node_fraction(node, settings), node.raw_allocatable
    if fraction is None or not raw.cpu or not raw.memory:
        return None
    count = slot_count(needed, settings)
    exact = Amounts(raw.cpu * fraction // count, raw.memory * fraction // count)
    return Slot(exact.at_least(SMALLEST_SLOT), count, exact)


def node_warnings(node: Node, slot: Slot | None, settings: SharingSettings = DEFAULTS) -> list[Notice]:
    warnings = []
    if (text := node.annotations.get(settings.annotation, "").strip()) and _number(text) is None:
        message = f"The annotation {settings.annotation} is ignored: {text[:40]!r} is no number. Write one like 0.25."
        warnings.append(Notice("Warning", "ShareAnnotationIgnored", message))
    if slot and slot.limits != slot.exact:
        raised = " and ".join(describe(r, slot.limits[r]) for r in RESOURCES if slot.limits[r] > slot.exact[r])
        message = (
            f"The shared slice may be exceeded: each of its {slot.count} slots is raised to the minimum of {raised}. "
            f"Run fewer members here, or raise the annotation {settings.annotation}."
        )
        warnings.append(Notice("Warning", "ShareTooSmall", message))
    return warnings


def slots_taken(pod: Pod) -> int:
    """Ordinary init containers take none, since the others wait for them."""
    return sum(container.role != "init" for container in pod.containers)


def is_settled(pod: Pod) -> bool:
    """Whether the pod ends a respawning entry of its name."""
    return pod.node_name is not None and not pod.is_terminating


def count_containers(
    node_name: str,
    members: Iterable[Pod],
    respawning: Iterable[Respawning] = (),
    now: float = 0.0,
    settings: SharingSettings = DEFAULTS,
    *,
    placing: str | None = None,
) -> int:
    """The slots that are taken on a node, other than by a pod of the name `placing`."""
    counts = {
        entry.name: entry.containers
        for entry in respawning
        if entry.node_name == node_name and now - entry.since < settings.respawn_window
    }
    for pod in members:
        if pod.node_name == node_name and (pod.name in counts if pod.is_terminating else not pod.is_finished):
            counts[pod.name] = slots_taken(pod)
        elif is_settled(pod):
            counts.pop(pod.name, None)
    return sum(count for name, count in counts.items() if name != placing)


def find_node(pod: Pod, nodes: Iterable[Node]) -> Node | None:
    """The node that the pod is on, or the only one that it can be put on."""
    match Pin("name", pod.node_name) if pod.node_name else pod.pin:
        case Pin("name", name):
            return next((node for node in nodes if node.name == name), None)
        case Pin("hostname", hostname):
            found = [node for node in nodes if node.labels.get(HOSTNAME_LABEL) == hostname]
            return found[0] if len(found) == 1 else None
    return None


def assign(
    pod: Pod,
    nodes: Collection[Node],
    members: Iterable[Pod],
    respawning: Iterable[Respawning] = (),
    now: float = 0.0,
    settings: SharingSettings = DEFAULTS,
) -> Amounts | None:
    """The limits for each container of a new member, or None for no limit."""
    node = find_node(pod, nodes)
    if node is None:
        # A limit can never be removed, so none is set where no node could want one.
        is_wanted = 0 < settings.fraction <= 1 or any(node_fraction(other, settings) for other in nodes)
        return PROVISIONAL_SLOT if is_wanted else None
    if node_fraction(node, settings) is None:
        return None
    counted = count_containers(node.name, members, respawning, now, settings, placing=pod.name)
    slot = node_slot(node, counted + slots_taken(pod), settings)
    return slot.limits if slot else PROVISIONAL_SLOT


def with_limits(pod: Json, limits: Amounts | None, ranges: LimitRanges = UNBOUNDED) -> Json:
    """A new pod's JSON with these limits in every container, and requests of 0 or the least that `ranges` allow.

    The API would refuse what breaks a LimitRange or passes the pod's own limits, so those come first.
    """
    if limits is None:
        return pod
    spec = pod["spec"]
    own_limits = Stated.from_api((spec.get("resources") or {}).get("limits"))
    containers = slots_taken(Pod.from_api(pod))
    figures: dict[str, dict[str, str]] = {"limits": {}, "requests": {}}
    for resource in RESOURCES:
        bounds = ranges.per_container(resource, containers) & Bounds(most=own_limits[resource] or None)
        if (limit := bounds.nearest_limit(limits[resource])) is not None:
            figures["limits"][resource] = format_amount(resource, limit)
            # Left out, a request would equal the limit.
            figures["requests"][resource] = format_amount(resource, bounds.least_request(limit))

    def limited(container: Json) -> Json:
        resources = container.get("resources") or {}
        merged = {part: {**(resources.get(part) or {}), **values} for part, values in figures.items()}
        return {**container, "resources": {**resources, **merged}}

    lists = {field: list(map(limited, spec[field])) for field in ("initContainers", "containers") if spec.get(field)}
    return {**pod, "spec": {**spec, **lists}}
