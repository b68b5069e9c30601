"""A sidecar's view: one pod's cgroups out of the host's."""

import json

import pytest

from collector.client import Client
from collector.errors import UserError
from collector.sampling.session import plan_for
from tests.support.agent import eventually, run_agent
from tests.support.desk import cgpulse
from tests.support.recorded import FakeCgroup
from tests.support.trees import Tree

UID = "4fb62348-858c-4f6f-bd6d-b27fa4c11edd"


@pytest.mark.parametrize(
    "path",
    [
        f"/kubepods/burstable/pod{UID}",
        f"/kubepods/pod{UID}",
        f"/kubepods.slice/kubepods-besteffort.slice/kubepods-besteffort-pod{UID.replace('-', '_')}.slice",
    ],
)
def test_the_pod_is_the_root_and_its_neighbours_are_not_seen(tmp_path, path):
    tree = Tree.v2(tmp_path)
    tree.add("/kubepods/pod0a1b", memory=1)
    tree.add(path, memory=300, cgroup_controllers="cpu memory")
    tree.add(f"{path}/app", memory=200)
    with run_agent(*tree.arguments, f"--pod-uid={UID}") as agent:
        found = agent.scrape().find("container_memory_usage_bytes")
    assert {sample.labels["id"]: sample.value for sample in found} == {"/": 300, "/app": 200}


def test_a_tree_without_the_pod_stops_the_start(tmp_path):
    tree = Tree.v2(tmp_path)
    with pytest.raises(UserError, match="No cgroup belongs to the pod"):
        plan_for(tree.cgroups, tree.proc, UID)


def test_explain_calls_the_root_a_pod_and_not_the_node(tmp_path):
    tree = Tree.v2(tmp_path)
    tree.add(f"/kubepods/pod{UID}", memory=300, cgroup_controllers="cpu memory")
    app = FakeCgroup(tree, f"/kubepods/pod{UID}/app")
    with run_agent(*tree.arguments, f"--pod-uid={UID}") as agent, Client(agent.grpc) as client:
        app.kills += 1
        app.save()
        eventually(client.events)
        for which in ("--event=oom_kill", "--now"):
            told = json.loads(cgpulse("explain", f"--grpc={agent.grpc}", "--path=/app", which, "-ojson").stdout)
            assert [track["role"] for track in told["tracks"]] == ["subject", "pod"]
            assert not any(finding.startswith("The node") for finding in told["findings"])
