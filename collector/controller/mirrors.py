"""The controller's copies of the cluster. Each is watched once, on every replica, and only if something asks for it."""

import asyncio
from collections.abc import Callable, Collection, Hashable
from typing import Any, Generic, TypeVar

import httpx2

from collector.kube.mirror import Mirror
from collector.kube.reflector import Json, Reflector
from collector.loops.problems import Problems
from collector.policy.nodes import Node
from collector.policy.pods import Pod
from collector.policy.resources import Profile

T = TypeVar("T")
M = TypeVar("M", bound=Mirror[Any])


class Index(Generic[T]):
    """A mirror's objects by a key. Make it before adding a listener that reads it. None is no key."""

    def __init__(self, mirror: Mirror[T], key: Callable[[T], Hashable]) -> None:
        self._key = key
        self._groups: dict[Hashable, dict[int, T]] = {}
        for item in mirror.items.values():
            self._move(None, item)
        mirror.on_changed.append(self._move)

    def __getitem__(self, key: Hashable) -> list[T]:
        """A copy, which may be held across an await."""
        return list(self._groups.get(key, {}).values())

    def keys(self) -> list[Hashable]:
        return list(self._groups)

    def _move(self, old: T | None, new: T | None) -> None:
        if old is not None and (key := self._key(old)) is not None:
            del self._groups[key][id(old)]
            if not self._groups[key]:
                del self._groups[key]
        if new is not None and (key := self._key(new)) is not None:
            self._groups.setdefault(key, {})[id(new)] = new


class Pods(Mirror[Pod]):
    def __init__(self) -> None:
        super().__init__()
        self.by_node = Index(self, lambda pod: pod.node_name)
        self.by_namespace = Index(self, lambda pod: pod.namespace)


class Nodes(Mirror[Node]):
    def __init__(self) -> None:
        super().__init__()
        self._by_name = Index(self, lambda node: node.name)

    def named(self, name: str) -> Node | None:
        return next(iter(self._by_name[name]), None)


def has_answer(mirror: Mirror[Any]) -> bool:
    """Whether its first list is over, well or badly."""
    return mirror.is_synced or bool(mirror.failure)


async def synced(*mirrors: Mirror[Any]) -> None:
    """Returns once all of them are in sync."""
    changed = asyncio.Event()
    for mirror in mirrors:
        mirror.on_sync_changed.append(changed.set)
    try:
        while not all(mirror.is_synced for mirror in mirrors):
            await changed.wait()
            changed.clear()
    finally:
        for mirror in mirrors:
            mirror.on_sync_changed.remove(changed.set)


class Mirrors:
    def __init__(self, client: httpx2.AsyncClient, profile: Profile, problems: Problems) -> None:
        self._client = client
        self._profile = profile
        self._problems = problems
        self._node_annotations: tuple[str, ...] = ()
        self._mirrors: dict[Hashable, Any] = {}
        self._unstarted = asyncio.Queue[Reflector[Any]]()

    def pods(self) -> Pods:
        """Every pod of the cluster."""
        return self._follow(Pods, "api/v1/pods", self._read_pod)

    def nodes(self, annotations: Collection[str] = ()) -> Nodes:
        """`annotations` names further ones to keep. Give them in `set_up`, before the first list."""
        self._node_annotations += tuple(annotations)
        return self._follow(Nodes, "api/v1/nodes", self._read_node)

    def collection(self, path: str, view: Callable[[Json], T], *, fields: str = "", labels: str = "") -> Mirror[T]:
        """Such as "apis/apps/v1/deployments". Only what `view` returns is kept, and listeners hear when it differs."""
        return self._follow(Mirror[T], path, view, fields, labels)

    def is_listed(self) -> bool:
        return all(map(has_answer, self._mirrors.values()))

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                tasks.create_task((await self._unstarted.get()).run())

    def _read_pod(self, item: Json) -> Pod:
        return Pod.from_api(item, self._profile)

    def _read_node(self, item: Json) -> Node:
        return Node.from_api(item, self._profile, self._node_annotations)

    def _follow(
        self, make: Callable[[], M], path: str, view: Callable[[Json], Any], fields: str = "", labels: str = ""
    ) -> M:
        key = (path, view, fields, labels)
        if key not in self._mirrors:
            new = self._mirrors[key] = make()
            new.on_sync_changed.append(lambda: self._report(f"{path} {fields}{labels}".strip(), new))
            self._unstarted.put_nowait(Reflector(self._client, path, fields, view, new, labels, is_large=True))
        mirror: M = self._mirrors[key]
        return mirror

    def _report(self, what: str, mirror: Mirror[Any]) -> None:
        if mirror.is_synced:
            self._problems.clear(what)
        elif mirror.failure:
            cure = (
                "Grant the controller 'list' and 'watch' on it"
                if mirror.is_forbidden
                else "Check that the API server is up and serves it"
            )
            self._problems.report(what, f"Cannot watch {what} ({mirror.failure}). {cure}.")
