"""Puts the agent's switches together: one view, an actuator for each mode in use, and the managers between them."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from prometheus_client import CollectorRegistry

from collector.actuator.actuator import Actuator
from collector.actuator.api import ApiWriter
from collector.actuator.kube_events import KubeEvents
from collector.config import Settings
from collector.errors import UserError
from collector.history.archive import Archive
from collector.history.roster import Roster
from collector.kube.cluster import Cluster
from collector.managers.cpu_publisher import CpuPublisher
from collector.managers.node_manager import NodeManager
from collector.managers.pod_manager import PodManager
from collector.managers.view import View
from collector.runtime.cri import Cri
from collector.sampling.session import Session
from collector.series.events import EventLog


class Switches:
    def __init__(
        self,
        settings: Settings,
        session: Session,
        cluster: Cluster,
        roster: Roster,
        archive: Archive,
        events: EventLog,
        registry: CollectorRegistry,
        cri: Cri | None,
    ) -> None:
        if not cluster.has_api:
            name = next(iter(settings.switches)).capitalize()
            raise UserError(f"{name} needs the Kubernetes API. Run the agent in a pod, or pass --kubeconfig.")
        view = View(session, cluster, roster, settings.colocation.for_lending)
        active = Actuator(events, registry, is_dry_run=False)
        actuators = {"active": active, "dry-run": active.for_dry_run()}
        self._loops: list[Callable[[], Coroutine[Any, Any, None]]] = [
            PodManager(settings, view, actuators[mode], registry, cri).run
            for mode in sorted(set(settings.switches.values()))
        ]
        self.node_manager = None
        if mode := settings.switches.get("colocation"):
            self.node_manager = NodeManager(settings, view, actuators[mode], archive, cri)
            registry.register(self.node_manager.report)
            self._loops += self.node_manager.loops
        if mode := settings.switches.get("amplification"):
            api = ApiWriter(cluster.client, settings.node_name)
            self._loops.append(CpuPublisher(settings, view, actuators[mode], api).run)
            if mode == "active" and not active.on_notice:
                kube_events = KubeEvents(api, settings.node_name)
                active.on_notice.append(kube_events.announce)
                self._loops.append(kube_events.run)

    async def run(self) -> None:
        """Start it once every cgroup has its first sample."""
        async with asyncio.TaskGroup() as tasks:
            for loop in self._loops:
                tasks.create_task(loop())
