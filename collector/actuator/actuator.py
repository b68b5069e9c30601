"""The gate through which every decision passes, to be carried out, counted and logged."""

import copy
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Generic, Protocol, TypeVar

from prometheus_client import CollectorRegistry, Counter

from collector.policy.notice import Notice
from collector.policy.pods import Pod
from collector.sampling.targets import Target
from collector.series.events import EventLog


class WriteFailed(Exception):
    """Its text ends the event's reason, so it names the cause and no other namespace's pod."""


class Vanished(Exception):
    """There is nothing left to write to, which is no failure."""


class Outcome(StrEnum):
    DONE = "done"
    DRY_RUN = "dry_run"
    FAILED = "failed"
    VANISHED = "vanished"


@dataclass(frozen=True, slots=True)
class Decision:
    kind: str  # Of its event, and a label of its metric.
    subject: Target
    reason: str
    figures: Mapping[str, float] = field(default_factory=dict)  # In base units, which the names give.
    is_routine: bool = False  # It follows from a decision that has an event, so it gets its own only if it fails.


class _Reasoned(Protocol):
    @property
    def kind(self) -> str: ...
    @property
    def reason(self) -> str: ...
    @property
    def is_routine(self) -> bool: ...


D = TypeVar("D", bound=_Reasoned)


def count_decisions(registry: CollectorRegistry) -> Counter:
    return Counter("cgpulse_decisions", "Decisions of the resource managers.", ["kind", "outcome"], registry=registry)


class Gate(Generic[D]):
    """What the agent's actuator and the controller's share."""

    def __init__(self, decisions: Counter, tell: Callable[[D, Outcome, str], object], *, is_dry_run: bool) -> None:
        self.is_dry_run = is_dry_run
        self._decisions = decisions
        self._tell = tell

    async def carry_out(self, decision: D, write: Callable[[], Awaitable[object]]) -> Outcome:
        """`write` is not called in a dry run. It may raise WriteFailed or Vanished."""
        if not self.is_dry_run:
            try:
                await write()
            except Vanished:
                return self._record(decision, Outcome.VANISHED)
            except WriteFailed as error:
                return self._record(decision, Outcome.FAILED, f"Failed: {decision.reason}. {error}")
        return self.note(decision)

    def note(self, decision: D) -> Outcome:
        """For a decision that has no write of its own."""
        if self.is_dry_run:
            return self._record(decision, Outcome.DRY_RUN, "" if decision.is_routine else f"Dry run: {decision.reason}")
        return self._record(decision, Outcome.DONE, "" if decision.is_routine else decision.reason)

    def _record(self, decision: D, outcome: Outcome, reason: str = "") -> Outcome:
        self._decisions.labels(decision.kind, outcome).inc()
        if reason:
            self._tell(decision, outcome, reason)
        return outcome


class Actuator(Gate[Decision]):
    def __init__(self, events: EventLog, registry: CollectorRegistry, *, is_dry_run: bool) -> None:
        super().__init__(
            count_decisions(registry),
            lambda decision, _, reason: events.record(decision.kind, decision.subject, reason, decision.figures),
            is_dry_run=is_dry_run,
        )
        # These make Kubernetes Events, about the pod or else the Node. They must return at once.
        self.on_notice: list[Callable[[Notice, Pod | None], None]] = []

    def for_dry_run(self) -> "Actuator":
        """For a switch in a dry run beside an active one. It has the same log and counters."""
        twin = copy.copy(self)
        twin.is_dry_run, twin.on_notice = True, []
        return twin

    def announce(self, notice: Notice, pod: Pod | None = None) -> None:
        """Tells Kubernetes of a decision that was carried out or noted."""
        if not self.is_dry_run:
            for listener in self.on_notice:
                listener(notice, pod)
