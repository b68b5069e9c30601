"""Says which pods keep what sharing and right-sizing gave them. The old values could starve or kill one."""

import msgspec

from collector.cleanup.job import Job, listed
from collector.kube import fleet
from collector.kube.admin import Missing
from collector.kube.parts import WEBHOOKS, Part
from collector.policy.rightsizing.spec import API_PATH
from collector.policy.sharing import Group

_AUTOSCALERS = f"{API_PATH}/effectiveverticalpodautoscalers"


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
    return [
        f"{group.namespace}/{msgspec.json.decode(text)['metadata']['name']}"
        for group in Group.selected_by(configuration.item)
        async for text in job.api.items(
            f"api/v1/namespaces/{group.namespace}/pods", group.label_selector, fleet.UNFINISHED
        )
    ]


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
