"""Usage summaries and EffectiveVerticalPodAutoscalers for tests."""

import numpy as np

from collector.policy.resources import UNSTATED
from collector.policy.rightsizing.estimator import Subject
from collector.policy.rightsizing.manager import EstimatorManager
from collector.policy.rightsizing.spec import Evpa
from collector.policy.rightsizing.summary import DAY, UsageSummary
from tests.support.usage import START

MI, GI = 2**20, 2**30
NOW = START + 30 * DAY


def times_before_now(days, step=60):
    return np.arange(NOW - days * DAY, NOW, step)


def summary(cores=0.5, memory=GI, days=8, step=60):
    """Each of `cores` and `memory` is a number, an array, or a function of the days before now."""
    times, usage = times_before_now(days, step), UsageSummary()
    cores, memory = (
        np.broadcast_to(given((NOW - times) / DAY) if callable(given) else given, times.shape)
        for given in (cores, memory)
    )
    usage.add(times, cores, memory, step=step)
    return usage


def evpa_json(*estimators, status=None, **policy):
    spec = {
        "targetRef": {"apiVersion": "apps/v1", "kind": "Deployment", "name": "web"},
        "resourceEstimators": list(estimators),
        "resourcePolicy": {"containerPolicies": [{"containerName": "*", **policy}]},
    }
    return {"metadata": {"namespace": "shop", "name": "web"}, "spec": spec, "status": status}


def recommend(usage, *estimators, requests=UNSTATED, plugins=None, **fields):
    evpa = Evpa.from_api(evpa_json(*estimators, **fields))
    return EstimatorManager(plugins).recommend(evpa, Subject("app", usage, NOW, requests))
