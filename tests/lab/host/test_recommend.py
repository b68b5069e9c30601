"""`cgpulse recommend` against a real Prometheus that promtool has back-filled."""

import json

import pytest

from tests.support.agent import CGPULSE
from tests.support.certificates import Authority
from tests.support.prometheus import backfill, run_prometheus
from tests.support.recommend import (
    DAY,
    MIB,
    NO_CLUSTER,
    Run,
    by_series,
    cadvisor_samples,
    recommend,
    samples,
    write_csv,
)
from tests.support.terminal import in_terminal
from tests.support.usage import START, made_up_usage

END = START + 2 * DAY
UNTIL_THE_END = f"--end={END}"
PROD = "--prometheus-selector=cluster=prod"
ODD = 'a"}\\.+'


def varied(series, seed, since=0, until=2):
    cores = made_up_usage(seed, days=2)[1].round(3)
    return Run(series, cores, (cores * 300).astype(int) * MIB, since, until)


RUNS = [
    varied("shop/web-7d9f8c6b54-x2k7p/app", 0, until=1),
    varied("shop/web-5c4b6d7f88-bbbbb/app", 1, since=1),
    varied("shop/web-5c4b6d7f88-ccccc/app", 2, since=1),
    varied("shop/db-0/db", 3),
    varied("shop/fresh-0/app", 4, since=1.875),
]
KNOWN = [
    varied("bank/api-old/app", 5, until=1),
    varied("bank/api-new/app", 6, since=1),
    Run("bank/api-new/proxy", since=1, until=2),
]


def kubelet():
    for run in RUNS:
        yield from cadvisor_samples(run, cluster="prod", job="kubelet")
    yield from cadvisor_samples(RUNS[3], cluster="prod", job="second-scrape")
    for not_a_container in ("shop/db-0/", "shop/db-0/POD", "//"):
        yield from cadvisor_samples(Run(not_a_container, 9, 9000 * MIB, 1.5, 2), cluster="prod")
    yield from cadvisor_samples(Run("shop/db-0/db", 30, since=1.875, until=2), cluster="test")
    yield from cadvisor_samples(Run(f"{ODD}/odd/app", since=1.875, until=2), cluster="test")
    job = {"namespace": "jobs", "pod": "report-29459520-x2k7p", "container": "app", "cluster": "test"}
    yield from samples("container_cpu_usage_seconds_total", job, [(END - 200, 10), (END - 170, 70), (END - 140, 130)])
    limited = {"namespace": "shop", "pod": "db-0", "container": "db", "cluster": "prod"}
    for name, value in (("cpu_quota", 50_000), ("cpu_period", 100_000), ("memory_limit_bytes", 0)):
        yield from samples(f"container_spec_{name}", limited, [(END - 30, value)])


def with_kube_state_metrics():
    def state(metric, points, **labels):
        return samples(f"kube_{metric}", {"cluster": "ksm", "namespace": "bank", **labels}, points)

    for run in KNOWN:
        yield from cadvisor_samples(run, cluster="ksm")
    for name, time in (("old", START + 30), ("new", END - 30)):
        owner = {"owner_is_controller": "true", "owner_kind": "ReplicaSet", "owner_name": name}
        yield from state("pod_owner", [(time, 1)], pod=f"api-{name}", **owner)
        yield from state("replicaset_owner", [(time, 1)], replicaset=name, owner_kind="Deployment", owner_name="ledger")
    app, proxy = ({"pod": "api-new", "container": name} for name in ("app", "proxy"))
    for instance in "ab":
        memory = [(END - 1770, 5000 * MIB), (END - 30, 5500 * MIB)]  # Raised since the kill.
        for resource, points in (("cpu", [(END - 30, 8)]), ("memory", memory)):
            yield from state("pod_container_resource_requests", points, resource=resource, instance=instance, **app)
    yield from state("pod_init_container_info", [(END - 30, 1)], restart_policy="Always", **proxy)
    relabelled = {f"exported_{name}": value for name, value in (proxy | {"namespace": "bank"}).items()}
    relabelled |= {"namespace": "monitoring", "pod": "kube-state-metrics", "container": "main"}
    yield from state("pod_init_container_resource_limits", [(END - 30, 0.2)], resource="cpu", **relabelled)
    times = range(END - 3570, END, 60)
    yield from state("pod_container_status_restarts_total", [(time, int(time > END - 1800)) for time in times], **app)
    yield from state(
        "pod_container_status_last_terminated_reason", [(t, 1) for t in times[30:]], reason="OOMKilled", **app
    )


@pytest.fixture(scope="module")
def blocks(tmp_path_factory):
    return backfill(tmp_path_factory.mktemp("prometheus"), [*kubelet(), *with_kube_state_metrics()])


@pytest.fixture(scope="module")
def source(blocks):
    with run_prometheus(blocks=blocks) as prometheus:
        yield f"--from-prometheus=http://{prometheus.address}", UNTIL_THE_END


@pytest.fixture(scope="module")
def advice(source):
    return by_series(*source, PROD)


def test_it_agrees_with_a_file_of_the_same_usage_whatever_else_the_kubelet_exposes(advice, tmp_path):
    from_file = by_series(write_csv(tmp_path / "usage.csv", *RUNS))
    assert set(advice) == {"shop/Deployment/web/app", "shop/StatefulSet/db/db", "shop/StatefulSet/fresh/app"}
    assert [row["status"] for row in from_file.values()] == ["ok", "ok", "not enough data"]
    db = from_file["shop/StatefulSet/db/db"]
    db |= {"limit_cpu_cores": 0.5, "new_limit_cpu_cores": db["cpu_cores"]}
    assert advice == from_file
    assert advice["shop/Deployment/web/app"]["replicas"] == 2


def test_kube_state_metrics_gives_owners_requests_sidecars_and_kills(source):
    arguments = *source, "--prometheus-selector=cluster=ksm"
    rows = by_series(*arguments)
    app = rows["bank/Deployment/ledger/app"]
    assert (app["pods_seen"], app["replicas"], app["workload_is_guessed"]) == (2, 1, False)
    assert (app["current_cpu_cores"], app["current_memory_bytes"]) == (8, 5500 * MIB)
    assert (app["oom_kills"], app["memory_bytes"]) == (1, 6000 * MIB)
    assert rows["bank/Deployment/ledger/proxy"]["current_cpu_cores"] is None
    patch = recommend(*arguments, "-cproxy", "-opatches").stdout
    assert "initContainers:" in patch
    assert "its limit 200m ->" in patch


def test_a_strict_server_behind_tls_and_a_prefix_gives_the_same(blocks, advice, tmp_path):
    authority = Authority("test")
    certificate, key = authority.issue().save(tmp_path)
    (tmp_path / "ca").write_bytes(authority.certificate)
    (tmp_path / "web").write_text(
        json.dumps({"tls_server_config": {"cert_file": str(certificate), "key_file": str(key)}})
    )
    flags = ["--query.max-samples=300", f"--web.config.file={tmp_path}/web", "--web.route-prefix=/metrics/store"]
    with run_prometheus(blocks=blocks, flags=[*flags, "--web.external-url=https://localhost/metrics/store"]) as server:
        url, trust = f"--from-prometheus=https://{server.address}", f"--prometheus-ca-file={tmp_path}/ca"
        assert by_series(f"{url}/metrics/store", trust, UNTIL_THE_END, "--last=2d", PROD) == advice
        assert "--prometheus-ca-file" in recommend(url, code=1).stderr
        assert "path prefix" in recommend(url, trust, code=1).stderr


def test_a_server_that_refuses_even_one_step_says_what_to_do(blocks):
    with run_prometheus(blocks=blocks, flags=["--query.max-samples=4"]) as server:
        done = recommend(f"--from-prometheus=http://{server.address}", UNTIL_THE_END, PROD, code=1)
    assert "too many samples" in done.stderr
    assert "fewer namespaces" in done.stderr


def test_more_than_11000_steps_come_in_pieces_and_a_step_under_two_scrapes_is_refused(source):
    assert by_series(*source, PROD, "-wdb", "--step=2m", "--last=15d")["shop/StatefulSet/db/db"]["status"] == "ok"
    assert "twice the scrape interval" in recommend(*source, PROD, "-wdb", "--step=1m", "--last=15d", code=1).stderr


def test_the_last_24_hours_are_enough_at_any_moment(source):
    (row,) = by_series(source[0], PROD, "-wdb", "--last=24h", f"--end={END - 100}").values()
    assert (row["status"], row["history_seconds"]) == ("ok", DAY)


def test_clusters_are_not_mixed(source):
    assert "holds several clusters" in recommend(*source, code=1).stderr
    assert "has no container_cpu_usage_seconds_total" in recommend(*source, f"{PROD}uction", code=1).stderr


def test_a_name_is_no_query(source):
    assert list(by_series(*source, f"--namespace={ODD}")) == [f"{ODD}/Pod/odd/app"]
    assert "has no container_cpu" in recommend(*source, PROD, "--namespace=sho.", code=1).stderr


def test_a_short_jobs_cpu_is_of_the_time_that_it_ran(source):
    assert by_series(*source, "-njobs")["jobs/CronJob/report/app"]["peak_cpu_cores"] == 2


def test_a_terminal_gets_a_progress_bar_and_then_the_table(source):
    with in_terminal(CGPULSE, "recommend", *source, PROD, **NO_CLUSTER) as terminal:
        terminal.wait_for("Reading Prometheus")
        terminal.wait_for("web/app")
        assert terminal.exit_code() == 0
