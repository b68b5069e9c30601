"""Decides the throttle after each fast sweep, for as long as there are borrowers of CPU.

It goes by the latest interval alone: the hold keeps the worst of those, which no longer mean can exceed.
"""

import asyncio
from collections.abc import Callable, Sequence

from collector.actuator.actuator import Actuator, Decision
from collector.loops.pacing import TokenBucket
from collector.managers.view import Borrower, View
from collector.policy.throttle import UNTHROTTLED, Throttle, ThrottleSettings, next_throttle, next_usual, room_in_surge
from collector.sampling.layout import SECOND
from collector.sampling.metrics import BY_NAME
from collector.series import windows

# A throttle that follows a restless load moves every second or so. Its metric shows that; the log need not.
EVENT_BURST = 20
EVENT_REFILL_SECONDS = 30
_CPU = BY_NAME["cpu_usage_seconds"]

_Samples = list[tuple[int, float]]  # For each target, when it was read and its counter.


class Throttler:
    def __init__(
        self, view: View, actuator: Actuator, settings: ThrottleSettings, on_moved: Callable[[], None]
    ) -> None:
        self.throttle = UNTHROTTLED
        self._view = view
        self._sampler = view.session.sampler
        self._actuator = actuator
        self._settings = settings
        self._on_moved = on_moved
        self._has_borrowers = asyncio.Event()
        self._total = 0
        self._ceiling: int | None = None
        self._usual: float | None = None
        self._cpus: list[int] = []  # For each target after the node: its exclusive CPUs, or 0 for a borrower.
        self._selection = windows.select([_CPU], [])
        self._sequence = 0
        self._samples: _Samples = []
        self._events = TokenBucket(EVENT_BURST, EVENT_REFILL_SECONDS)
        self._is_logged_as_throttled = False

    def follow(self, borrowers: Sequence[Borrower]) -> None:
        """Takes the borrowers of CPU, and decides at once, so that a new one starts out with the right quota."""
        pinned = self._view.pinned
        borrowers = [each for each in borrowers if each.target not in pinned]
        self._total = sum(each.container.lent_limits.cpu for each in borrowers)
        self._ceiling = self._view.ceiling.amounts.cpu
        if not borrowers:
            self._has_borrowers.clear()
            self._usual = None
            self._move_to(UNTHROTTLED)
            return
        self._cpus = [*[0] * len(borrowers), *pinned.values()]
        self._selection = windows.select([_CPU], [self._view.root, *(each.target for each in borrowers), *pinned])
        if not self._has_borrowers.is_set():
            self._sequence = max(1, self._sampler.sequence() - 1)
            self._has_borrowers.set()
        self._samples = self._read(self._sequence)
        self._decide()

    async def run(self) -> None:
        while True:
            await self._has_borrowers.wait()
            await self._view.session.wait_for_sweep(self._sequence + 1)
            if self._total:
                self._decide()

    def _read(self, sequence: int) -> _Samples:
        """As of that sweep's end. The newest samples could be half from the next, and show a surge that never was."""
        return list(self._sampler.read_sweep(self._selection, sequence))

    def _decide(self) -> None:
        if (sequence := self._sampler.sequence()) <= self._sequence:
            return
        before, self._samples, self._sequence = self._samples, self._read(sequence), sequence
        # In plain Python, since waking numpy ten times a second costs several times as much.
        node, *others = (
            (counter - old) * SECOND / (read_ns - old_ns) if read_ns > old_ns > 0 and counter >= old else None
            for (old_ns, old), (read_ns, counter) in zip(before, self._samples, strict=True)
        )
        if node is None or self._ceiling is None:
            return
        for cpus, cores in zip(self._cpus, others, strict=True):
            node += max(0, cpus - (cores or 0)) if cpus else -(cores or 0)
        online, now, settings = max(0, round(1000 * node)), self._samples[0][0] / SECOND, self._settings
        usual = online if self._usual is None else self._usual
        self._usual = next_usual(usual, online, now - before[0][0] / SECOND, settings)
        room = room_in_surge(self._ceiling, online, usual, settings)
        self._move_to(next_throttle(self.throttle, room, self._total, now, settings))

    def _move_to(self, throttle: Throttle) -> None:
        has_moved, self.throttle = throttle.step != self.throttle.step, throttle
        if not has_moved:
            return
        self._on_moved()
        now, is_throttled = self._view.now(), throttle.step is not None
        is_logged = self._events.admit(now) if is_throttled else self._is_logged_as_throttled
        if is_logged:
            self._is_logged_as_throttled = is_throttled
            if not is_throttled:  # The end of a throttle that was logged is never left out.
                self._events.take(now)
        figures = {"ratio": float(throttle.factor), "lent_cores": self._total / 1000}
        self._actuator.note(Decision("throttle", self._view.root, throttle.reason, figures, is_routine=not is_logged))
