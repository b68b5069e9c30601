"""The cluster-wide objects that the chart makes for one switch, found by their labels."""

from typing import NamedTuple

import msgspec

from collector.kube.admin import AdminApi
from collector.kube.fleet import INSTANCE_LABEL, Release

BINDINGS = "apis/rbac.authorization.k8s.io/v1/clusterrolebindings"
ROLES = "apis/rbac.authorization.k8s.io/v1/clusterroles"
WEBHOOKS = "apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations"
POLICY_BINDINGS = "apis/admissionregistration.k8s.io/v1/validatingadmissionpolicybindings"
POLICIES = "apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies"
KINDS = (BINDINGS, WEBHOOKS, POLICY_BINDINGS, POLICIES, ROLES)
FINALIZER = "cgpulse.io/cleanup"

_NAMESPACE_LABEL = "cgpulse.io/namespace"
_SWITCH_LABEL = "cgpulse.io/switch"
_SELECTOR = ",".join(("app.kubernetes.io/name=cgpulse", _NAMESPACE_LABEL, INSTANCE_LABEL, _SWITCH_LABEL))


class Part(NamedTuple):
    kind: str
    name: str
    uid: str
    release: Release
    switch: str
    component: str
    profile: str | None
    finalizers: tuple[str, ...]

    @property
    def path(self) -> str:
        return f"{self.kind}/{self.name}"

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
        return self.kind in (BINDINGS, WEBHOOKS) and not self.is_for_hook


async def parts(api: AdminApi, *kinds: str) -> list[Part]:
    found = []
    for kind in kinds:
        async for text in api.items(kind, labels=_SELECTOR):
            metadata = msgspec.json.decode(text)["metadata"]
            labels = metadata["labels"]
            found.append(
                Part(
                    kind,
                    metadata["name"],
                    metadata.get("uid", ""),
                    Release(labels[_NAMESPACE_LABEL], labels[INSTANCE_LABEL]),
                    labels[_SWITCH_LABEL],
                    labels.get("app.kubernetes.io/component", ""),
                    labels.get("cgpulse.io/profile"),
                    tuple(metadata.get("finalizers") or ()),
                )
            )
    return found
