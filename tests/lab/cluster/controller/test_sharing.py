"""Sharing from the chart, in the real cgroups."""

import json
import os

import pytest

from collector.policy.nodes import Node
from collector.policy.pods import Pod
from tests.support.agent import eventually
from tests.support.cluster import PodCgroup, container, kubectl, pod

ON_THE_NODE = {"nodeSelector": {"kubernetes.io/hostname": "lab"}}
FRACTION = "bitflow-resource-limit"


@pytest.fixture
def group(release, group_namespace):
    group_namespace.labels = release.values["sharing"]["labels"]
    kubectl("annotate", "node/lab", f"{FRACTION}=0.2")
    try:
        eventually(lambda: tried(group_namespace, **ON_THE_NODE).containers[0].limits.cpu == slot(2)[0])
        yield group_namespace
    finally:
        group_namespace.kubectl("delete", "pods,limitranges", "--all", "--now")
        kubectl("annotate", "node/lab", f"{FRACTION}-")


def slot(count):
    raw = Node.from_api(json.loads(kubectl("get", "node/lab", "-ojson"))).raw_allocatable
    return raw.cpu // (5 * count), raw.memory // (5 * count)


def in_the_kernel(cpu, memory):
    return cpu * 100, memory - memory % os.sysconf("SC_PAGE_SIZE")


def tried(group, *containers, **spec):
    """As the API server would create it."""
    manifest = json.dumps(pod("trial", *containers, labels=group.labels, **spec))
    return Pod.from_api(json.loads(group.kubectl("create", "--dry-run=server", "-ojson", "-f-", stdin=manifest)))


def test_a_third_container_halves_the_slots_with_no_restart_and_they_grow_again(release, group):
    halves, quarters = in_the_kernel(*slot(2)), in_the_kernel(*slot(4))

    def identities():
        pods = (Pod.from_api(group.get(f"pod/{name}")) for name in ("pinned", "anywhere"))
        return [(each.uid, each.qos_class, each.containers[0].id, each.containers[0].restarts) for each in pods]

    def wait_for(limits):
        eventually(lambda: {cgroup.limits() for cgroup in cgroups} == {limits}, 90)

    group.run(pod("pinned", labels=group.labels, **ON_THE_NODE), pod("anywhere", labels=group.labels), pod("other"))
    cgroups, before = [PodCgroup(group, name) for name in ("pinned", "anywhere")], identities()
    wait_for(halves)

    group.run(pod("third", labels=group.labels, **ON_THE_NODE))
    assert PodCgroup(group, "third").limits() == quarters
    wait_for(quarters)
    assert release.controller.scrape().value("cgpulse_sharing_slots", node="lab") == 4

    group.kubectl("delete", "pod/third", "--now", "--wait=false")
    wait_for(halves)
    assert identities() == before
    assert {(quality, restarts) for _, quality, _, restarts in before} == {("Burstable", 0)}
    other = group.get("pod/other")
    assert (other["metadata"]["generation"], other["status"]["qosClass"]) == (1, "BestEffort")
    assert "pinned" in group.kubectl("get", "events", "--field-selector=reason=ShareResized")


def test_the_api_server_accepts_members_with_pod_level_limits_or_under_a_limit_range(group):
    own = tried(group, resources={"limits": {"cpu": "50m", "memory": "64Mi"}}, **ON_THE_NODE)
    assert (own.containers[0].limits.cpu, own.containers[0].limits.memory) == (50, 64 << 20)

    default = {"cpu": "100m", "memory": "32Mi"}
    rules = [
        {"type": "Container", "min": {"memory": "20Mi"}, "maxLimitRequestRatio": {"cpu": "3"}, "default": default},
        {"type": "Pod", "max": {"memory": "101Mi"}},
    ]
    group.apply({"apiVersion": "v1", "kind": "LimitRange", "metadata": {"name": "bounds"}, "spec": {"limits": rules}})

    def is_within_them():
        first = tried(group, container("a"), container("b"), **ON_THE_NODE).containers[0]
        assert (first.limits.cpu, first.requests.cpu) == (slot(2)[0], slot(2)[0] // 3 + 1)
        return (first.limits.memory, first.requests.memory) == ((101 << 20) // 2, 20 << 20)

    eventually(is_within_them)
