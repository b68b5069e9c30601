"""The image and the chart on a real cluster. Run tests/lab/bin/build-image first, outside the cluster."""

import base64
import copy
import re

import pytest
import yaml

from collector.client import Client, Selector
from collector.client.connection import AccessDenied
from tests.support.access import get, served_certificate, trusting
from tests.support.agent import Scrape, eventually
from tests.support.certificates import Authority
from tests.support.cluster import container, kubectl
from tests.support.helm import DEPLOY, objects, only, render
from tests.support.prometheus import run_prometheus
from tests.support.release import temporary_release

WORKING_SET = "container_memory_working_set_bytes"


class Endpoint:
    """An agent's pod, reached at its own address with its certificate checked."""

    def __init__(self, described, ca=None):
        self.ip = described["status"]["podIP"]
        self.ca = ca or served_certificate(f"{self.ip}:9810")

    def get(self, token, path="/metrics"):
        return get(f"{self.ip}:9810", path, token, trusting(self.ca))

    def scrape(self, token, path="/metrics"):
        reply = self.get(token, path)
        assert reply.status == 200, reply.text
        return Scrape(reply.text)

    def client(self, token):
        return Client(f"{self.ip}:9811", token=token, ca=self.ca, timeout=60)


def token_of(namespace, *options, account="default"):
    return namespace.kubectl("create", "token", account, *options).strip()


@pytest.fixture(scope="module")
def agent(release):
    return Endpoint(release.ready_pod())


@pytest.mark.parametrize("audience", [(), ("--audience=cgpulse",)], ids=["for the API", "for cgpulse"])
def test_a_reader_scrapes_and_subscribes_to_the_whole_node(agent, release, tenants, audience):
    token = token_of(release.namespace, *audience)
    scrape = agent.scrape(token)
    assert scrape.value(WORKING_SET, id="/") > 0
    for tenant in tenants:
        assert scrape.value(WORKING_SET, namespace=tenant.name, pod="web", container="app") > 0
    with agent.client(token) as client:
        frame = next(client.subscribe(metrics="memory_usage_bytes"))
        assert {target.namespace for target in frame.targets} >= {"", *(tenant.name for tenant in tenants)}
        assert client.status().node_name == "lab"
        # The other parts of the tests can make any read slow.
        eventually(lambda: all("is slow to read" in problem for problem in client.status().problems))


def test_callers_without_a_good_token_or_without_rights_are_refused(agent, release, tenants):
    for token, status, code in (
        (None, 401, "UNAUTHENTICATED"),
        ("made-up", 401, "UNAUTHENTICATED"),
        (token_of(release.namespace, "--audience=vault"), 401, "UNAUTHENTICATED"),
        (token_of(tenants[1]), 403, "PERMISSION_DENIED"),
    ):
        assert [agent.get(token, path).status for path in ("/metrics", "/metrics/resource")] == [status, status]
        with agent.client(token) as client, pytest.raises(AccessDenied) as refusal:
            next(client.subscribe())
        assert refusal.value.code.name == code


def test_a_tenant_sees_no_other_namespace_by_any_route(agent, tenants):
    shop, bank = tenants
    token = token_of(shop)
    for path in ("/metrics", "/metrics/resource"):
        scrape = agent.scrape(token, path)
        assert scrape.value(WORKING_SET, namespace=shop.name, container="app") > 0
        others = {sample.name for sample in scrape.samples if sample.labels.get("namespace") != shop.name}
        assert {name for name in others if not name.endswith("scrape_error")} <= {"cgpulse_burst_resolution_seconds"}
    with agent.client(token) as client:
        for targets in (
            client.targets(),
            next(client.subscribe()).targets,
            [samples.target for samples in client.query(last=5)],
            [summary.target for summary in client.summarize(last=5)],
        ):
            assert {target.namespace for target in targets} == {shop.name}
        assert not client.targets(Selector(namespaces=bank.name))
        assert not client.targets(Selector(ids=range(1, 2000), kinds="node"))


@pytest.fixture(scope="module")
def scrape_token(release):
    """The one that the chart's monitor names. The lab has no Operator, so only its Secret is installed."""
    rendered = render(namespace=release.namespace.name, serviceMonitor={"enabled": True})
    source = only("ServiceMonitor", rendered)["spec"]["endpoints"][0]["authorization"]["credentials"]
    release.namespace.apply(only("Secret", rendered))
    data = eventually(lambda: release.namespace.get(f"secret/{source['name']}").get("data"))
    return base64.b64decode(data[source["key"]]).decode()


def test_the_monitors_token_may_only_read_nodes_metrics(release, scrape_token):
    def rights(flag):
        return {tuple(line.split()) for line in release.namespace.kubectl("auth", "can-i", "--list", flag).splitlines()}

    anyones = rights(f"--as=system:serviceaccount:{release.namespace.name}:nobody")
    assert rights(f"--token={scrape_token}") - anyones == {("nodes/metrics", "[]", "[]", "[get]")}


def job_of_monitor(**values):
    """The scrape job that the Prometheus Operator makes of the chart's monitor, and the labels that it gives a pod."""
    [endpoint] = only("ServiceMonitor", render(serviceMonitor=values))["spec"]["endpoints"]

    def rules(name):
        return [{re.sub("(?=[A-Z])", "_", key).lower(): rule[key] for key in rule} for rule in endpoint[name]]

    job = {
        "job_name": "monitor",
        "scheme": endpoint["scheme"],
        "honor_labels": endpoint["honorLabels"],
        "tls_config": {"insecure_skip_verify": endpoint["tlsConfig"]["insecureSkipVerify"]},
        "relabel_configs": rules("relabelings"),
        "metric_relabel_configs": rules("metricRelabelings"),
    }
    return job, dict.fromkeys(("namespace", "pod", "container", "service", "endpoint"), "of-the-agent")


def job_of_example():
    [job] = yaml.safe_load((DEPLOY / "examples/prometheus.yml").read_text())["scrape_configs"]
    del job["kubernetes_sd_configs"], job["scrape_interval"]  # Debian's Prometheus is built without discovery.
    return job, {"__meta_kubernetes_pod_container_port_name": "https"}


def test_prometheus_keeps_only_new_series_unless_told_to_replace_cadvisor(agent, release, tenants, scrape_token):
    setups = {
        "monitor": job_of_monitor(enabled=True),
        "example": job_of_example(),
        "replacing": job_of_monitor(replaceCadvisor=True),
    }
    jobs = []
    for setup, (job, labels) in setups.items():
        labels |= {"__meta_kubernetes_pod_node_name": "lab", "job": "cgpulse", "setup": setup}
        target = {"targets": [f"{agent.ip}:9810"], "labels": labels}
        token = token_of(release.namespace, "--audience=cgpulse") if setup == "example" else scrape_token
        credentials = {"credentials": token}
        jobs.append(job | {"job_name": setup, "authorization": credentials, "static_configs": [target]})

    with run_prometheus(scrape_configs=jobs) as prometheus:
        for setup in setups:
            assert prometheus.value(f'cgpulse_cgroups{{setup="{setup}",job="cgpulse",node="lab",instance="lab"}}') > 1
        assert prometheus.query('count by (setup) ({__name__=~"(container|machine)_.+"}) > bool 0') == [
            ({"setup": "replacing"}, 1)
        ]
        as_kubelet = f'{WORKING_SET}{{job="kubelet",metrics_path="/metrics/cadvisor",node="lab",'
        assert prometheus.value(as_kubelet + 'id="/",namespace="",pod="",container=""}') > 0
        assert prometheus.value(as_kubelet + f'namespace="{tenants[0].name}",container="app",image!=""}}') > 0
        assert not prometheus.query('{pod="of-the-agent"} or {container="of-the-agent"} or {namespace="of-the-agent"}')


def test_the_agent_can_change_no_object(release):
    def rights(account):
        user = f"--as=system:serviceaccount:{release.namespace.name}:{account}"
        return {tuple(line.split()) for line in release.namespace.kubectl("auth", "can-i", "--list", user).splitlines()}

    assert rights("cgpulse") - rights("nobody") == {
        ("tokenreviews.authentication.k8s.io", "[]", "[]", "[create]"),
        ("subjectaccessreviews.authorization.k8s.io", "[]", "[]", "[create]"),
        ("nodes", "[]", "[]", "[list", "watch]"),
        ("pods", "[]", "[]", "[list", "watch]"),
    }


def test_each_right_on_the_host_is_needed(agent, release, tenants):
    template = release.namespace.get("daemonset/cgpulse")["spec"]["template"]["spec"]

    def without(right):
        spec = copy.deepcopy(template)
        spec["hostPID"] = right != "hostPID"
        capabilities = spec["containers"][0]["securityContext"]["capabilities"]
        capabilities["add"] = [name for name in capabilities["add"] if name != right]
        spec["volumes"] = [{"name": "state", "emptyDir": {}} if v["name"] == "state" else v for v in spec["volumes"]]
        return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": right.lower().replace("_", "-")}, "spec": spec}

    token = token_of(release.namespace)
    web = tenants[0].get("pod/web")
    container_id = web["status"]["containerStatuses"][0]["containerID"].partition("//")[2]
    path = f"/kubepods/besteffort/pod{web['metadata']['uid']}/{container_id}"

    def measured(endpoint):
        scrape = endpoint.scrape(token)
        found = {
            "memory": scrape.value(WORKING_SET, id=path),
            "names": scrape.value(WORKING_SET, id=path, pod="web"),
            "processes": scrape.value("container_processes", id=path),
            "descriptors": scrape.value("container_file_descriptors", id=path),
            "sockets": scrape.value("container_sockets", id=path),
        }
        return {name for name, value in found.items() if value}

    eventually(lambda: measured(agent) == {"memory", "names", "processes", "descriptors", "sockets"})
    variants = [without(right) for right in ("hostPID", "SYS_PTRACE", "DAC_READ_SEARCH")]
    names = [f"pod/{variant['metadata']['name']}" for variant in variants]
    release.namespace.run(*variants)
    endpoints = [Endpoint(release.namespace.get(name)) for name in names]

    def lacks_what_it_should():
        assert list(map(measured, endpoints)) == [{"memory"}, {"memory", "processes"}, {"memory", "names", "processes"}]
        return True

    try:
        eventually(lacks_what_it_should, interval=0.5)
    finally:
        release.namespace.kubectl("delete", "--wait=false", *names)


def test_an_upgrade_changes_credentials_and_an_uninstall_leaves_only_the_state_folder(image, tmp_path):
    authority = Authority("cluster")
    certificate, key = authority.issue("cgpulse.example").save(tmp_path)
    kinds = "all,configmaps,secrets,serviceaccounts,resourcequotas,endpointslices,clusterroles,clusterrolebindings"

    with temporary_release(image, tmp_path / "state") as release:
        namespace = release.namespace

        def inventory():
            names = namespace.kubectl("get", kinds, "--output=name").split()
            return {name for name in names if not name.startswith("clusterrole") or namespace.name in name}

        namespace.kubectl("create", "secret", "generic", "token", "--from-literal=token=open-sesame")
        namespace.kubectl("create", "secret", "tls", "certificate", f"--cert={certificate}", f"--key={key}")
        namespace.wait("create", "configmap/kube-root-ca.crt")
        before = inventory()
        release.apply()
        release.ready_pod()

        settings = {"interval": "250ms", "watch_pods": False}
        release.apply(access={"tokenSecret": "token"}, tls={"secret": "certificate"}, settings=settings)
        address = release.ready_pod()["status"]["podIP"]
        assert len(release.pods()) == 1
        assert not [name for name in inventory() if name.startswith("clusterrole")]
        options = {"ca": authority.certificate, "server_name": "cgpulse.example", "timeout": 60}
        with Client(f"{address}:9811", token="open-sesame", **options) as client:
            assert client.status().interval == 0.25
        with Client(f"{address}:9811", token=token_of(namespace), **options) as client, pytest.raises(AccessDenied):
            client.status()

        release.uninstall()
        eventually(lambda: inventory() == before, 120, 0.5)
    assert (tmp_path / "state").is_dir()


def test_from_cadvisor_the_agent_runs_in_a_restricted_namespace(image, tenants, tmp_path):
    with temporary_release(image, tmp_path / "state") as release:
        kubectl("label", "namespace", release.namespace.name, "pod-security.kubernetes.io/enforce=restricted")
        # The lab's kubelet signs its own certificate, so its read-only port stands in.
        release.apply(settings={"source": "cadvisor", "cadvisor_url": "http://$(HOST_IP):10255/metrics/cadvisor"})
        agent, token = Endpoint(release.ready_pod()), token_of(release.namespace)
        eventually(lambda: agent.scrape(token).value(WORKING_SET, namespace=tenants[0].name, container="app"), 90, 1)


def test_a_sidecar_measures_its_own_container_or_its_whole_pod(image, namespace):
    own_container, whole_pod = objects((DEPLOY / "examples/sidecar.yaml").read_text())
    own_container["spec"]["containers"][0]["image"] = whole_pod["spec"]["initContainers"][0]["image"] = image
    whole_pod["spec"]["containers"][0]["image"] = container()["image"]
    whole_pod["spec"]["terminationGracePeriodSeconds"] = 1
    namespace.run(own_container, whole_pod)

    def memory_limits(name):
        fetch = "import urllib.request as r; print(r.urlopen('http://127.0.0.1:9810/metrics').read().decode())"
        scrape = Scrape(namespace.kubectl("exec", name, "--container=cgpulse", "--", "python", "-c", fetch))
        assert scrape.value(WORKING_SET, id="/") > 0
        limits = {each.labels["id"]: each.value / 2**20 for each in scrape.find("container_spec_memory_limit_bytes")}
        return limits.pop("/"), sorted(limits.values())

    eventually(lambda: memory_limits("own-container") == (256, []), 60, 0.5)
    eventually(lambda: memory_limits("whole-pod") == (256 + 32, [0, 32, 256]), 60, 0.5)  # 0 is the pause container.
