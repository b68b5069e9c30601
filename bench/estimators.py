"""What usage summaries and the default estimators cost, on made-up usage: python -m bench.estimators"""

import time

import numpy as np
import psutil

from bench.report import heading, report
from collector.policy.rightsizing.checkpoint import from_bytes, to_bytes
from collector.policy.rightsizing.estimator import Subject
from collector.policy.rightsizing.manager import EstimatorManager
from collector.policy.rightsizing.spec import Evpa, TargetRef
from collector.policy.rightsizing.summary import UsageSummary
from tests.support.usage import made_up_usage

MANAGER, EVPA = EstimatorManager(), Evpa(TargetRef("Deployment", "web"))
TIMES, CORES = made_up_usage(0, days=14, step=60)
MEMORY = CORES * 2**28 // 4096 * 4096


def cpu_seconds_each(work, items):
    started = time.process_time()
    for item in items:
        work(item)
    return (time.process_time() - started) / len(items)


def fast_columns(cores):
    ones = np.ones(len(cores))
    return {
        "cpu_p95_cores": 1.5 * cores,
        "cpu_peak_cores": 2 * cores,
        "cpu_limit_cores": 8 * ones,
        "cpu_periods": 600 * ones,
        "cpu_throttled_periods": cores // 3,
        "cpu_throttled_seconds": cores // 3 / 20,
        "oom_kills": 0 * ones,
        "memory_request_bytes": 2**30 * ones,
    }


def estimate(usage):
    return MANAGER.recommend(EVPA, Subject("app", usage, TIMES[-1]))


def controller():
    usage = UsageSummary()
    usage.add(TIMES, CORES, MEMORY, columns=fast_columns(CORES))
    checkpoint = to_bytes(usage)
    report("A checkpoint of 14 days of minutes", len(checkpoint) / 1024, "KiB", at_most=8)
    before = psutil.Process().memory_info().rss
    summaries = [from_bytes(checkpoint) for _ in range(10_000)]
    row, columns = (TIMES[-1:] + 60, CORES[-1:], MEMORY[-1:]), fast_columns(CORES[-1:])
    adding = cpu_seconds_each(lambda usage: usage.add(*row, columns=columns), summaries)
    estimating = cpu_seconds_each(estimate, summaries)
    report("10,000 summaries, resident", (psutil.Process().memory_info().rss - before) / 2**20, "MiB", at_most=250)
    report("Adding a row to each and estimating it", 10_000 * (adding + estimating), "s", at_most=3)
    report("  one row, with the fast columns", 1e6 * adding, "us")
    report("  one estimate", 1e6 * estimating, "us")
    report("Writing one checkpoint", 1e6 * cpu_seconds_each(to_bytes, summaries[:1000]), "us")


def whole_series():
    def size(_):
        usage = UsageSummary()
        usage.add(TIMES, CORES, MEMORY)
        estimate(usage)

    report("Sizing 1,000 series of 14 days of minutes", 1000 * cpu_seconds_each(size, range(1000)), "s", at_most=3)


if __name__ == "__main__":
    heading("Estimators")
    controller()
    whole_series()
