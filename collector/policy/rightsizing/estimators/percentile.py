"""A percentile of VPA's histogram, plus a margin."""

from collector.errors import BadValue
from collector.policy.durations import format_duration, parse_duration
from collector.policy.resources import RESOURCES, Resource, describe
from collector.policy.rightsizing.estimator import CONFIG_PREFIX, Estimate, Estimates, Estimator, Subject
from collector.policy.rightsizing.sampled import Sampling
from collector.policy.rightsizing.spec import Evpa
from collector.policy.rightsizing.summary import DAY

_HISTORY = {"cpu": "24h", "memory": "48h"}
_INIT_MODES = ("lazytraining", "history", "checkpoint")


class Percentile(Estimator):
    type = "Percentile"
    needs = "a history of 24 hours for CPU and 48 for memory, by default"

    def samplings(self) -> list[Sampling]:
        return [self._sampling(resource) for resource in RESOURCES]

    def get_resource_estimation(self, evpa: Evpa, subject: Subject) -> Estimates:
        return {resource: estimate for resource in RESOURCES if (estimate := self._estimate(resource, subject))}

    def _estimate(self, resource: Resource, subject: Subject) -> Estimate | None:
        prefix = CONFIG_PREFIX[resource]
        share = self.number(f"{prefix}request-percentile", 0.99, 0, 1, above=True)
        margin = self.number(f"{prefix}request-margin-fraction", 0.15, 0, 100)
        history = self._seconds(f"{prefix}model-history-length", _HISTORY[resource], 0, 365 * DAY)
        if (mode := self.spec.config.get(f"{prefix}model-init-mode", _INIT_MODES[0])) not in _INIT_MODES:
            raise BadValue(f"{prefix}model-init-mode is {mode[:40]!r}. Write one of {', '.join(_INIT_MODES)}.")
        histogram = subject.usage.sampled.get(self._sampling(resource))
        if not histogram or histogram.span_seconds < history or (edge := histogram.percentile(share)) is None:
            return None
        return Estimate(edge * (1 + margin), f"p{100 * share:g} is {describe(resource, edge)}, plus {100 * margin:g}%")

    def _sampling(self, resource: Resource) -> Sampling:
        return Sampling(resource, round(self._seconds(f"{CONFIG_PREFIX[resource]}sample-interval", "1m", 1, DAY)))

    def _seconds(self, key: str, default: str, low: float, high: float) -> float:
        try:
            seconds = parse_duration(text := self.spec.config.get(key, default)[:40])
        except BadValue as error:
            raise BadValue(f"{key}: {error}") from None
        if not low <= seconds <= high:
            raise BadValue(f"{key} is {text!r}. Write {format_duration(low)} to {format_duration(high)}.")
        return seconds
