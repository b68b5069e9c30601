"""Says which pods keep what sharing and right-sizing gave them. The old values could starve or kill one."""

import msgspec

from collector.cleanup.job import Job, listed
from collector.kube import fleet
from collector.kube.admin import Missing
from collector.kube.parts import WEBHOOKS, Part

_AUTOSCALERS = "apis/autoscaling.crane.io/v1alpha1/effectiveverticalpodautoscalers"


async def name_pods(job: Job, ending: list[Part]) -> None:
    for part in ending:
        if part.switch == "sharing" and part.kind == WEBHOOKS and (members := await _members(job, part)):
            job.say(f"The limits that sharing gave to {listed(members, 'pod')} stay until those are created again.")
    if any(each.switch == "rightsizing" for each in ending) and (workloads := await _workloads(job)):
        job.say(
            f"The values that right-sizing gave to the pods of {listed(workloads, 'workload')} stay until those are "
            "created again. The EffectiveVerticalPodAutoscalers stay too."
        )


async def _members(job: Job, configuration: Part) -> list[str]:
    """The webhook's selectors are the group."""
    found = []
    for webhook in configuration.item.get("webhooks") or ():
        labels = ",".join(map("=".join, webhook["objectSelector"].get("matchLabels", {}).items()))
        terms = webhook["namespaceSelector"].get("matchExpressions", ())
        for namespace in (name for term in terms if term["operator"] == "In" for name in term["values"]):
            async for text in job.api.items(f"api/v1/namespaces/{namespace}/pods", labels, fleet.UNFINISHED):
                found.append(f"{namespace}/{msgspec.json.decode(text)['metadata']['name']}")
    return found


async def _workloads(job: Job) -> list[str]:
    try:
        autoscalers = [msgspec.json.decode(text) async for text in job.api.items(_AUTOSCALERS)]
    except Missing:
        return []
    return [
        f"{each['metadata']['namespace']}/{target.get('kind')}/{target.get('name')}"
        for each in autoscalers
        for spec in [each.get("spec") or {}]
        if (target := spec.get("targetRef")) and (spec.get("updatePolicy") or {}).get("updateMode", "Off") != "Off"
    ]
