"""What is left of a ResourceQuota."""

from dataclasses import dataclass

from collector.policy.pods import Json
from collector.policy.resources import RESOURCES, Stated


@dataclass(frozen=True, slots=True)
class Quota:
    """Its scopes are not read, so it is taken to cover every pod of its namespace."""

    namespace: str
    requests: Stated
    limits: Stated

    @classmethod
    def from_api(cls, quota: Json) -> "Quota":
        status = quota.get("status") or {}

        def left(*prefixes: str) -> Stated:
            amounts: dict[str, int] = {}
            for prefix in prefixes:
                hard, used = (_with_prefix(status.get(field) or {}, prefix) for field in ("hard", "used"))
                for resource in RESOURCES:
                    if (most := hard[resource]) is not None:
                        amounts[resource] = min(most - (used[resource] or 0), amounts.get(resource, most))
            return Stated(**amounts)

        return cls(quota["metadata"]["namespace"], left("", "requests."), left("limits."))


def _with_prefix(quantities: Json, prefix: str) -> Stated:
    return Stated.from_api({name: quantities[prefix + name] for name in RESOURCES if prefix + name in quantities})
