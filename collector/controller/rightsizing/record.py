"""All that the controller remembers of one autoscaler, and its form in a checkpoint."""

import zlib
from dataclasses import dataclass, field
from typing import Any

import msgspec

from collector.policy.resources import Resource
from collector.policy.rightsizing import checkpoint
from collector.policy.rightsizing.summary import DAY, UsageSummary

BACK_FILL_SECONDS = 15 * DAY
_MAX_UNZIPPED = 32 << 20

Times = dict[str, dict[Resource, float]]  # By container.


class Source(msgspec.Struct, array_like=True, gc=False):
    """A node on which the workload ran."""

    read_until: int  # Its minutes before this are in the summaries, and no later one is.
    left_at: float | None = None  # When it was first seen to have none of the pods.
    recorded_until: int = 0  # The end of the last minute that it had of them, or in which none of them ran.


class Refusal(msgspec.Struct, array_like=True, frozen=True):
    container: str
    resource: Resource
    request: int
    is_urgent: bool
    until: float


class PodNotes(msgspec.Struct, array_like=True, gc=False):
    changed_at: Times = {}
    kills: dict[str, float] = {}  # By container, the last OOM kill that was counted.
    asked: tuple[Refusal, ...] = ()  # The last resize, as it is to be remembered if it proves infeasible.
    refusals: tuple[Refusal, ...] = ()
    cpu_limits: dict[str, int | None] = {}  # By container, before that resize.
    unproven: dict[str, tuple[int, str | None]] = {}  # By container, a raised memory limit and the run that got it.


class Eviction(msgspec.Struct, frozen=True):
    at: float
    victim: str
    peers: frozenset[str]  # The UIDs of all the workload's pods then.
    status: dict[str, Any]  # The autoscaler's then, by which the replacement should have been sized.


class State(msgspec.Struct):
    target: tuple[str, str]  # Its kind and name.
    started_at: float
    matched_until: int  # No node that is not among the sources has had one of the pods before this minute.
    is_filled: bool = False  # The nodes' earlier history has been read.
    sources: dict[str, Source] = {}
    pods: dict[str, PodNotes] = {}  # By UID.
    changed_at: Times = {}  # In any pod. A new pod starts with these.
    eviction: Eviction | None = None  # The last.


class _Stored(msgspec.Struct):
    state: State
    usage: dict[str, bytes]


@dataclass(slots=True, eq=False)
class Record:
    state: State
    usage: dict[str, UsageSummary] = field(default_factory=dict)  # By container.
    version: int = 0  # Rises when usage is added.

    @classmethod
    def new(cls, target: tuple[str, str], now: float, horizon: int) -> "Record":
        return cls(State(target, now, horizon - BACK_FILL_SECONDS))

    def note_change(self, pod_uid: str, container: str, resource: Resource, now: float) -> None:
        notes = self.state.pods.setdefault(pod_uid, PodNotes())
        # Copied, since pods share the times that they start with.
        notes.changed_at = _with(notes.changed_at, container, resource, now)
        self.state.changed_at = _with(self.state.changed_at, container, resource, now)

    def to_bytes(self) -> bytes:
        usage = {name: checkpoint.to_bytes(summary) for name, summary in self.usage.items()}
        return zlib.compress(msgspec.msgpack.encode(_Stored(self.state, usage)), 1)

    @classmethod
    def from_bytes(cls, data: bytes) -> "Record":
        try:
            stored = msgspec.msgpack.decode(zlib.decompressobj().decompress(data, _MAX_UNZIPPED), type=_Stored)
        except (zlib.error, msgspec.DecodeError) as error:
            raise checkpoint.BadCheckpoint("The checkpoint is damaged.") from error
        return cls(stored.state, {name: checkpoint.from_bytes(each) for name, each in stored.usage.items()})


def _with(times: Times, container: str, resource: Resource, now: float) -> Times:
    return times | {container: times.get(container, {}) | {resource: now}}
