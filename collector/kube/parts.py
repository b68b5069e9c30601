"""The objects that the chart makes for one switch, found by their labels."""

from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from collector.kube.admin import AdminApi
from collector.kube.fleet import INSTANCE_LABEL, Release
from collector.policy.pods import Json

_RBAC, _ADMISSION = "apis/rbac.authorization.k8s.io/v1", "apis/admissionregistration.k8s.io/v1"
BINDINGS, ROLES = f"{_RBAC}/clusterrolebindings", f"{_RBAC}/clusterroles"
WEBHOOKS = f"{_ADMISSION}/mutatingwebhookconfigurations"
_POWERS = (BINDINGS, f"{_RBAC}/rolebindings", WEBHOOKS)
KINDS = (
    *_POWERS,
    f"{_ADMISSION}/validatingadmissionpolicybindings",
    f"{_ADMISSION}/validatingadmissionpolicies",
    ROLES,
    f"{_RBAC}/roles",
)
FINALIZER = "cgpulse.io/cleanup"
CONTROLLER = "controller"  # Stands for the switch in what the controller needs for any.

_NAMESPACE_LABEL = "cgpulse.io/namespace"
_SWITCH_LABEL = "cgpulse.io/switch"
_SELECTOR = ",".join(("app.kubernetes.io/name=cgpulse", _NAMESPACE_LABEL, INSTANCE_LABEL, _SWITCH_LABEL))


class Part(NamedTuple):
    kind: str  # The path that lists it.
    item: Json

    @property
    def metadata(self) -> Json:
        metadata: Json = self.item["metadata"]
        return metadata

    @property
    def labels(self) -> Mapping[str, str]:
        labels: Mapping[str, str] = self.metadata["labels"]
        return labels

    @property
    def path(self) -> str:
        group, _, plural = self.kind.rpartition("/")
        where = f"namespaces/{namespace}/" if (namespace := self.metadata.get("namespace")) else ""
        return f"{group}/{where}{plural}/{self.metadata['name']}"

    @property
    def release(self) -> Release:
        return Release(self.labels[_NAMESPACE_LABEL], self.labels[INSTANCE_LABEL])

    @property
    def switch(self) -> str:
        return self.labels[_SWITCH_LABEL]

    @property
    def component(self) -> str | None:
        return self.labels.get("app.kubernetes.io/component")

    @property
    def is_guard(self) -> bool:
        """Of the policy that keeps the switch from being removed before a cleanup."""
        return self.component == "guard"

    @property
    def is_for_hook(self) -> bool:
        return self.component == "cleanup"

    @property
    def is_power(self) -> bool:
        """Whether the switch can write for as long as this exists."""
        return self.kind in _POWERS and not self.is_for_hook


async def parts(api: AdminApi, *kinds: str) -> list[Part]:
    found = [Part(kind, msgspec.json.decode(text)) for kind in kinds async for text in api.items(kind, _SELECTOR)]
    # Any tenant can label a Role, so one counts only if it is named after a cluster-wide part.
    names = {each.metadata["name"] for each in found if not each.metadata.get("namespace")}
    return [each for each in found if each.metadata["name"] in names]
