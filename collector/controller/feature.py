"""What a feature of the controller is, and what it gets.

A feature is a module with `set_up(frame)`, and a line in `FEATURES`. It is imported only if its mode is not disabled.
`set_up` does no I/O: it asks for mirrors, and registers loops and webhooks.

    def set_up(frame: Frame) -> None:
        pods = frame.mirrors.pods()

        async def label_pods() -> None:
            while True:
                await synced(pods)
                for pod in list(pods.items.values()):
                    await breathe()
                    if "seen" not in pod.labels:
                        change = Change("label", Ref.pod(pod), "It is new", event="Labelled")
                        await frame.actuator.patch(change, {"metadata": {"labels": {"seen": "yes"}}})
                await asyncio.sleep(60)

        def label_new_pod(admission: Admission) -> Json | None:
            admission.object["metadata"].setdefault("labels", {})["seen"] = "yes"
            return admission.object

        frame.while_leading(label_pods)
        frame.on_admission("Pod", label_new_pod)

Loops and webhooks share one event loop, so they need no locks, and a loop must not hold it for over a millisecond:
call `breathe` for each item, and give long numpy or file work to a `Worker`. Both are in `collector.loops`.
"""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import httpx2
from prometheus_client import CollectorRegistry

from collector.actuator.cluster import ClusterActuator
from collector.config import ControllerSettings
from collector.controller.mirrors import Mirrors
from collector.kube.mirror import Mirror
from collector.kube.ref import Ref
from collector.loops.problems import Problems
from collector.policy.pods import Json

# By the name of its section in the settings.
FEATURES = {
    "sharing": "collector.controller.sharing",
    "rightsizing": "collector.controller.rightsizing",
    "amplification": "collector.controller.amplification",
}


def webhook_configuration(settings: ControllerSettings, feature: str) -> Ref:
    name = f"{feature}.{settings.name}.{settings.namespace}"
    return Ref("admissionregistration.k8s.io/v1", "MutatingWebhookConfiguration", "", name)


class Admission(NamedTuple):
    """A request of the API server. A later step may still refuse it, and the same request may come twice."""

    operation: str  # CREATE or UPDATE.
    namespace: str  # A new pod's metadata may lack it, and its name.
    object: dict[str, Any]  # The handler's own copy, to change and return.
    old: Json | None  # What is stored, for an UPDATE.
    is_dry_run: bool  # By the request or the mode. The handler must then remember nothing of it.


Handler = Callable[[Admission], Json | None]
Loop = Callable[[], Awaitable[None]]


class Webhook(NamedTuple):
    handler: Handler
    needs: Sequence[Mirror[Any]]
    accepts_stale: bool


@dataclass
class Frame:
    name: str
    settings: ControllerSettings  # The feature's own are in the section of its name.
    mirrors: Mirrors
    client: httpx2.AsyncClient  # For reads. Every write goes through the actuator.
    actuator: ClusterActuator
    registry: CollectorRegistry
    problems: Problems
    leader_loops: list[Loop] = field(default_factory=list)
    webhooks: dict[str, Webhook] = field(default_factory=dict)

    def while_leading(self, loop: Loop) -> None:
        """Called whenever this replica becomes the leader, and cancelled when that ends. A fault starts it again."""
        self.leader_loops.append(loop)

    def on_admission(
        self, kind: str, handler: Handler, needs: Sequence[Mirror[Any]] = (), *, accepts_stale: bool = False
    ) -> None:
        """The handler runs on every replica, and returns the changed object or None. It cannot deny.

        The object passes unchanged if the handler raises, if a mirror that it needs is out of sync, and in a dry run.
        With `accepts_stale`, it is enough that the mirror was listed once.
        The chart registers it, as `webhook_configuration`.
        """
        self.webhooks[kind] = Webhook(handler, needs, accepts_stale)
