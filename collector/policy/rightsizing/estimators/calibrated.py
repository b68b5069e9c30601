"""The default: the request at which more would cost more in unused room than it saves in risk."""

import numpy as np

from collector.policy.resources import Resource, describe
from collector.policy.rightsizing.estimator import Estimate, Estimates, Estimator, Subject
from collector.policy.rightsizing.spec import Evpa
from collector.policy.rightsizing.summary import CPU_BUCKETS, DAY, Hourly, UsageSummary

MIN_HISTORY = DAY
_CPU_EDGES = CPU_BUCKETS.starts()[1:]


class Calibrated(Estimator):
    type = "Calibrated"

    def get_resource_estimation(self, evpa: Evpa, subject: Subject) -> Estimates:
        return calibrated(subject.usage)


def calibrated(usage: UsageSummary) -> Estimates:
    """Leaves out a resource with under 24 hours of history."""
    estimates: dict[Resource, Estimate] = {}
    if (covered := usage.covered_seconds("cpu")) >= MIN_HISTORY:
        shares = sum(
            mix * h.weights / h.weights.sum() for mix, h in zip((0.1, 0.4, 0.5), usage.cpu_histograms, strict=True)
        )
        size = max(float(np.nanmean(usage.daily(Hourly.CPU_MEAN))), 1)
        edge = float(_CPU_EDGES[(_CPU_EDGES / size - 12 * np.cumsum(shares)).argmin()])
        estimates["cpu"] = Estimate(1.06 * edge, f"rarely above {describe('cpu', edge)}", _confidence(covered))
    if (covered := usage.covered_seconds("memory")) >= MIN_HISTORY:
        peak = usage.memory_peak or 1
        estimates["memory"] = Estimate(1.1 * peak, f"peaked at {describe('memory', peak)}", _confidence(covered))
    return estimates


def _confidence(covered: float) -> float:
    return min(covered / (7 * DAY), 1)
