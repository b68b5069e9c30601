"""Lending and eviction against the real scheduler, kubelet and Eviction API.

The raw-allocatable annotation makes the node small, so that a few hundred MiB are a shortage and the machine is safe.
"""

import json
import os
import time
from string import Template

import pytest
import yaml

from collector.client import Client
from collector.policy.nodes import LENDING_ANNOTATION, RAW_ALLOCATABLE_ANNOTATION
from collector.policy.quantity import parse_bytes
from collector.policy.resources import CRANE_PROFILE, DEFAULT_PROFILE
from tests.support.agent import eventually
from tests.support.cluster import container, kubectl, pod, run_node_agent, stopped
from tests.support.desk import examples
from tests.support.helm import CHART
from tests.support.prometheus import run_prometheus

MI = 2**20
CPU, MEMORY = DEFAULT_PROFILE.cpu_name, DEFAULT_PROFILE.memory_name
NAMES = [CPU, MEMORY, CRANE_PROFILE.cpu_name, CRANE_PROFILE.memory_name]
QUICK = {"forecast": "none", "reserve": "0%", "usage-window": "2s", "increase-interval": "1s", "memory-grace": "2s"}


def advertised():
    allocatable = json.loads(kubectl("get", "node/lab", "--output=json"))["status"]["allocatable"]
    return {name: parse_bytes(allocatable[name]) for name in NAMES if name in allocatable}


def advertise(values):
    patch = {"status": {"capacity": values, "allocatable": values}}
    kubectl("patch", "node/lab", "--subresource=status", "--type=merge", f"--patch={json.dumps(patch)}")


def leave_room(agent, mebibytes):
    used = agent.scrape().value("container_memory_working_set_bytes", id="/")
    raw = json.dumps({"cpu": "64", "memory": str(int(used) + mebibytes * MI)})
    kubectl("annotate", "--overwrite", "node/lab", f"{RAW_ALLOCATABLE_ANNOTATION}={raw}")


@pytest.fixture(autouse=True)
def _clean_node(namespace):
    kubectl("annotate", "--overwrite", "node/lab", f'{RAW_ALLOCATABLE_ANNOTATION}={{"cpu": "64"}}')
    yield
    namespace.kubectl("delete", "pods", "--all", "--now")  # Waits, or the next test would measure their memory.
    kubectl("annotate", "node/lab", f"{RAW_ALLOCATABLE_ANNOTATION}-", f"{LENDING_ANNOTATION}-")
    advertise(dict.fromkeys(NAMES))


@pytest.fixture
def lending(tmp_path):
    """Runs an agent. Those of one test share their state folder."""

    def run(mode="active", **settings):
        flags = [f"--colocation-{key.replace('_', '-')}={value}" for key, value in (QUICK | settings).items()]
        api = [f"--kubeconfig={os.environ['KUBECONFIG']}", "--watch-pods", f"--state-dir={tmp_path}"]
        return run_node_agent(*api, f"--colocation-mode={mode}", *flags)

    return run


def borrower(name, mebibytes, holds=0, profile=DEFAULT_PROFILE, cpu="100", **spec):
    limits = {profile.cpu_name: cpu, profile.memory_name: f"{mebibytes}Mi"}
    script = f"dd if=/dev/zero of=/dev/shm/held bs=1M count={holds}; touch /tmp/ready; exec sleep 86400"
    probe = {"exec": {"command": ["test", "-e", "/tmp/ready"]}, "periodSeconds": 1} if holds else None
    return pod(
        name, container(script=script, resources={"limits": limits}, startupProbe=probe), labels={"job": name}, **spec
    )


def online():
    mount, volume = {"name": "heap", "mountPath": "/heap"}, {"name": "heap", "emptyDir": {"medium": "Memory"}}
    return pod(
        "web",
        container(volumeMounts=[mount], resources={"limits": {"memory": "3Gi"}, "requests": {"memory": "1Mi"}}),
        volumes=[volume],
    )


def staying(namespace):
    pods = namespace.get("pods")["items"]
    return {each["metadata"]["name"] for each in pods if "deletionTimestamp" not in each["metadata"]}


def decisions(agent, kind):
    with Client(agent.grpc) as client:
        return [event.reason for event in client.events(kinds=kind)]


def test_a_pending_batch_pod_runs_on_lent_capacity_which_is_withdrawn_once_lending_is_stopped(namespace, lending):
    namespace.apply(borrower("job", 300))
    namespace.wait("condition=PodScheduled=false", "pod/job")
    with lending():
        namespace.wait("condition=Ready", "pod/job")
        assert 55_000 < advertised()[CPU] <= 64_000
        eventually(lambda: "Advertising" in kubectl("describe", "node/lab"))

        advertise({CPU: "0"})  # As a kubelet does that takes its node for new.
        eventually(lambda: advertised()[CPU] > 55_000)

        kubectl("annotate", "node/lab", f"{LENDING_ANNOTATION}=stopped")
        eventually(lambda: advertised() == {CPU: 100, MEMORY: 300 * MI})
        namespace.kubectl("delete", "pod/job", "--now")
        eventually(lambda: advertised() == {})


def test_lasting_memory_pressure_evicts_the_biggest_user_that_no_budget_protects(namespace, lending):
    budget = {"minAvailable": 1, "selector": {"matchLabels": {"job": "protected"}}}
    namespace.apply(
        {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "one"}, "spec": budget}
    )
    with lending() as agent:
        namespace.run(online(), borrower("protected", 1000, 60), borrower("big", 1000, 30), borrower("small", 1000))
        leave_room(agent, 3000)
        slowly = "for step in $(seq 30); do head -c 10000000 /dev/zero >>/heap/held; sleep 0.1; done"
        namespace.kubectl("exec", "web", "--", "sh", "-c", slowly)

        eventually(lambda: staying(namespace) == {"web", "protected", "small"})
        refused, evicted = eventually(lambda: len(found := decisions(agent, "eviction")) >= 2 and found[:2])
        assert "protected" in refused
        assert "disruption budget" in refused
        assert evicted.startswith(f"Evicting {namespace.name}/big. Taking back 1000Mi of memory")
        assert "would run out" not in evicted
        eventually(lambda: 2000 * MI <= advertised()[MEMORY] < 3000 * MI)
        events = "events", "--field-selector=reason=Reclaimed", "--output=jsonpath={..involvedObject.name}"
        eventually(lambda: namespace.kubectl("get", *events) == "big")
        namespace.wait("delete", "pod/big")
        assert staying(namespace) == {"web", "protected", "small"}


def test_a_sudden_surge_evicts_a_borrower_without_waiting_out_any_grace(namespace, lending):
    with lending(**{"memory-grace": "1h"}) as agent:
        namespace.run(online(), borrower("job", 900, terminationGracePeriodSeconds=600))
        leave_room(agent, 1300)
        namespace.kubectl("exec", "web", "--", "dd", "if=/dev/zero", "of=/heap/held", "bs=1M", "count=1300")

        reason = eventually(lambda: decisions(agent, "eviction"))[0]  # A kill follows if it is slow to end.
        assert "would run out" in reason or "is available" in reason
        namespace.wait("delete", "pod/job")
        assert staying(namespace) == {"web"}


def test_a_dry_run_says_what_it_would_lend_and_evict_and_writes_nothing(namespace, lending):
    def events():
        return set(kubectl("get", "events", "-A", "--field-selector=source=cgpulse", "--output=name").split())

    advertise({CPU: "100", MEMORY: "2000Mi"})
    namespace.run(borrower("job", 2000))
    before = events()
    with lending("dry-run") as agent:
        leave_room(agent, 1000)
        eventually(lambda: decisions(agent, "eviction"))
        assert eventually(lambda: decisions(agent, "lending"))[0].startswith("Dry run: Advertising")
        (reason,) = decisions(agent, "eviction")
        assert reason.startswith(f"Dry run: Evicting {namespace.name}/job.")
    assert events() <= before  # Earlier tests' go with their namespaces.
    assert advertised() == {CPU: 100, MEMORY: 2000 * MI}
    assert staying(namespace) == {"job"}


def test_a_new_profile_or_mode_strands_no_capacity_and_keeps_what_is_placed(namespace, lending):
    with lending(profile="crane"):
        namespace.run(borrower("job", 300, profile=CRANE_PROFILE, cpu="2"))
        assert 55 < advertised()["gocrane.io/cpu"] <= 64
    held = {"gocrane.io/cpu": 2, "gocrane.io/memory": 300 * MI}
    with lending():
        eventually(lambda: advertised().items() >= held.items() and advertised().get(CPU))
    with lending("disabled"):
        eventually(lambda: advertised() == held)
        namespace.kubectl("delete", "pod/job", "--now")
        eventually(lambda: advertised() == {})


def test_an_eviction_that_falls_due_while_the_api_server_hangs_is_made_once_it_answers(namespace, lending):
    with lending(**{"memory-grace": "3s"}) as agent, Client(agent.grpc) as client:
        namespace.run(borrower("job", 2000))
        leave_room(agent, 1000)
        eventually(lambda: "more memory than there is room" in client.status().colocation.eviction)
        with stopped("kube-apiserver"):
            eventually(lambda: client.status().colocation.memory.figures["leaving"] == 2000 * MI)
            sweeps = client.status().cursor.sequence
            eventually(lambda: client.status().cursor.sequence > sweeps + 20)
            assert not decisions(agent, "eviction")
        eventually(lambda: not staying(namespace))
        eventually(lambda: advertised()[MEMORY] < 2000 * MI)


def test_the_dashboard_shows_lending(lending):
    (row,) = (
        each
        for each in json.loads((CHART / "files/dashboard.json").read_text())["panels"]
        if each["title"] == "Colocation"
    )
    queries = [
        Template(each["targets"][0]["expr"]).substitute(node=".*", __rate_interval="1m") for each in row["panels"]
    ]
    with lending("dry-run", forecast="history") as agent, run_prometheus(agent.http) as prometheus:
        eventually(lambda: all(map(prometheus.query, queries)), interval=0.5)
        for query in queries[:2]:
            assert {labels["figure"] for labels, _ in prometheus.query(query)} >= {"used", "forecast", "lent", "placed"}


@pytest.fixture
def prediction_crd():
    file = str(CHART / "files/prediction-crd.yaml")
    yield lambda: (kubectl("apply", "-f", file), kubectl("wait", "--for=condition=Established", "-f", file))
    kubectl("delete", "--ignore-not-found", "-f", file)


def test_predictions_are_served_and_read_once_their_crd_exists(namespace, lending, prediction_crd):
    (example,) = (text for text in examples("colocation.md", "yaml") if "kind: TimeSeriesPrediction" in text)
    asked = yaml.safe_load(example.replace("worker-3", "lab"))
    cranes = asked | {"metadata": {"name": "noderesource-lab"}}
    settings = {
        "forecast": "prediction",
        "prediction": f"{namespace.name}/noderesource-{{node}}",
        "forecast-refresh": "1s",
    }
    with lending(**settings, serve_predictions="cgpulse.io/node={node}") as agent, Client(agent.grpc) as client:
        eventually(lambda: advertised().get(CPU, 0) > 50_000)
        assert not [problem for problem in client.status().problems if "TimeSeriesPrediction" in problem]
        prediction_crd()
        namespace.apply(asked, cranes)

        namespace.wait("condition=Ready", "tsp/outlook")
        cpu, memory = (
            each["prediction"][0]["samples"] for each in namespace.get("tsp/outlook")["status"]["predictionMetrics"]
        )
        assert cpu[-1]["timestamp"] > time.time() + 7000
        assert 0 < float(cpu[0]["value"]) < 64
        assert float(memory[0]["value"]) > 100 * MI
        assert "status" not in namespace.get("tsp/noderesource-lab")

        samples = [{"timestamp": int(time.time()) + 600, "value": "40.5"}]
        status = {
            "predictionMetrics": [{"resourceIdentifier": "cpu", "ready": True, "prediction": [{"samples": samples}]}]
        }
        patch = f"--patch={json.dumps({'status': status})}"
        namespace.kubectl("patch", "tsp/noderesource-lab", "--subresource=status", "--type=merge", patch)
        eventually(lambda: advertised()[CPU] == 64_000 - 40_500)
        assert len(eventually(lambda: decisions(agent, "prediction"))) == 1
