"""Which targets a caller wants, and may see."""

from collections.abc import Iterable
from dataclasses import dataclass

from collector.policy.labels import Requirement, selects
from collector.sampling.targets import Target

Scope = frozenset[str] | None  # The namespaces that a caller may see; None for the whole node.


def is_visible(target: Target, scope: Scope) -> bool:
    return scope is None or target.identity.namespace in scope


@dataclass(frozen=True)
class Selector:
    """A target must match every field that is not empty."""

    ids: frozenset[int] = frozenset()
    kinds: frozenset[int] = frozenset()
    paths: frozenset[str] = frozenset()
    subtrees: tuple[str, ...] = ()  # Each ends in a slash.
    namespaces: frozenset[str] = frozenset()
    pods: frozenset[str] = frozenset()
    containers: frozenset[str] = frozenset()
    labels: tuple[Requirement, ...] = ()
    scope: Scope = None

    def matches(self, target: Target) -> bool:
        names = target.identity
        return (
            is_visible(target, self.scope)
            and (not self.ids or target.id in self.ids)
            and (not self.kinds or target.kind in self.kinds)
            and (not self.paths or target.path in self.paths)
            and (not self.subtrees or f"{target.path}/".startswith(self.subtrees))
            and (not self.namespaces or names.namespace in self.namespaces)
            and (not self.pods or names.pod in self.pods)
            and (not self.containers or names.container in self.containers)
            # Only pods have labels: "!canary" must not select the node's own services.
            and (not self.labels or (bool(names.pod) and selects(self.labels, names.pod_labels)))
        )

    def filter(self, targets: Iterable[Target]) -> list[Target]:
        return [target for target in targets if self.matches(target)]
