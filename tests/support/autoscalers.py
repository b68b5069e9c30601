"""Autoscalers, workloads and their pods, as the API has them."""

from tests.support.objects import container, pod_json

AUTOSCALERS = "effectiveverticalpodautoscalers"
OVERSIZED = {"requests": {"cpu": "2", "memory": "2Gi"}, "limits": {"cpu": "4", "memory": "4Gi"}}
AT_ONCE = {"stabilizationWindowSeconds": 0}


def autoscaler(name="web", mode="Auto", *estimators, kind="Deployment", target=None, **policy):
    group = "batch" if kind in ("Job", "CronJob") else "apps"
    spec = {
        "targetRef": {"apiVersion": f"{group}/v1", "kind": kind, "name": target or name},
        "updatePolicy": {"updateMode": mode},
        "resourceEstimators": list(estimators),
        "resourcePolicy": {"containerPolicies": [{"containerName": "*", **policy}]},
    }
    kind = {"apiVersion": "autoscaling.crane.io/v1alpha1", "kind": "EffectiveVerticalPodAutoscaler"}
    return {**kind, "metadata": {"name": name}, "spec": spec}


def proportional(cpu=0.5, memory=0.5, **fields):
    return {"type": "Proportional", "config": {"cpu-ratio": str(cpu), "mem-ratio": str(memory)}, **fields}


def workload(name, *containers, kind="Deployment", replicas=1, **pod_spec):
    template = {"metadata": {"labels": {"app": name}}, "spec": {"containers": list(containers), **pod_spec}}
    spec = {"replicas": replicas, "selector": {"matchLabels": {"app": name}}, "template": template}
    if kind == "CronJob":
        spec = {"jobTemplate": {"spec": {"template": template}}}
    return {"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": name}, "spec": spec}


def replica(app, name, node, *containers, namespace="shop", owner=None, **status):
    """Running and ready."""
    reference = {"kind": "StatefulSet", "name": app, "controller": True} | (owner or {})
    return pod_json(
        name,
        *(containers or [container("app", **OVERSIZED)]),
        metadata={"namespace": namespace, "labels": {"app": app}, "ownerReferences": [reference]},
        spec={"nodeName": node},
        status={"qosClass": "Burstable", "conditions": [{"type": "Ready", "status": "True"}], **status},
    )


def targets(item):
    """By container, from an autoscaler's status."""
    entries = item.get("status", {}).get("recommendation", {}).get("containerRecommendations", ())
    return {entry["containerName"]: entry["target"] for entry in entries}


def conditions(item):
    return {each["type"]: each["reason"] for each in item.get("status", {}).get("conditions", ())}
