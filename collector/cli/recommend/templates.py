"""Workloads as the API server has them, each with what else has a say in its requests."""

from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import msgspec

from collector.kube.kubectl import checked_name
from collector.policy.limit_ranges import UNBOUNDED, LimitRanges
from collector.policy.pods import Container, Json, Pod
from collector.policy.resources import PROFILES, Resource, Stated
from collector.policy.rightsizing.horizontal import Horizontal
from collector.policy.sharing import Group

if TYPE_CHECKING:
    from collector.kube.admin import AdminApi

API_VERSIONS = {"Deployment": "apps/v1", "StatefulSet": "apps/v1", "DaemonSet": "apps/v1", "CronJob": "batch/v1"}

_WEBHOOKS = "apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations"

Key = tuple[str, str, str]  # Namespace, kind and name.


@dataclass(frozen=True, slots=True)
class Template:
    pod: Pod  # As it would be admitted: with the API server's defaults and those of its namespace's LimitRange.
    replicas: int | None
    is_borrower: bool = False
    is_shared: bool = False
    horizontals: Sequence[Horizontal] = ()
    ranges: LimitRanges = UNBOUNDED

    def container(self, name: str) -> Container | None:
        return next((each for each in self.pod.containers if each.name == name), None)

    def reason_to_keep(self, container: str, resource: Resource) -> str | None:
        if self.is_borrower:
            return "it runs on lent capacity"
        if self.is_shared:
            return "its sharing group sizes it"
        if any(each.scales_on(container, resource) for each in self.horizontals):
            return "an autoscaler scales on the share of it that is used"
        return "it asks for exclusive CPUs" if resource == "cpu" and self.pod.wants_exclusive_cpus else None


async def read_groups(api: "AdminApi") -> list[Group]:
    configurations = api.items(_WEBHOOKS, labels="cgpulse.io/switch=sharing")
    return [group async for text in configurations for group in Group.selected_by(msgspec.json.decode(text))]


async def read_templates(api: "AdminApi", namespaces: Sequence[str], groups: Sequence[Group]) -> dict[Key, Template]:
    places = [f"namespaces/{checked_name(name, 'namespace')}/" for name in namespaces] or [""]

    async def objects(group: str, plural: str) -> AsyncIterator[tuple[str, Json]]:
        for place in places:
            async for text in api.items(f"{group}/{place}{plural}"):
                item = msgspec.json.decode(text)
                yield item["metadata"]["namespace"], item

    ranges: dict[str, list[Json]] = defaultdict(list)
    async for namespace, item in objects("api/v1", "limitranges"):
        ranges[namespace].append(item)
    horizontals: dict[Key, list[Horizontal]] = defaultdict(list)
    async for _, item in objects("apis/autoscaling/v2", "horizontalpodautoscalers"):
        horizontal = Horizontal.from_api(item)
        horizontals[horizontal.target].append(horizontal)
    templates = {}
    for kind, version in API_VERSIONS.items():
        async for namespace, item in objects(f"apis/{version}", f"{kind.lower()}s"):
            key = namespace, kind, item["metadata"]["name"]
            templates[key] = _template(item, ranges[namespace], horizontals[key], groups)
    return templates


def _template(
    workload: Json, ranges: Sequence[Json], horizontals: Sequence[Horizontal], groups: Sequence[Group]
) -> Template:
    spec = workload["spec"]
    template = (spec["jobTemplate"]["spec"] if "jobTemplate" in spec else spec)["template"]
    views = [Pod.from_api(template, profile) for profile in PROFILES.values()]
    containers = tuple(_with_defaults(each, ranges) for each in views[0].containers)
    pod = replace(views[0], namespace=workload["metadata"]["namespace"], containers=containers)
    return Template(
        pod,
        replicas=spec.get("replicas", (workload.get("status") or {}).get("desiredNumberScheduled")),
        is_borrower=any(view.is_borrower for view in views),
        is_shared=any(pod in group for group in groups),
        horizontals=horizontals,
        ranges=LimitRanges.from_api(*ranges),
    )


def _with_defaults(container: Container, ranges: Sequence[Json]) -> Container:
    requests, limits = container.requests.otherwise(container.limits), container.limits
    for rule in (rule for item in ranges for rule in item["spec"].get("limits") or () if rule["type"] == "Container"):
        requests = requests.otherwise(Stated.from_api(rule.get("defaultRequest")))
        limits = limits.otherwise(Stated.from_api(rule.get("default")))
    return replace(container, requests=requests, limits=limits)
