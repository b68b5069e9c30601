"""What an estimator is. To add one, put a subclass with a `type` in a new file under `estimators/`."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import ClassVar, Protocol

from collector.errors import BadValue
from collector.policy.pods import Json
from collector.policy.quantity import parse_decimal
from collector.policy.resources import UNSTATED, Amounts, Resource, Stated
from collector.policy.rightsizing.sampled import Sampling
from collector.policy.rightsizing.spec import EstimatorSpec, Evpa
from collector.policy.rightsizing.summary import UsageSummary

MIB = 2**20
FLOORS = Amounts(100, 256 * MIB)
UNITS = Amounts(1, MIB)  # What results are rounded up to.
CONFIG_PREFIX: dict[Resource, str] = {"cpu": "cpu-", "memory": "mem-"}


@dataclass(frozen=True, slots=True)
class Subject:
    """One container of a workload."""

    container: str
    usage: UsageSummary
    now: float  # Unix seconds.
    requests: Stated = UNSTATED  # The template's.
    limits: Stated = UNSTATED


@dataclass(frozen=True, slots=True)
class Estimate:
    amount: float  # Millicores or bytes. The manager rounds it.
    reason: str
    confidence: float | None = None  # From 0 to 1, if the estimator can tell.


Estimates = Mapping[Resource, Estimate]


class Plugin(Protocol):
    """Answers for an External type. Whatever it raises becomes a Warning."""

    def get_resource_estimation(
        self, evpa: Json, config: Mapping[str, str], container: str, requests: Stated, limits: Stated
    ) -> Mapping[str, str]:
        """Quantities, under `cpu` and `memory`."""

    def delete_estimation(self, evpa: Json) -> None: ...


class Estimator(ABC):
    """One entry of `spec.resourceEstimators`."""

    type: ClassVar[str]
    needs: ClassVar[str] = "more history"  # For when it has no answer.
    is_urgent: ClassVar[bool] = False  # Whether an increase that it asks for is made at once.

    def __init__(self, spec: EstimatorSpec) -> None:
        self.spec = spec

    @abstractmethod
    def get_resource_estimation(self, evpa: Evpa, subject: Subject) -> Estimates:
        """Some, all or none of the resources. Bad config is a UserError."""

    def delete_estimation(self, evpa: Evpa) -> None:  # noqa: B027
        """Frees what it holds for the object, apart from the usage summary, which is the caller's."""

    def samplings(self) -> Collection[Sampling]:
        """The histograms that it needs a summary to keep."""
        return ()

    def number(self, key: str, default: float, low: float, high: float, *, above: bool = False) -> float:
        """A value of the config, from `low`, or above it, to `high`."""
        if (text := self.spec.config.get(key)) is None:
            return default
        number = parse_decimal(text)
        if number is None or not low <= number <= high or (above and number == low):
            bounds = f"above {low:g} and up to {high:g}" if above else f"from {low:g} to {high:g}"
            raise BadValue(f"{key} is {text[:40]!r}. Write a number {bounds}.")
        return float(number)
