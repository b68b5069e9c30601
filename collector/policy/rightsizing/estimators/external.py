"""Any type that is not built in: a plug-in's answer, or else what another controller wrote in the status."""

from collections.abc import Mapping

from collector.policy.resources import RESOURCES, Stated
from collector.policy.rightsizing.estimator import Estimate, Estimates, Estimator, Plugin, Subject
from collector.policy.rightsizing.spec import EstimatorSpec, Evpa


class External(Estimator):
    type = "External"

    def __init__(self, spec: EstimatorSpec, plugin: Plugin | None = None) -> None:
        super().__init__(spec)
        self.plugin = plugin

    def get_resource_estimation(self, evpa: Evpa, subject: Subject) -> Estimates:
        if self.plugin is None:
            quantities, reason = self._written(evpa, subject.container), "as written in the status"
        else:
            question = evpa.json, self.spec.config, subject.container, subject.requests, subject.limits
            quantities, reason = self.plugin.get_resource_estimation(*question), "as the plug-in answered"
        answer = Stated.from_api(quantities)
        return {resource: Estimate(amount, reason) for resource in RESOURCES if (amount := answer[resource])}

    def delete_estimation(self, evpa: Evpa) -> None:
        if self.plugin is not None:
            self.plugin.delete_estimation(evpa.json)

    def _written(self, evpa: Evpa, container: str) -> Mapping[str, str] | None:
        targets = (
            recommendation.get("target")
            for entry in (evpa.json.get("status") or {}).get("currentEstimators") or ()
            if entry.get("type") == self.spec.type
            for recommendation in (entry.get("recommendation") or {}).get("containerRecommendations") or ()
            if recommendation.get("containerName") == container
        )
        return next(targets, None)
