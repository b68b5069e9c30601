"""The default: the request at which more would cost more in unused room than it saves in risk.

Each resource gets a distribution of its coming use, and the request minimises
`request / typical daily peak + price * chance of use above the request`. So a rare, tall spike is left above the
request, and a common or cheap one is covered. CPU can be made up for later, so its risk is a share of time. Memory
cannot, so its risk is a share of days.
"""

import math

import numpy as np

from collector.policy.resources import RESOURCES, Resource, describe
from collector.policy.rightsizing.estimator import MIB, Estimate, Estimates, Estimator, Subject
from collector.policy.rightsizing.spec import Evpa
from collector.policy.rightsizing.summary import CPU_BUCKETS, DAY, Hourly, UsageSummary

MIN_HISTORY = DAY

_PRICE = 15  # One more percent of risk is as bad as 15% of a typical daily peak left unused.
_CPU_MIX = (0.1, 0.1, 0.8)  # Of the histograms with half-lives of 30 minutes, 6 hours and a week.
_HEADROOM = 1.05  # At least, over the last hours' median CPU and the last days' highest memory.
_PEAK_HALF_LIFE_DAYS = 5
_MEMORY_FLOOR_DAYS = 8  # A weekly job is always within them.
_LEAST_SPREAD, _MOST_SPREAD = 0.02, 0.1
_CPU_EDGES = CPU_BUCKETS.starts()[1:]
_STEPS = np.linspace(0, 1, 48)


class Calibrated(Estimator):
    type = "Calibrated"
    needs = "24 hours of usage"

    def get_resource_estimation(self, evpa: Evpa, subject: Subject) -> Estimates:
        return calibrated(subject.usage)


def calibrated(usage: UsageSummary) -> Estimates:
    """Leaves out a resource with under 24 hours of history."""
    return {
        resource: (_cpu if resource == "cpu" else _memory)(usage, covered / DAY)
        for resource in RESOURCES
        if (covered := usage.covered_seconds(resource)) >= MIN_HISTORY
    }


class _DailyPeaks:
    def __init__(self, usage: UsageSummary, resource: Resource) -> None:
        figure, least = (Hourly.CPU_MEAN, 1) if resource == "cpu" else (Hourly.MEMORY, MIB)
        days = [(age, max(peak, least)) for age, peak in enumerate(usage.daily(figure).tolist()) if peak == peak]
        if len(days) > 1 and usage.span_seconds(resource) < (days[-1][0] - days[0][0] + 0.5) * DAY:
            days[-2:] = [(days[-2][0], max(days[-2][1], days[-1][1]))]  # The first few hours are no day of their own.
        self.peaks = [peak for _, peak in days]  # The latest first.
        self.typical = sum(self.peaks) / len(days)
        self.logs = np.log(self.peaks)
        weights = [0.5 ** (age / _PEAK_HALF_LIFE_DAYS) for age, _ in days]
        self.weights = np.array(weights) / sum(weights)
        deviations = self.logs - self.weights.dot(self.logs)
        self.spread = math.sqrt(self.weights.dot(deviations * deviations))

    def confidence(self, days: float) -> float:
        return min(days / 7, 1) * math.exp(-self.spread)


def _cpu(usage: UsageSummary, days: float) -> Estimate:
    daily = _DailyPeaks(usage, "cpu")
    running = np.array([histogram.weights for histogram in usage.cpu_histograms]).cumsum(axis=1)
    totals = running[:, -1]
    below = (_CPU_MIX / totals).dot(running)
    edges = _CPU_EDGES[: len(below)]
    # What it has been using for hours is no spike, however dear.
    least = _HEADROOM * edges[running[1].searchsorted(totals[1] / 2)]
    request = float(max(edges[(edges / daily.typical - _PRICE * below).argmin()], least))
    share = below[edges.searchsorted(request, "right") - 1]
    return Estimate(request, f"enough for {share:.1%} of the time, recent use counting most", daily.confidence(days))


def _memory(usage: UsageSummary, days: float) -> Estimate:
    daily = _DailyPeaks(usage, "memory")
    # Tomorrow's peak is some past day's, off by a factor. A day or two cannot show that the factor is small.
    spread = _LEAST_SPREAD + min(daily.spread, _MOST_SPREAD) + _MOST_SPREAD / days**2
    least, highest = _HEADROOM * max(daily.peaks[:_MEMORY_FLOOR_DAYS]), max(daily.peaks)
    logs = math.log(least) + _STEPS * (math.log(highest / least) + 6 * spread)
    # A logistic curve, which with 1.7 is close to the normal one but has longer tails.
    risks = (0.5 - 0.5 * np.tanh((logs[:, None] - daily.logs) * (0.85 / spread))).dot(daily.weights)
    requests = np.exp(logs)
    request = float(requests[(requests / daily.typical + _PRICE * risks).argmin()])
    reason = f"daily peaks of {describe('memory', daily.typical)} on average and {describe('memory', highest)} at most"
    return Estimate(request, reason, daily.confidence(days))
