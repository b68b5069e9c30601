"""The two ways to set a limit: in the cgroup's file, or through the container runtime."""

import asyncio
import contextlib
import functools
import weakref
from collections.abc import Callable, Coroutine
from typing import Any

from collector.actuator.actuator import Vanished, WriteFailed
from collector.actuator.limit_files import LimitFiles, ManagedLimit
from collector.config import Writer
from collector.runtime import cri_pb2 as pb
from collector.runtime.cri import Cri, CriError, NotFoundError

PATIENCE_SECONDS = 0.5
_START_POLL_SECONDS = 0.02
_UNHURRIED_AT_ONCE = 2  # A new ratio concerns every container, and the runtime starts a process for each.

# Takes the value and the quota's period. Raises Vanished or WriteFailed.
Write = Callable[[ManagedLimit, int, int], Coroutine[Any, Any, None]]


def writer_for(setting: Writer, files: LimitFiles, cri: Cri | None, *, is_undoing: bool = False) -> Write:
    """The file stands in for a runtime that is down, since throttling cannot wait for it.

    When undoing, the runtime also stands in for the file: the mount may be read-only by then.
    """
    direct = functools.partial(_write_file, files)
    if cri and setting == "cri":
        return _paced(functools.partial(_either, _Runtime(cri).write, direct))
    return _paced(functools.partial(_either, direct, _Runtime(cri).write)) if cri and is_undoing else direct


def _paced(write: Write) -> Write:
    turns = asyncio.Semaphore(_UNHURRIED_AT_ONCE)

    async def paced(limit: ManagedLimit, value: int, period: int) -> None:
        async with contextlib.nullcontext() if limit.is_lent else turns:
            await write(limit, value, period)

    return paced


async def _write_file(files: LimitFiles, limit: ManagedLimit, value: int, period: int) -> None:
    if limit.resource == "cpu":
        files.write(limit, value, period)
    else:
        await asyncio.to_thread(files.write, limit, value, period)


async def _either(preferred: Write, stand_in: Write, limit: ManagedLimit, value: int, period: int) -> None:
    attempt = asyncio.create_task(preferred(limit, value, period))
    try:
        await asyncio.wait([attempt], timeout=PATIENCE_SECONDS)
        if attempt.done() and not isinstance(attempt.exception(), WriteFailed):
            return attempt.result()
        try:
            await stand_in(limit, value, period)
        except WriteFailed:
            await attempt
    finally:
        attempt.cancel()
        attempt.add_done_callback(lambda done: done.cancelled() or done.exception())  # Or asyncio logs it as lost.


class _Runtime:
    def __init__(self, cri: Cri) -> None:
        self._cri = cri
        # An update sends back all of a container's resources, so two at once would undo each other.
        self._turns = weakref.WeakValueDictionary[str, asyncio.Lock]()

    async def write(self, limit: ManagedLimit, value: int, period: int) -> None:
        container_id = limit.container.id
        assert container_id
        try:
            async with self._turns.setdefault(container_id, asyncio.Lock()):
                resources = await self._resources_once_running(container_id)
                if limit.resource == "cpu":
                    resources.cpu_quota, resources.cpu_period = value, period
                else:
                    if resources.memory_swap_limit_in_bytes == resources.memory_limit_in_bytes:  # It may not swap.
                        resources.memory_swap_limit_in_bytes = value
                    resources.memory_limit_in_bytes = value
                request = pb.UpdateContainerResourcesRequest(container_id=container_id, linux=resources)
                await self._cri.call("UpdateContainerResources", request, pb.UpdateContainerResourcesResponse)
        except NotFoundError:
            raise Vanished from None
        except CriError as error:
            raise WriteFailed(f"The container runtime did not set it: {error}. Check that it runs.") from None

    async def _resources_once_running(self, container_id: str) -> pb.LinuxContainerResources:
        """Until then containerd would accept an update, and leave the cgroup that it has already made as it is."""
        while (status := await self._cri.container_status(container_id)).state == pb.CONTAINER_CREATED:  # noqa: ASYNC110
            await asyncio.sleep(_START_POLL_SECONDS)
        if status.state == pb.CONTAINER_EXITED:
            raise Vanished
        return status.resources.linux
