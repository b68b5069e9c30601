"""What lending and eviction show of themselves, in the status call and as metrics. It is worked out when asked for."""

from collections.abc import Iterator
from typing import get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from collector.client import cgpulse_pb2 as pb
from collector.config import Colocation
from collector.managers.advertisement import Advertisement
from collector.managers.evictor import Evictor
from collector.managers.lender import Lender
from collector.managers.view import View
from collector.policy.eviction_api import Result
from collector.policy.ledger import Ledger
from collector.policy.resources import PER_BASE_UNIT, RESOURCES, Resource

_UNITS = {"cpu": "cores", "memory": "bytes"}
_UNWATCHED = "Nothing is written until Kubernetes says what is placed on this node"


class Report(Collector):
    def __init__(
        self, view: View, advertisement: Advertisement, lender: Lender, evictor: Evictor, settings: Colocation
    ) -> None:
        self._view = view
        self._advertisement = advertisement
        self._lender = lender
        self._evictor = evictor
        self._settings = settings

    def status(self) -> pb.Colocation:
        return pb.Colocation(
            mode=self._settings.mode,
            cpu=self._lending("cpu"),
            memory=self._lending("memory"),
            eviction=self._evictor.reason,
        )

    def collect(self) -> Iterator[Metric]:
        info = GaugeMetricFamily("cgpulse_colocation_info", "Always 1.", labels=["mode", "profile"])
        info.add_metric([self._settings.mode, self._settings.profile], 1)
        yield info
        for resource in RESOURCES:
            name = f"cgpulse_lending_{resource}_{_UNITS[resource]}"
            family = GaugeMetricFamily(name, "The figures that lending goes by, and its result.", labels=["figure"])
            for figure, value in self._figures(resource).items():
                family.add_metric([figure], value)
            yield family
        evictions = CounterMetricFamily("cgpulse_evictions", "Calls of the Eviction API.", labels=["result"])
        for result in get_args(Result):
            evictions.add_metric([result], self._evictor.replies[result])
        yield evictions

    def _lending(self, resource: Resource) -> pb.Lending:
        plan = self._lender.last.plan
        return pb.Lending(
            resource_name=self._advertisement.profile.name(resource),
            figures=self._figures(resource),
            reason=(plan.cpu if resource == "cpu" else plan.memory).reason if plan else _UNWATCHED,
        )

    def _figures(self, resource: Resource) -> dict[str, float]:
        """In cores or bytes, without those that are unknown."""
        view, last, node = self._view, self._lender.last, self._advertisement.node
        knows_pods = view.cluster.pods.heard_at is not None
        figures = {
            "ceiling": view.ceiling.amounts[resource],
            "used": last.live.fresh(resource, view.now(), view.settings.state_expiration) if last.live else None,
            "forecast": last.forecast[resource],
            "lent": node.lent_allocatable[resource] if node else None,
            "placed": Ledger.of(view.pods).total[resource] if knows_pods else None,
            "leaving": self._evictor.leaving()[resource] if knows_pods else None,
            "borrowed": sum(view.borrowed(resource, view.settings.usage_window).values()) if knows_pods else None,
        }
        return {name: value / PER_BASE_UNIT[resource] for name, value in figures.items() if value is not None}
