"""What the cluster says of its workloads now. It adds to a source, and a source does without it."""

import asyncio
import functools
import shutil
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import msgspec

from collector.cli.recommend.pod_names import possible_owners
from collector.cli.recommend.tracks import Subject
from collector.errors import UserError, first_user_error
from collector.kube.kubectl import Kubectl, checked_name
from collector.policy.pods import Container, Json, Pod, Workload
from collector.policy.resources import PROFILES, Resource, Stated

if TYPE_CHECKING:
    from collector.kube.admin import AdminApi

API_VERSIONS = {"Deployment": "apps/v1", "StatefulSet": "apps/v1", "DaemonSet": "apps/v1", "CronJob": "batch/v1"}

_LONGEST_PREFIX = 58  # Of a generated name.

Key = tuple[str, str, str]  # Namespace, kind and name.


@dataclass(frozen=True, slots=True)
class Template:
    pod: Pod  # As it would be admitted: with the API server's defaults and those of its namespace's LimitRange.
    replicas: int | None
    is_borrower: bool
    autoscalers: tuple[Json, ...]

    def container(self, name: str) -> Container | None:
        return next((each for each in self.pod.containers if each.name == name), None)

    def reason_to_keep(self, container: str, resource: Resource) -> str | None:
        if self.is_borrower:
            return "it runs on lent capacity"
        for metric in (metric for each in self.autoscalers for metric in each["spec"].get("metrics") or ()):
            source = metric.get("resource") or metric.get("containerResource") or {}
            is_this = source.get("name") == resource and source.get("container", container) == container
            if is_this and source["target"]["type"] == "Utilization":
                return "an autoscaler scales on the share of it that is used"
        return None


class Inventory:
    """Asks at the first need, so bare series never cause a call. `kubectl` is None if the user said not to ask."""

    def __init__(
        self, kubectl: Kubectl | None, namespaces: Sequence[str], notify: Callable[[str], None], *, is_required: bool
    ) -> None:
        self._kubectl = kubectl
        self._namespaces = namespaces
        self._notify = notify
        self._is_required = is_required
        self._templates: Mapping[Key, Template] | None = None
        self.context: str | None = None  # Set once it has answered.
        self.owner_by_name = functools.cache(self._owner_by_name)

    def load(self) -> Mapping[Key, Template]:
        if self._templates is None:
            self._templates = self._ask()
        return self._templates

    def _ask(self) -> Mapping[Key, Template]:
        if not self._kubectl:
            return {}
        if self._is_required and not shutil.which("kubectl"):
            raise UserError("--kubeconfig and --context take kubectl, which is not on the PATH. Install it.")
        kubectl = self._kubectl.pinned()
        if not (kubectl.context or self._is_required):
            return {}
        try:
            kubectl.check_reachable()
            with first_user_error():
                templates = asyncio.run(_read(kubectl, self._namespaces))
        except UserError as error:
            if self._is_required:
                raise UserError(f"{error} To do without the cluster, give --no-cluster.") from None
            self._notify(f"Went on without the cluster's workloads. {error}")
            return {}
        self.context = kubectl.context
        return templates

    def template(self, subject: Subject) -> Template | None:
        return self.load().get(subject[:3]) if subject.kind in API_VERSIONS else None

    def _owner_by_name(self, namespace: str, pod: str) -> Workload:
        known, guesses = self.load(), list(possible_owners(pod))
        if len(pod) == _LONGEST_PREFIX + 5:
            prefix = pod[:_LONGEST_PREFIX]
            fitting = [Workload(*key[1:]) for key in known if key[0] == namespace and f"{key[2]}-".startswith(prefix)]
            guesses = fitting + guesses if len(fitting) == 1 else guesses
        return next((guess for guess in guesses if (namespace, *guess) in known), guesses[0])


async def _read(kubectl: Kubectl, namespaces: Sequence[str]) -> dict[Key, Template]:
    from collector.kube.admin import as_user

    places = [f"namespaces/{checked_name(name, 'namespace')}/" for name in namespaces] or [""]

    async def objects(api: "AdminApi", group: str, plural: str) -> AsyncIterator[tuple[str, Json]]:
        for place in places:
            async for text in api.items(f"{group}/{place}{plural}"):
                item = msgspec.json.decode(text)
                yield item["metadata"]["namespace"], item

    async with as_user(kubectl) as api:
        defaults = {
            namespace: rule
            async for namespace, item in objects(api, "api/v1", "limitranges")
            for rule in item["spec"].get("limits") or ()
            if rule["type"] == "Container"
        }
        autoscalers: dict[Key, tuple[Json, ...]] = {}
        async for namespace, item in objects(api, "apis/autoscaling/v2", "horizontalpodautoscalers"):
            key = namespace, item["spec"]["scaleTargetRef"]["kind"], item["spec"]["scaleTargetRef"]["name"]
            autoscalers[key] = (*autoscalers.get(key, ()), item)
        templates = {}
        for kind, version in API_VERSIONS.items():
            async for namespace, item in objects(api, f"apis/{version}", f"{kind.lower()}s"):
                key = namespace, kind, item["metadata"]["name"]
                templates[key] = _template(item, defaults.get(namespace, {}), autoscalers.get(key, ()))
    return templates


def _template(workload: Json, defaults: Json, autoscalers: tuple[Json, ...]) -> Template:
    spec = workload["spec"]
    template = (spec["jobTemplate"]["spec"] if "jobTemplate" in spec else spec)["template"]
    views = [Pod.from_api(template, profile) for profile in PROFILES.values()]
    requests, limits = (Stated.from_api(defaults.get(field)) for field in ("defaultRequest", "default"))
    containers = tuple(
        replace(
            each,
            requests=each.requests.otherwise(each.limits).otherwise(requests),
            limits=each.limits.otherwise(limits),
        )
        for each in views[0].containers
    )
    replicas = spec.get("replicas", (workload.get("status") or {}).get("desiredNumberScheduled"))
    is_borrower = any(view.is_borrower for view in views)
    return Template(replace(views[0], containers=containers), replicas, is_borrower, autoscalers)
