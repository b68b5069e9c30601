"""Gives each network namespace's counters to exactly one cgroup: a pod's sandbox, or a container outside any pod."""

import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from collector.loops.pacing import Pacer
from collector.runtime.pods import Pod
from collector.runtime.tracker import Tracker
from collector.sampling.targets import Kind, Target, Targets

SLOWEST_RETRY_SECONDS = 30.0
SETTLE_SECONDS = 2.0  # runc's first process joins its cgroup before it leaves the node's namespace.


class _Attachment(NamedTuple):
    owner: Target
    sandbox_id: str
    pid: int


class Networks:
    def __init__(
        self,
        targets: Targets,
        tracker: Tracker,
        pids_of: Callable[[Target], Iterable[int]],
        proc_root: Path,
        *,
        host_network_series: bool,
    ) -> None:
        self._targets = targets
        self._tracker = tracker
        self._pids_of = pids_of
        self._proc_root = proc_root
        self._host_network_series = host_network_series
        self._pacer = Pacer()
        self._waiting: dict[Pod | Target, None] = {}  # In order of arrival.
        self._owners: dict[Pod, _Attachment] = {}
        self._namespaces: dict[Target, int] = {}  # Of the containers outside pods that own one.
        tracker.on_pod_changed.append(self._pod_changed)
        targets.on_added.append(self._added)
        targets.on_removed.append(self._removed)
        for pod in tracker.pods.values():
            self._pod_changed(pod)
        for target in sorted(targets.cgroups.values(), key=lambda target: target.start_time):
            self._added(target)

    async def run(self) -> None:
        while True:
            self.attach_waiting()
            await self._pacer.rest(SLOWEST_RETRY_SECONDS if self._waiting else None, waiting=True)

    def attach_waiting(self) -> None:
        for each in list(self._waiting):
            if self._attach_pod(each) if isinstance(each, Pod) else self._attach_container(each):
                del self._waiting[each]

    def _wait_for(self, each: Pod | Target) -> None:
        self._waiting[each] = None
        self._pacer.wake()

    def _pod_changed(self, pod: Pod) -> None:
        if not pod.cgroup and not pod.members:
            self._waiting.pop(pod, None)
            self._owners.pop(pod, None)
        elif not self._attach_pod(pod) and pod not in self._waiting:
            self._wait_for(pod)

    def _added(self, target: Target) -> None:
        if target.kind is Kind.CONTAINER and not target.identity.pod_uid:
            self._wait_for(target)

    def _removed(self, target: Target) -> None:
        self._waiting.pop(target, None)
        self._namespaces.pop(target, None)

    def _attach_pod(self, pod: Pod) -> bool:
        """False if it is worth trying again before the pod changes."""
        if pod.sandbox:
            owner, sandbox_id = pod.members.get(pod.sandbox.id) or pod.cgroup, pod.sandbox.id
        else:  # Only the runtime can tell which container is the sandbox.
            owner, sandbox_id = None if self._tracker.has_runtime else pod.cgroup, ""
        if not pod.members:
            owner = None
        if current := self._owners.get(pod):
            if (current.owner, current.sandbox_id) == (owner, sandbox_id) and not self._was_missed(current):
                return True
            self._targets.drop_network(self._owners.pop(pod).owner)
        if owner is None:
            return True
        if not (pod.sandbox and pod.sandbox.host_network):
            # Any process will do: CRI-O runs no pause, and a Kata shim stays in the node's namespace.
            members = sorted(pod.members.values(), key=lambda member: member is not owner)
            if not (found := next(self._processes_off_node(members), None)):
                return False
            self._targets.watch_network(owner, found[0])
            self._owners[pod] = _Attachment(owner, sandbox_id, found[0])
        elif self._host_network_series:
            self._targets.share_node_network(owner)
            self._owners[pod] = _Attachment(owner, sandbox_id, 1)
        return True

    def _was_missed(self, attachment: _Attachment) -> bool:
        """A short-lived process, such as an init container's, can exit before the sampler opens its file."""
        has_interfaces = any(device.kind is Kind.INTERFACE for device in attachment.owner.devices.values())
        return not has_interfaces and self._namespace_of(attachment.pid) is None

    def _attach_container(self, container: Target) -> bool:
        if found := next(self._processes_off_node([container]), None):
            pid, namespace = found
            if namespace not in self._namespaces.values():  # Or it joined another container's, which has the series.
                self._namespaces[container] = namespace
                self._targets.watch_network(container, pid)
            return True
        settled = time.time() - container.start_time > SETTLE_SECONDS
        if not settled or not any(map(self._namespace_of, self._pids_of(container))):
            return False
        if self._host_network_series:
            self._targets.share_node_network(container)
        return True

    def _processes_off_node(self, cgroups: Iterable[Target]) -> Iterator[tuple[int, int]]:
        """Each pid that is not on the node's network, with its namespace."""
        node = self._namespace_of(1)
        for cgroup in cgroups:
            for pid in self._pids_of(cgroup):
                if (namespace := self._namespace_of(pid)) and namespace != node:
                    yield pid, namespace

    def _namespace_of(self, pid: int) -> int | None:
        """Each namespace has its own inode for net/dev. Unlike the link ns/net, that needs no right to trace."""
        try:
            return (self._proc_root / f"{pid}/net/dev").stat().st_ino
        except OSError:
            return None
