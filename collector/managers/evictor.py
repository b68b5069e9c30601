"""Evicts borrowers when online pods need what was lent. With no borrower on the node it sleeps."""

import asyncio
from collections import Counter

from collector.actuator.actuator import Actuator, Decision, Vanished, WriteFailed
from collector.actuator.api import ApiWriter, refusal
from collector.managers.advertisement import Advertisement
from collector.managers.hurrier import Hurrier
from collector.managers.lender import Lender
from collector.managers.memory import Memory
from collector.managers.view import View
from collector.policy.eviction import Eviction, EvictionSettings, Pressure, ReclaimState, plan_evictions
from collector.policy.eviction_api import after_reply
from collector.policy.ledger import Ledger
from collector.policy.lending import LiveUsage, room
from collector.policy.pods import Pod
from collector.policy.resources import UNSTATED, Amounts, Stated, in_base_units

PASS_SECONDS = 1.0
URGENT_PATCH_SECONDS = 0.2  # How long an urgent eviction waits for the Node's patch.
_NO_BORROWERS = "There are no borrowers"


class Evictor:
    def __init__(
        self,
        view: View,
        actuator: Actuator,
        api: ApiWriter,
        advertisement: Advertisement,
        lender: Lender,
        memory: Memory,
        hurrier: Hurrier,
        settings: EvictionSettings,
    ) -> None:
        self.reason = _NO_BORROWERS
        self.replies = Counter[str]()
        self._view = view
        self._actuator = actuator
        self._api = api
        self._advertisement = advertisement
        self._lender = lender
        self._memory = memory
        self._hurrier = hurrier
        self._settings = settings
        self._state = ReclaimState()
        self._named: set[str] = set()  # The pods that a dry run has named in this shortage.
        self._has_borrowers = asyncio.Event()
        lender.leaving = self.leaving
        view.cluster.pods.on_changed.append(self._note_pod)

    def leaving(self) -> Amounts:
        return self._state.leaving(self._view.pods)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            has_fallen = False
            while True:
                pressure = await self._fresh_pressure(has_fallen)
                if evictions := self._plan(pressure):
                    tasks.create_task(self._carry_out(evictions))  # Watching goes on while the API server answers.
                for borrower, reason in self._hurrier.pick(pressure):
                    tasks.create_task(self._hurrier.kill(borrower, reason))
                placed, has_fallen = Ledger.of(self._view.pods).total, False
                if placed.memory:
                    has_fallen = await self._memory.watch(PASS_SECONDS)
                elif placed:
                    await asyncio.sleep(PASS_SECONDS)
                else:
                    self.reason = _NO_BORROWERS
                    self._view.session.problems.clear("eviction")
                    self._has_borrowers.clear()
                    await self._has_borrowers.wait()

    async def _fresh_pressure(self, has_fallen: bool) -> Pressure:
        held = Ledger.of(self._view.pods).total.memory
        pressure = None if has_fallen else self._pressure()
        # A second-old figure for the node still holds the memory of a borrower that has ended since.
        if pressure is None or (pressure.room.memory is not None and pressure.room.memory < held):
            await self._memory.refresh()
            pressure = self._pressure()
        return pressure

    def _plan(self, pressure: Pressure) -> tuple[Eviction, ...]:
        view, actuator = self._view, self._actuator
        plan = plan_evictions(
            view.pods, pressure, self._state, view.now(), dry_run=actuator.is_dry_run, settings=self._settings
        )
        self._state, self.reason = plan.state, plan.reason
        for notice in plan.notices:
            actuator.note(Decision("eviction_blocked", view.root, notice.message))
            actuator.announce(notice)
        if not actuator.is_dry_run:
            return plan.evictions
        if not plan.state.short_since and not plan.state.over_limit_since:
            self._named.clear()
        self._named &= view.cluster.pods.items.keys()
        news = tuple(each for each in plan.evictions if each.pod.uid not in self._named)
        self._named.update(each.pod.uid for each in news)
        return news

    def _pressure(self) -> Pressure:
        view, now = self._view, self._view.now()
        memory = self._memory.measure()
        cpu = room(view.ceiling.amounts, view.live(PASS_SECONDS), now, view.settings).cpu
        online = LiveUsage(now, memory=memory.online) if memory else None
        left = Stated(cpu, room(view.ceiling.amounts, online, now, view.settings).memory)
        # Unwatched, the ledger may be wrong, so only what cannot wait is done.
        if memory and left.memory is not None and memory.node.urgency(self._settings):
            ahead = min(left.memory, memory.node.room_ahead(memory.online, self._settings))
            left = Stated(cpu if self._advertisement.is_watched else None, ahead)
        elif not self._advertisement.is_watched:
            left = UNSTATED
        return Pressure(left, view.borrowed("cpu"), memory.borrowed if memory else {}, memory.node if memory else None)

    async def _carry_out(self, evictions: tuple[Eviction, ...]) -> None:
        async with asyncio.TaskGroup() as tasks:
            patched = tasks.create_task(self._lender.advertise())
            for eviction in evictions:
                tasks.create_task(self._evict(eviction, patched))

    async def _evict(self, eviction: Eviction, patched: asyncio.Task[bool]) -> None:
        """The Node is patched first, or the scheduler would refill the gap at once."""
        await asyncio.wait([patched], timeout=None if eviction.delay else URGENT_PATCH_SECONDS)
        if eviction.needs_patch and not await patched:
            self._state = self._state.without(eviction)
            return
        await asyncio.sleep(eviction.delay)
        pod = eviction.pod
        figures = in_base_units("lent", pod.lent_request) | {"grace_seconds": eviction.grace_seconds}
        decision = Decision("eviction", self._view.subject(pod), f"Evicting {pod.key}. {eviction.reason}", figures)
        await self._actuator.carry_out(decision, lambda: self._send(eviction))

    async def _send(self, eviction: Eviction) -> None:
        reply = await self._api.evict(eviction.pod, eviction.grace_seconds)
        outcome = after_reply(self._state, eviction, reply, self._view.now(), self._settings)
        self._state = outcome.state
        self.replies[outcome.result] += 1
        if reply.status == 403:
            cause = refusal(reply, "create pods/eviction")
            self._view.session.problems.report("eviction", f"Cannot evict {eviction.pod.key}. {cause}")
        elif outcome.result == "evicted":
            self._view.session.problems.clear("eviction")
        for notice in outcome.notices:
            self._actuator.announce(notice, eviction.pod)
        if outcome.result == "gone":
            raise Vanished
        if outcome.result != "evicted":
            raise WriteFailed(outcome.reason)

    def _note_pod(self, old: Pod | None, new: Pod | None) -> None:
        if new and new.is_borrower:
            self._has_borrowers.set()
