"""The agent's own health and cost, for Prometheus and for the status call."""

import contextlib
import time
from collections.abc import Iterator
from importlib.metadata import version
from typing import Any

import psutil
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from collector.sampling.native import BUCKET_BOUNDS, Histogram
from collector.sampling.session import Session
from collector.series.selector import Scope

_STUCK_AFTER_NS = 60 * 10**9
_BOUNDS = [*map(str, BUCKET_BOUNDS), "+Inf"]


def _histograms(name: str, help: str, by_lane: dict[str, Histogram]) -> Metric:
    family = HistogramMetricFamily(name, help, labels=["lane"])
    for lane, histogram in by_lane.items():
        family.add_metric([lane], list(zip(_BOUNDS, histogram.counts, strict=True)), histogram.sum)
    return family


def _counters(name: str, help: str, labels: list[str], values: dict[Any, int]) -> Metric:
    family = CounterMetricFamily(name, help, labels=labels)
    for label_values, value in values.items():
        family.add_metric(label_values, value)
    return family


class Health(Collector):
    """Other parts register their own metrics in `registry`."""

    def __init__(self, session: Session) -> None:
        self.version = version("cgpulse")
        self.is_ready = False
        self.subscribers = 0
        self.registry = CollectorRegistry()
        self.registry.register(self)
        self._session = session
        self._process = psutil.Process()
        self._resident_bytes = int(self._process.memory_info().rss)

    def is_stuck(self) -> bool:
        sampler = self._session.sampler
        newest = sampler.sequence()
        return bool(newest and sampler.now() - sampler.sweep_ends(range(newest, newest + 1))[0] > _STUCK_AFTER_NS)

    def resident_bytes(self) -> int:
        with contextlib.suppress(OSError):  # With no descriptor to spare, the status is needed all the more.
            self._resident_bytes = int(self._process.memory_info().rss)
        return self._resident_bytes

    def render(self, scope: Scope) -> Iterator[bytes]:
        if scope is None:
            yield generate_latest(self.registry)

    def collect(self) -> Iterator[Metric]:
        session, stats = self._session, self._session.sampler.stats()
        lanes = stats.lanes.items()
        info = GaugeMetricFamily("cgpulse_agent_info", "Always 1.", labels=["version", "source"])
        info.add_metric([self.version, session.source], 1)
        yield info
        yield _histograms(
            "cgpulse_sweep_duration_seconds",
            "How long a sweep took.",
            {name: lane.duration for name, lane in lanes if name in ("fast", "detail")},
        )
        yield _histograms(
            "cgpulse_sweep_lateness_seconds",
            "How long after its due time a sweep began.",
            {"fast": stats.lanes["fast"].lateness},
        )
        yield _counters(
            "cgpulse_late_sweeps",
            "Sweeps left out because an earlier one was late or long.",
            ["lane"],
            {(name,): lane.late_sweeps for name, lane in lanes},
        )
        yield _counters("cgpulse_reads", "Files read.", ["lane"], {(name,): lane.reads for name, lane in lanes})
        yield _counters("cgpulse_read_errors", "Failed reads.", ["file", "reason"], stats.failures)
        yield CounterMetricFamily("cgpulse_agent_cpu_seconds", "CPU time of the agent.", time.process_time())
        gauges = {
            "agent_resident_bytes": ("Resident memory of the agent.", self.resident_bytes()),
            "cgroups": ("Cgroups being sampled.", len(session.targets.cgroups)),
            "held_descriptors": ("Files that the sampler keeps open.", stats.descriptors),
            "watches": ("Its inotify watches.", session.discovery.watch_count if session.discovery else 0),
            "slow_reads": ("Reads that were slow, and are made less often for that.", stats.slow_tables),
            "subscribers": ("Open gRPC subscriptions.", self.subscribers),
            "problems": ("Things that are degraded; `cgpulse status` names them.", len(session.problems.messages())),
        }
        for name, (help, value) in gauges.items():
            yield GaugeMetricFamily(f"cgpulse_{name}", help, value)
