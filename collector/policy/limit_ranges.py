"""What a namespace's LimitRanges allow a container to request and be limited to."""

import functools
import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction

from collector.policy.pods import Json
from collector.policy.quantity import parse_quantity
from collector.policy.resources import RESOURCES, Resource, Stated


@dataclass(frozen=True, slots=True)
class Bounds:
    """Of one resource, in millicores or bytes."""

    least: int = 0
    most: int | None = None
    ratio: Fraction | None = None  # The most that the limit may be, in requests.

    def __and__(self, other: "Bounds") -> "Bounds":
        return Bounds(
            max(self.least, other.least),
            min((most for most in (self.most, other.most) if most is not None), default=None),
            min(filter(None, (self.ratio, other.ratio)), default=None),
        )

    def nearest_limit(self, wanted: int) -> int | None:
        """None if there is none. It stays above the least request where it can, which keeps a pod Burstable."""
        limit = max(wanted, self.least + 1)
        limit = limit if self.most is None else min(limit, self.most)
        return limit if limit >= max(self.least, 1) else None

    def least_request(self, limit: int) -> int:
        if self.ratio is None:
            return self.least
        # The API server divides in floating point, so an exact fit may be refused.
        return min(limit, max(self.least, math.floor(limit / self.ratio) + 1))


@dataclass(frozen=True, slots=True)
class LimitRanges:
    rules: tuple[tuple[str, Resource, Bounds], ...] = ()  # Each for a "Container" or a "Pod".

    @classmethod
    def from_api(cls, *limit_ranges: Json) -> "LimitRanges":
        return cls(
            tuple(
                (item["type"], resource, _bounds(item, resource))
                for limit_range in limit_ranges
                for item in (limit_range.get("spec") or {}).get("limits") or ()
                if item.get("type") in ("Container", "Pod")
                for resource in RESOURCES
            )
        )

    @classmethod
    def joined(cls, parts: Iterable["LimitRanges"]) -> "LimitRanges":
        return cls(tuple(rule for part in parts for rule in part.rules))

    def bounds(self, kind: str, resource: Resource) -> Bounds:
        """What all the rules for a "Container", or all those for a "Pod", allow."""
        return functools.reduce(
            operator.and_, (rule[2] for rule in self.rules if rule[:2] == (kind, resource)), Bounds()
        )

    def per_container(self, resource: Resource, containers: int) -> Bounds:
        """A pod's bounds are split evenly among its app containers and sidecars."""
        pod, parts = self.bounds("Pod", resource), max(containers, 1)
        share = Bounds(-(-pod.least // parts), pod.most and pod.most // parts, pod.ratio)
        return self.bounds("Container", resource) & share


UNBOUNDED = LimitRanges()


def _bounds(item: Json, resource: Resource) -> Bounds:
    ratio = (item.get("maxLimitRequestRatio") or {}).get(resource)
    return Bounds(
        Stated.from_api(item.get("min"))[resource] or 0,
        Stated.from_api(item.get("max"))[resource],
        None if ratio is None else parse_quantity(ratio),
    )
