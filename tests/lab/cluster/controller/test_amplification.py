"""Amplification from the chart, beside the other three switches."""

import contextlib
import json
import subprocess
import time

import pytest
from inotify_simple import INotify, flags

from collector.policy.amplified_status import AMPLIFIED_ANNOTATION, RATIO_ANNOTATION
from collector.policy.nodes import NORMALIZATION_ANNOTATION, RAW_ALLOCATABLE_ANNOTATION, Node
from collector.policy.normalization import CPU_INFO_ANNOTATION, CpuInfo
from collector.policy.pods import Pod
from collector.policy.resources import Stated
from tests.support.agent import eventually
from tests.support.amplification import ratios
from tests.support.autoscalers import autoscaler, proportional, workload
from tests.support.callers import ADMITTED, Caller
from tests.support.cluster import PodCgroup, container, kubectl, pod
from tests.support.colocation_chart import CPU
from tests.support.controller import NAME
from tests.support.lending import advertise, lent

ON_THE_NODE = {"nodeSelector": {"kubernetes.io/hostname": "lab"}}
STEADY_SECONDS = 60
QUOTA_PER_MILLICORE = 80  # Normalized by 1.25.


def lab():
    return Node.from_api(json.loads(kubectl("get", "node/lab", "-ojson")))


@contextlib.contextmanager
def watching(*arguments):
    """Gives a list that, afterwards, holds a line for each update."""
    lines = []
    with subprocess.Popen(["kubectl", "get", "--watch-only", *arguments], stdout=subprocess.PIPE, text=True) as watch:
        try:
            yield lines
        finally:
            watch.terminate()
            lines += watch.stdout.read().splitlines()


@pytest.fixture
def group(group_namespace):
    kubectl("annotate", "node/lab", "bitflow-resource-limit=0.2")
    yield group_namespace
    group_namespace.kubectl("delete", "pods", "--all", "--now")
    kubectl("annotate", "node/lab", "bitflow-resource-limit-")


@pytest.fixture
def shop(namespace):
    yield namespace
    namespace.kubectl("delete", "evpa,deployments,pods", "--all", "--now")


def pods_in(*namespaces):
    return [item for each in namespaces for item in each.get("pods")["items"]]


def assert_steady(allocatable, cgroups, *namespaces):
    """Through a minute of the kubelet's updates, the node's figures hold, and no pod's spec or limit is written."""

    def generations():
        return {each["metadata"]["uid"]: each["metadata"]["generation"] for each in pods_in(*namespaces)}

    figures = '-ojsonpath={.status.allocatable.cpu} {.status.allocatable.memory} {..lastHeartbeatTime}{"\\n"}'
    before = generations()
    with INotify() as writes, watching("node/lab", figures) as updates:
        for cgroup in cgroups:
            for file in ("cpu.cfs_quota_us", "memory.limit_in_bytes"):
                writes.add_watch(cgroup.file(file), flags.MODIFY)
        time.sleep(STEADY_SECONDS)
        assert not writes.read(timeout=0)
    assert generations() == before
    seen = [line.split() for line in updates]
    assert {Stated.from_api({"cpu": cpu, "memory": memory}) for cpu, memory, *_ in seen} == {allocatable}
    assert len({heartbeat for _, _, heartbeat, *_ in seen}) >= 3


def test_an_amplified_node_takes_more_stays_steady_beside_every_switch_and_returns_to_raw(release, shop, batch, group):
    raw, model = lab().allocatable, eventually(lambda: CpuInfo.of(lab())).cpu_model
    amplified = Stated(raw.cpu * 188 // 100, raw.memory * 12 // 10)
    resources = {"requests": {"cpu": f"{raw.cpu + 1}m"}, "limits": {"cpu": f"{2 * raw.cpu}m"}}
    shop.apply(pod("big", container(resources=resources)))
    shop.wait("condition=PodScheduled=false", "pod/big")

    with ratios(release, model):
        shop.wait("condition=Ready", "pod/big")
        assert (lab().allocatable, lab().raw_allocatable) == (amplified, raw)
        advertise({CPU: None})  # So that the agent has to lend on an amplified node.
        # The smallest quota, which a throttle cannot lower: how busy the machine is must not matter.
        batch.apply(pod("borrower", container(resources=lent("10"))))
        group.apply(pod("member", labels=release.values["sharing"]["labels"], **ON_THE_NODE))
        oversized = container(resources={"requests": {"cpu": "300m"}, "limits": {"cpu": "600m"}})
        shop.apply(workload("web", oversized, terminationGracePeriodSeconds=1))
        shop.wait("condition=Available", "deployment/web")
        shop.apply(autoscaler("web", "Auto", proportional(), controlledResources=["cpu"]))
        batch.wait("condition=Ready", "pod/borrower")
        group.wait("condition=Ready", "pod/member")
        assert lab().lent_allocatable.cpu <= raw.cpu

        def right_sized():
            return [each for each in map(Pod.from_api, pods_in(shop)) if each.containers[0].requests.cpu == 150]

        (web,) = eventually(right_sized, 60, 0.3)
        big = PodCgroup(shop, "big")
        quotas = {
            big: 2 * raw.cpu * QUOTA_PER_MILLICORE,
            PodCgroup(shop, web.name): web.containers[0].limits.cpu * QUOTA_PER_MILLICORE,
            PodCgroup(group, "member"): raw.cpu // 10 * QUOTA_PER_MILLICORE,  # One of two slots in a raw fifth.
            PodCgroup(batch, "borrower"): 1000,
        }
        # In this order: the kubelet's resize resets the quota, even where the limit stays.
        eventually(lambda: int(PodCgroup(shop, web.name).file("cpu.shares").read_text()) == 150 * 1024 // 1000, 60, 0.3)
        eventually(lambda: not any(Pod.from_api(each).resize_state for each in pods_in(shop, group)), 60, 0.3)
        eventually(lambda: [each.quota() for each in quotas] == list(quotas.values()), 90)
        assert_steady(amplified, quotas, shop, batch, group)

    eventually(lambda: (lab().allocatable, big.quota()) == (raw, 2 * raw.cpu * 100), 60, 0.3)
    assert not lab().annotations.keys() & {RATIO_ANNOTATION, RAW_ALLOCATABLE_ANNOTATION, AMPLIFIED_ANNOTATION}
    warned = "--field-selector=reason=AllocatableUnderRequests"
    eventually(lambda: "that its pods request" in kubectl("get", "events", warned), 30, 0.3)


@pytest.fixture
def agent(release):
    bound = "--bound-object-kind=Pod", f"--bound-object-name={release.ready_pod()['metadata']['name']}"
    return Caller(release.namespace.kubectl("create", "token", "cgpulse", *bound).strip())


def annotating(key, text="2"):
    return {"metadata": {"annotations": {key: text}}}


def test_an_agent_may_write_its_cpu_information_and_nothing_else_of_a_node(agent):
    assert agent.ask("PATCH", "api/v1/nodes/lab", annotating(CPU_INFO_ANNOTATION)) == ADMITTED
    for patch in (
        *map(annotating, (RATIO_ANNOTATION, NORMALIZATION_ANNOTATION, RAW_ALLOCATABLE_ANNOTATION)),
        annotating(CPU_INFO_ANNOTATION, "x" * 1025),
        {"metadata": {"labels": {"pool": "batch"}}},
        {"metadata": {"finalizers": ["example.com/stay"]}},
        {"spec": {"unschedulable": True}},
    ):
        assert "may change only the annotation" in agent.ask("PATCH", "api/v1/nodes/lab", patch)
    assert "may change only the capacity" in agent.patch_status("lab", **annotating(RATIO_ANNOTATION, '{"cpu":2}'))


def test_the_controller_may_write_its_ratios_and_nothing_else_of_a_node(release):
    controller = Caller(release.namespace.kubectl("create", "token", NAME).strip())
    assert controller.patch_status("lab", **annotating(RATIO_ANNOTATION, '{"cpu":2}')) == ADMITTED
    for patch in (
        annotating(CPU_INFO_ANNOTATION),
        {"metadata": {"labels": {"pool": "batch"}}},
        {"status": {"capacity": {"cpu": "99"}}},
        {"status": {"allocatable": {"pods": "1"}}},
        {"status": {"conditions": None}},
    ):
        assert "may change only a node's ratios" in controller.patch_status("lab", **patch)
    assert "forbidden" in controller.ask("PATCH", "api/v1/nodes/lab", annotating(RATIO_ANNOTATION))


def test_lending_is_admitted_on_a_node_whose_ratio_is_yet_to_be_applied(release, agent):
    def hand_lease_to(holder):
        patch = json.dumps({"spec": {"holderIdentity": holder, "leaseDurationSeconds": 600}})
        release.namespace.kubectl("patch", f"lease/{NAME}", "--type=merge", f"--patch={patch}")

    raw, leader = lab().allocatable, release.controller.leader()
    hand_lease_to("nobody")
    try:
        eventually(lambda: release.controller.scrape(leader).value("cgpulse_controller_leader") == 0)
        kubectl("annotate", "node/lab", f'{RATIO_ANNOTATION}={{"cpu":2}}')
        assert agent.advertise("lab", {CPU: "7"}) == ADMITTED
    finally:
        hand_lease_to("")
    eventually(lambda: RATIO_ANNOTATION not in (node := lab()).annotations and node.allocatable == raw, 60, 0.3)
