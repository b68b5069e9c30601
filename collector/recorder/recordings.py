"""Copies the minute before an event out of the rings."""

import os

import numpy as np

from collector.client import cgpulse_pb2 as pb
from collector.sampling.layout import SECOND
from collector.sampling.metrics import BY_NAME, Cadence, Metric, choose
from collector.sampling.targets import Kind, Target
from collector.series import protos, windows
from collector.series.subjects import Subjects, enclosing

BEFORE_NS = 60 * SECOND
AFTER_NS = 2 * SECOND
MAX_SAMPLES = 2000  # Of one series. Only an interval below about 30 ms is thinned.

_OF_NEIGHBOURS = choose(["cpu_usage_seconds", "memory_usage_bytes"])
_IN_FULL = choose(
    [
        *(metric.name for metric in _OF_NEIGHBOURS),
        *("cpu_periods", "cpu_throttled_periods", "cpu_throttled_seconds"),
        *("cpu_quota_microseconds", "cpu_period_microseconds"),
        *("memory_working_set_bytes", "memory_rss_bytes", "memory_cache_bytes", "memory_limit_bytes"),
        *("memory_limit_hits", "node_memory_available_bytes", "oom_kills"),
        *(f"pressure_{resource}_waiting_seconds" for resource in ("cpu", "memory", "io")),
    ]
)


def record(subjects: Subjects, subject: Target, at_ns: int) -> pb.Recording:
    sampler, from_ns, to_ns = subjects.targets.sampler, at_ns - BEFORE_NS, at_ns + AFTER_NS
    interval_ns = sampler.intervals_ns[Cadence.FAST]
    stride = (to_ns - from_ns) // interval_ns // MAX_SAMPLES + 1
    instants = windows.instants(sampler, from_ns, to_ns, stride)
    if subject.ended_ns and subject.ended_ns <= to_ns:  # Its last sample may be later than the last sweep's end.
        instants = np.union1d(instants, [subject.ended_ns])
    recording = pb.Recording(
        clock=protos.clock(sampler, at_ns), interval=protos.duration(interval_ns * stride), cpu_count=os.cpu_count()
    )

    def add(role: str, target: Target, metrics: tuple[Metric, ...]) -> None:
        track = recording.tracks.add(role=role, target=protos.target(target))
        for metric, read_ns, values in windows.series(sampler, target, metrics, instants):
            track.series.add(metric=metric.name, read_nanos=read_ns.tolist(), values=values.tolist())

    add("ROLE_SUBJECT", subject, _IN_FULL)
    of_root = "ROLE_POD" if sampler.plan.hierarchies.is_one_pod else "ROLE_NODE"
    for role, kind in (("ROLE_POD", Kind.POD), (of_root, Kind.NODE)):
        if (whole := enclosing(subject, kind)) and whole is not subject:
            add(role, whole, _IN_FULL)
    for neighbour in _busiest(subjects, subject, from_ns, at_ns):
        add("ROLE_NEIGHBOUR", neighbour, _OF_NEIGHBOURS)
    return recording


def _busiest(subjects: Subjects, subject: Target, from_ns: int, to_ns: int) -> list[Target]:
    """The three others that used the most CPU, and the two that used the most memory."""
    others = [each for each in subjects.workloads() if each is not subject]
    cpu, memory = (
        windows.summarize(subjects.targets.sampler, windows.select([BY_NAME[name]], others), from_ns, to_ns)
        for name in ("cpu_usage_seconds", "memory_usage_bytes")
    )
    ranked = ((cpu.mean * cpu.covered_seconds, 3), (memory.max, 2))
    rows = (row for used, count in ranked for row in np.argsort(-used)[:count].tolist() if used[row] > 0)
    return [others[row] for row in dict.fromkeys(rows)]
