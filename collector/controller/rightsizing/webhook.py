"""Sizes a new pod from its autoscaler's status, and spares namespaces that have no use for that."""

import asyncio
import json
import time

from collector.actuator.actuator import Outcome
from collector.actuator.cluster import Change
from collector.controller.feature import Admission, Frame, Loop, webhook_configuration
from collector.controller.mirrors import synced
from collector.controller.rightsizing.catalog import Catalog
from collector.controller.rightsizing.status import published_goals
from collector.controller.rightsizing.wishes import wishes, without_horizontal
from collector.policy.pods import Json, Pod, api_time
from collector.policy.resize import resize_patch

SCOPE = "has-autoscalers"  # The one match condition that the controller may write.
MAX_SCOPE = 500  # Namespaces. With more, the webhook gets the pods of all.
LONGEST_SCOPE_PAUSE = 5.0


def size_new_pod(catalog: Catalog, admission: Admission) -> Json | None:
    if admission.operation != "CREATE":
        return None
    item, now = admission.object, time.time()
    # A new pod may lack both, and its time of creation is how a CronJob's pod is known.
    known = {"namespace": admission.namespace, "creationTimestamp": api_time(now)}
    pod = Pod.from_api(item | {"metadata": (item.get("metadata") or {}) | known}, catalog.profile)
    autoscaler = catalog.sizer_of(pod)
    if not (autoscaler and autoscaler.target) or pod.resize_barrier:
        return None
    goals = without_horizontal(catalog, autoscaler.target, published_goals(autoscaler, autoscaler.status))
    changes = wishes(catalog, pod, goals, now, is_new=True).changes
    for field, entries in resize_patch(pod, changes)["spec"].items():
        sized = {entry["name"]: entry["resources"] for entry in entries}
        for container in item["spec"][field]:
            for part, figures in sized.get(container["name"], {}).items():
                resources = container["resources"] = container.get("resources") or {}
                resources[part] = (resources.get(part) or {}) | figures
    return item if changes else None


def keep_scope(frame: Frame, catalog: Catalog) -> Loop:
    """The chart cannot know which namespaces have autoscalers, so the leader lists them in a match condition."""
    settings = frame.settings
    ref = webhook_configuration(settings, frame.name)
    configurations = frame.mirrors.collection(ref.collection, _scopes, fields=f"metadata.name={ref.name}")

    async def narrow_webhook() -> None:
        while True:
            await synced(configurations, catalog.autoscalers)
            namespaces = sorted(
                {each.ref.namespace for each in catalog.autoscalers.items.values() if each.mode != "Off"}
            )
            wanted = f"request.namespace in {json.dumps(namespaces)}" if namespaces else "false"
            wanted = wanted if len(namespaces) <= MAX_SCOPE else "true"
            stale = [hook for scopes in configurations.items.values() for hook, scope in scopes if scope != wanted]
            pause = min(settings.rightsizing.interval, LONGEST_SCOPE_PAUSE)
            if stale:
                hooks = [{"name": hook, "matchConditions": [{"name": SCOPE, "expression": wanted}]} for hook in stale]
                change = Change("webhook_scope", ref, f"Narrowed it to {len(namespaces)} namespaces")
                written = await frame.actuator.patch(change, {"webhooks": hooks}, "strategic-merge")
                pause = pause if written.outcome is Outcome.DONE else settings.rightsizing.interval
            await asyncio.sleep(pause)

    return narrow_webhook


def _scopes(configuration: Json) -> list[tuple[str, str | None]]:
    return [
        (hook["name"], next((c["expression"] for c in hook.get("matchConditions") or () if c["name"] == SCOPE), None))
        for hook in configuration.get("webhooks") or ()
    ]
