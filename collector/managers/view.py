"""What the managers see: the node, its pods, which cgroup is whose, and who uses how much."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from collector.history.roster import Roster
from collector.kube.cluster import Cluster
from collector.policy.lending import Ceiling, LendingSettings, LiveUsage, ceiling
from collector.policy.nodes import Node
from collector.policy.pods import Container, Pod
from collector.policy.resources import UNSTATED, Resource
from collector.sampling.layout import SECOND
from collector.sampling.metrics import BY_NAME, Cadence
from collector.sampling.session import Session
from collector.sampling.targets import Kind, Target
from collector.series import windows
from collector.series.online import online_cpu, online_memory

_CPU = BY_NAME["cpu_usage_seconds"]
_WORKING_SET = BY_NAME["memory_working_set_bytes"]


class Borrower(NamedTuple):
    """A container with a lent limit, and its cgroup. The API may not know yet that it runs, nor its id."""

    target: Target
    pod: Pod
    container: Container


class View:
    """During an outage of the API it shows what was last known. Times are those of `now`, in seconds."""

    def __init__(self, session: Session, cluster: Cluster, roster: Roster, settings: LendingSettings) -> None:
        self.session = session
        self.cluster = cluster
        self.settings = settings
        self.on_changed: list[Callable[[], None]] = []  # The node, a pod or a pod's cgroup has.
        self._roster = roster
        self._sampler = session.sampler
        self._version = -1
        self._borrowers: list[Borrower] = []
        self._pinned: dict[Target, int] = {}
        self._ceiling = Ceiling(UNSTATED)
        cluster.pods.on_changed.append(self._outdate)
        cluster.nodes.on_changed.append(self._outdate)
        session.targets.on_identified.append(self._note_cgroup)
        session.targets.on_removed.append(self._note_cgroup)

    def assume(self, node: Node | None, pods: Iterable[Pod]) -> None:
        """Shows these until the API first answers. The cluster does not count as synced or heard from for that."""
        if node:
            self.cluster.nodes.put(node.uid, node)
        for pod in pods:
            self.cluster.pods.put(pod.uid, pod)

    def now(self) -> float:
        return self._sampler.now() / SECOND

    @property
    def root(self) -> Target:
        """The subject of decisions about the whole node."""
        return self.session.targets.node

    @property
    def node(self) -> Node | None:
        return self.cluster.node

    @property
    def pods(self) -> Collection[Pod]:
        return self.cluster.pods.items.values()

    @property
    def ceiling(self) -> Ceiling:
        self._update()
        return self._ceiling

    @property
    def borrowers(self) -> list[Borrower]:
        """Those whose cgroups exist. The list stays the same object until something changes."""
        self._update()
        return self._borrowers

    @property
    def pinned(self) -> dict[Target, int]:
        """How many exclusive CPUs each container has that has any."""
        self._update()
        return self._pinned

    def containers(self) -> Iterator[tuple[Target, Pod, Container]]:
        """All whose cgroups exist, online ones too."""
        for target in self.session.targets.cgroups.values():
            pod = self.cluster.pod(target.identity.pod_uid) if target.kind is Kind.CONTAINER else None
            if pod and (container := self._roster.container(target)):
                yield target, pod, container

    def subject(self, pod: Pod) -> Target:
        """The pod's cgroup, or the node's if it has none."""
        cgroups = self.session.targets.cgroups.values()
        return next((each for each in cgroups if each.kind is Kind.POD and each.identity.pod_uid == pod.uid), self.root)

    def live(self, window: float) -> LiveUsage | None:
        """Online usage up to the newest sample: the mean CPU and the highest memory. None before the first sample."""
        sampler, root = self._sampler, self.root
        to_ns = int(sampler.read_at(windows.select([_CPU], [root]))[0][0])
        if not to_ns:
            return None
        from_ns = to_ns - round(window * SECOND)
        cores, seconds = online_cpu(sampler, root, self._borrowing("cpu", from_ns), self.pinned, from_ns, to_ns)
        # However short the window, it must hold a detail sweep.
        from_ns = min(from_ns, to_ns - sampler.intervals_ns[Cadence.DETAIL] * 3 // 2)
        memory = online_memory(sampler, root, self._borrowing("memory", from_ns), from_ns, sampler.now())
        return LiveUsage(
            to_ns / SECOND,
            float(1000 * np.average(cores, weights=seconds)) if len(cores) else None,
            float(memory.max()) if len(memory) else None,
        )

    def borrowed(self, resource: Resource, window: float = 1) -> dict[str, float]:
        """By container id: mean millicores over the window, or the newest working set. Without those not sampled."""
        targets = [each.target for each in self.borrowers if each.container.borrows(resource)]
        if resource == "cpu":
            to_ns = self._sampler.now()
            selection, from_ns = windows.select([_CPU], targets), to_ns - round(window * SECOND)
            values = 1000 * windows.summarize(self._sampler, selection, from_ns, to_ns).mean
        else:
            values = self._sampler.read_at(windows.select([_WORKING_SET], targets))[1][0]
        pairs = zip(targets, values.tolist(), strict=True)
        return {target.identity.container_id: value for target, value in pairs if not math.isnan(value)}

    def _borrowing(self, resource: Resource, since_ns: int) -> list[Target]:
        """With those that have ended since, or what they used would turn into online usage."""
        ended = (each for each in self.session.targets.ended if (each.ended_ns or 0) > since_ns and each.handle)
        return [
            *(each.target for each in self.borrowers if each.container.borrows(resource)),
            *(each for each in ended if each.kind is Kind.CONTAINER and self._roster.borrows(each, resource)),
        ]

    def _note_cgroup(self, target: Target) -> None:
        if target.identity.pod_uid:
            self._outdate()

    def _outdate(self, *_: object) -> None:
        self._version = -1
        for listener in self.on_changed:
            listener()

    def _update(self) -> None:
        targets = self.session.targets
        if self._version == targets.version:
            return
        self._version = targets.version
        self._ceiling = ceiling(self.node, self.settings) if self.node else Ceiling(UNSTATED)
        self._borrowers, self._pinned = [], {}
        for target in targets.cgroups.values():
            if target.kind is not Kind.CONTAINER or not (pod := self.cluster.pod(target.identity.pod_uid)):
                continue
            if cpus := self._roster.exclusive_cpus(target):
                self._pinned[target] = cpus
            if pod.is_borrower and (container := self._roster.container(target)) and container.lent_limits:
                self._borrowers.append(Borrower(target, pod, container))
