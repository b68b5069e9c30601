"""Whether a raised memory limit has reached the pod's own cgroup.

The kubelet raises that only while it resizes a running container. One that was down, as after an OOM kill, starts with
its new limit under the pod's old one, and the API shows nothing amiss (kubernetes/kubernetes#138760).
"""

from collections.abc import Iterable

from collector.controller.rightsizing.record import PodNotes
from collector.policy.pods import Container, Pod
from collector.policy.resize import Change
from collector.policy.rightsizing.estimator import MIB


def note_raises(pod: Pod, notes: PodNotes, changes: Iterable[Change]) -> None:
    if all(each.limits.memory for each in pod.containers):  # Or the pod has no limit of its own.
        limits = {change.container: change.limit for change in changes if change.resource == "memory"}
        for each in pod.containers:
            if (limits.get(each.name) or 0) > (each.limits.memory or 0):
                notes.unproven[each.name] = limits[each.name] or 0, each.id if each.state == "running" else None


def note_proofs(pod: Pod, notes: PodNotes) -> None:
    """A run that has lasted through its resize is the proof."""
    for each in _running_in_doubt(pod, notes):
        if notes.unproven[each.name] == (each.limits.memory, each.id):
            del notes.unproven[each.name]


def nudges(pod: Pod, notes: PodNotes) -> list[Change]:
    """A MiB more for a later run, which makes the kubelet set the pod's limit too."""
    return [
        Change(each.name, "memory", limit + MIB if each.requests.memory == limit else None, limit + MIB)
        for each in _running_in_doubt(pod, notes)
        if (limit := each.limits.memory) and notes.unproven[each.name][1] != each.id
    ]


def stranded(pod: Pod, notes: PodNotes) -> list[Container]:
    """Those that are killed again, probably at the old limit."""
    return [
        each
        for each in pod.containers
        if each.name in notes.unproven
        and not pod.is_resize_pending
        and (each.oom_killed_at or 0) > notes.changed_at.get(each.name, {}).get("memory", 0)
    ]


def _running_in_doubt(pod: Pod, notes: PodNotes) -> list[Container]:
    if not notes.unproven or pod.resize_state:
        return []
    return [each for each in pod.containers if each.name in notes.unproven and each.state == "running"]
