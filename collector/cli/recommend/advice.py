"""The result, which every output shows. Amounts are millicores and bytes, and None is unknown."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from collector.cli.recommend.tracks import Subject
from collector.cli.usage_csv import Array
from collector.policy.pods import Pod, Role
from collector.policy.resources import RESOURCES, Resource

HOURS_IN_A_MONTH = 730

Confidence = Literal["none", "low", "medium", "high"]


class Prices(NamedTuple):
    """Of a core and of a GiB, for an hour."""

    cpu: float
    memory: float

    def monthly(self, cpu: float | None, memory: float | None) -> float | None:
        if cpu is None and memory is None:
            return None
        return HOURS_IN_A_MONTH * ((cpu or 0) / 1000 * self.cpu + (memory or 0) / 2**30 * self.memory)


_USUAL_PRICES = Prices(1, 1 / 8)  # Only for ordering: clouds charge about as much for a core as for 8 GiB.


@dataclass(frozen=True, slots=True)
class Sizing:
    """One resource of one container."""

    current: int | None
    is_unset: bool  # The cluster says that there is no request, as opposed to nobody knowing.
    limit: int | None
    recommended: int | None
    new_limit: int | None  # What the limit must become with it, unless it stays.
    estimate: int | None  # Before the floor.
    note: str | None  # What other than the floor keeps the request from the estimate.
    estimator: str | None
    reason: str | None
    peak: float | None
    daily_peaks: Array  # Oldest first, up to the end of the history.
    held: str | None  # Why the request should stay as it is.

    @property
    def is_floored(self) -> bool:
        return self.recommended != self.estimate and not self.note

    @property
    def change(self) -> int | None:
        if self.recommended is None or self.held or (self.current is None and not self.is_unset):
            return None
        return self.recommended - (self.current or 0)


class Throttling(NamedTuple):
    share: float | None  # Of the quota periods in which it ran.
    limit_to_end_it: int


@dataclass(frozen=True, slots=True)
class Advice:
    subject: Subject
    sizings: Mapping[Resource, Sizing]
    replicas: float | None  # For jobs, how many run on average.
    pods_seen: int | None
    lack: str | None  # Why a resource may have no answer.
    history_seconds: float
    confidence: Confidence
    oom_kills: int | None
    throttling: Throttling | None
    role: Role | None
    template: Pod | None
    is_guessed: bool
    is_gone: bool

    @property
    def has_answer(self) -> bool:
        return any(sizing.recommended is not None for sizing in self.sizings.values())

    @property
    def lacks_present_figures(self) -> bool:
        has_requests = any(sizing.current is not None or sizing.is_unset for sizing in self.sizings.values())
        return self.has_answer and not (has_requests and self.replicas is not None)

    def saving(self, resource: Resource) -> float | None:
        """Over all replicas. An increase is a negative saving."""
        change = self.sizings[resource].change
        return None if change is None or self.replicas is None else -change * self.replicas

    def money(self, prices: Prices) -> float | None:
        return prices.monthly(self.saving("cpu"), self.saving("memory"))


class Sum(NamedTuple):
    current: float
    freed: float
    added: float

    @property
    def saving(self) -> float:
        return self.freed - self.added

    @property
    def recommended(self) -> float:
        return self.current - self.saving


@dataclass(frozen=True, slots=True)
class Total:
    """Of the containers whose saving is known, so that what is requested and what is recommended compare."""

    containers: int
    counted: int
    sums: Mapping[Resource, Sum | None]

    @classmethod
    def of(cls, advice: Sequence[Advice]) -> "Total":
        def add_up(resource: Resource) -> Sum | None:
            sums = [
                Sum((each.sizings[resource].current or 0) * (each.replicas or 0), max(saving, 0), max(-saving, 0))
                for each in advice
                if (saving := each.saving(resource)) is not None
            ]
            return Sum(*map(sum, zip(*sums, strict=True))) if sums else None

        counted = sum(each.money(_USUAL_PRICES) is not None for each in advice)
        return cls(len(advice), counted, {resource: add_up(resource) for resource in RESOURCES})

    def money(self, prices: Prices) -> float | None:
        cpu, memory = (None if each is None else each.saving for each in self.sums.values())
        return prices.monthly(cpu, memory)


def by_namespace(advice: Iterable[Advice], prices: Prices | None) -> dict[str, list[Advice]]:
    """The largest saving first, both among namespaces and within each. Bare series keep their order."""

    def worth(each: Advice) -> float:
        return each.money(prices or _USUAL_PRICES) or 0

    groups = defaultdict(list)
    for each in sorted(
        advice, key=lambda each: () if each.subject.is_bare else (not each.has_answer, -worth(each), each.subject)
    ):
        groups[each.subject.namespace].append(each)
    return dict(sorted(groups.items(), key=lambda group: (-sum(map(worth, group[1])), group[0])))
