import numpy as np
import pytest

from collector.policy.resources import Stated
from collector.policy.rightsizing.checkpoint import from_bytes, to_bytes
from collector.policy.rightsizing.summary import DAY, UsageSummary
from tests.support.sizing import GI, MI, NOW, recommend, summary


def percentile(**config):
    return {"type": "Percentile", "config": {key.replace("_", "-"): value for key, value in config.items()}}


def test_percentile_of_constant_usage_is_its_buckets_upper_edge_plus_the_margin():
    usage = from_bytes(to_bytes(summary(0.5, GI)))
    assert [histogram.closed.weights.argmax() for histogram in usage.sampled.values()] == [25, 37]
    assert recommend(usage, percentile()).target == Stated(588, 1182 * MI)


@pytest.mark.parametrize(("share", "millicores"), [("0.99", 2408), ("0.98", 249), ("0.9", 249), ("1", 2408)])
def test_percentile_sees_two_high_samples_in_a_hundred_only_above_the_98th(share, millicores):
    usage = UsageSummary()
    usage.add(np.full(100, NOW), [0.2] * 98 + [2] * 2)
    estimator = percentile(cpu_request_percentile=share, cpu_model_history_length="0s")
    assert recommend(usage, estimator).target == Stated(cpu=millicores)


def test_percentile_weighs_three_samples_of_two_days_ago_under_one_of_now():
    usage = UsageSummary()
    usage.add([NOW - 2 * DAY] * 3 + [NOW], [2, 2, 2, 0.2])
    assert recommend(usage, percentile(cpu_request_percentile="0.5")).target == Stated(cpu=249)


@pytest.mark.parametrize(
    ("base", "config", "days_ago", "expected"),
    [
        (256, {}, 1, 356 * MI),
        (1000, {}, 1, 1200 * MI),
        (1000, {"workload.web": "1.5"}, 1, 1500 * MI),
        (1000, {"workload.other": "1.5"}, 1, 1200 * MI),
        (1000, {}, 8, None),
    ],
)
def test_oom_bumps_a_kill_of_the_last_week(base, config, days_ago, expected):
    usage = UsageSummary()
    usage.add_oom_kill(NOW - days_ago * DAY, base * MI)
    assert recommend(usage, {"type": "OOM", "config": config}).target == Stated(memory=expected)


@pytest.mark.parametrize(
    ("requests", "expected"), [(Stated(1000, 300 * MI), Stated(500, 256 * MI)), (Stated(100, 256 * MI), Stated())]
)
def test_proportional_halves_what_is_above_the_floors(requests, expected):
    assert recommend(UsageSummary(), {"type": "Proportional"}, requests=requests).uncapped_target == expected


def test_the_highest_priority_with_a_value_wins_and_within_it_the_largest():
    usage = summary(0.5, GI)
    usage.add_oom_kill(NOW - DAY, 1000 * MI)
    halved = {"type": "Proportional", "priority": 5}
    recommendation = recommend(usage, percentile(), halved, requests=Stated(cpu=800))
    assert recommendation.by_estimator == {
        "Percentile": Stated(588, 1182 * MI),
        "Proportional": Stated(cpu=400),
        "OOM": Stated(memory=1200 * MI),
    }
    assert recommendation.target == Stated(400, 1200 * MI)


def test_by_default_there_is_no_answer_under_a_day_of_history():
    assert recommend(summary(days=0.99)).target == Stated()
    assert {target.estimator for target in recommend(summary(days=1)).targets.values()} == {"Calibrated"}
