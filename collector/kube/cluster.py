"""What Kubernetes says about this node and its pods. Without the API it stays empty, and lightkube is not loaded."""

import asyncio
import os
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any

from collector.config import Settings
from collector.config.agent import SERVICE_ACCOUNT
from collector.kube.mirror import Mirror
from collector.loops.problems import Problems
from collector.policy.nodes import Node
from collector.policy.pods import Pod
from collector.policy.resources import DEFAULT_PROFILE, Profile

if TYPE_CHECKING:
    import httpx2


def _is_in_cluster() -> bool:
    return "KUBERNETES_SERVICE_HOST" in os.environ and (SERVICE_ACCOUNT / "token").exists()


def uid_on_node(pod: Pod) -> str:
    """The uid in its cgroup's path, which for a static pod is not the API's."""
    return pod.mirror_hash or pod.uid


class Cluster:
    def __init__(
        self,
        node_name: str,
        client: "httpx2.AsyncClient | None",
        problems: Problems,
        profile: Profile = DEFAULT_PROFILE,
    ) -> None:
        self.pods = Mirror[Pod]()
        self.nodes = Mirror[Node]()  # At most this one.
        self._node_name = node_name
        self._client = client
        self._problems = problems
        self._profile = profile
        self._by_uid_on_node: dict[str, Pod] = {}
        self.pods.on_changed.append(self._index)
        self.nodes.on_changed.append(lambda old, new: self._report())
        for mirror in (self.pods, self.nodes):
            mirror.on_sync_changed.append(self._report)

    @classmethod
    def for_settings(cls, settings: Settings, problems: Problems, profile: Profile = DEFAULT_PROFILE) -> "Cluster":
        client = None
        # A sidecar has its application's rights, and no business with the rest of the node.
        if settings.watch_pods and not settings.pod_uid and (settings.kubeconfig or _is_in_cluster()):
            from collector.kube.api import connect_plainly

            client = connect_plainly(settings.kubeconfig)
        return cls(settings.node_name, client, problems, profile)

    @property
    def has_api(self) -> bool:
        return self._client is not None

    @property
    def client(self) -> "httpx2.AsyncClient":
        """It is open while `run` runs."""
        assert self._client
        return self._client

    @property
    def node(self) -> Node | None:
        return next(iter(self.nodes.items.values()), None)

    @property
    def is_synced(self) -> bool:
        """Under a wrong --node-name both watches succeed and show nothing, which is not knowing."""
        return self.pods.is_synced and self.nodes.is_synced and self.node is not None

    @property
    def heard_at(self) -> float | None:
        """When the quieter of the two watches was last heard from, by time.monotonic(). None if nothing is known."""
        if self.node is None or self.pods.heard_at is None or self.nodes.heard_at is None:
            return None
        return min(self.pods.heard_at, self.nodes.heard_at)

    def pod(self, uid: str) -> Pod | None:
        """By the uid that a target's identity has."""
        return self._by_uid_on_node.get(uid)

    async def run(self) -> None:
        if not (client := self._client):
            return
        from collector.kube.reflector import Reflector

        def follow(kind: str, field: str, view: Callable[..., Any], mirror: Mirror[Any]) -> Coroutine[Any, Any, None]:
            fields = f"{field}={self._node_name}"
            return Reflector(client, f"api/v1/{kind}", fields, lambda item: view(item, self._profile), mirror).run()

        async with client, asyncio.TaskGroup() as tasks:
            tasks.create_task(follow("pods", "spec.nodeName", Pod.from_api, self.pods))
            tasks.create_task(follow("nodes", "metadata.name", Node.from_api, self.nodes))

    def _index(self, old: Pod | None, new: Pod | None) -> None:
        if old and self._by_uid_on_node.get(uid_on_node(old)) is old:
            del self._by_uid_on_node[uid_on_node(old)]
        if new:
            self._by_uid_on_node[uid_on_node(new)] = new

    def _report(self) -> None:
        loss = "Sampling goes on, but history lacks the workloads and requests of new pods."
        if self.pods.is_forbidden or self.nodes.is_forbidden:
            message = (
                f"Kubernetes does not let the agent watch this node and its pods. {loss} "
                "Grant it 'list' and 'watch' on pods and nodes, or pass --no-watch-pods."
            )
        elif failure := self.pods.failure or self.nodes.failure:
            message = (
                f"Cannot watch this node and its pods ({failure}). {loss} "
                "Check that the API server is up, and that the agent can reach it and has valid credentials."
            )
        elif self.nodes.is_synced and self.node is None:
            message = f"Kubernetes has no node named {self._node_name!r}. {loss} Set --node-name to this node's name."
        else:
            self._problems.clear("Kubernetes API")
            return
        self._problems.report("Kubernetes API", message)
