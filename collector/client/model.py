"""What the client takes and gives. Durations are seconds and times are Unix seconds, as floats.

Fields have the names and meanings of those in cgpulse.proto.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Nanos = NDArray[np.int64]
Kind = Literal["node", "cgroup", "qos", "pod", "sandbox", "container", "disk", "interface", "filesystem"]
Names = str | Sequence[str]


@dataclass(frozen=True, kw_only=True)
class Selector:
    """A target must match every field that is set, and any one entry of a list. One name may stand for a list."""

    ids: Sequence[int] = ()
    kinds: Kind | Sequence[Kind] = ()
    paths: Names = ()
    subtrees: Names = ()
    namespaces: Names = ()
    pods: Names = ()
    containers: Names = ()
    label_selector: str = ""


@dataclass(frozen=True, slots=True)
class Target:
    """A cgroup, or one of its disks, interfaces or filesystems. Its id holds only until the agent restarts."""

    id: int
    parent_id: int
    kind: Kind
    path: str
    device: str
    start_time: float | None
    namespace: str
    pod: str
    pod_uid: str
    container: str
    container_id: str
    image: str
    qos_class: str
    pod_labels: Mapping[str, str] = field(hash=False)
    host_network: bool


@dataclass(frozen=True)
class Metric:
    name: str
    type: Literal["counter", "gauge"]
    group: str
    interval: float
    help: str
    available: bool


@dataclass(frozen=True)
class Cursor:
    instance: str
    sequence: int


@dataclass(frozen=True)
class Lending:
    resource_name: str
    figures: Mapping[str, float]
    reason: str


@dataclass(frozen=True)
class Colocation:
    mode: str
    cpu: Lending
    memory: Lending
    eviction: str


@dataclass(frozen=True)
class Status:
    version: str
    node_name: str
    source: str
    cursor: Cursor
    time: float
    start_time: float
    interval: float
    detail_interval: float
    retention: float
    cpu_count: int
    cgroups: int
    subscribers: int
    late_sweeps: int
    cpu_seconds: float
    resident_bytes: int
    problems: tuple[str, ...]
    colocation: Colocation | None
    is_one_pod: bool = False  # For a sidecar: the target of the kind "node" is its pod.


@dataclass(frozen=True)
class Gap:
    """What could not be delivered before a frame."""

    reason: Literal["expired", "restarted", "targets_freed", "stalled"]
    first_sequence: int
    last_sequence: int
    target_ids: tuple[int, ...]

    def __str__(self) -> str:
        if self.reason == "restarted":
            return "The agent restarted, so some samples are missing and target ids start afresh."
        if self.reason == "stalled":
            return "The agent took no samples for a while: it was stopped or starved."
        if self.reason == "targets_freed":
            return f"The last samples of {len(self.target_ids)} ended targets are no longer held."
        return f"Sweeps {self.first_sequence} to {self.last_sequence} are missing: the agent no longer holds them."


def per_second(increase: Floats, elapsed: Nanos) -> Floats:
    """NaN where no time passed or the counter fell."""
    rates = np.full(len(increase), np.nan)
    np.divide(increase * 1e9, elapsed, out=rates, where=(elapsed > 0) & (increase >= 0))
    return rates


@dataclass(frozen=True, eq=False)
class Series:
    """The samples of one metric of one target, oldest first."""

    times: Floats
    read_nanos: Nanos
    values: Floats

    def rates(self) -> Floats:
        """A counter's increase per second up to each sample. The first is NaN."""
        increase = np.diff(self.values, prepend=np.nan)
        return per_second(increase, np.diff(self.read_nanos, prepend=0))


@dataclass(frozen=True, eq=False)
class Samples:
    target: Target
    series: Mapping[str, Series]


@dataclass(frozen=True, eq=False)
class History:
    """The minutes of one container through all its restarts, or of the node. Each column lines up with `times`."""

    kind: Literal["node", "online", "container"]
    node_name: str
    namespace: str
    pod: str
    pod_uid: str
    container: str
    workload_kind: str
    workload: str
    pod_labels: Mapping[str, str]
    times: NDArray[np.int64]  # The start of each minute.
    columns: Mapping[str, Floats]
    progress: float


@dataclass(frozen=True)
class Summary:
    """Of a gauge's values, or of a counter's rate per second."""

    target: Target
    metric: str
    mean: float
    max: float
    quantiles: Mapping[float, float]
    covered_seconds: float


@dataclass(frozen=True)
class Event:
    id: int
    kind: str
    time: float
    node_name: str
    subject: Target
    reason: str
    figures: Mapping[str, float] = field(hash=False)
    repeats: int
    has_recording: bool


@dataclass(frozen=True, eq=False)
class Track(Samples):
    role: Literal["subject", "pod", "node", "neighbour"]


@dataclass(frozen=True, eq=False)
class Recording:
    time: float
    interval: float
    cpu_count: int
    tracks: tuple[Track, ...]
