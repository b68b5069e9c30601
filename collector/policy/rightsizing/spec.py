"""crane's EffectiveVerticalPodAutoscaler, checked and with its defaults filled in."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Literal, NamedTuple

import msgspec

from collector.errors import UserError
from collector.policy.pods import Json
from collector.policy.quantity import BadQuantity
from collector.policy.resources import RESOURCES, UNSTATED, Resource, Stated

API_PATH = "apis/autoscaling.crane.io/v1alpha1"
MAX_ESTIMATORS = 16

UpdateMode = Literal["Off", "Initial", "Auto", "InPlaceOrRecreate", "Recreate"]
ControlledValues = Literal["RequestsAndLimits", "RequestsOnly"]
_Name = Annotated[str, msgspec.Meta(min_length=1, max_length=253)]
_Count = Annotated[int, msgspec.Meta(ge=0)]


class InvalidSpec(UserError):
    """The object's `Ready` condition is False, with reason `FailedValidation`."""


class _Api(msgspec.Struct, frozen=True, rename="camel"):
    """Read from JSON as it is."""


class TargetRef(_Api, frozen=True):
    kind: _Name
    name: _Name
    api_version: str = "apps/v1"


class TargetKey(NamedTuple):
    namespace: str
    kind: str
    name: str


class EstimatorSpec(_Api, frozen=True):
    type: _Name
    priority: int = 0
    config: dict[str, str] = {}


@dataclass(frozen=True, slots=True)
class ScalePolicy:
    is_on: bool
    window_seconds: int
    thresholds: Stated  # Percentages of the current request.


SCALE_UP = ScalePolicy(True, 150, Stated(95, 95))
SCALE_DOWN = ScalePolicy(True, 43200, Stated(80, 80))
DEFAULT_ESTIMATORS = (EstimatorSpec("OOM"), EstimatorSpec("Calibrated"))


@dataclass(frozen=True, slots=True)
class ContainerPolicy:
    min_allowed: Stated = UNSTATED
    max_allowed: Stated = UNSTATED
    controlled_resources: tuple[Resource, ...] = RESOURCES
    controlled_values: ControlledValues = "RequestsAndLimits"
    scale_up: ScalePolicy = SCALE_UP
    scale_down: ScalePolicy = SCALE_DOWN


@dataclass(frozen=True, slots=True)
class Evpa:
    """With only a target, it is the default for every container."""

    target: TargetRef
    namespace: str = "default"
    name: str = ""
    update_mode: UpdateMode = "Off"
    estimators: tuple[EstimatorSpec, ...] = DEFAULT_ESTIMATORS
    policies: Mapping[str, ContainerPolicy] = field(default_factory=lambda: {"*": ContainerPolicy()})
    json: Json = field(default_factory=dict)  # The whole object, for External.

    def policy_for(self, container: str) -> ContainerPolicy | None:
        """None for a container that is to be left alone."""
        return self.policies.get(container) or self.policies.get("*")

    @classmethod
    def from_api(cls, evpa: Json) -> "Evpa":
        try:
            given = msgspec.convert(evpa, _Object)
        except msgspec.ValidationError as error:
            cause = str(error)[:300].replace("`$.", "`").replace(" - at ", " at ")
            raise InvalidSpec(f"{cause}. Correct that field of the EffectiveVerticalPodAutoscaler.") from None
        spec = given.spec
        estimators = list(spec.resource_estimators or ())
        types = {estimator.type for estimator in estimators}
        estimators += [] if "OOM" in types else [EstimatorSpec("OOM")]
        estimators += [] if types - {"OOM"} else [EstimatorSpec("Calibrated")]
        policies = spec.resource_policy.container_policies
        name, count = Counter(policy.container_name for policy in policies).most_common(1)[0]
        if count > 1:
            raise InvalidSpec(f"{count} container policies are named {name!r}. Keep one of them.")
        return cls(
            spec.target_ref,
            given.metadata.namespace or "default",
            given.metadata.name,
            (spec.update_policy and spec.update_policy.update_mode) or "Off",
            tuple(estimators),
            {policy.container_name: policy.checked() for policy in policies},
            evpa,
        )


class _Threshold(_Api, frozen=True):
    utilization: _Count | None = None


class _ScalePolicy(_Api, frozen=True):
    mode: Literal["Auto", "Off"] = "Auto"
    stabilization_window_seconds: _Count = 3600
    metric_thresholds: dict[str, _Threshold] = {}

    def over(self, default: ScalePolicy) -> ScalePolicy:
        given = Stated(*(self.metric_thresholds.get(resource, _Threshold()).utilization for resource in RESOURCES))
        return ScalePolicy(self.mode == "Auto", self.stabilization_window_seconds, given.otherwise(default.thresholds))


class _ContainerPolicy(_Api, frozen=True):
    container_name: _Name
    min_allowed: dict[str, str | float] = {}
    max_allowed: dict[str, str | float] = {}
    controlled_resources: tuple[Resource, ...] = RESOURCES
    controlled_values: ControlledValues = "RequestsAndLimits"
    scale_up_policy: _ScalePolicy | None = None
    scale_down_policy: _ScalePolicy | None = None

    def checked(self) -> ContainerPolicy:
        least, most = self._bound("minAllowed", self.min_allowed, 0), self._bound("maxAllowed", self.max_allowed, 1)
        for resource in RESOURCES:
            if (low := least[resource]) and (high := most[resource]) and low > high:
                raise self._invalid(f"minAllowed.{resource} is above maxAllowed.{resource}. Lower it.")
        return ContainerPolicy(
            least,
            most,
            tuple(resource for resource in RESOURCES if resource in self.controlled_resources),
            self.controlled_values,
            self.scale_up_policy.over(SCALE_UP) if self.scale_up_policy else SCALE_UP,
            self.scale_down_policy.over(SCALE_DOWN) if self.scale_down_policy else SCALE_DOWN,
        )

    def _bound(self, name: str, quantities: dict[str, str | float], lowest: int) -> Stated:
        try:
            bound = Stated.from_api({key: str(value) for key, value in quantities.items()})
        except BadQuantity as error:
            raise self._invalid(f"{name}: {error}") from None
        for resource in RESOURCES:
            if (amount := bound[resource]) is not None and amount < lowest:
                raise self._invalid(f"{name}.{resource} is not above zero. Raise it, or leave it out.")
        return bound

    def _invalid(self, problem: str) -> InvalidSpec:
        return InvalidSpec(f"In the policy for container {self.container_name!r}, {problem}")


class _ResourcePolicy(_Api, frozen=True):
    container_policies: Annotated[list[_ContainerPolicy], msgspec.Meta(min_length=1)]


class _UpdatePolicy(_Api, frozen=True):
    update_mode: UpdateMode | None = None


class _Spec(_Api, frozen=True):
    target_ref: TargetRef
    resource_policy: _ResourcePolicy
    update_policy: _UpdatePolicy | None = None
    resource_estimators: Annotated[list[EstimatorSpec], msgspec.Meta(max_length=MAX_ESTIMATORS)] | None = None


class _Metadata(_Api, frozen=True):
    name: str = ""
    namespace: str = ""


class _Object(_Api, frozen=True):
    spec: _Spec
    metadata: _Metadata = _Metadata()
