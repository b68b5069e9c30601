"""Which requests a HorizontalPodAutoscaler depends on, and so must be left alone."""

from dataclasses import dataclass

from collector.policy.pods import Json
from collector.policy.resources import RESOURCES, Resource
from collector.policy.rightsizing.spec import TargetKey


@dataclass(frozen=True, slots=True)
class Horizontal:
    """A HorizontalPodAutoscaler, and the requests that it divides usage by."""

    name: str
    target: TargetKey
    resources: frozenset[tuple[str, Resource]]  # Each with a container's name, or "*".

    @classmethod
    def from_api(cls, item: Json) -> "Horizontal":
        spec, metadata = item["spec"], item["metadata"]
        default: list[Json] = [{"resource": {"name": "cpu", "target": {"type": "Utilization"}}}]
        sources = (each.get("resource") or each.get("containerResource") for each in spec.get("metrics") or default)
        return cls(
            metadata["name"],
            TargetKey(metadata["namespace"], spec["scaleTargetRef"]["kind"], spec["scaleTargetRef"]["name"]),
            frozenset(
                (source.get("container", "*"), source["name"])
                for source in sources
                if source and source["name"] in RESOURCES and _is_by_utilization(source["target"])
            ),
        )

    def scales_on(self, container: str, resource: Resource) -> bool:
        return not self.resources.isdisjoint({(container, resource), ("*", resource)})


def _is_by_utilization(target: Json) -> bool:
    """Kubernetes goes by the field that is set, whatever the type says."""
    return target.get("averageUtilization") is not None or target.get("type") == "Utilization"
