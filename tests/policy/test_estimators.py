import subprocess
import sys

import numpy as np
import pytest

from collector.policy.resources import Stated
from collector.policy.rightsizing.checkpoint import from_bytes, to_bytes
from collector.policy.rightsizing.manager import EstimatorManager
from collector.policy.rightsizing.spec import Evpa
from collector.policy.rightsizing.summary import DAY, UsageSummary
from tests.support.sizing import GI, MI, NOW, evpa_json, recommend, summary, times_before_now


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


def test_percentile_waits_for_a_day_of_cpu_and_two_of_memory():
    answers = [list(recommend(summary(days=days), percentile()).targets) for days in (0.99, 1, 1.99, 2)]
    assert answers == [[], ["cpu"], ["cpu"], ["cpu", "memory"]]


def test_percentile_of_more_than_the_last_bucket_is_that_buckets_start():
    estimator = percentile(cpu_request_margin_fraction="0")
    assert recommend(summary(cores=1e6), estimator).target.cpu == 1_021_110


def test_percentile_at_100_forgets_a_sample_once_its_bucket_counts_as_empty():
    def highest(days_ago):
        usage = summary(0.5, days=days_ago)
        usage.add([NOW - days_ago * DAY], [2])
        return recommend(usage, percentile(cpu_request_percentile="1")).target.cpu

    assert (highest(9), highest(12)) == (2408, 588)


def test_a_longer_sample_interval_takes_mean_cpu_and_peak_memory():
    estimator = percentile(cpu_sample_interval="10m", mem_sample_interval="24h", mem_request_percentile="0.5")
    usage, times = UsageSummary(), times_before_now(3)
    usage.keep(EstimatorManager().samplings(Evpa.from_api(evpa_json(estimator))))
    usage.add(times, np.where(times % 600 == 0, 5, 0), np.where(times % DAY == 0, GI, MI))
    assert recommend(usage, estimator).target == Stated(588, 1182 * MI)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("Percentile", "cpu-request-percentile", "0"),
        ("Percentile", "mem-request-percentile", "99"),
        ("Percentile", "cpu-request-margin-fraction", "nan"),
        ("Percentile", "mem-sample-interval", "0s"),
        ("Percentile", "cpu-model-history-length", "24"),
        ("Percentile", "mem-model-init-mode", "eager"),
        ("Proportional", "mem-ratio", "-1"),
        ("OOM", "workload.web", "0.9"),
    ],
)
def test_bad_config_is_a_warning_that_names_the_key_and_the_other_estimators_go_on(name, key, value):
    estimators = {"type": name, "priority": 9, "config": {key: value}}, {"type": "Calibrated"}
    EstimatorManager().samplings(Evpa.from_api(evpa_json(*estimators)))
    recommendation = recommend(summary(), *estimators)
    (warning,) = recommendation.warnings
    assert (warning.type, key in warning.message, value in warning.message) == ("Warning", True, True)
    assert recommendation.target == recommend(summary()).target


@pytest.mark.parametrize(
    ("template", "policy", "target"),
    [
        (None, {}, 100),
        (2000, {}, 100),
        (50, {}, 50),
        (50, {"minAllowed": {"cpu": "10m"}}, 20),
        (50, {"minAllowed": {"cpu": "300m"}}, 300),
        (None, {"maxAllowed": {"cpu": "15m"}}, 15),
    ],
)
def test_a_target_is_raised_to_min_allowed_or_the_floor_and_then_cut(template, policy, target):
    plugins = {"Mine": Plugin({"cpu": "20m"})}
    answer = recommend(UsageSummary(), {"type": "Mine"}, requests=Stated(cpu=template), plugins=plugins, **policy)
    assert (answer.uncapped_target, answer.target) == (Stated(cpu=20), Stated(cpu=target))


def test_only_controlled_resources_get_a_target():
    assert list(recommend(summary(), controlledResources=["memory"]).targets) == ["memory"]


class Plugin:
    def __init__(self, answer):
        self.answer, self.calls = answer, []

    def get_resource_estimation(self, evpa, config, container, requests, limits):
        return self._call(evpa["metadata"]["name"], config, container, requests)

    def delete_estimation(self, evpa):
        self._call("delete")

    def _call(self, *arguments):
        self.calls.append(arguments)
        if isinstance(self.answer, Exception):
            raise self.answer
        return self.answer


def written(name, container, target):
    recommendations = [{"containerName": container, "target": target}]
    return {"type": name, "recommendation": {"containerRecommendations": recommendations}}


def test_an_unknown_type_with_no_plug_in_reads_what_another_controller_wrote():
    entries = [written("Other", "app", {"cpu": "9"}), written("Mine", "db", {"cpu": "8"})]
    status = {"currentEstimators": [*entries, written("Mine", "app", {"cpu": "700m", "memory": "0"})]}
    assert recommend(UsageSummary(), {"type": "Mine"}, status=status).target == Stated(cpu=700)
    assert recommend(UsageSummary(), {"type": "Mine"}).target == Stated()


def test_a_plug_in_is_asked_in_place_of_the_status_and_its_answer_is_rounded_up():
    plugin, status = Plugin({"memory": "1G"}), {"currentEstimators": [written("Mine", "app", {"cpu": "9"})]}
    estimator = {"type": "Mine", "config": {"a": "b"}}
    answer = recommend(UsageSummary(), estimator, requests=Stated(cpu=5), plugins={"Mine": plugin}, status=status)
    assert (answer.target, plugin.calls) == (Stated(memory=954 * MI), [("web", {"a": "b"}, "app", Stated(cpu=5))])


@pytest.mark.parametrize("answer", [TimeoutError("too slow"), {"cpu": "lots"}])
def test_a_plug_in_that_fails_or_talks_nonsense_is_a_warning(answer):
    recommendation = recommend(UsageSummary(), {"type": "Mine"}, plugins={"Mine": Plugin(answer)})
    assert (recommendation.target, [w.reason for w in recommendation.warnings]) == (Stated(), ["FailedEstimation"])


def test_every_estimator_is_deleted_even_after_one_fails():
    plugins = {"First": Plugin(OSError("gone")), "Second": Plugin({})}
    evpa = Evpa.from_api(evpa_json({"type": "First"}, {"type": "Second"}))
    manager = EstimatorManager(plugins)
    assert [estimator.spec for estimator in manager.get_estimators(evpa)] == list(evpa.estimators)
    assert [warning.message for warning in manager.delete_estimators(evpa)] == ["Estimator First failed: OSError: gone"]
    assert plugins["Second"].calls == [("delete",)]


def test_a_new_file_is_all_that_a_new_estimator_needs(tmp_path):
    (tmp_path / "fixed.py").write_text(
        "from collector.policy.rightsizing.estimator import Estimate, Estimator\n"
        "class Fixed(Estimator):\n"
        "    type = 'Fixed'\n"
        "    def get_resource_estimation(self, evpa, subject): return {'cpu': Estimate(123, 'always')}\n"
    )
    program = (
        "import sys; from collector.policy.rightsizing import estimators; estimators.__path__.append(sys.argv[1]);"
        "from tests.support.sizing import *; print(recommend(UsageSummary(), {'type': 'Fixed'}).target.cpu)"
    )
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path], text=True) == "123\n"
