"""The recorder's loop: turns OOM kills, sustained throttling and pressure spikes into events with recordings."""

import asyncio
import math
from collections.abc import Callable, Mapping

from collector.loops.pacing import wait_for_event
from collector.recorder import recordings
from collector.recorder.oom import AskExit, Evidence, Kill, OomWatch
from collector.recorder.strain import StrainWatch
from collector.recorder.totals import Totals
from collector.sampling.layout import SECOND
from collector.sampling.metrics import BY_NAME
from collector.sampling.targets import Kind, Target, Targets
from collector.series import windows
from collector.series.cooldowns import Cooldowns
from collector.series.events import EventLog
from collector.series.subjects import Subjects, name_of

LOOK_SECONDS = 5.0  # The rings remember, so nothing is lost by looking rarely.
SOONEST_LOOK_SECONDS = 0.5

_HOW_KNOWN: dict[Evidence, str] = {
    "counter": "The kernel killed {whom} in it for lack of memory.",
    "runtime": "The kernel killed it for lack of memory, as the container runtime reports.",
    "coincidence": "The kernel killed a process for lack of memory as this cgroup went, the only one that fits.",
    "ancestor": "The kernel killed {whom} for lack of memory, in a cgroup below it that went before it was read.",
}


class Recorder:
    def __init__(self, targets: Targets, events: EventLog, ask_exit: AskExit | None = None) -> None:
        self.subjects = Subjects(targets)
        self.totals = Totals(self.subjects)
        self.cooldowns = Cooldowns()
        self.on_kill: list[Callable[[Kill], None]] = []
        self._sampler = targets.sampler
        self._events = events
        self._oom = OomWatch(self.subjects, ask_exit)
        self._strain = StrainWatch(self.subjects)
        self._next_strain_look_ns = 0
        self._woken = asyncio.Event()
        targets.on_removed.append(lambda target: self._woken.set() if target.kind is Kind.CONTAINER else None)

    async def run(self) -> None:
        """Start it after a first `look`, which takes the counters' starting values."""
        while True:
            if not self._oom.has_open_questions:
                await wait_for_event(self._woken, LOOK_SECONDS)
            if self._woken.is_set() or self._oom.has_open_questions:
                await asyncio.sleep(SOONEST_LOOK_SECONDS)
            self._woken.clear()
            await self.look()

    def look_soon(self) -> None:
        self._woken.set()

    async def look(self) -> None:
        self.totals.update()
        kills = await self._oom.new_kills()
        for kill in kills:
            self.totals.add_kills(kill.target, kill.times)
            for listener in self.on_kill:
                listener(kill)
        for kill in kills:  # Only once all are counted, which matters more.
            await self._record("oom_kill", kill.target, *self._describe(kill), kill.at_ns, kill.times)
        if (now_ns := self._sampler.now()) >= self._next_strain_look_ns:
            self._next_strain_look_ns = now_ns + round(0.9 * LOOK_SECONDS * SECOND)
            for strain in list(self._strain.find()):
                await self._record(*strain, now_ns)

    async def _record(
        self, kind: str, subject: Target, reason: str, figures: Mapping[str, float], at_ns: int, times: int = 0
    ) -> None:
        repeats = self.cooldowns.admit(kind, name_of(subject), self._sampler.now() / SECOND, times)
        if repeats is not None:
            recording = recordings.record(self.subjects, subject, at_ns)
            self._events.record(kind, subject, reason, figures, at_ns=at_ns, repeats=repeats, recording=recording)
            await asyncio.sleep(0)  # Lets frames through.

    def _describe(self, kill: Kill) -> tuple[str, dict[str, float]]:
        usage, limit = (
            windows.select([BY_NAME[n]], [kill.target]) for n in ("memory_usage_bytes", "memory_limit_bytes")
        )
        peak = windows.summarize(self._sampler, usage, kill.at_ns - recordings.BEFORE_NS, kill.at_ns).max.item()
        limit_bytes = windows.last_present(self._sampler, limit, kill.at_ns).item()
        reason = _HOW_KNOWN[kill.evidence].format(whom="a process" if kill.times == 1 else f"{kill.times} processes")
        if math.isfinite(peak):
            of_limit = f" of its {limit_bytes / 2**20:.0f} MiB limit" if math.isfinite(limit_bytes) else ""
            reason += f" Its highest sample was {peak / 2**20:.0f} MiB{of_limit}."
        return reason, {"kills": kill.times, "memory_peak_bytes": peak, "memory_limit_bytes": limit_bytes}
