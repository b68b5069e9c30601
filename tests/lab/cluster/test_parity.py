"""The agent beside the kubelet's own cAdvisor, on the same pods."""

import json
import re
import time
from pathlib import Path

import pytest

from tests.support.agent import eventually
from tests.support.cluster import KUBELET, container, pod, run_node_agent, scrape_kubelet, temporary_namespace
from tests.support.prometheus import run_prometheus

pytestmark = pytest.mark.timeout(900)

V2 = Path("/sys/fs/cgroup/cgroup.controllers").exists()
PATIENCE = 240 if V2 else 90  # The v2 guest is emulated.
SLEEP = "exec sleep 86400"
HOLD_MEMORY = "dd if=/dev/zero of=/dev/shm/held bs=1M count=8"
DISK_IO = "dd if=/dev/zero of=/disk/f bs=1M count=4 oflag=direct && dd if=/disk/f of=/dev/null bs=1M iflag=direct"
TRAFFIC = "wget -q -O /dev/null http://10.88.0.1:10255/healthz"
FAIL_ONCE = "test -e /state/ran || { touch /state/ran; exit 1; }"


def workload(disk):
    fixed = {"limits": {"cpu": "50m", "memory": "64Mi"}}
    flexible = {"requests": {"cpu": "250m", "memory": "32Mi"}, "limits": {"cpu": "500m", "memory": "128Mi"}}
    return [
        pod("guaranteed", container(script="while :; do :; done", resources=fixed)),
        pod(
            "burstable",
            container(
                script=f"{HOLD_MEMORY}; {DISK_IO}; {SLEEP}",
                resources=flexible,
                volumeMounts=[{"name": "disk", "mountPath": "/disk"}],
            ),
            volumes=[{"name": "disk", "hostPath": {"path": str(disk)}}],
        ),
        pod("best-effort", container(script=f"{TRAFFIC}; exec httpd -f -p 8080")),
        pod("host-network", hostNetwork=True),
        pod("multi", container("first", resources=flexible), container("second", f"sleep 86400 & {SLEEP}")),
        pod(
            "restarted",
            container(script=f"{FAIL_ONCE}; {SLEEP}", volumeMounts=[{"name": "state", "mountPath": "/state"}]),
            volumes=[{"name": "state", "emptyDir": {}}],
        ),
    ]


@pytest.fixture(scope="module")
def pods(tmp_path_factory):
    # The v2 guest's only block device is at /scratch.
    disk = "/scratch" if Path("/scratch").is_mount() else tmp_path_factory.mktemp("disk")
    with temporary_namespace() as namespace:
        namespace.run(*workload(disk))
        namespace.wait("jsonpath={.status.containerStatuses[0].restartCount}=1", "pod/restarted")
        namespace.wait("condition=Ready", "pod/restarted")
        yield namespace


@pytest.fixture(scope="module")
def agent(pods):
    with run_node_agent() as running:
        yield running


def by_series(scrape, keep):
    """To Prometheus an empty label is an absent one."""
    kept = [sample for sample in scrape.samples if keep(sample)]
    series = {(s.name, *sorted((key, value) for key, value in s.labels.items() if value)): s for s in kept}
    assert len(series) == len(kept), "a series is there twice"
    return series


def is_comparable(sample):
    """The differences in docs/metrics.md that change a value which the kubelet has."""
    if sample.name == "container_spec_cpu_shares":
        return not (V2 and sample.labels["container"])
    if sample.name == "container_memory_failures_total":
        return V2 or sample.labels["scope"] == "container" or sample.labels["name"]
    return sample.name != "container_last_seen"


def slack(name):
    """Beyond what the two readings around the kubelet's allow."""
    # The kernel hands out memory in batches of 64 pages to each CPU, and takes them back at any time.
    return 512 << 10 if re.search("memory.*(usage|working_set)", name) and "spec" not in name else 0


def assert_parity(agent, keep, path="/metrics", kubelet_path="/metrics/cadvisor", slack=slack):
    """Each non-zero value of the kubelet's lies between the agent's from before it was read and from after."""
    before, began = by_series(agent.scrape(path), keep), time.time()

    def read_since():
        series = by_series(scrape_kubelet(kubelet_path), keep)
        return all((sample.timestamp or began) >= began for sample in series.values()) and series

    theirs = {key: sample for key, sample in eventually(read_since, PATIENCE, 1).items() if sample.value}

    def agree():
        after = by_series(agent.scrape(path), keep)
        assert not theirs.keys() - after.keys(), "\n".join(map(str, theirs.keys() - after.keys()))
        apart = []
        for key, sample in theirs.items():
            low, high = sorted((before.get(key, after[key]).value, after[key].value))
            margin = slack(sample.name) + 1e-9
            if is_comparable(sample) and not low - margin <= sample.value <= high + margin:
                apart.append(f"{key}: {sample.value} is not from {low} to {high}")
        assert not apart, "\n".join(apart)
        return theirs

    return eventually(agree, 15, 1)  # An idle cgroup's details may be 10 s old.


@pytest.fixture(scope="module")
def static_pod(pods):
    """Gives its name, or None if this kubelet was started without a folder for static pods."""
    configured = re.search(r'"staticPodPath":"([^"]+)"', pods.kubectl("get", "--raw=/api/v1/nodes/lab/proxy/configz"))
    if not configured:
        yield None
        return
    manifest, file = pod("static"), Path(configured[1], f"{pods.name}.json")
    manifest["metadata"]["namespace"] = pods.name
    file.write_text(json.dumps(manifest))
    try:
        pods.wait("create", "pod/static-lab")
        pods.wait("condition=Ready", "pod/static-lab")
        yield "static-lab"
    finally:
        file.unlink()


@pytest.fixture(scope="module")
def compared(pods, static_pod, agent, prometheus):
    """The kubelet's non-zero series of these pods, once all have been found to agree. Prometheus gathers meanwhile."""
    started = {(p["metadata"]["name"], c["name"]) for p in pods.get("pods")["items"] for c in p["spec"]["containers"]}

    def both_have_all():
        for scrape in (scrape_kubelet(), agent.scrape()):
            found = scrape.find("container_processes", namespace=pods.name)
            running = {(s.labels["pod"], s.labels["container"]) for s in found if s.value and s.labels.get("container")}
            assert running == started
        return True

    eventually(both_have_all, PATIENCE, 1)
    return assert_parity(agent, lambda sample: sample.labels.get("namespace") == pods.name).values()


def test_every_series_of_the_kubelets_is_there_with_its_labels_and_value(compared, pods):
    seen = {(sample.labels["pod"], sample.name) for sample in compared}
    assert seen >= {
        ("guaranteed", "container_cpu_cfs_throttled_seconds_total"),
        ("burstable", "container_memory_cache"),
        ("best-effort", "container_sockets"),
        ("best-effort", "container_network_transmit_bytes_total"),
        ("host-network", "container_network_receive_bytes_total"),
        ("multi", "container_threads"),
        ("restarted", "container_start_time_seconds"),
    }
    if V2:  # On v1, kernels count block I/O only for disks that have a throttling rule.
        assert seen >= {
            ("burstable", "container_fs_writes_bytes_total"),
            ("guaranteed", "container_pressure_cpu_waiting_seconds_total"),
        }
    print(f"{len(compared)} series of {len({name for _, name in seen})} families agree")


def test_a_static_pod_has_its_mirror_pods_name_though_its_cgroup_has_another_uid(compared, pods, static_pod):
    assert static_pod, "This kubelet has no staticPodPath. Start the cluster again with tests/lab/bin/minicluster."
    paths = {sample.labels["id"] for sample in compared if sample.labels["pod"] == static_pod}
    mirror = pods.get(f"pod/{static_pod}")["metadata"]
    assert len(paths) == 3
    assert all(
        mirror["annotations"]["kubernetes.io/config.hash"] in path and mirror["uid"] not in path for path in paths
    )


def test_cpu_shares_are_the_request_on_both_cgroup_versions(pods, agent):
    shares = agent.scrape().value("container_spec_cpu_shares", namespace=pods.name, pod="burstable", container="app")
    assert shares == 256


def test_the_resource_page_agrees_with_the_kubelets(compared, pods, agent):
    theirs = assert_parity(
        agent,
        lambda sample: sample.labels.get("namespace") == pods.name,
        "/metrics/resource",
        "/metrics/resource",
        # The kubelet gives the time at which the runtime made the container, before its cgroup.
        lambda name: 60 if name == "container_start_time_seconds" else slack(name),
    )
    assert {sample.name for sample in theirs.values()} >= {
        "pod_cpu_usage_seconds_total",
        "container_start_time_seconds",
    }
    ours = agent.scrape("/metrics/resource")
    assert ours.value("node_cpu_usage_seconds_total") > 0
    assert ours.value("node_memory_working_set_bytes") > 0
    assert ours.value("resource_scrape_error") == 0


def test_the_machine_and_its_filesystems_are_described_as_by_the_kubelet(agent):
    def keep(sample):
        return sample.name.startswith("machine_") or (sample.labels.get("id") == "/" and "_fs_" in sample.name)

    theirs, ours = by_series(scrape_kubelet(), keep), by_series(agent.scrape(), keep)
    constant = [key for key, s in theirs.items() if s.value and re.match("machine_|container_fs_limit", s.name)]
    assert {key: ours[key].value for key in constant} == {key: theirs[key].value for key in constant}
    assert {key for key, sample in theirs.items() if sample.value} <= ours.keys()
    (their_versions,), (our_versions,) = (s.find("cadvisor_version_info") for s in (scrape_kubelet(), agent.scrape()))
    assert our_versions.labels == {key: value for key, value in their_versions.labels.items() if value}


def test_the_kubelet_as_the_source_gives_the_kubelets_series_back(compared, pods):
    def keep(sample):
        return sample.labels.get("namespace") == pods.name and sample.name != "container_last_seen"

    def agree():
        ours, theirs = by_series(agent.scrape(), keep), by_series(scrape_kubelet(), keep)
        non_zero = {key for key, sample in theirs.items() if sample.value}
        assert non_zero <= ours.keys()
        # A busy pod is always read again between two scrapes.
        still = [key for key in non_zero if "_spec_" in key[0] or ("pod", "multi") in key]
        assert {key: ours[key].value for key in still} == pytest.approx({key: theirs[key].value for key in still})
        return still

    with run_node_agent("--source=cadvisor", f"--cadvisor-url={KUBELET}/metrics/cadvisor") as agent:
        eventually(agree, PATIENCE, 1)


@pytest.fixture(scope="module")
def prometheus(pods, static_pod, agent, tmp_path_factory):
    """A function that evaluates a query. The two sources are the jobs `kubelet` and `cgpulse`."""
    rule_file = tmp_path_factory.mktemp("prometheus") / "rules.yml"
    kubelet = KUBELET.removeprefix("http://")
    jobs = [
        {"job_name": "kubelet", "metrics_path": "/metrics/cadvisor", "static_configs": [{"targets": [kubelet]}]},
        {"job_name": "cgpulse", "static_configs": [{"targets": [agent.http]}]},
    ]
    # These rules stand in for kube-state-metrics.
    rules = [
        {
            "record": "kube_pod_info",
            "expr": "1",
            "labels": {
                "namespace": pods.name,
                "pod": item["metadata"]["name"],
                "node": "lab",
                "host_network": json.dumps(item["spec"].get("hostNetwork", False)),
            },
        }
        for item in pods.get("pods")["items"]
    ]
    rule_file.write_text(json.dumps({"groups": [{"name": "pods", "rules": rules}]}))
    with run_prometheus(interval="5s", scrape_configs=jobs, rule_files=[str(rule_file)]) as server:
        yield lambda query: {tuple(sorted(labels.items())): value for labels, value in server.query(query)}


BY_CONTAINER = "sum by (namespace, pod, container)"
DEVICES = 'device=~"(/dev.+)|mmcblk.p.+|nvme.+|rbd.+|sd.+|vd.+|xvd.+|dm-.+|dasd.+"'
CPU = {"rel": 0.25, "abs": 0.002}  # The two sources' last intervals differ.
MEMORY = {"abs": 1 << 20}
# The filters and joins of kubernetes-mixin, kube-prometheus and prometheus-adapter. SOURCE stands for the job.
QUERIES = {
    f'{BY_CONTAINER} (irate(container_cpu_usage_seconds_total{{SOURCE,image!=""}}[5m]))'
    " * on (namespace, pod) group_left (node) kube_pod_info": CPU,
    **{
        f'{BY_CONTAINER} (container_memory_{kind}{{SOURCE,image!=""}})': MEMORY
        for kind in ("working_set_bytes", "rss", "cache", "swap")
    },
    'sum by (pod) (container_memory_working_set_bytes{SOURCE,container!="",container!="POD",image!=""})': MEMORY,
    'sum by (pod) (irate(container_cpu_usage_seconds_total{SOURCE,container!="",pod!=""}[5m]))': CPU,
    'sum by (pod) (container_memory_working_set_bytes{SOURCE,container!="",pod!=""})': MEMORY,
    f'{BY_CONTAINER} (irate(container_cpu_cfs_throttled_periods_total{{SOURCE,container!=""}}[5m])'
    " / on (namespace, pod, container, instance) irate(container_cpu_cfs_periods_total{SOURCE}[5m]) > 0.25)": CPU,
    "sum by (namespace, pod) (container_network_transmit_bytes_total{SOURCE}"
    ' * on (namespace, pod) group_left () kube_pod_info{host_network="false"})': {"abs": 300},
    "count by (namespace, pod) (container_network_receive_bytes_total{SOURCE})": {"abs": 0},
}
if V2:
    QUERIES[f'{BY_CONTAINER} (container_fs_writes_bytes_total{{SOURCE,container!="",{DEVICES}}} > 0)'] = {"abs": 0}


def test_prometheus_gives_the_same_answers_over_both_sources(compared, pods, prometheus):
    def agree():
        for query, tolerance in QUERIES.items():
            theirs, ours = (
                prometheus(query.replace("SOURCE", f'job="{job}",namespace="{pods.name}"'))
                for job in ("kubelet", "cgpulse")
            )
            assert theirs, query
            assert ours == pytest.approx(theirs, **tolerance), query
        return True

    eventually(agree, PATIENCE, 2)


def test_the_documented_sums_count_each_pod_once(compared, pods, prometheus):
    manual = (Path(__file__).parents[3] / "docs/metrics.md").read_text()
    by_pod, by_qos, traffic = re.findall(r"(?m)^# .*\n(.+)$", manual.partition("```promql")[2].partition("```")[0])

    def ask(query):
        selected = f'job="cgpulse",namespace="{pods.name}"'
        return prometheus(re.sub(r"(container_\w+)(?:\{(.*?)\})?", rf"\1{{{selected},\2}}", query))

    names = {item["metadata"]["name"] for item in pods.get("pods")["items"]}
    assert sorted(dict(labels)["pod"] for labels in eventually(lambda: ask(by_pod))) == sorted(names)
    assert {dict(labels)["qos_class"] for labels in ask(by_qos)} == {"guaranteed", "burstable", "besteffort"}
    assert ask(traffic.replace("sum", "count", 1)) == {(): len(names) - 1}
