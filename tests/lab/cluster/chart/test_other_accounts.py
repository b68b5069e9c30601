"""What the controller's and the cleanup hook's accounts may write. The requests are dry runs, with real tokens."""

from dataclasses import dataclass

import pytest

from collector.policy.amplified_status import RATIO_ANNOTATION
from collector.policy.eviction_api import eviction_body
from collector.policy.nodes import LENDING_ANNOTATION
from collector.policy.pods import Pod
from tests.support.agent import eventually
from tests.support.callers import ADMITTED, Caller, event, type_errors
from tests.support.cluster import Namespace, container, kubectl, pod, temporary_namespace
from tests.support.helm import helm, objects
from tests.support.lending import LENT_NAMES, nodes_without_kubelets
from tests.support.release import temporary_release

MEMBER = {"shared": "slice", "example.com/team": "a"}
SIZE = {"requests": {"cpu": "100m", "memory": "64Mi"}, "limits": {"cpu": "200m", "memory": "128Mi"}}
RESTARTS_FOR_MEMORY = [{"resourceName": "memory", "restartPolicy": "RestartContainer"}]


def waiting(name, owner=None, labels=None, **fields):
    """It is never scheduled. The garbage collector cannot look its owner up, and so leaves it."""
    spec = {"schedulingGates": [{"name": "example.com/never"}], "terminationGracePeriodSeconds": 30}
    sidecar = container("sidecar", resources=SIZE, restartPolicy="Always", **fields)
    made = pod(name, container(resources=SIZE, **fields), labels=labels, initContainers=[sidecar], **spec)
    reference = {"apiVersion": "example.com/v1", "kind": owner, "name": name, "uid": name, "controller": True}
    made["metadata"]["ownerReferences"] = [reference] if owner else []
    return made


@dataclass
class Scene:
    own: Namespace
    group: Namespace
    shop: Namespace
    controller: Caller
    hook: Caller

    def resize(self, namespace, name, limits=None, field="containers", **fields):
        [found] = namespace.get(f"pod/{name}")["spec"][field]
        found["resources"]["limits"] |= {"cpu": "300m"} if limits is None else limits
        path = f"api/v1/namespaces/{namespace.name}/pods/{name}/resize"
        return self.controller.ask("PATCH", path, {"spec": {field: [found | fields]}})

    def evict(self, namespace, name, grace=30, evictor="cgpulse-controller", **fields):
        body = eviction_body(Pod.from_api(namespace.get(f"pod/{name}")), grace, evictor)
        return self.controller.create(namespace.name, f"pods/{name}/eviction", body | fields)

    def patch_node(self, **patch):
        return self.hook.ask("PATCH", "api/v1/nodes/here", patch)


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    with (
        nodes_without_kubelets("here"),
        temporary_namespace() as group,
        temporary_namespace() as shop,
        temporary_release("localhost/never:run", tmp_path_factory.mktemp("state")) as release,
    ):
        own, active, nowhere = release.namespace, {"mode": "active"}, {"nodeSelector": {"pool": "none"}}
        own.apply(waiting("web", "ReplicaSet"))
        group.apply(waiting("member", labels=MEMBER), waiting("other", labels=MEMBER | {"shared": "no"}))
        shop.apply(
            waiting("web", "ReplicaSet"),
            waiting("bare", labels=MEMBER),
            waiting("job", "Job"),
            waiting("jvm", "StatefulSet", resizePolicy=RESTARTS_FOR_MEMORY),
        )
        sharing = active | {"namespace": group.name, "labels": MEMBER}
        release.apply(colocation=active, rightsizing=active, sharing=sharing, controller=nowhere, **nowhere)
        # What Helm makes before it starts a hook's Job.
        hooks = [each for each in objects(helm("get", "hooks", "cgpulse", "-n", own.name)) if each["kind"] != "Job"]
        own.apply(*hooks)
        tokens = (own.kubectl("create", "token", f"cgpulse-{name}").strip() for name in ("controller", "cleanup"))
        made = Scene(own, group, shop, *map(Caller, tokens))
        try:
            # The API server takes up new policies once a second, in the order in which they came.
            eventually(lambda: "hook may change only" in made.patch_node(spec={"unschedulable": True}))
            yield made
        finally:
            own.kubectl("delete", *(f"{each['kind']}/{each['metadata']['name']}" for each in hooks))


def test_the_api_server_finds_no_type_error_in_a_policy(scene):
    assert not type_errors(scene.own)


def test_the_controller_resizes_only_members_and_pods_that_have_a_controller(scene):
    for field in ("containers", "initContainers"):
        for namespace, name in ((scene.shop, "web"), (scene.shop, "job"), (scene.group, "member")):
            assert scene.resize(namespace, name, {"cpu": "1", "memory": "1Gi"}, field) == ADMITTED
    assert "may resize only" in scene.resize(scene.shop, "bare")
    assert "may resize only" in scene.resize(scene.group, "other")


def test_the_controller_resizes_in_a_system_namespace_only_once_that_is_labelled(scene):
    cure = f"label --overwrite namespace {scene.own.name} cgpulse.io/resize=true"
    assert cure in scene.resize(scene.own, "web")
    kubectl(*cure.split())
    eventually(lambda: scene.resize(scene.own, "web") == ADMITTED)
    assert "may not evict" in scene.evict(scene.own, "web")


@pytest.mark.parametrize("field", ["containers", "initContainers"])
def test_the_controller_restarts_nothing_by_a_resize(scene, field):
    assert scene.resize(scene.shop, "jvm", {"cpu": "1"}, field) == ADMITTED
    assert "restarts nothing" in scene.resize(scene.shop, "jvm", {"memory": "1Gi"}, field)
    assert scene.resize(scene.shop, "web", {}, field, resizePolicy=RESTARTS_FOR_MEMORY) != ADMITTED
    assert "only cpu and memory" in scene.resize(scene.shop, "web", {"ephemeral-storage": "1Gi"}, field)


def test_the_controller_evicts_only_pods_that_come_back_and_with_their_own_grace_period(scene):
    assert scene.evict(scene.shop, "web") == scene.evict(scene.shop, "jvm") == ADMITTED
    for refusal in (scene.evict(scene.shop, "bare"), scene.evict(scene.shop, "job"), scene.evict(scene.shop, "web", 0)):
        assert "may evict only" in refusal
    assert "must have the label" in scene.evict(scene.shop, "bare", evictor="cgpulse")
    assert "the pod's UID" in scene.evict(scene.shop, "web", deleteOptions={"gracePeriodSeconds": 30})
    body = eviction_body(Pod.from_api({"metadata": {"namespace": "kube-system", "name": "dns", "uid": "a"}}), 30)
    assert "may not evict" in scene.controller.create("kube-system", "pods/dns/eviction", body)
    assert Caller().evict(scene.shop, "bare") == ADMITTED


def test_the_controller_records_events_only_in_its_own_name(scene):
    def record(kind, **source):
        return scene.controller.create(scene.shop.name, "events", event(kind, "web", scene.shop.name, **source))

    assert {record(kind) for kind in ("Pod", "ConfigMap", "EffectiveVerticalPodAutoscaler")} == {ADMITTED}
    assert scene.controller.create("default", "events", event("Node", "here")) == ADMITTED
    assert "only in its own name" in record("Pod", component="kubelet")
    assert "only in its own name" in record("Secret")


def test_the_hook_changes_only_what_cgpulse_sets_on_a_node(scene):
    assert scene.patch_node(metadata={"annotations": {LENDING_ANNOTATION: "stopped"}}) == ADMITTED
    assert scene.hook.advertise("here", dict.fromkeys(LENT_NAMES, "1")) == ADMITTED
    restoring = {"metadata": {"annotations": {RATIO_ANNOTATION: "{}"}}, "status": {"allocatable": {"cpu": "2"}}}
    assert scene.hook.patch_status("here", **restoring) == ADMITTED
    for refusal in (
        scene.patch_node(spec={"taints": [{"key": "a", "effect": "NoExecute"}]}),
        scene.patch_node(metadata={"labels": {"pool": "payments"}}),
        scene.patch_node(metadata={"annotations": {"example.com/note": "a"}}),
        scene.hook.patch_status("here", metadata={"labels": {"pool": "payments"}}),
        scene.hook.patch_status("here", status={"addresses": [{"type": "Hostname", "address": "there"}]}),
        scene.hook.patch_status("here", status={"capacity": {"cpu": "64"}}),
        scene.hook.patch_status("here", status={"allocatable": {"pods": "1"}}),
    ):
        assert "hook may change only" in refusal


def test_the_hook_deletes_the_controller_only_in_its_own_namespace_and_not_the_policy_that_confines_it(scene):
    def delete(path):
        return scene.hook.ask("DELETE", path, {"dryRun": ["All"]})

    for path in ("apis/apps/v1/namespaces/{}/deployments", "api/v1/namespaces/{}/secrets"):
        assert delete(f"{path.format(scene.own.name)}/cgpulse-controller") == ADMITTED
        assert "cannot delete" in delete(f"{path.format(scene.shop.name)}/cgpulse-controller")
    for kind in ("validatingadmissionpolicies", "validatingadmissionpolicybindings"):
        path = f"apis/admissionregistration.k8s.io/v1/{kind}/cleanup.cgpulse.{scene.own.name}"
        assert "cannot delete" in delete(path)
        assert "cannot patch" in scene.hook.ask("PATCH", path, {})
