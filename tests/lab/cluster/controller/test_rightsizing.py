"""Right-sizing from the chart, in the real cgroups."""

import json

import pytest
import yaml

from collector.policy.pods import Pod
from tests.support.agent import eventually
from tests.support.autoscalers import autoscaler, conditions, proportional, targets, workload
from tests.support.cluster import PodCgroup, container
from tests.support.objects import MI

OVERSIZED = {"requests": {"cpu": "300m", "memory": "512Mi"}, "limits": {"cpu": "600m", "memory": "1Gi"}}
ROOMY = {"requests": {"cpu": "10m", "memory": "512Mi"}}
# Indented as in crane's own example, which leaves scaleDownPolicy empty.
LIKE_CRANES = """
apiVersion: autoscaling.crane.io/v1alpha1
kind: EffectiveVerticalPodAutoscaler
metadata: {name: idle}
spec:
  targetRef: {apiVersion: apps/v1, kind: Deployment, name: idle}
  resourcePolicy:
    containerPolicies:
      - containerName: app
        minAllowed: {cpu: 100m, memory: 50Mi}
        maxAllowed: {cpu: 1, memory: 500Mi}
        controlledResources: [cpu, memory]
        scaleDownPolicy:
        metricThresholds: {cpu: {utilization: 35}}
        mode: Auto
        stabilizationWindowSeconds: 43200
        scaleUpPolicy: {mode: Auto, metricThresholds: {cpu: {utilization: 95}}}
"""


@pytest.fixture
def shop(release, sized_namespace):
    yield sized_namespace
    sized_namespace.kubectl("delete", "evpa,deployments", "--all", "--wait=false")


def deploy(shop, name, resources, script="exec sleep 86400", replicas=1):
    app = container(script=script, resources=resources)
    shop.apply(workload(name, app, replicas=replicas, terminationGracePeriodSeconds=1))
    return eventually(
        lambda: len(found := [each for each in pods(shop, name) if each.start_time]) == replicas and found, 90, 0.3
    )


def pods(shop, name):
    items = json.loads(shop.kubectl("get", "pods", f"--selector=app={name}", "-ojson"))["items"]
    return [pod for pod in map(Pod.from_api, items) if not pod.is_terminating]


def soon(condition):
    return eventually(condition, 90, 0.3)


def test_an_oversized_deployment_is_resized_with_no_restart_and_its_history_outlasts_the_controller(release, shop):
    deploy(shop, "web", OVERSIZED)
    (before,) = soon(lambda: [each for each in pods(shop, "web") if each.is_ready])
    cgroup = PodCgroup(shop, before.name)
    shop.apply(autoscaler("web", "Auto"))
    soon(lambda: cgroup.limits() == (20_000, 512 * MI))
    (after,) = pods(shop, "web")
    assert (after.uid, after.containers[0].id, after.containers[0].restarts) == (before.uid, before.containers[0].id, 0)
    assert shop.get("deployment/web")["spec"]["template"]["spec"]["containers"][0]["resources"] == OVERSIZED
    learned = soon(lambda: targets(shop.get("evpa/web")))
    assert learned == {"app": {"cpu": "100m", "memory": "256Mi"}}

    # With no pod, no node would be asked for its history.
    shop.kubectl("scale", "deployment/web", "--replicas=0")
    shop.wait("delete", f"pod/{before.name}")
    shop.wait("create", "usagecheckpoint/web")
    leader = release.controller.leader()["metadata"]["name"]
    release.namespace.kubectl("delete", "pod", leader, "--now")
    soon(lambda: release.controller.leader())
    shop.kubectl("patch", "evpa/web", "--subresource=status", "--type=merge", '--patch={"status": null}')
    assert soon(lambda: targets(shop.get("evpa/web"))) == learned
    release.controller.wait_until_ready()

    shop.kubectl("delete", "evpa/web")
    shop.wait("delete", "usagecheckpoint/web")


def test_oom_killed_containers_get_the_memory_to_run(shop):
    def limit(name):
        return pods(shop, name)[0].containers[0].limits.memory // MI

    def fits(name):
        return any(each.is_ready and "fits" in shop.kubectl("logs", each.name) for each in pods(shop, name))

    small = {"requests": {"cpu": "10m", "memory": "32Mi"}, "limits": {"memory": "32Mi"}}
    script = "dd if=/dev/zero of=/dev/null bs=64M count=1 && echo fits && exec sleep 86400"
    shop.apply(autoscaler("hungry", "Auto"), autoscaler("sudden", "Auto"))
    (hungry,) = deploy(shop, "hungry", small, f"sleep 5 && {script}")
    (sudden,) = deploy(shop, "sudden", small, script)

    # The kubelet raises a pod's own limit only for a running container, so this one needs a new pod.
    soon(lambda: limit("sudden") >= 132)
    soon(lambda: fits("hungry"))
    assert PodCgroup(shop, hungry.name).limits()[1] >= 132 * MI
    assert max(limit("hungry"), limit("sudden")) < 232
    shop.kubectl("delete", "pod", sudden.name, "--now")
    soon(lambda: fits("sudden"))


def test_initial_sizes_new_pods_and_recreate_evicts_the_old_ones(shop):
    def requests():
        return sorted(each.containers[0].requests.memory // MI for each in pods(shop, "api") if each.is_ready)

    def would_be_sized():
        template = shop.get("deployment/api")["spec"]["template"]
        owners = [{"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "api", "uid": "api"}]
        metadata = template["metadata"] | {"name": "trial", "ownerReferences": owners}
        trial = json.dumps(template | {"apiVersion": "v1", "kind": "Pod", "metadata": metadata})
        return "256Mi" in shop.kubectl("create", "--dry-run=server", "-ojson", "-f-", stdin=trial)

    deploy(shop, "api", ROOMY)
    shop.apply(autoscaler("api", "Initial", proportional()))
    soon(would_be_sized)
    shop.kubectl("scale", "deployment/api", "--replicas=2")
    soon(lambda: requests() == [256, 512])

    shop.apply(autoscaler("api", "Recreate", proportional()))
    soon(lambda: requests() == [256, 256])
    soon(lambda: shop.kubectl("get", "events", "--field-selector=reason=EvictedForResize", "-oname"))


def test_an_infeasible_resize_is_taken_back(shop):
    (before,) = deploy(shop, "vast", {"requests": {"cpu": "10m"}, "limits": {"cpu": "20m"}})
    shop.apply(autoscaler("vast", "Auto", {"type": "Theirs"}))
    answer = {"containerRecommendations": [{"containerName": "app", "target": {"cpu": "500"}}]}
    patch = json.dumps({"status": {"currentEstimators": [{"type": "Theirs", "recommendation": answer}]}})
    shop.kubectl("patch", "evpa/vast", "--subresource=status", "--type=merge", f"--patch={patch}")
    soon(
        lambda: shop.kubectl(
            "get", "events", f"--field-selector=reason=ResizeInfeasible,involvedObject.uid={before.uid}", "-oname"
        )
    )
    (after,) = soon(lambda: [each for each in pods(shop, "vast") if not each.resize_state])
    assert (after.containers[0].requests.cpu, after.containers[0].limits.cpu) == (10, 20)
    assert shop.get(f"pod/{before.name}")["metadata"]["generation"] == 3


def test_a_manifest_like_cranes_is_accepted(shop):
    shop.apply(workload("idle", container(), replicas=0))
    shop.apply(yaml.safe_load(LIKE_CRANES))
    expected = {"Ready": "Following", "RecommendationProvided": "NotEnoughData", "FieldsIgnored": "UnknownFields"}
    soon(lambda: conditions(shop.get("evpa/idle")) == expected)
    (policy,) = shop.get("evpa/idle")["spec"]["resourcePolicy"]["containerPolicies"]
    assert policy["scaleUpPolicy"]["stabilizationWindowSeconds"] == 3600
