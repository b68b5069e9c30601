"""Colocation as the chart runs it, from the first borrower to its eviction."""

from pathlib import Path

import psutil
import pytest

from collector.policy.nodes import RAW_ALLOCATABLE_ANNOTATION, RESERVE_ANNOTATIONS
from collector.policy.quantity import parse_bytes
from tests.support.agent import eventually
from tests.support.cluster import PodCgroup, container, kubectl, pod
from tests.support.colocation_chart import ACTIVE, MEMORY, MI, SPIN, surge, until_lending
from tests.support.lending import (
    described,
    lent,
    traces,
)


@pytest.fixture
def release(lending_release):
    return lending_release


def grow(shop, mebibytes):
    shop.kubectl("exec", "web", "--", "dd", "if=/dev/zero", "of=/heap/held", "bs=1M", f"count={mebibytes}")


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
    allocatable = parse_bytes(described()["status"]["allocatable"]["memory"])
    available_under_load = psutil.virtual_memory().available - load * MI

    def reserve(more=0):
        percent = 100 * (reserved + more) / allocatable
        kubectl("annotate", "--overwrite", "node/lab", f"{RESERVE_ANNOTATIONS['memory']}={percent:.3f}")

    def has_evicted():
        """What other work on the machine frees meanwhile is reserved too, or it would end the shortage."""
        reserve(max(0, psutil.virtual_memory().available - available_under_load))
        return staying() == {"protected", "small"}

    reserve()
    grow(shop, load)

    eventually(has_evicted, 90, 0.5)
    events = "events", "--field-selector=reason=Reclaimed", "--output=jsonpath={..involvedObject.name}"
    eventually(lambda: batch.kubectl("get", *events) == "big")
    assert traces()[MEMORY] >= 2 * share * MI


def test_a_sudden_memory_surge_ends_borrowers_without_waiting_for_the_shortage_or_a_grace_period(release, shop, batch):
    release.apply(colocation=ACTIVE | {"memory_grace": "1h"})
    until_lending(MEMORY)
    borrower = container(resources=lent(memory="900Mi"))
    batch.run(*(pod(name, borrower, terminationGracePeriodSeconds=600) for name in ("job", "ending")))
    batch.kubectl("delete", "pod/ending", "--wait=false")
    # To the agent the node now ends 1300Mi above what is in use, and the machine is in no danger.
    root = Path("/sys/fs/cgroup/memory")
    stat = dict(map(str.split, (root / "memory.stat").read_text().splitlines()))
    used = int((root / "memory.usage_in_bytes").read_text()) - int(stat["total_inactive_file"])
    kubectl("annotate", "node/lab", f'{RAW_ALLOCATABLE_ANNOTATION}={{"memory": "{used + 1300 * MI}"}}')
    grow(shop, 1300)
    eventually(lambda: not batch.get("pods")["items"], 90, 0.5)
