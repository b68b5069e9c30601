"""The share of their lent CPU that borrowers may use. It is evaluated on every sweep, so it keeps to integers."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from collector.policy.enforcement import running_containers
from collector.policy.pods import Pod


@dataclass(frozen=True, slots=True)
class ThrottleSettings:
    steps: int = 20  # The factor is a multiple of 1 / steps.
    hold: float = 1  # Seconds. Each burst of online load costs batch work this much more.
    surge_margin: float = 0.5  # The share of a rise in online usage that is kept free on top of it.
    surge_seconds: float = 10  # The time in which a rise becomes usual.


DEFAULTS = ThrottleSettings()


class Shortage(NamedTuple):
    step: int
    steps: int
    time: float
    room: int
    total: int


@dataclass(frozen=True, slots=True)
class Throttle:
    """Both the decision and the state for the next one."""

    # Those that may yet be the worst within the hold: oldest and worst first, so at most one for each step.
    shortages: tuple[Shortage, ...] = ()

    @property
    def step(self) -> int | None:
        """Changes exactly when the factor does, and is cheaper to compare. None when nothing is throttled."""
        return self.shortages[0].step if self.shortages else None

    @property
    def factor(self) -> Fraction:
        return Fraction(*self.shortages[0][:2]) if self.shortages else Fraction(1)

    @property
    def reason(self) -> str:
        if not self.shortages:
            return "Borrowers have all their lent CPU"
        worst = self.shortages[0]
        return (
            f"Borrowers are held to {float(self.factor):.0%} of their lent CPU: "
            f"online pods left {worst.room}m of the {worst.total}m that they were lent"
        )


UNTHROTTLED = Throttle()


def running_lent_cpu(pods: Iterable[Pod]) -> int:
    """The `total` for `next_throttle`, which changes only when the pods do."""
    return sum(container.lent_limits.cpu for _, container in running_containers(pods))


def next_usual(usual: float, online: int, seconds: float, settings: ThrottleSettings = DEFAULTS) -> float:
    """A moving mean of online usage, after so many seconds at `online`."""
    return online + (usual - online) * math.exp(-seconds / settings.surge_seconds)


def room_in_surge(ceiling: int, online: int, usual: float, settings: ThrottleSettings = DEFAULTS) -> int:
    """The `room` for `next_throttle`. Steady usage gets no margin, or what was lent could never be used."""
    return max(0, ceiling - online - round(settings.surge_margin * max(0, online - usual)))


def next_throttle(
    previous: Throttle, room: int | None, total: int, now: float, settings: ThrottleSettings = DEFAULTS
) -> Throttle:
    """The lowest factor within the hold, so throttling starts at once and lifts late. No `room` changes nothing."""
    if room is None or (room >= total and not previous.shortages):
        return previous
    step = max(0, room) * settings.steps // total if total else settings.steps
    kept = [old for old in previous.shortages if old.step < step and now - old.time < settings.hold]
    if step < settings.steps:
        kept.append(Shortage(step, settings.steps, now, room, total))
    return Throttle(tuple(kept))
