"""Whether the agent sees the node's containers well enough to lend more."""

import asyncio

from collector.managers.view import View
from collector.runtime import cri_pb2 as pb
from collector.runtime.cri import PROBE_TIMEOUT_SECONDS, Cri, CriError
from collector.sampling.metrics import BY_NAME
from collector.sampling.targets import Kind
from collector.series import windows
from collector.series.subjects import NAMING_NS

_CPU = BY_NAME["cpu_usage_seconds"]
_NO_RUNTIME = "the container runtime does not answer"


async def probe_runtime(cri: Cri | None) -> str | None:
    """The cause, if it does not answer now. On a quiet node nothing else would notice for half a minute."""
    try:
        async with asyncio.timeout(PROBE_TIMEOUT_SECONDS):
            if cri:
                await cri.call("Version", pb.VersionRequest(), pb.VersionResponse)
    except (CriError, TimeoutError):
        return _NO_RUNTIME
    return None


def blindness(view: View) -> str | None:
    """The cause, if it does not. A borrower that it cannot recognise would run without limits."""
    sampler, now_ns = view.session.sampler, view.session.sampler.now()
    if view.session.problems.has("container runtime"):
        return _NO_RUNTIME
    unnamed = [
        each
        for each in view.session.targets.cgroups.values()
        if each.kind is Kind.CONTAINER and not each.identity.container and each.identity.pod_uid
        if now_ns - each.added_ns > 2 * NAMING_NS
    ]
    known = {container.id for pod in view.pods for container in pod.containers} if unnamed else set()
    if unknown := [each for each in unnamed if each.identity.container_id not in known]:
        # An empty cgroup that a runtime has leaked, or a sandbox, must not end lending for good.
        cores = windows.summarize(sampler, windows.select([_CPU], unknown), now_ns - NAMING_NS, now_ns).mean
        if count := int((cores > 0).sum()):
            return f"neither the runtime nor Kubernetes names {count} of the running containers"
    return None
