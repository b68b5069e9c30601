"""A fraction of what the template asks for."""

from collector.policy.resources import RESOURCES, describe
from collector.policy.rightsizing.estimator import CONFIG_PREFIX, FLOORS, Estimate, Estimates, Estimator, Subject
from collector.policy.rightsizing.spec import Evpa


class Proportional(Estimator):
    type = "Proportional"
    needs = "a known request above the floor"

    def get_resource_estimation(self, evpa: Evpa, subject: Subject) -> Estimates:
        estimates = {}
        for resource in RESOURCES:
            ratio = self.number(f"{CONFIG_PREFIX[resource]}ratio", 0.5, 0, 100, above=True)
            if (request := subject.requests[resource] or 0) > FLOORS[resource]:
                reason = f"{ratio:g} times the template's {describe(resource, request)}"
                estimates[resource] = Estimate(max(FLOORS[resource], request * ratio), reason)
        return estimates
