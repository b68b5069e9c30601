"""What lending has left in a cluster: agents, nodes that advertise, and borrowers."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from collector.kube.admin import AdminApi
from collector.kube.agent_pods import AGENT_LABELS
from collector.kube.ref import FIELD_MANAGER
from collector.policy.nodes import LENDING_ANNOTATION, Node
from collector.policy.pods import Json, Pod
from collector.policy.resources import PROFILES, RESOURCES, UNSTATED, Profile

NODES = "api/v1/nodes"
PODS = "api/v1/pods"
INSTANCE_LABEL = "app.kubernetes.io/instance"
UNFINISHED = "status.phase!=Succeeded,status.phase!=Failed"


class Release(NamedTuple):
    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


class Borrower(NamedTuple):
    pod: Pod
    profile: Profile


@dataclass(frozen=True, slots=True)
class FleetNode:
    is_stopped: bool
    advertised: Mapping[Profile, Node]  # Under each profile of which it has a resource.
    written: frozenset[Profile]  # Those that cgpulse wrote. The others may be crane's or Caelus's.

    @classmethod
    def from_api(cls, node: Json) -> "FleetNode":
        metadata = node["metadata"]
        views = {profile: Node.from_api(node, profile) for profile in PROFILES.values()}
        advertised = {
            profile: Node(view.name, lent_capacity=view.lent_capacity, lent_allocatable=view.lent_allocatable)
            for profile, view in views.items()
            if not view.lent_capacity == view.lent_allocatable == UNSTATED
        }
        owned = written_keys(node, "status", "capacity") | written_keys(node, "status", "allocatable")
        return cls(
            (metadata.get("annotations") or {}).get(LENDING_ANNOTATION) == "stopped",
            advertised,
            frozenset(each for each in advertised if any(each.name(name) in owned for name in RESOURCES)),
        )


def written_keys(item: Json, section: str, field: str) -> set[str]:
    """The keys of one of an object's maps that cgpulse was the last to change."""
    return {
        key.removeprefix("f:")
        for entry in item["metadata"].get("managedFields") or ()
        if entry.get("manager") == FIELD_MANAGER
        for key in entry.get("fieldsV1", {}).get(f"f:{section}", {}).get(f"f:{field}", ())
    }


async def agents(api: AdminApi) -> dict[str, set[Release]]:
    """By node, the releases that have a pod there, running or not."""
    found = defaultdict(set)
    async for text in api.items(PODS, labels=AGENT_LABELS):
        pod = Pod.from_api(msgspec.json.decode(text))
        if pod.node_name:
            found[pod.node_name].add(Release(pod.namespace, pod.labels.get(INSTANCE_LABEL, "")))
    return dict(found)


async def nodes(api: AdminApi, labels: str) -> dict[str, FleetNode]:
    decoded = (msgspec.json.decode(text) async for text in api.items(NODES, labels=labels))
    return {node["metadata"]["name"]: FleetNode.from_api(node) async for node in decoded}


async def borrowers(api: AdminApi, profiles: Collection[Profile]) -> list[Borrower]:
    """Those that have not finished, with or without a node."""
    found = []
    async for text in api.items(PODS, fields=UNFINISHED):
        for profile in profiles:
            # Most pods are online, and need no decoding.
            if any(profile.name(resource).encode() in text for resource in RESOURCES):
                pod = Pod.from_api(msgspec.json.decode(text), profile)
                if pod.is_borrower:
                    found.append(Borrower(pod, profile))
    return found
