"""The estimators of an object, and the merge of their answers into one target for a container."""

import contextlib
import importlib
import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass, replace

from collector.errors import UserError
from collector.policy.notice import Notice
from collector.policy.resources import Resource, Stated, describe
from collector.policy.rightsizing import estimators
from collector.policy.rightsizing.estimator import FLOORS, UNITS, Estimate, Estimates, Estimator, Plugin, Subject
from collector.policy.rightsizing.estimators.external import External
from collector.policy.rightsizing.sampled import Sampling
from collector.policy.rightsizing.spec import ContainerPolicy, Evpa
from collector.policy.rightsizing.summary import whole

BUILT_IN: dict[str, type[Estimator]] = {
    member.type: member
    for module in pkgutil.iter_modules(estimators.__path__)
    for member in vars(importlib.import_module(f"{estimators.__name__}.{module.name}")).values()
    if isinstance(member, type) and issubclass(member, Estimator) and member not in (Estimator, External)
}

Answer = tuple[Estimator, Estimates]


@dataclass(frozen=True, slots=True)
class Target:
    amount: int
    uncapped: int
    estimator: str  # The type that won.
    reason: str
    confidence: float | None = None
    urgent_below: int = 0  # A request under this is raised at once.
    only_raises: bool = False  # Only an urgent estimator answered, which can tell too little but not too much.


@dataclass(frozen=True, slots=True)
class Recommendation:
    targets: Mapping[Resource, Target]  # Only the resources that are controlled and have an answer.
    by_estimator: Mapping[str, Stated]  # For each type that did not fail.
    warnings: tuple[Notice, ...] = ()

    @property
    def target(self) -> Stated:
        return Stated(**{resource: target.amount for resource, target in self.targets.items()})

    @property
    def uncapped_target(self) -> Stated:
        return Stated(**{resource: target.uncapped for resource, target in self.targets.items()})


class EstimatorManager:
    def __init__(self, plugins: Mapping[str, Plugin] | None = None) -> None:
        """`plugins` answer for External types."""
        self._plugins = {} if plugins is None else plugins

    def get_estimators(self, evpa: Evpa) -> list[Estimator]:
        return [
            BUILT_IN[spec.type](spec) if spec.type in BUILT_IN else External(spec, self._plugins.get(spec.type))
            for spec in evpa.estimators
        ]

    def delete_estimators(self, evpa: Evpa) -> tuple[Notice, ...]:
        """Calls every one, and returns the failures."""
        warnings = []
        for estimator in self.get_estimators(evpa):
            try:
                estimator.delete_estimation(evpa)
            except Exception as error:
                warnings.append(_failure("FailedDeleteEstimation", estimator, error))
        return tuple(warnings)

    def samplings(self, evpa: Evpa) -> set[Sampling]:
        """For `UsageSummary.keep`, before rows are added."""
        samplings: set[Sampling] = set()
        for estimator in self.get_estimators(evpa):
            with contextlib.suppress(UserError):  # `recommend` reports it.
                samplings.update(estimator.samplings())
        return samplings

    def recommend(self, evpa: Evpa, subject: Subject) -> Recommendation | None:
        """None for a container that no policy matches."""
        if (policy := evpa.policy_for(subject.container)) is None:
            return None
        answers: list[Answer] = []
        warnings = []
        for estimator in self.get_estimators(evpa):
            try:
                answers.append((estimator, rounded(estimator.get_resource_estimation(evpa, subject))))
            except Exception as error:
                warnings.append(_failure("FailedEstimation", estimator, error))
        targets = {
            resource: bound(resource, target, policy, subject.requests[resource])
            for resource in policy.controlled_resources
            if (target := merge(resource, answers))
        }
        by_estimator = {}
        for name in dict.fromkeys(estimator.spec.type for estimator, _ in answers):
            own = [answer for answer in answers if answer[0].spec.type == name]
            cpu, memory = _winner("cpu", own), _winner("memory", own)
            by_estimator[name] = Stated(int(cpu[1].amount) if cpu else None, int(memory[1].amount) if memory else None)
        return Recommendation(targets, by_estimator, tuple(warnings))


def rounded(estimates: Estimates) -> Estimates:
    """Up to a whole millicore or MiB, without those that are not above zero."""
    return {
        resource: Estimate(whole(estimate.amount, UNITS[resource]), estimate.reason, estimate.confidence)
        for resource, estimate in estimates.items()
        if estimate.amount > 0
    }


def merge(resource: Resource, answers: list[Answer]) -> Target | None:
    """The largest value within the highest priority that has one."""
    if (winner := _winner(resource, answers)) is None:
        return None
    spec, estimate = winner[0].spec, winner[1]
    urgent = (
        int(estimates[resource].amount)
        for estimator, estimates in answers
        if estimator.is_urgent and estimator.spec.priority == spec.priority and resource in estimates
    )
    amount = int(estimate.amount)
    only_raises = all(estimator.is_urgent for estimator, estimates in answers if resource in estimates)
    return Target(amount, amount, spec.type, estimate.reason, estimate.confidence, max(urgent, default=0), only_raises)


def bound(resource: Resource, target: Target, policy: ContainerPolicy, template_request: int | None) -> Target:
    least, most, name = policy.min_allowed[resource], policy.max_allowed[resource], "minAllowed"
    if least is None:
        least, name = min(FLOORS[resource], template_request or FLOORS[resource]), "the floor"
    amount, verb = max(target.amount, least), "raised"
    if most is not None and amount > most:
        amount, verb, name = most, "cut", "maxAllowed"
    if amount == target.amount:
        return target
    return replace(target, amount=amount, reason=f"{target.reason}; {verb} to {name}, {describe(resource, amount)}")


def _winner(resource: Resource, answers: list[Answer]) -> tuple[Estimator, Estimate] | None:
    offers = [(estimator, estimates[resource]) for estimator, estimates in answers if resource in estimates]
    return max(offers, key=lambda offer: (offer[0].spec.priority, offer[1].amount)) if offers else None


def _failure(reason: str, estimator: Estimator, error: Exception) -> Notice:
    cause = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
    return Notice("Warning", reason, f"Estimator {estimator.spec.type} failed: {cause[:500]}")
