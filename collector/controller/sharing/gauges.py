"""The slice of each node, as the leader's metrics."""

from prometheus_client import CollectorRegistry, Gauge

from collector.policy.sharing import Slot
from collector.policy.sharing_upkeep import Upkeep

_HELP = {
    "slots": "The slots into which the node's slice is cut.",
    "taken_slots": "Slots of running, starting and respawning containers.",
    "slot_cpu_cores": "The CPU limit of one slot.",
    "slot_memory_bytes": "The memory limit of one slot.",
    "deferred_pods": "Members with a change of limits that cannot be made now.",
    "unresizable_pods": "Members whose limits differ from the slot and can never follow it.",
}


class Gauges:
    def __init__(self, registry: CollectorRegistry) -> None:
        self._gauges = [
            Gauge(f"cgpulse_sharing_{name}", text, ["node"], registry=registry) for name, text in _HELP.items()
        ]

    def show(self, node_name: str, slot: Slot, taken: int, upkeep: Upkeep) -> None:
        sizes = slot.limits.cpu / 1000, slot.limits.memory
        values = slot.count, taken, *sizes, len(upkeep.deferred), len(upkeep.not_applicable)
        for gauge, value in zip(self._gauges, values, strict=True):
            gauge.labels(node_name).set(value)

    def clear(self, node_name: str) -> None:
        for gauge in self._gauges:
            gauge.remove(node_name)
