"""What the runtime has said about the sandboxes and containers that are alive. A failed call forgets nothing."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from collector.errors import first_error
from collector.runtime import cri_pb2 as pb
from collector.runtime.cri import Cri, CriError, RefusedError

Item = TypeVar("Item")


@dataclass(frozen=True, slots=True)
class Sandbox:
    id: str
    namespace: str
    pod: str
    pod_uid: str
    attempt: int
    pod_labels: Mapping[str, str]  # As they were when the sandbox was made.
    runtime_handler: str
    host_network: bool
    pause_image: str


@dataclass(frozen=True, slots=True)
class Container:
    id: str
    sandbox: Sandbox
    name: str
    attempt: int
    image: str
    created: float  # Unix seconds.
    resources: pb.LinuxContainerResources  # All zero where the runtime does not report them.


class Catalog:
    def __init__(self, cri: Cri) -> None:
        self._cri = cri
        self.sandboxes: dict[str, Sandbox] = {}
        self.containers: dict[str, Container] = {}
        self.running: set[str] = set()  # Of those containers, at the last refresh.
        self.outdated: set[str] = set()  # Containers to ask about again.

    def __contains__(self, runtime_id: str) -> bool:
        return runtime_id in self.containers or runtime_id in self.sandboxes

    async def refresh(self, pod_uids: Collection[str], ids: Collection[str]) -> None:
        """Keeps, of these pods, the newest sandbox, the running containers, and whatever has one of these ids.

        The two lists take containerd about 1 ms each on 110 pods. A status is asked for once.
        """
        all_containers = await self._cri.containers()  # First, so that each one's sandbox is in the next list.
        listed = [sandbox for sandbox in await self._cri.sandboxes() if sandbox.metadata.uid in pod_uids]
        listed_ids = {sandbox.id for sandbox in listed}
        containers = {
            container.id: container
            for container in all_containers
            if (container.state == pb.CONTAINER_RUNNING or container.id in ids)
            and container.pod_sandbox_id in listed_ids
        }
        newest = {sandbox.metadata.uid: sandbox.id for sandbox in sorted(listed, key=lambda s: s.metadata.attempt)}
        in_use = {*ids, *newest.values(), *(container.pod_sandbox_id for container in containers.values())}

        self.sandboxes = {key: known for key, known in self.sandboxes.items() if key in in_use}
        self.containers = {key: known for key, known in self.containers.items() if key in containers or key in ids}
        self.outdated &= containers.keys()
        await _for_each((s for s in listed if s.id in in_use and s.id not in self.sandboxes), self._learn_sandbox)
        await _for_each(
            (c for key, c in containers.items() if key not in self.containers or key in self.outdated),
            self._learn_container,
        )
        self.running = {key for key, c in containers.items() if c.state == pb.CONTAINER_RUNNING and key in self}

    async def _learn_sandbox(self, listed: pb.PodSandbox) -> None:
        details = await self._cri.sandbox_details(listed.id)
        self.sandboxes[listed.id] = Sandbox(
            id=listed.id,
            namespace=listed.metadata.namespace,
            pod=listed.metadata.name,
            pod_uid=listed.metadata.uid,
            attempt=listed.metadata.attempt,
            pod_labels={key: value for key, value in listed.labels.items() if not key.startswith("io.kubernetes.")},
            runtime_handler=listed.runtime_handler,
            host_network=details.host_network,
            pause_image=details.pause_image,
        )

    async def _learn_container(self, listed: pb.Container) -> None:
        status = await self._cri.container_status(listed.id)
        self.outdated.discard(listed.id)
        if sandbox := self.sandboxes.get(listed.pod_sandbox_id):
            self.containers[listed.id] = Container(
                id=listed.id,
                sandbox=sandbox,
                name=listed.metadata.name,
                attempt=listed.metadata.attempt,
                image=status.image.image or listed.image.image,  # containerd's list has only a digest.
                created=listed.created_at / 1e9,
                resources=pb.LinuxContainerResources.FromString(status.resources.linux.SerializeToString()),
            )


async def _for_each(items: Iterable[Item], learn: Callable[[Item], Awaitable[None]]) -> None:
    """One bad entry costs only itself. A runtime that has stopped answering ends the rest."""

    async def attempt(item: Item) -> None:
        with contextlib.suppress(RefusedError):
            await learn(item)

    async def attempt_all() -> None:
        async with asyncio.TaskGroup() as group:
            for item in items:
                group.create_task(attempt(item))

    # Before Python 3.13 a group that fails leaves its task marked as cancelled, and on Debian 12's 3.11.2 that task's
    # next timeout then ends it.
    with first_error(CriError):
        await asyncio.create_task(attempt_all())
