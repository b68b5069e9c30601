"""Puts amplified nodes back to their raw allocatable. Agents restore the quotas as soon as they see the ratio go."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import msgspec

from collector.cleanup.job import Job, listed
from collector.errors import UserError
from collector.kube import fleet
from collector.policy.amplification import lowered, overcommitted
from collector.policy.amplified_status import AMPLIFIED_ANNOTATION, RATIO_ANNOTATION, amplify_status
from collector.policy.nodes import NORMALIZATION_ANNOTATION, Node
from collector.policy.normalization import CPU_INFO_ANNOTATION
from collector.policy.pods import Json, Pod

_WRITTEN = (RATIO_ANNOTATION, NORMALIZATION_ANNOTATION, CPU_INFO_ANNOTATION)


class _Undoing(NamedTuple):
    patch: Json
    without_ratio: Node
    keeps_ratio: bool  # Someone else wrote it.


async def restore(job: Job) -> bool:
    """Whether there was anything to undo. Call it once the controller and the agents have lost their rights."""
    if not (nodes := await _look(job)):
        return False
    await job.patch_nodes({f"{name}/status": each.patch for name, each in nodes.items()})
    job.did("Undid", "undo", f"amplification and CPU normalization on {listed(nodes)}")
    if kept := [name for name, each in nodes.items() if each.keeps_ratio]:
        job.say(f"Leaving {RATIO_ANNOTATION} on {listed(kept)}. Another program wrote it.")
    await _name_overcommitted(job, [each.without_ratio for each in nodes.values() if lowered(each.without_ratio)])
    await job.settle()
    if not job.is_dry_run and (relapsed := await _look(job)):
        raise UserError(
            f"Something that is not the chart's still amplifies {listed(relapsed)}. Set amplification's mode to "
            "disabled for each controller and agent that you run yourself, and run this again."
        )
    return True


async def _look(job: Job) -> dict[str, _Undoing]:
    decoded = (msgspec.json.decode(text) async for text in job.api.items(fleet.NODES))
    return {node["metadata"]["name"]: undoing async for node in decoded if (undoing := _undoing(node))}


def _undoing(item: Json) -> _Undoing | None:
    node, owned = Node.from_api(item), fleet.written_keys(item, "metadata", "annotations")
    removed: dict[str, str | None] = {key: None for key in _WRITTEN if key in owned and key in node.annotations}
    bare = replace(node, annotations={key: text for key, text in node.annotations.items() if key != RATIO_ANNOTATION})
    status = {}
    # A webhook's changes have no owner in managedFields, but only ours leaves this record.
    if AMPLIFIED_ANNOTATION in node.annotations:
        mutation = amplify_status(bare, node)
        removed |= {AMPLIFIED_ANNOTATION: None, **mutation.annotations}
        status = {"status": {"allocatable": dict(mutation.allocatable)}} if mutation.allocatable else {}
    if not removed:
        return None
    keeps_ratio = RATIO_ANNOTATION in node.annotations and RATIO_ANNOTATION not in removed
    return _Undoing({"metadata": {"annotations": removed}, **status}, bare if status else Node(node.name), keeps_ratio)


async def _name_overcommitted(job: Job, nodes: list[Node]) -> None:
    if not nodes:
        return
    names, pods = {node.name for node in nodes}, defaultdict[str | None, list[Pod]](list)
    async for text in job.api.items(fleet.PODS, fields=fleet.UNFINISHED):
        if (pod := Pod.from_api(msgspec.json.decode(text))).node_name in names:
            pods[pod.node_name].append(replace(pod, labels={}))
    if full := [node.name for node in nodes if overcommitted(node, pods[node.name])]:
        job.say(
            f"Pods request more than the raw allocatable on {listed(full)}. "
            "A kubelet that restarts there fails those that do not fit, so move some."
        )
