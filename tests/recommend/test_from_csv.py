"""What is recommended, and how it is shown."""

import csv
import io
import json
import re

import pytest
import yaml

from collector.cli.recommend.pod_names import possible_owners
from collector.policy.rightsizing.estimators.calibrated import calibrated
from collector.policy.rightsizing.manager import rounded
from collector.policy.rightsizing.summary import UsageSummary
from tests.support.recommend import MIB, STEP, Run, by_series, recommend, write_csv
from tests.support.usage import made_up_usage

PERCENTILE = "--estimator=percentile"  # Steady use of 500m and 1Gi gives 588m and 1182Mi.
PRICES = ("--cpu-price=0.04", "--memory-price=0.005")
ODD = '=1+1\x1b[2J\n"#: [x'


def owned(kind, workload, cpu=None, memory=None, **columns):
    requests = {"cpu_request_cores": cpu, "memory_request_bytes": memory and memory * MIB}
    return {"workload_kind": kind, "workload": workload, **requests, **columns}


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    web = owned("Deployment", "web", 2, 2048, cpu_limit_cores="Infinity")
    held = {"cpu_peak_cores": 0.5, "cpu_periods": 3000, "cpu_throttled_periods": 300, "cpu_throttled_seconds": 45}
    return write_csv(
        tmp_path_factory.mktemp("shop") / "usage.csv",
        Run("node/worker-1", 8),
        Run("shop/web-old/app", until=2, columns=owned("Deployment", "web", 4, 4096)),
        *(Run(f"shop/web-{name}/app", since=2, columns=web) for name in "abc"),
        Run("shop/db-0/db", columns=owned("StatefulSet", "db", 0.25, 1024, cpu_limit_cores=0.5, **held)),
        Run("shop/new-x/app", since=2.75, columns=owned("Deployment", "new", 1, 1024)),
        Run("shop/removed-x/app", until=2.5, columns=owned("Deployment", "removed", 1, 1024)),
        Run("ops/logs-x/1e3", 0.001, MIB, columns=owned("DaemonSet", "y", 0.05, 512)),
        *(
            Run(f"ops/report-{day}/app", since=day, until=day + 0.75, columns=owned("CronJob", "report", 1, 1182))
            for day in range(3)
        ),
    )


@pytest.fixture(scope="module")
def advice(shop):
    return by_series(shop, PERCENTILE, *PRICES)


def pick(row, *names):
    return tuple(row[name] for name in names)


def test_a_bare_series_gets_the_librarys_estimate_with_no_floor(tmp_path):
    times, cores = made_up_usage(0, days=8)
    usage = UsageSummary()
    usage.add(times, cores / 100, [20 * MIB] * len(times), step=STEP)
    cpu, memory = (rounded(calibrated(usage))[name].amount for name in ("cpu", "memory"))
    (row,) = by_series(write_csv(tmp_path / "u.csv", Run("vm", cores / 100, 20 * MIB, until=8))).values()
    assert pick(row, "series", "cpu_cores", "memory_bytes") == ("vm", cpu / 1000, memory)
    assert cpu < 100
    assert pick(row, "current_cpu_cores", "saving_cpu_cores", "replicas", "oom_kills") == (None,) * 4


def test_pods_are_pooled_through_a_rollout_and_the_saving_is_of_the_present_replicas(advice):
    web = advice["shop/Deployment/web/app"]
    assert pick(web, "cpu_cores", "memory_bytes", "current_cpu_cores") == (0.588, 1182 * MIB, 2)
    assert pick(web, "replicas", "pods_seen", "history_seconds", "limit_cpu_cores") == (3, 4, 3 * 86400, None)
    assert pick(web, "saving_cpu_cores", "saving_memory_bytes") == (4.236, 3 * 866 * MIB)
    assert web["saving_per_month"] == round(730 * (4.236 * 0.04 + 3 * 866 / 1024 * 0.005), 2)
    assert "node/worker-1" not in advice


def test_an_increase_is_a_negative_saving_and_throttling_gets_the_limit_that_would_end_it(advice):
    db = advice["shop/StatefulSet/db/db"]
    assert pick(db, "saving_cpu_cores", "throttled_ratio", "unthrottled_limit_cpu_cores") == (-0.338, 0.1, 2)
    assert advice["shop/Deployment/web/app"]["unthrottled_limit_cpu_cores"] is None


def test_a_job_saves_only_while_it_runs(advice):
    report = advice["ops/CronJob/report/app"]
    assert pick(report, "status", "replicas", "saving_cpu_cores") == ("ok", 0.75, 0.309)


def test_a_workloads_floor_is_no_higher_than_its_request(advice, tmp_path):
    assert pick(advice["ops/DaemonSet/y/1e3"], "cpu_cores", "memory_bytes") == (0.05, 256 * MIB)
    (row,) = by_series(write_csv(tmp_path / "u.csv", Run("shop/Deployment/web/app", 0.001, MIB))).values()
    assert pick(row, "cpu_cores", "memory_bytes", "replicas", "current_cpu_cores") == (0.1, 256 * MIB, None, None)


def test_too_little_history_gets_no_figure(shop):
    new = by_series(shop, "-wnew")["shop/Deployment/new/app"]
    assert pick(new, "status", "confidence") == ("not enough data", "none")
    assert pick(new, "cpu_cores", "memory_bytes", "saving_cpu_cores") == (None, None, None)


@pytest.mark.parametrize(
    ("run", "estimator", "note"),
    [
        (Run("vm", until=0.5), "Calibrated", "not enough data: Calibrated needs 24 hours of usage"),
        (Run("vm", until=1.5), "Percentile", "not enough data for memory: Percentile needs a history of"),
        (Run("vm"), "Proportional", "Proportional needs a known request above the floor"),
        (Run("vm", memory=""), "Calibrated", "the history has no memory usage"),
        (Run("vm", "", ""), "Calibrated", "the history has no cpu or memory usage"),
    ],
)
def test_the_table_says_why_a_figure_is_missing(tmp_path, run, estimator, note):
    assert note in recommend(write_csv(tmp_path / "u.csv", run), f"--estimator={estimator}").stdout


def test_an_oom_kill_raises_memory(tmp_path):
    killed = Run(
        "shop/web-x/app",
        memory=900 * MIB,
        since=3,
        until=3.003,
        columns=owned("Deployment", "web", 1, 1000, oom_kills=1),
    )
    (row,) = by_series(write_csv(tmp_path / "u.csv", Run("shop/web-x/app", memory=MIB), killed), PERCENTILE).values()
    assert pick(row, "memory_bytes", "memory_estimator", "oom_kills") == (1200 * MIB, "OOM", 1)


def test_with_nothing_to_total_the_containers_say_why(tmp_path):
    young = write_csv(tmp_path / "usage.csv", Run("shop/web-0/app", until=0.01, columns={"cpu_request_cores": 1}))
    assert "not enough data" in recommend(young, "--totals").stdout.lower()


def test_totals_leave_out_what_is_gone_or_has_no_answer(shop, advice):
    assert advice["shop/Deployment/removed/app"]["status"] == "gone"
    first, second = json.loads(recommend(shop, PERCENTILE, "--totals", "-ojson").stdout)
    assert pick(first, "namespace", "containers", "counted", "saving_per_month") == ("shop", 3, 2, None)
    figures = (f"{name}_cpu_cores" for name in ("current", "recommended", "freed", "added", "saving"))
    assert pick(first, *figures) == (6.25, 2.352, 4.236, 0.338, 3.898)
    assert second["namespace"] == "ops"


def test_the_csv_has_what_the_json_has(shop, advice):
    rows = csv.DictReader(io.StringIO(recommend(shop, PERCENTILE, *PRICES, "-ocsv").stdout))
    assert list(rows) == [
        {key: "" if cell is None else str(cell) for key, cell in row.items()} for row in advice.values()
    ]


@pytest.mark.parametrize("columns", [80, 120])
def test_the_table_fits_and_says_what_needs_a_look(shop, columns):
    done = recommend(shop, PERCENTILE, *PRICES, COLUMNS=str(columns))
    assert max(map(len, done.stdout.splitlines())) <= columns
    text = " ".join(re.sub("[▁-█]", "", done.stdout).split())
    assert "shop web/app cpu 500m 2000m → 588m 4236m $124 ●●○ Deployment \N{MULTIPLICATION SIGN}3 mem 1024Mi" in text
    assert "! throttled in 10% of periods at its limit of 500m; 2000m would end that" in text
    assert "! its cpu limit of 500m must rise with the request" in text
    assert "! not enough data" in text
    assert "add 0.34 cores and 0.15 GiB where too little is requested. That saves $132 a month." in text
    assert "removed" not in text
    assert "Left out 1 container no longer running" in done.stderr


def test_patches_change_requests_and_raise_a_limit_only_to_its_request(shop):
    web, db, report, logs = yaml.safe_load_all(text := recommend(shop, PERCENTILE, "-opatches").stdout)
    requests = {"requests": {"cpu": "588m", "memory": "1182Mi"}}
    assert web == {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": "web", "namespace": "shop"},
        "spec": {"template": {"spec": {"containers": [{"name": "app", "resources": requests}]}}},
    }
    assert db["spec"]["template"]["spec"]["containers"][0]["resources"] == requests | {"limits": {"cpu": "588m"}}
    (job,) = report["spec"]["jobTemplate"]["spec"]["template"]["spec"]["containers"]
    assert job["resources"] == {"requests": {"cpu": "588m"}}
    assert logs["kind"] == "DaemonSet"
    assert 'name: "y"' in text
    assert 'name: "1e3"' in text


def test_names_stay_text(tmp_path):
    file = write_csv(tmp_path / "u.csv", Run(ODD), Run("shop/web-x/app", columns=owned("Deployment", ODD)))
    table, sheet, patches = (recommend(file, f"-o{output}").stdout for output in ("table", "csv", "patches"))
    assert "\x1b" not in table + sheet + patches
    assert table.count("=1+1\\x1b[2J\\n") == 2
    assert not [cell for row in csv.reader(io.StringIO(sheet)) for cell in row if cell.startswith("=")]
    assert yaml.safe_load(patches)["metadata"]["name"] == ODD


def test_the_estimator_takes_its_config(shop):
    rows = by_series(shop, "-wweb", PERCENTILE, "--estimator-config=cpu-request-margin-fraction=0")
    assert [row["cpu_cores"] for row in rows.values()] == [0.512]


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        ([PERCENTILE, "--estimator-config=cpu-percentile=1"], 1, "nearest valid one is cpu-request-percentile"),
        ([PERCENTILE, "--estimator-config=cpu-request-percentile=95"], 1, "Write a number above 0 and up to 1"),
        (["-nnowhere"], 1, "no history of such containers"),
        (["--cpu-price=1"], 2, "both --cpu-price and --memory-price"),
        (["--last=2d"], 2, "--last does not go with --from-csv"),
        (["--node=worker-1"], 2, "Give one source"),
        (["--from-csv="], 2, "An option is empty"),
    ],
)
def test_a_wrong_option_is_refused_with_its_cure(shop, arguments, code, cause):
    assert cause in recommend(shop, *arguments, code=code).stderr


@pytest.mark.parametrize(
    ("pod", "owner"),
    [
        ("web-7d9f8c6b54-x2k7p", ("Deployment", "web")),
        ("web-v2-6d4f9-24567", ("Deployment", "web-v2")),
        ("w" * 53 + "-7d9fx2k7p", ("Deployment", "w" * 53)),
        ("proxy-https-x2k7p", ("DaemonSet", "proxy-https")),
        ("report-29459520-x2k7p", ("CronJob", "report")),
        ("db-12", ("StatefulSet", "db")),
        ("debug-shell", ("Pod", "debug-shell")),
    ],
)
def test_a_pods_name_suggests_its_workload(pod, owner):
    assert next(possible_owners(pod)) == owner
