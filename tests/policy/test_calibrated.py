import numpy as np
import pytest

from collector.policy.rightsizing.estimators.calibrated import calibrated
from collector.policy.rightsizing.summary import DAY, HOUR, UsageSummary
from tests.support.sizing import GI, MI, recommend, summary, times_before_now
from tests.support.usage import made_up_usage


def sized(shape, **history):
    """CPU and memory for a shape that is in cores and in GiB, in those units."""
    estimates = calibrated(summary(shape, lambda ago: GI * (shape(ago) if callable(shape) else shape), **history))
    return estimates["cpu"].amount / 1000, estimates["memory"].amount / GI


@pytest.mark.parametrize("step", [15, 60, 300, 3600])
@pytest.mark.parametrize("level", [0.02, 1, 200])
def test_flat_usage_gets_small_but_real_headroom_at_any_size_and_cadence(level, step):
    cpu, memory = sized(level, step=step)
    assert 1.05 <= cpu / level <= 1.08
    assert 1.07 <= memory / level <= 1.11


def test_an_idle_container_gets_next_to_nothing_before_the_floors():
    target = recommend(summary(0, 0)).uncapped_target
    assert (target.cpu, target.memory) == (1, 2 * MI)


def test_one_day_of_flat_memory_gets_more_headroom_and_less_confidence_than_a_week():
    answers = [calibrated(summary(days=days))["memory"] for days in (1, 2, 4, 7)]
    assert [answer.confidence for answer in answers] == pytest.approx([1 / 7, 2 / 7, 4 / 7, 1])
    assert 1.5 * GI > answers[0].amount > answers[1].amount > answers[2].amount > answers[3].amount


def test_days_that_differ_lower_the_confidence():
    erratic = calibrated(summary(lambda ago: 1 + 3 * (np.ceil(ago) % 2), days=14))
    assert erratic["cpu"].confidence == pytest.approx(0.5, abs=0.02)
    assert erratic["memory"].confidence == pytest.approx(1)


def test_a_day_must_be_covered_and_not_merely_spanned():
    usage, times = UsageSummary(), times_before_now(10)
    some = times[times % DAY < 2 * HOUR]
    for replica in "abc":
        usage.add(some, np.ones(len(some)), np.ones(len(some)), replica=replica)
    assert calibrated(usage) == {}


def test_a_resource_with_no_figures_gets_no_answer():
    assert list(calibrated(summary(memory=np.nan))) == ["cpu"]


def test_a_quiet_weekend_does_not_forget_the_working_week():
    cpu, memory = sized(lambda ago: np.where((ago % 7 > 2.5) & (ago % 1 < 1 / 3), 4, 1), days=14)
    assert 4 <= cpu < 4.2
    assert 4 < memory < 6


def test_a_weekly_job_of_an_hour_sets_memory_but_not_cpu():
    cpu, memory = sized(lambda ago: np.where(abs(ago - 6.9) < 1 / 48, 5, 1), days=10)
    assert cpu < 1.1
    assert memory >= 5


def test_a_lone_memory_spike_is_forgotten_after_eight_days():
    assert sized(lambda ago: np.where(abs(ago - 9) < 0.01, 5, 1), days=14)[1] < 1.5


@pytest.mark.parametrize("daily_growth", [0.01, 0.05, 0.15])
def test_leaking_memory_is_covered_until_tomorrow(daily_growth):
    memory = sized(lambda ago: (1 + daily_growth) ** -ago, days=14)[1]
    assert 1 + daily_growth < memory < 1.5


@pytest.mark.parametrize(("factor", "hours"), [(1.5, 1), (3, 7), (50, 7)])
def test_a_step_up_is_followed_within_hours(factor, hours):
    cpu, memory = sized(lambda ago: np.where(ago < hours / 24, factor, 1), days=14)
    assert factor <= cpu < 1.1 * factor
    assert 1.04 * factor < memory < 1.5 * factor


def test_a_step_down_is_followed_slowly():
    def after(days):
        return sized(lambda ago: np.where(ago < days, 1, 4), days=days + 14, step=300)

    assert min(after(3)) >= 4
    assert max(after(21)) < 1.11


def test_cpu_that_is_pinned_at_its_limit_gets_more_and_cpu_that_is_only_delayed_does_not():
    def request(mean):
        usage, times = UsageSummary(), times_before_now(2)
        ones = np.ones(len(times))
        usage.add(times, mean * ones, columns={"cpu_limit_cores": 0.2 * ones, "cpu_throttled_seconds": 48 * ones})
        return calibrated(usage)["cpu"].amount

    assert 400 < request(0.2) < 440
    assert 100 < request(0.1) < 110


def test_on_made_up_services_the_next_day_rarely_passes_the_request_and_little_is_idle():
    above, used = [], []
    for seed in range(10):
        times, cores = made_up_usage(seed, days=15)
        for day in range(7, 15):
            usage, tomorrow = UsageSummary(()), cores[day * 288 : (day + 1) * 288]
            usage.add(times[: day * 288], cores[: day * 288], step=300)
            request = calibrated(usage)["cpu"].amount / 1000
            above.append((tomorrow > request).mean())
            used.append(tomorrow.mean() / request)
    assert np.mean(above) < 0.03
    assert np.mean(used) > 0.5
