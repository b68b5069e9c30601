"""What is kept of autoscalers and of their targets."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import msgspec

from collector.kube.ref import Ref
from collector.policy.labels import Requirement, selects
from collector.policy.pods import Container, Json, Pod, Workload
from collector.policy.rightsizing.manager import BUILT_IN
from collector.policy.rightsizing.spec import API_PATH, Evpa, InvalidSpec, TargetKey

API_VERSION, KIND = API_PATH.removeprefix("apis/"), "EffectiveVerticalPodAutoscaler"
TARGET_GROUPS = dict.fromkeys(("Deployment", "StatefulSet", "DaemonSet", "ReplicaSet"), "apps") | {
    "Job": "batch",
    "CronJob": "batch",
}
LEAST_READY_FOR_EVICTION = 2

_KEPT_METADATA = ("name", "namespace", "uid", "labels", "generation", "resourceVersion", "creationTimestamp")
_POLICY_FIELDS = {"containerName", "minAllowed", "maxAllowed", "controlledResources", "controlledValues"}
_POLICY_FIELDS |= {"scaleUpPolicy", "scaleDownPolicy"}


@dataclass(frozen=True, slots=True)
class Autoscaler:
    ref: Ref
    generation: int
    encoded: bytes  # A fifth of the size that it has when decoded.
    spec: Evpa | None
    error: str = ""  # Why there is no spec.

    @classmethod
    def from_api(cls, item: Json) -> "Autoscaler":
        metadata = {key: item["metadata"][key] for key in _KEPT_METADATA if key in item["metadata"]}
        kept = {"apiVersion": API_VERSION, "kind": KIND, "metadata": metadata}
        kept |= {"spec": item.get("spec") or {}, "status": item.get("status") or {}}
        ref = Ref.of(API_VERSION, KIND, item)
        known = ref, metadata.get("generation", 0), msgspec.json.encode(kept)
        try:
            spec = Evpa.from_api(kept)
        except InvalidSpec as error:
            return cls(*known, None, str(error))
        is_read_by_estimator = any(each.type not in BUILT_IN for each in spec.estimators)
        return cls(*known, spec if is_read_by_estimator else replace(spec, json={}))

    @property
    def json(self) -> Json:
        return msgspec.json.decode(self.encoded, type=dict)

    @property
    def target(self) -> TargetKey | None:
        """None unless it is of a kind that can be sized. Other API groups have kinds of the same names."""
        if self.spec is None:
            return None
        target = self.spec.target
        is_known = TARGET_GROUPS.get(target.kind) == target.api_version.partition("/")[0]
        return TargetKey(self.ref.namespace, target.kind, target.name) if is_known else None

    @property
    def mode(self) -> str:
        return self.spec.update_mode if self.spec else "Off"

    @property
    def status(self) -> Json:
        status: Json = self.json["status"]
        return status

    @property
    def seniority(self) -> tuple[str, str]:
        return self.json["metadata"].get("creationTimestamp", ""), self.ref.name

    @property
    def least_ready(self) -> int:
        return max((self.json["spec"].get("updatePolicy") or {}).get("minReplicas") or 0, LEAST_READY_FOR_EVICTION)

    @property
    def stray_fields(self) -> list[str]:
        policies = self.json["spec"]["resourcePolicy"]["containerPolicies"] if self.spec else ()
        return sorted({key for policy in policies for key in policy} - _POLICY_FIELDS)


@dataclass(frozen=True, slots=True)
class Template:
    """A workload's selector, and its containers that can be sized."""

    key: TargetKey
    labels: tuple[tuple[str, str], ...]  # matchLabels, in order.
    requirements: tuple[Requirement, ...]
    containers: tuple[Container, ...]
    replicas: int  # The pods that it should have. 0 for a Job.

    @classmethod
    def from_api(cls, kind: str, item: Json) -> "Template":
        spec = item["spec"]["jobTemplate"]["spec"] if kind == "CronJob" else item["spec"]
        selector = spec.get("selector") or {}
        return cls(
            TargetKey(item["metadata"]["namespace"], kind, item["metadata"]["name"]),
            tuple(sorted((selector.get("matchLabels") or {}).items())),
            tuple(map(_requirement, selector.get("matchExpressions") or ())),
            tuple(each for each in Pod.from_api(spec["template"]).containers if each.role != "init"),
            spec.get("replicas") or (item.get("status") or {}).get("desiredNumberScheduled") or 0,
        )

    def selects(self, labels: Mapping[str, str], workload: Workload) -> bool:
        """A CronJob has no selector, so its pods are known by their owner."""
        if self.key.kind == "CronJob":
            return workload == (self.key.kind, self.key.name)
        return (
            bool(self.labels or self.requirements)
            and all(labels.get(key) == value for key, value in self.labels)
            and selects(self.requirements, labels)
        )


def _requirement(expression: Json) -> Requirement:
    return Requirement.of(expression["key"], expression["operator"], expression.get("values") or ())
