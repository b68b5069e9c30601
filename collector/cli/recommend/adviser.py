"""Asks the estimators about each pool, and sets their answer beside what is requested now."""

import math
from collections.abc import Sequence
from typing import Any

from collector.cli.recommend.advice import Advice, Confidence, Sizing, Throttling
from collector.cli.recommend.fitting import Fit, fit
from collector.cli.recommend.pools import Pool
from collector.cli.recommend.templates import Template
from collector.cli.recommend.tracks import KILLS, Spec, Subject
from collector.config import suggest
from collector.errors import UserError
from collector.policy.resources import RESOURCES, Resource, Stated
from collector.policy.rightsizing import estimator
from collector.policy.rightsizing.estimators.oom import REMEMBERED
from collector.policy.rightsizing.manager import BUILT_IN, EstimatorManager, Target
from collector.policy.rightsizing.resize import LimitGuards
from collector.policy.rightsizing.spec import ContainerPolicy, EstimatorSpec, Evpa, TargetRef
from collector.policy.rightsizing.summary import DAY, HOUR, Hourly, UsageSummary, whole

ESTIMATORS = sorted(BUILT_IN.keys() - {"OOM"})  # That one always runs beside the chosen one.
CHART_DAYS = 14

_POLICIES = {False: ContainerPolicy(), True: ContainerPolicy(min_allowed=Stated(0, 0))}  # By whether a series is bare.
_PEAKS = {"cpu": Hourly.CPU_MEAN, "memory": Hourly.MEMORY}


class _Config(dict[str, str]):
    """Notes the keys that are looked up, since an estimator passes over those that it does not know."""

    def __init__(self, pairs: Sequence[str]) -> None:
        if not all("=" in pair for pair in pairs):
            raise UserError("Write --estimator-config as KEY=VALUE, such as cpu-request-percentile=0.95.")
        super().__init__((key.strip(), value.strip()) for key, _, value in (pair.partition("=") for pair in pairs))
        self.known: set[str] = set()

    def get(self, key: str, default: Any = None) -> Any:
        self.known.add(key)
        return super().get(key, default)


class Adviser:
    def __init__(self, name: str, config: Sequence[str]) -> None:
        """Refuses bad config now, before any history is fetched."""
        given, self._lack = _Config(config), f"{name} needs {BUILT_IN[name].needs}"
        self._specs = EstimatorSpec(name, config=given), EstimatorSpec("OOM", config=given)
        self._manager = EstimatorManager()
        for workload in {"NAME", *(key.removeprefix("workload.") for key in given if key.startswith("workload."))}:
            self._targets(Subject.bare(workload), UsageSummary(), 0, Spec())
        for key in given.keys() - given.known:
            raise UserError(f"The estimator {name} has no config {key[:60]!r}. {suggest(key, given.known)}")
        self.samplings = self._manager.samplings(self._evpa(Subject.bare("")))

    def advise(self, subject: Subject, pool: Pool, template: Template | None, end: float) -> Advice:
        """`end` is that of the whole history. A bare series has its own."""
        now, spec = pool.end if subject.is_bare else end, pool.spec
        if container := template and template.container(subject.container):
            # The template's limit is the one that a patch will meet.
            spec = Spec(spec.requests.otherwise(container.requests), container.limits, container.role)
        targets = self._targets(subject, pool.usage, now, spec)
        sizings = {
            resource: _sizing(resource, targets.get(resource), pool, spec, template, subject.container, now)
            for resource in RESOURCES
        }
        has_ended = now - pool.end > max(8 * DAY if subject.kind == "CronJob" else HOUR, 3 * pool.step)
        is_gone = has_ended and (not container or container.role == "init")  # Or it is scaled to zero for now.
        return Advice(
            subject=subject,
            sizings=sizings,
            replicas=0 if is_gone else _replicas(subject, pool, template, now),
            pods_seen=pool.pods_seen,
            lack=None if len(targets) == len(RESOURCES) else self._lack,
            history_seconds=pool.usage.covered_seconds(),
            confidence=_confidence(list(targets.values()), pool.usage),
            oom_kills=round(pool.counts[KILLS]) if KILLS in pool.counts else None,
            throttling=_throttling(pool),
            role=spec.role,
            template=template.pod if template else None,
            is_guessed=pool.is_guessed and not template,
            is_gone=is_gone,
        )

    def _evpa(self, subject: Subject) -> Evpa:
        policies = {"*": _POLICIES[subject.is_bare]}
        return Evpa(TargetRef(subject.kind, subject.name), subject.namespace, estimators=self._specs, policies=policies)

    def _targets(self, subject: Subject, usage: UsageSummary, now: float, spec: Spec) -> dict[Resource, Target]:
        question = estimator.Subject(subject.container, usage, now, spec.requests, spec.limits)
        answer = self._manager.recommend(self._evpa(subject), question)
        assert answer
        for warning in answer.warnings:
            raise UserError(warning.message)
        # A kill from before the request was raised, or before use grew, says nothing of what is needed now.
        passed = max(spec.requests.memory or 0, usage.memory_peak or 0)
        return {name: each for name, each in answer.targets.items() if not each.only_raises or each.amount >= passed}


def _sizing(
    resource: Resource,
    target: Target | None,
    pool: Pool,
    spec: Spec,
    template: Template | None,
    container: str,
    now: float,
) -> Sizing:
    usage, fitted = pool.usage, None
    if target:
        fitted = fit(container, resource, target.amount, spec, template, LimitGuards.of(usage))
        # The spike that kills a container is seldom sampled, so the usage alone would ask for too little.
        is_unsized = resource == "memory" and now - pool.unsized_kill <= REMEMBERED
        if is_unsized and not fitted.held and fitted.request < (spec.requests.memory or 0):
            fitted = Fit(target.amount, held="it was OOM-killed, and what it requested then is unknown")
    return Sizing(
        current=spec.requests[resource],
        is_unset=bool(template and template.container(container)) and spec.requests[resource] is None,
        limit=spec.limits[resource],
        recommended=fitted.request if fitted else None,
        new_limit=fitted.limit if fitted and fitted.limit != spec.limits[resource] else None,
        note=fitted.note if fitted else None,
        estimate=target.uncapped if target else None,
        estimator=target.estimator if target else None,
        reason="; ".join(filter(None, (target.reason, fitted.note))) if target and fitted else None,
        peak=usage.highest(_PEAKS[resource]),
        daily_peaks=usage.daily(_PEAKS[resource])[CHART_DAYS - 1 :: -1].astype(float),
        held=fitted.held if fitted else None,
    )


def _replicas(subject: Subject, pool: Pool, template: Template | None, now: float) -> float | None:
    if template and template.replicas is not None:
        return template.replicas
    if pool.pods_seen is None:
        return None
    return pool.pods_on_average(now) if subject.is_job else pool.pods_at_the_end()


def _confidence(targets: Sequence[Target], usage: UsageSummary) -> Confidence:
    """The least sure answer's. For an estimator that cannot tell, it is the share of a week that is covered."""
    if not targets:
        return "none"
    covered = usage.covered_seconds() / (7 * DAY)
    least = min(covered if target.confidence is None else target.confidence for target in targets)
    return "high" if least >= 0.9 else "medium" if least >= 0.4 else "low"


def _throttling(pool: Pool) -> Throttling | None:
    if not (bursts := pool.usage.cpu_bursts):
        return None
    periods, throttled = (pool.counts.get(name, math.nan) for name in ("cpu_periods", "cpu_throttled_periods"))
    share = throttled / periods if periods > 0 and throttled >= 0 else None
    return Throttling(share, whole(bursts.unthrottled_limit, 100))
