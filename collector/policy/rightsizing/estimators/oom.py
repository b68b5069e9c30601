"""More memory than the container had when it was killed for lack of it."""

from collector.policy.resources import describe
from collector.policy.rightsizing.estimator import MIB, Estimate, Estimates, Estimator, Subject
from collector.policy.rightsizing.spec import Evpa
from collector.policy.rightsizing.summary import DAY, Hourly

REMEMBERED = 7 * DAY


class Oom(Estimator):
    type = "OOM"
    is_urgent = True

    def get_resource_estimation(self, evpa: Evpa, subject: Subject) -> Estimates:
        ratio = self.number(f"workload.{evpa.target.name}", 0, 1, 100)
        base = subject.usage.highest(Hourly.OOM_BASE, since=subject.now - REMEMBERED)
        if not base:
            return {}
        amount = base * ratio or max(base + 100 * MIB, base * 1.2)
        return {"memory": Estimate(amount, f"OOM-killed at {describe('memory', base)} in the last 7 days")}
