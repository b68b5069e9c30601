"""Advice must not starve a container, change its QoS class or get its pods refused."""

import time

import pytest
import yaml

from collector.cli.recommend.tracks import Window
from tests.support.recommend import DAY, MIB, Run, by_series, recommend, write_csv
from tests.support.usage import START

PERCENTILE = "--estimator=percentile"  # Steady use of 500m and 1Gi gives 588m and 1182Mi.
WEB = "shop/StatefulSet/web/app"


def sized(cpu, memory, cpu_limit=None, memory_limit=None, **columns):
    requests = {"cpu_request_cores": cpu, "memory_request_bytes": memory and memory * MIB}
    limits = {"cpu_limit_cores": cpu_limit, "memory_limit_bytes": memory_limit and memory_limit * MIB}
    return requests | limits | columns


@pytest.fixture
def file(tmp_path):
    return lambda *runs: write_csv(tmp_path / "usage.csv", *runs)


def patched(*arguments):
    patch = yaml.safe_load(recommend(*arguments, "-opatches").stdout)
    return patch and patch["spec"]["template"]["spec"]["containers"][0]["resources"]


def test_a_guaranteed_pods_requests_follow_its_limits_down_to_its_bursts_and_peak(file):
    usage = file(Run("shop/web-0/app", until=7, columns=sized(2, 4096, 2, 4096, cpu_peak_cores=0.9)))
    figures = {"cpu": "900m", "memory": "1229Mi"}
    assert patched(usage, PERCENTILE) == {"requests": figures, "limits": figures}
    row = by_series(usage, PERCENTILE)[WEB]
    assert (row["cpu_cores"], row["new_limit_cpu_cores"], row["saving_cpu_cores"]) == (0.9, 0.9, 1.1)
    table = recommend(usage, PERCENTILE).stdout
    assert "its cpu request follows the limit (its measured bursts)" in table
    assert "floor" not in table


def test_a_guaranteed_pod_keeps_its_size_without_bursts_or_a_week_of_history(file):
    usage = file(Run("shop/web-0/app", columns=sized(2, 4096, 2, 4096)))
    assert patched(usage) is None
    row = by_series(usage)[WEB]
    assert (row["saving_cpu_cores"], row["saving_memory_bytes"]) == (None, None)
    assert "bursts are not measured" in row["cpu_held"]
    assert "under 7 days" in row["memory_held"]


@pytest.mark.parametrize(
    ("spec", "requests", "limits"),
    [
        (sized(0.5, 1024, 0.5, 1024), ("588m", "1229Mi"), ("588m", "1229Mi")),
        (sized(0.2, 512, 0.5, 1024), ("588m", "1182Mi"), ("588m", "1229Mi")),
        (sized(0.2, 1182, 0.5, 1182), ("588m",), ("589m",)),
    ],
)
def test_a_limit_that_must_rise_keeps_the_class_and_leaves_room_above_the_peak(file, spec, requests, limits):
    resources = patched(file(Run("shop/web-0/app", columns=spec)), PERCENTILE)
    assert (tuple(resources["requests"].values()), tuple(resources["limits"].values())) == (requests, limits)


@pytest.mark.parametrize(("cores", "is_said"), [(0.2, True), (2, False)])
def test_patches_that_raise_a_request_say_that_quotas_are_not_checked(file, cores, is_said):
    done = recommend(file(Run("shop/web-0/app", columns=sized(cores, 4096))), PERCENTILE, "-opatches")
    assert ("ResourceQuotas are not checked" in done.stdout) == is_said


def test_pods_are_not_replaced_for_a_slight_change(file):
    done = recommend(file(Run("shop/web-0/app", columns=sized(0.6, 1200))), PERCENTILE, "-opatches")
    assert done.stdout == "# Nothing to change.\n"
    assert "shop/StatefulSet/web: no request would move by over 5%" in done.stderr
    assert patched(file(Run("shop/web-0/app", columns=sized(0.6, 1300))), PERCENTILE)


def test_a_kill_from_before_the_request_was_raised_is_no_estimate(file):
    killed = Run("shop/web-0/app", memory=250 * MIB, until=0.003, columns=sized(1, 256, oom_kills=1))
    assert by_series(file(killed))[WEB]["memory_bytes"] == 356 * MIB
    for memory, request in ((300, 2048), (1500, 256)):
        later = Run("shop/web-0/app", memory=memory * MIB, since=0.125, until=0.25, columns=sized(1, request))
        row = by_series(file(killed, later))[WEB]
        assert (row["status"], row["memory_bytes"]) == ("not enough data", None)


@pytest.mark.parametrize(("days", "expected"), [(3, {"cpu": "588m"}), (9, {"cpu": "588m", "memory": "1182Mi"})])
def test_memory_is_not_lowered_after_a_kill_at_an_unknown_request(file, days, expected):
    killed = Run("shop/web-0/app", until=0.003, columns={"oom_kills": 1})
    later = Run("shop/web-0/app", since=0.125, until=days, columns=sized(2, 4096))
    assert patched(file(killed, later), PERCENTILE) == {"requests": expected}


def test_rows_from_a_wrong_clock_are_left_out(file):
    runs = Run("shop/web-0/app"), Run("shop/db-0/db"), Run("vm")
    expected = by_series(file(*runs))
    strays = (Run(name, since=40_000, until=40_000.003) for name in ("shop/web-0/app", "vm", "shop/late-0/app"))
    assert by_series(usage := file(*runs, *strays)) == expected
    assert "Left out 3 rows dated in the future, as in shop/web-0/app" in recommend(usage).stderr


def test_a_file_that_is_shifted_into_the_future_is_read_whole(file):
    today = (time.time() - START) // DAY
    for since in (today - 1, 40_000):
        assert by_series(file(Run("vm", since=since, until=since + 3)))["vm"]["history_seconds"] == 3 * DAY


@pytest.mark.parametrize("step", [80, 150, 300, 3600])
def test_a_day_is_enough_at_any_cadence_whatever_that_of_other_series(tmp_path, step):
    times = {"web": range(0, DAY, step), "fine": range(0, DAY, 60), "brief": (DAY - 20, DAY - 10)}
    rows = (f"shop/{name}-0/app,{START + each},0.5,{2**30}\n" for name in times for each in times[name])
    (tmp_path / "u.csv").write_text("series,timestamp,cpu_cores,memory_bytes\n" + "".join(rows))
    row = by_series(f"--from-csv={tmp_path}/u.csv")[WEB]
    assert (row["status"], row["history_seconds"], row["replicas"]) == ("ok", DAY, 1)


@pytest.mark.parametrize(("second", "newest_row"), [(1, -120), (30, -60), (59, -60)])
def test_a_window_that_ends_now_is_full_of_rows_that_are_already_there(second, newest_row):
    assert Window.of(DAY, None, 60, now=START + second).start == START + newest_row + 60 - DAY


def test_a_limit_too_large_to_count_is_none(file):
    assert by_series(file(Run("shop/web-0/app", columns=sized(1, 1, 1e308))))[WEB]["limit_cpu_cores"] is None
