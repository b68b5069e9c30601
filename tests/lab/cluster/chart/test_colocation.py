"""Colocation as the chart runs it, from the first borrower to switching off."""

import contextlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

from collector.policy.nodes import LENDING_ANNOTATION, RAW_ALLOCATABLE_ANNOTATION, RESERVE_ANNOTATIONS
from collector.policy.quantity import parse_bytes
from collector.policy.resources import DEFAULT_PROFILE, PROFILES
from tests.support.agent import eventually
from tests.support.cluster import PodCgroup, container, kubectl, pod, temporary_namespace
from tests.support.helm import CHART, HelmError, helm
from tests.support.lending import (
    LENT_NAMES,
    advertise,
    allow_borrowing,
    described,
    lent,
    nodes_without_kubelets,
    traces,
)
from tests.support.release import temporary_release

MI = 2**20
CPU, MEMORY = DEFAULT_PROFILE.cpu_name, DEFAULT_PROFILE.memory_name
SPIN = "while :; do :; done"
ACTIVE = {
    "mode": "active",
    "forecast": "none",
    "reserve": "0%",
    "dead_band": "1%",
    "usage_window": "2s",
    "increase_interval": "1s",
    "throttle_hold": "1s",
    "memory_grace": "2s",
}


@pytest.fixture
def batch():
    with temporary_namespace() as namespace:
        allow_borrowing(namespace)
        yield namespace
        namespace.kubectl("delete", "pods", "--all", "--now")


@pytest.fixture
def release(image, tmp_path):
    with temporary_release(image, tmp_path / "state") as made:
        yield made
    eventually(lambda: not made.pods(), 60, 0.3)
    keys = LENDING_ANNOTATION, RAW_ALLOCATABLE_ANNOTATION, RESERVE_ANNOTATIONS["memory"]
    kubectl("annotate", "node/lab", *(f"{key}-" for key in keys))
    advertise(dict.fromkeys(LENT_NAMES))


@pytest.fixture
def shop(namespace):
    """It runs the online pod `web`, in a namespace that may borrow. Nothing in a test may touch that pod."""
    allow_borrowing(namespace)
    resources = {"requests": {"cpu": "500m", "memory": "1Mi"}, "limits": {"cpu": "2", "memory": "2Gi"}}
    mount, volume = {"name": "heap", "mountPath": "/heap"}, {"name": "heap", "emptyDir": {"medium": "Memory"}}
    namespace.run(pod("web", container(resources=resources, volumeMounts=[mount]), volumes=[volume]))
    version, cgroup = namespace.get("pod/web")["metadata"]["resourceVersion"], PodCgroup(namespace, "web")
    yield namespace
    after = namespace.get("pod/web")["metadata"]["resourceVersion"], cgroup.limits()
    namespace.kubectl("delete", "pod/web", "--now")
    assert after == (version, (200_000, 2048 * MI))


@contextlib.contextmanager
def surge(shop):
    start = f"for _ in 1 2; do timeout 120 sh -c '{SPIN}' >/dev/null 2>&1 & echo $!; done"
    spinners = shop.kubectl("exec", "web", "--", "sh", "-c", start).split()
    yield
    shop.kubectl("exec", "web", "--", "kill", *spinners)


def grow(shop, mebibytes):
    shop.kubectl("exec", "web", "--", "dd", "if=/dev/zero", "of=/heap/held", "bs=1M", f"count={mebibytes}")


def cleanup(*arguments):
    return subprocess.run(
        [Path(sys.executable).with_name("cgpulse"), "cleanup", *arguments], capture_output=True, text=True
    )


def cluster_objects(release):
    kinds = "clusterroles,clusterrolebindings,validatingadmissionpolicies,validatingadmissionpolicybindings"
    return {name for name in kubectl("get", kinds, "--output=name").split() if release.namespace.name in name}


def until_lending(name=CPU):
    eventually(lambda: traces().get(name), 90, 0.5)


def test_a_pending_batch_pod_runs_on_lent_capacity_within_its_limits_and_gives_way_to_a_surge(release, shop, batch):
    greedy = container(script=SPIN, resources=lent())
    batch.apply(pod("greedy", greedy), pod("big", container(resources=lent("1100"))))
    batch.wait("condition=PodScheduled=false", "pod/greedy", "pod/big")

    release.apply(colocation=ACTIVE)
    eventually(lambda: all(each["status"]["phase"] == "Running" for each in batch.get("pods")["items"]), 120, 2)
    greedy, big = PodCgroup(batch, "greedy"), PodCgroup(batch, "big")
    eventually(lambda: (greedy.limits(), big.limits()) == ((10_000, 64 * MI), (110_000, 64 * MI)), 60)
    batch.kubectl("exec", "big", "--", "sh", "-c", "dd if=/dev/zero of=/dev/null bs=100M count=1 || true")
    assert "oom_kill 0" not in big.read("memory.oom_control")
    eventually(lambda: "nr_throttled 0" not in greedy.read("cpu.stat"))

    eventually(lambda: big.quota() == 110_000, 60)
    with surge(shop):
        eventually(lambda: big.quota() < 110_000, 60)
    eventually(lambda: big.quota() == 110_000, 60)


def test_lasting_memory_pressure_evicts_the_biggest_user_that_no_budget_protects(release, shop, batch):
    release.apply(colocation=ACTIVE)
    until_lending(MEMORY)
    share = traces()[MEMORY] // 5 // MI

    def holding(name, mebibytes):
        script = f"dd if=/dev/zero of=/dev/shm/held bs=1M count={mebibytes}; exec sleep 86400"
        return pod(name, container(script=script, resources=lent("10", f"{share}Mi")), labels={"job": name})

    def staying():
        return {each["metadata"]["name"] for each in batch.get("pods")["items"]}

    batch.kubectl("create", "pdb", "keep", "--selector=job=protected", "--min-available=1")
    batch.run(holding("protected", 60), holding("big", 30), holding("small", 0))
    # The reserve leaves a little more room than is placed, so that a load which the machine can bear is a shortage.
    load = min(1536, share // 2)
    reserved = traces()[MEMORY] - (3 * share + load // 3) * MI
    percent = 100 * reserved / parse_bytes(described()["status"]["allocatable"]["memory"])
    kubectl("annotate", "node/lab", f"{RESERVE_ANNOTATIONS['memory']}={percent:.3f}")
    grow(shop, load)

    eventually(lambda: staying() == {"protected", "small"}, 90, 0.5)
    events = "events", "--field-selector=reason=Reclaimed", "--output=jsonpath={..involvedObject.name}"
    eventually(lambda: batch.kubectl("get", *events) == "big")
    assert traces()[MEMORY] >= 2 * share * MI


def test_a_sudden_memory_surge_evicts_a_borrower_without_waiting_for_the_shortage_to_last(release, shop, batch):
    release.apply(colocation=ACTIVE | {"memory_grace": "1h"})
    until_lending(MEMORY)
    batch.run(pod("job", container(resources=lent(memory="900Mi")), terminationGracePeriodSeconds=600))
    # To the agent the node now ends 1300Mi above what is in use, and the machine is in no danger.
    root = Path("/sys/fs/cgroup/memory")
    stat = dict(map(str.split, (root / "memory.stat").read_text().splitlines()))
    used = int((root / "memory.usage_in_bytes").read_text()) - int(stat["total_inactive_file"])
    kubectl("annotate", "node/lab", f'{RAW_ALLOCATABLE_ANNOTATION}={{"memory": "{used + 1300 * MI}"}}')
    grow(shop, 1300)
    eventually(lambda: not batch.get("pods")["items"], 90, 0.5)


def test_leaving_active_waits_for_borrowers_and_then_strands_nothing(release, batch):
    release.apply(colocation=ACTIVE)
    until_lending()
    batch.run(pod("job", container(resources=lent())))

    with pytest.raises(HelmError, match=f"Run `cgpulse cleanup --release {release.namespace.name}/cgpulse`"):
        release.apply()
    this_release = f"--release={release.namespace.name}/cgpulse"
    refused = cleanup(this_release, "--wait=5s")
    assert refused.returncode == 3, refused
    assert re.search(f"lab +{batch.name}/job +Pod/job +100m +64Mi", refused.stdout)
    assert traces() == {CPU: 100, MEMORY: 64 * MI, LENDING_ANNOTATION: "stopped"}
    assert release.namespace.get("daemonset/cgpulse")["metadata"]["generation"] == 1

    batch.kubectl("delete", "pod/job", "--now", "--wait=false")
    assert cleanup(this_release, "--wait=1m").returncode == 0
    release.apply()
    assert traces() == {}
    assert {name.rpartition(":")[2] for name in cluster_objects(release)} == {"agent", "reader"}

    release.apply(colocation=ACTIVE | {"profile": "crane", "writer": "cri"})
    until_lending(PROFILES["crane"].memory_name)
    release.uninstall()
    eventually(lambda: not release.pods(), 60, 0.3)
    assert (traces(), cluster_objects(release)) == ({}, set())


def test_after_cleanup_a_running_agent_lends_no_more_and_the_mode_may_change_without_hooks(release):
    release.apply(colocation=ACTIVE)
    until_lending()
    done = cleanup()
    assert done.returncode == 0, done
    logs = "logs", "daemonset/cgpulse"
    eventually(lambda: "replied 403" in release.namespace.kubectl(*logs), 60, 0.5)
    assert traces() == {}
    release.apply("--no-hooks", colocation={"mode": "dry-run"})


def test_an_uninstall_without_hooks_lifts_throttles_and_cleanup_does_the_rest(release, shop, batch):
    release.apply(colocation=ACTIVE | {"throttle_hold": "1h"})
    batch.run(pod("job", container(resources=lent("1200"))))
    job = PodCgroup(batch, "job")
    with surge(shop):
        eventually(lambda: 0 < job.quota() < 120_000, 60)
    release.uninstall("--no-hooks")
    eventually(lambda: not release.pods(), 60, 0.3)
    assert job.quota() == 120_000

    refused = cleanup()
    assert (refused.returncode, f"{batch.name}/job" in refused.stdout) == (3, True), refused
    assert traces() == {CPU: 1200, MEMORY: 64 * MI, LENDING_ANNOTATION: "stopped"}
    batch.kubectl("delete", "pod/job", "--now", "--wait=false")
    assert cleanup("--wait=1m").returncode == 0
    assert traces() == {}


def test_cleanup_of_one_pool_leaves_other_pools_and_other_programs_resources(namespace):
    def install(pool):
        values = {"colocation": {"mode": "active"}, "nodeSelector": {"pool": pool}}
        helm("install", pool, CHART, "--namespace", namespace.name, values=values)

    ours, cranes = {CPU: 500, MEMORY: 1000}, {"gocrane.io/cpu": 2}
    with contextlib.ExitStack() as stack:
        for pool in ("blue", "green"):
            stack.enter_context(nodes_without_kubelets(pool, labels={"pool": pool, "kubernetes.io/os": "linux"}))
            advertise(ours, pool)
            advertise(cranes, pool, writer="crane-agent")
            stack.callback(helm, "uninstall", pool, "--namespace", namespace.name, "--no-hooks")
            install(pool)
        eventually(
            lambda: {each["spec"].get("nodeName") for each in namespace.get("pods")["items"]} >= {"blue", "green"}
        )
        done = cleanup(f"--release={namespace.name}/blue")
        assert (done.returncode, "Leaving gocrane.io/cpu" in done.stdout) == (0, True), done
        assert (traces("blue"), traces("green")) == (cranes, ours | cranes)
        lenders = kubectl("get", "clusterrolebindings", "--selector=cgpulse.io/profile", "--output=name").split()
        assert [name.partition("/")[2] for name in lenders] == [f"cgpulse-green:{namespace.name}:lender"]
