"""Asks the runtime how a container whose cgroup has gone ended."""

import asyncio
from dataclasses import replace

from collector.runtime import cri_pb2 as pb
from collector.runtime.cri import Cri, CriError, RefusedError
from collector.sampling.targets import Exit, Kind, Target, Targets

ANSWER_SECONDS = 2.0


async def ask_exit(cri: Cri, targets: Targets, container: Target) -> Exit | None:
    """None if the runtime cannot say yet. Also names a container that went before it had a name."""
    try:
        async with asyncio.timeout(ANSWER_SECONDS):
            status = await cri.container_status(container.identity.container_id)
    except RefusedError:
        return Exit(None)
    except (CriError, TimeoutError):
        return None
    if not container.identity.pod and container.parent and container.parent.identity.pod:
        names = replace(
            container.parent.identity, container=status.metadata.name, container_id=status.id, image=status.image.image
        )
        targets.identify(container, Kind.CONTAINER, names)
    if not container.identity.pod and (pod := container.parent) and pod.kind is Kind.POD and not pod.ended_ns:
        return None  # Its pod is about to be named, and this is the container's only chance.
    return Exit(status.exit_code, status.reason == "OOMKilled") if status.state == pb.CONTAINER_EXITED else None
