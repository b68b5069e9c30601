"""Puts lending and eviction together."""

from collections.abc import Callable, Coroutine
from typing import Any

from collector.actuator.actuator import Actuator
from collector.actuator.api import ApiWriter
from collector.actuator.kube_events import KubeEvents
from collector.actuator.markers import Marker
from collector.config import Settings
from collector.history.archive import Archive
from collector.managers.advertisement import Advertisement
from collector.managers.evictor import Evictor
from collector.managers.forecaster import Forecaster
from collector.managers.hurrier import Hurrier
from collector.managers.lender import Lender
from collector.managers.memory import Memory
from collector.managers.predictions import Predictions
from collector.managers.report import Report
from collector.managers.view import View
from collector.runtime.cri import Cri


class NodeManager:
    def __init__(self, settings: Settings, view: View, actuator: Actuator, archive: Archive, cri: Cri | None) -> None:
        own, node_name = settings.colocation, settings.node_name
        api = ApiWriter(view.cluster.client, node_name)
        kube_events = KubeEvents(api, node_name)
        actuator.on_notice.append(kube_events.announce)
        advertisement = Advertisement(view.cluster, actuator, api, Marker(settings.state_dir, own.profile))
        memory, forecaster = Memory(view, settings.proc_root), Forecaster(view, archive)
        predictions = Predictions(view, actuator, api, forecaster, own, node_name)
        lender = Lender(view, actuator, advertisement, memory, forecaster, predictions, cri, own)
        hurrier = Hurrier(view, actuator, cri, own.for_eviction)
        evictor = Evictor(view, actuator, api, advertisement, lender, memory, hurrier, own.for_eviction)
        self.report = Report(view, advertisement, lender, evictor, own)
        self.loops: list[Callable[[], Coroutine[Any, Any, None]]] = [kube_events.run, lender.run, evictor.run]
        self.loops += predictions.loops()
