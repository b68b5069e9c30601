"""What every source gives: stretches of one container's usage, each named after the request that it bears on."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from collector.cli.usage_csv import Array
from collector.policy.pods import Role
from collector.policy.resources import UNSTATED, Stated

# Columns have the names that they have in the agents' history.
CPU, MEMORY, KILLS = "cpu_mean_cores", "memory_peak_bytes", "oom_kills"
MEMORY_REQUEST = "memory_request_bytes"
REQUESTS = ("cpu_request_cores", MEMORY_REQUEST)
LIMITS = ("cpu_limit_cores", "memory_limit_bytes")
EVIDENCE = (
    "cpu_peak_cores",
    "cpu_periods",
    "cpu_throttled_periods",
    "cpu_throttled_seconds",
    KILLS,
    *REQUESTS,
    *LIMITS,
)

_SETTLING = 5  # Seconds after its end, by which a row is there.


class Subject(NamedTuple):
    """A container of a workload, or a bare series, which has only a name."""

    namespace: str
    kind: str
    name: str
    container: str

    @classmethod
    def bare(cls, name: str) -> "Subject":
        return cls("", "", name, "")

    @property
    def is_bare(self) -> bool:
        return not self.kind

    @property
    def is_job(self) -> bool:
        return self.kind in ("CronJob", "Job")

    @property
    def series(self) -> str:
        """As `cgpulse history --by workload` names it."""
        return self.name if self.is_bare else "/".join(self)


@dataclass(frozen=True, slots=True)
class Spec:
    """A container's resources, as far as they are set and known."""

    requests: Stated = UNSTATED
    limits: Stated = UNSTATED
    role: Role | None = None

    @classmethod
    def from_last_row(cls, columns: Mapping[str, Array]) -> "Spec":
        def last(names: tuple[str, str]) -> Stated:
            return stated(*(float(columns[name][-1]) if name in columns else math.nan for name in names))

        return cls(last(REQUESTS), last(LIMITS))


UNKNOWN = Spec()


def stated(cores: float, size: float) -> Stated:
    return Stated(*(round(amount) if math.isfinite(amount) else None for amount in (cores * 1000, size)))


@dataclass(frozen=True, slots=True)
class Track:
    subject: Subject
    pod: str | None  # None where the source does not tell pods apart.
    times: Array  # When each row starts, in ascending order.
    step: float  # The seconds that a row covers.
    columns: Mapping[str, Array]  # CPU, MEMORY and any of EVIDENCE. NaN is no figure.
    spec: Spec
    is_guessed: bool  # The workload is known only from the pod's name.


class Scope(NamedTuple):
    """What the user asked about. An empty list is everything."""

    namespaces: tuple[str, ...] = ()
    workloads: tuple[str, ...] = ()
    containers: tuple[str, ...] = ()

    def holds(self, subject: Subject) -> bool:
        names = subject.namespace, subject.name, subject.container
        return all(name in wanted for name, wanted in zip(names, self, strict=True) if wanted)


class Window(NamedTuple):
    """Rows that start in it count, its end left out."""

    start: float
    end: float

    @classmethod
    def of(cls, last: float, end: float | None, step: float, now: float) -> "Window":
        """Has `last` seconds of whole steps, so that asking for the 24 hours that an estimate needs gives them."""
        end = min(end or now, now)
        return cls(min(end, now - _SETTLING) // step * step - last, end)


Sink = Callable[[Track], None]
