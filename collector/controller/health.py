"""A replica's readiness, and its own metrics."""

import time
from collections.abc import Iterator
from importlib.metadata import version

import psutil
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from collector.controller.assembly import Assembly
from collector.controller.election import Election
from collector.controller.mirrors import has_answer
from collector.controller.registrar import Registrar
from collector.errors import Forbidden
from collector.series.selector import Scope


class Health(Collector):
    def __init__(self, assembly: Assembly, election: Election, registrar: Registrar) -> None:
        self.is_ready = False  # It then stays so: through an outage of the API, a webhook still has an answer.
        self._assembly = assembly
        self._election = election
        self._registrar = registrar
        self._version = version("cgpulse")
        assembly.registry.register(self)

    def check_readiness(self) -> bool:
        """A mirror that cannot be had does not count, or one feature's trouble would stop the others' webhooks."""
        webhooks = [each for frame in self._assembly.frames.values() for each in frame.webhooks.values()]
        is_listed = all(has_answer(mirror) for each in webhooks for mirror in each.needs)
        self.is_ready = self.is_ready or (is_listed and bool(self._registrar.known))
        return self.is_ready

    def is_stuck(self) -> bool:
        """There is one event loop, so whatever is stuck fails to answer at all."""
        return False

    def namespaces(self) -> list[str]:
        """Those with series of their own."""
        return []

    def render(self, scope: Scope) -> Iterator[bytes]:
        if scope is not None:
            raise Forbidden("The controller's metrics are of the whole cluster. They need 'get' on nodes/metrics.")
        return iter([generate_latest(self._assembly.registry)])

    def collect(self) -> Iterator[Metric]:
        info = GaugeMetricFamily(
            "cgpulse_controller_info", "1 for each feature that is on.", labels=["version", "feature", "mode"]
        )
        for name, frame in self._assembly.frames.items():
            info.add_metric([self._version, name, getattr(frame.settings, name).mode], 1)
        yield info
        yield CounterMetricFamily("cgpulse_controller_cpu_seconds", "CPU time of this replica.", time.process_time())
        gauges: dict[str, tuple[str, float]] = {
            "leader": ("1 while this replica leads.", bool(self._election.time_to_write())),
            "problems": ("Things that are degraded; the log names them.", len(self._assembly.problems.messages())),
            "resident_bytes": ("Resident memory of this replica.", psutil.Process().memory_info().rss),
        }
        if known := self._registrar.known:
            gauges["certificate_expiry_timestamp_seconds"] = ("When the newest certificate ends.", known[-1].expires_at)
        for name, (help, value) in gauges.items():
            yield GaugeMetricFamily(f"cgpulse_controller_{name}", help, value)
