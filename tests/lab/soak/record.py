"""What a run saw, as plain data. Times are seconds on the monotonic clock, which the agent shares."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from collector.client import Gap


@dataclass
class Life:
    """Of one agent, from when it was found ready until it was told to end."""

    ready: float
    ended: float = math.inf
    saves_open_minute: bool = False
    scraped: float = 0  # When `kills` was last brought up to date.
    kills: dict[str, float] = field(default_factory=dict)  # As it counts them, by pod.
    unnamed_kills: float = 0  # Those that it gives to a cgroup outside any pod.


class Fault(NamedTuple):
    name: str
    start: float
    end: float


class Delivery(NamedTuple):
    instance: str
    sequence: int
    at: float
    gap: Gap | None


class Sum(NamedTuple):
    """The CPU seconds of all containers so far, as of one frame."""

    instance: str
    at: float
    seconds: float


class Kill(NamedTuple):
    at: float
    pod: str
    container_id: str


class Online(NamedTuple):
    """The kernel's view of an online container. None where its cgroup has gone."""

    pod: str
    quota: int | None
    throttled_periods: int | None


class Books(NamedTuple):
    """Of one resource at one moment, in its lent unit."""

    resource: str
    real: int  # The node's allocatable before amplification.
    online: int  # What online pods hold for certain.
    offered: int
    placed: int


class Footprint(NamedTuple):
    descriptors: int
    watches: int
    threads: int
    resident_bytes: int


@dataclass
class Record:
    cpus: int = 0
    epoch: float = 0  # The true wall clock less the monotonic.
    end: float = 0
    lives: list[Life] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    acted: dict[str, int] = field(default_factory=dict)  # How often each switch was seen at work.
    tracebacks: list[str] = field(default_factory=list)
    log_lines: int = 0

    # From the agent.
    counters: dict[tuple, list[float]] = field(default_factory=lambda: defaultdict(list))
    cpu_reads: dict[str, list[tuple[float, float]]] = field(default_factory=lambda: defaultdict(list))
    peaks: list[float] = field(default_factory=list)
    sums: list[Sum] = field(default_factory=list)
    deliveries: dict[tuple[str, int], list[Delivery]] = field(default_factory=dict)  # By subscriber and its stride.
    covered: dict[int, float] = field(default_factory=dict)  # The node's seconds in the history, by minute.
    kept_kills: dict[str, float] = field(default_factory=dict)  # In the history, by pod.
    kept_node_kills: float = 0  # The whole machine's.

    # From the kernel and the API.
    kernel_cpu: list[tuple[float, float]] = field(default_factory=list)
    kills: list[Kill] = field(default_factory=list)
    traceless: set[Kill] = field(default_factory=set)  # Nothing was left of them when a frozen agent woke.
    forgotten: set[Kill] = field(default_factory=set)  # Their container left the runtime a moment later.
    machine_kills: int = 0
    own_quotas: dict[str, int] = field(default_factory=dict)  # What each online pod's spec comes to; -1 for none.
    online: list[Online] = field(default_factory=list)
    books: list[Books] = field(default_factory=list)
    borrowed_quotas: list[tuple[int, int]] = field(default_factory=list)  # Each with what was lent.
    cgroups_wanted: int = 0
    cgroups_seen: int = 0
    before: Footprint | None = None
    after: Footprint | None = None
