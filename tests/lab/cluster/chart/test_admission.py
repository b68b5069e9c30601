"""What an active release's admission policies let through. The requests are server-side dry runs, with real tokens."""

from dataclasses import dataclass

import pytest

from collector.policy.predictions import API_PATH
from collector.policy.resources import PROFILES, Profile
from tests.support.agent import eventually
from tests.support.callers import ADMITTED, Caller, event, type_errors
from tests.support.cluster import Namespace, container, kubectl, pod, temporary_namespace
from tests.support.lending import advertise, allow_borrowing, lent, nodes_without_kubelets, placed
from tests.support.release import temporary_release

PREDICTION_CRD = "crd/timeseriespredictions.prediction.crane.io"


@dataclass
class Scene:
    profile: Profile
    former: Profile
    agents: Namespace
    batch: Namespace  # May borrow.
    shop: Namespace
    agent: Caller  # Of the node `here`.


@pytest.fixture(scope="module", params=PROFILES)
def scene(request, tmp_path_factory):
    profile = PROFILES[request.param]
    [former] = (each for each in PROFILES.values() if each != profile)
    with (
        nodes_without_kubelets("here", "there"),
        temporary_namespace() as batch,
        temporary_namespace() as shop,
        temporary_release("localhost/never:run", tmp_path_factory.mktemp("state")) as release,
    ):
        allow_borrowing(batch)
        advertise({"cpu": "4", "example.com/gpu": "1", former.cpu_name: "2"}, "here")
        borrowed = lent("1", profile=profile)
        batch.apply(placed("near", "here", borrowed), placed("far", "there", borrowed), placed("online", "here"))
        shop.apply(placed("web", "here"))
        colocation = {"mode": "active", "profile": request.param, "serve_predictions": "served"}
        release.apply(nodeSelector={"pool": "none"}, colocation=colocation, predictionCrd={"enabled": True})
        release.namespace.apply(placed("agent", "here", serviceAccountName="cgpulse"))
        bound = "--bound-object-kind=Pod", "--bound-object-name=agent"
        agent = Caller(release.namespace.kubectl("create", "token", "cgpulse", *bound).strip())
        # The API server takes up new policies once a second, all together.
        canary = pod("job", container(resources=borrowed))
        eventually(lambda: "may not borrow" in Caller().create(shop.name, "pods", canary))
        eventually(lambda: "only borrowers" in agent.evict(batch, "far"))
        eventually(lambda: "only the node" in agent.advertise("there", {}))
        eventually(lambda: "own name" in agent.create("default", "events", event("Node", "there")))
        yield Scene(profile, former, release.namespace, batch, shop, agent)
    kubectl("delete", PREDICTION_CRD)  # The chart keeps it.


def test_the_api_server_finds_no_type_error_in_a_policy(scene):
    assert not type_errors(scene.agents)


def test_an_agent_advertises_on_its_own_node_only(scene):
    ours = {scene.profile.cpu_name: "3", scene.profile.memory_name: "1Gi"}
    assert scene.agent.advertise("here", ours) == ADMITTED
    assert scene.agent.advertise("here", dict.fromkeys(ours)) == ADMITTED
    assert "only the node that it runs on" in scene.agent.advertise("there", ours)
    of_no_pod = Caller(scene.agents.kubectl("create", "token", "cgpulse").strip())
    assert "only the node that it runs on" in of_no_pod.advertise("here", ours)


def test_an_agent_changes_no_other_resource_but_may_withdraw_a_former_profiles(scene):
    former = scene.former
    for values in (
        {"cpu": "64"},
        {"example.com/gpu": None},
        {"example.com/new": "1"},
        {former.cpu_name: "3"},
        {former.memory_name: "1"},
    ):
        assert "may advertise only" in scene.agent.advertise("here", values), values
    assert "may advertise only" in scene.agent.patch_status("here", status={"allocatable": {"cpu": "1"}})
    assert [scene.agent.advertise("here", {former.cpu_name: value}) for value in ("1", None)] == [ADMITTED] * 2


def test_an_agent_changes_nothing_else_of_its_node(scene):
    for patch in (
        {"metadata": {"labels": {"pool": "payments"}}},
        {"metadata": {"annotations": {"cgpulse.io/lending": "on"}}},
        {"metadata": {"finalizers": ["example.com/stay"]}},
        {"status": {"conditions": [{"type": "Ready", "status": "True"}]}},
        {"status": {"addresses": [{"type": "Hostname", "address": "there"}]}},
        {"status": {"nodeInfo": {"kubeletVersion": "v9"}}},
    ):
        assert "only the capacity and allocatable" in scene.agent.patch_status("here", **patch), patch
    assert "cannot patch" in scene.agent.ask("PATCH", "api/v1/nodes/here", {"spec": {"unschedulable": True}})


def test_an_agent_evicts_only_borrowers_on_its_own_node(scene):
    agent, batch = scene.agent, scene.batch
    assert agent.evict(batch, "near") == ADMITTED
    assert "only borrowers on the node" in agent.evict(batch, "far")
    assert "only borrowers on the node" in agent.evict(batch, "online")
    assert "An agent may evict only" in agent.evict(scene.shop, "web")
    assert "must have the label" in agent.evict(batch, "far", lambda body: body | {"metadata": {"name": "far"}})
    assert "the pod's UID" in agent.evict(batch, "near", lambda body: body | {"deleteOptions": {}})
    assert Caller().evict(batch, "far") == Caller().evict(scene.shop, "web") == ADMITTED


def test_an_agent_records_events_only_in_its_own_name(scene):
    def record(*subject, **source):
        body = event(*subject, **source)
        return scene.agent.create(body["involvedObject"]["namespace"] or "default", "events", body)

    assert record("Node", "here") == record("Pod", "near", scene.batch.name) == ADMITTED
    for refusal in (
        record("Node", "there"),
        record("Node", "here", host="there"),
        record("Node", "here", component="kubelet"),
        record("Pod", "web", scene.shop.name),
        record("Secret", "here", scene.batch.name),
    ):
        assert "only in its own name" in refusal


def test_an_agent_answers_only_predictions_about_its_node(scene):
    def answer(name, target, labels=None):
        kind = {"apiVersion": API_PATH.removeprefix("apis/"), "kind": "TimeSeriesPrediction"}
        spec = {"targetRef": {"kind": "Node", "name": target}}
        scene.batch.apply(kind | {"metadata": {"name": name, "labels": labels}, "spec": spec})
        path = f"{API_PATH}/namespaces/{scene.batch.name}/timeseriespredictions/{name}/status"
        return scene.agent.ask("PATCH", path, {"status": {"predictionMetrics": []}})

    kubectl("wait", "--for=condition=Established", PREDICTION_CRD)
    eventually(lambda: "may answer only" in answer("far", "there"))
    assert answer("by-name", "here") == answer("by-address", "192.0.2.1", {"cgpulse.io/node": "here"}) == ADMITTED


def test_only_labelled_namespaces_borrow_and_a_borrower_of_cpu_states_its_memory(scene):
    def create(namespace, limits, **spec):
        asking = container(resources={"limits": limits})
        manifest = pod("new", container("main"), initContainers=[asking]) if spec else pod("new", asking)
        return Caller().create(namespace.name, "pods", manifest)

    cpu, memory = {scene.profile.cpu_name: "1"}, {scene.profile.memory_name: "64Mi"}
    for where in ({}, {"init": True}):
        assert create(scene.batch, cpu | memory, **where) == create(scene.batch, memory, **where) == ADMITTED
        assert f"label --overwrite namespace {scene.shop.name}" in create(scene.shop, cpu | memory, **where)
        assert "may not borrow" in create(scene.shop, memory, **where)
        for limits in (cpu, cpu | {scene.profile.memory_name: "0"}, cpu | {"memory": "1Gi"}):
            assert f"must also have a limit of {scene.profile.memory_name}" in create(scene.batch, limits, **where)
    for online in ({}, {"cpu": "1"}, {scene.former.cpu_name: "1"}):
        assert create(scene.shop, online) == ADMITTED


def test_a_namespace_that_may_borrow_no_more_can_still_be_reclaimed_from(scene):
    allow_borrowing(scene.batch, "false")
    try:
        job = pod("new", container(resources=lent("1", profile=scene.profile)))
        eventually(lambda: "may not borrow" in Caller().create(scene.batch.name, "pods", job))
        assert scene.agent.evict(scene.batch, "near") == ADMITTED
    finally:
        allow_borrowing(scene.batch)
