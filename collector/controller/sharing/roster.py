"""Who holds slots on which node: the members, and the pods that are expected shortly.

Every replica keeps its own. They agree on all that the watch shows, and differ only in the pods that each has just
admitted, so a new leader knows who is respawning.
"""

import time
from collections.abc import Callable

from collector.controller.feature import Frame
from collector.controller.mirrors import Index
from collector.kube.mirror import Mirror
from collector.policy.limit_ranges import LimitRanges
from collector.policy.nodes import Node
from collector.policy.pins import HOSTNAME_LABEL
from collector.policy.pods import Json, Pod
from collector.policy.resources import PROFILES
from collector.policy.sharing import Respawning, find_node, is_settled, slots_taken

MAX_RESPAWNING = 10_000  # Past it the oldest entry ends early.


class Roster:
    def __init__(self, frame: Frame) -> None:
        self.settings = frame.settings.sharing.for_policy
        self.group = frame.settings.sharing.group
        assert self.group
        self.on_changed: list[Callable[[str], None]] = []  # With the name of a node.
        self.on_arrival: list[Callable[[Pod, str], None]] = []  # A new member, and its node.
        self._profile = PROFILES[frame.settings.colocation.profile]
        self._respawning = Mirror[Respawning]()  # By name, oldest first.
        self._respawning_by_node = Index(self._respawning, lambda entry: entry.node_name)

        prefix = f"api/v1/namespaces/{self.group.namespace}"
        self.pods = frame.mirrors.collection(f"{prefix}/pods", self.read_pod, labels=self.group.label_selector)
        self.limit_ranges = frame.mirrors.collection(f"{prefix}/limitranges", LimitRanges.from_api)
        self.nodes = frame.mirrors.nodes([self.settings.annotation])
        self._by_node = Index(self.pods, lambda pod: pod.node_name if self.is_member(pod) else None)
        self._by_name = Index(self.pods, lambda pod: pod.name if self.is_member(pod) else None)
        self._nodes_by_hostname = Index(self.nodes, lambda node: node.labels.get(HOSTNAME_LABEL))
        self.pods.on_changed.append(self._follow_pod)
        self.nodes.on_changed.append(self._follow_node)
        self.limit_ranges.on_changed.append(lambda *_: self._changed(*self.node_names()))

    @property
    def ranges(self) -> LimitRanges:
        return LimitRanges.joined(self.limit_ranges.items.values())

    def read_pod(self, item: Json) -> Pod:
        return Pod.from_api(item, self._profile)

    def is_member(self, pod: Pod) -> bool:
        return self.group is not None and pod in self.group

    def node_names(self) -> list[str]:
        """Of the nodes that have members."""
        return list(map(str, self._by_node.keys()))

    def members_on(self, node_name: str) -> list[Pod]:
        return self._by_node[node_name]

    def respawning_on(self, node_name: str) -> list[Respawning]:
        oldest = time.monotonic() - self.settings.respawn_window
        return [entry for entry in self._respawning_by_node[node_name] if entry.since > oldest]

    def node_of(self, pod: Pod) -> Node | None:
        if pod.node_name or not pod.pin or pod.pin.by == "name":
            return self.nodes.named(pod.node_name or (pod.pin.value if pod.pin else ""))
        return find_node(pod, self._nodes_by_hostname[pod.pin.value])

    def expect(self, pod: Pod, node_name: str) -> None:
        if any(map(is_settled, self._by_name[pod.name])):
            return
        self._stop_expecting(pod.name)
        now = time.monotonic()
        self._respawning.put(pod.name, Respawning(pod.name, node_name, slots_taken(pod), now))
        while (first := next(iter(self._respawning.items.values()))).name != pod.name and (
            now - first.since >= self.settings.respawn_window or len(self._respawning.items) > MAX_RESPAWNING
        ):
            self._stop_expecting(first.name)
        self._changed(node_name)

    def _stop_expecting(self, name: str) -> None:
        if entry := self._respawning.items.get(name):
            self._respawning.put(name, None)
            self._changed(entry.node_name)

    def _follow_pod(self, old: Pod | None, new: Pod | None) -> None:
        old, new = (pod if pod and self.is_member(pod) else None for pod in (old, new))
        if new and is_settled(new):
            self._stop_expecting(new.name)
        elif old and old.node_name and not old.is_terminating and old.workload.kind == "StatefulSet":
            self.expect(old, old.node_name)
        # Not for a first list: a pod that has long been unschedulable would shrink the others at every start.
        if new and not old and self.pods.is_synced and (node := self.node_of(new)):
            if not new.node_name:
                self.expect(new, node.name)
            for listener in self.on_arrival:
                listener(new, node.name)
        self._changed(*{pod.node_name for pod in (old, new) if pod and pod.node_name})

    def _follow_node(self, old: Node | None, new: Node | None) -> None:
        self._changed(*{node.name for node in (old, new) if node})

    def _changed(self, *node_names: str) -> None:
        for name in node_names:
            for listener in self.on_changed:
                listener(name)
