"""The node resource manager: what online pods leave idle becomes extended resources on the Node."""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from collector.actuator.actuator import Actuator, Decision
from collector.config import Colocation
from collector.loops.pacing import Pacer
from collector.managers.advertisement import Advertisement
from collector.managers.forecaster import Forecaster
from collector.managers.memory import Memory
from collector.managers.predictions import Predictions
from collector.managers.sight import blindness, probe_runtime
from collector.managers.view import View
from collector.policy.ledger import Ledger
from collector.policy.lending import LendingPlan, LendingState, LiveUsage, plan_lending, withdrawal_patch
from collector.policy.nodes import LENDING_ANNOTATION, Node
from collector.policy.notice import Notice
from collector.policy.pods import Pod
from collector.policy.resources import NOTHING, UNSTATED, Amounts, Stated, in_base_units
from collector.runtime.cri import Cri

START_SECONDS = 1.0  # The first samples are mostly of the agent's own start.
PASS_SECONDS = 5.0
QUIET_SECONDS = 0.5  # After a write, so that a fight with another writer stays slow.


@dataclass(frozen=True, slots=True)
class Pass:
    """What the last pass saw and decided."""

    live: LiveUsage | None = None
    forecast: Stated = UNSTATED
    plan: LendingPlan | None = None


class Lender:
    def __init__(
        self,
        view: View,
        actuator: Actuator,
        advertisement: Advertisement,
        memory: Memory,
        forecaster: Forecaster,
        predictions: Predictions,
        cri: Cri | None,
        settings: Colocation,
    ) -> None:
        self.last = Pass()
        self.leaving: Callable[[], Amounts] = lambda: NOTHING
        self._view = view
        self._actuator = actuator
        self._advertisement = advertisement
        self._memory = memory
        self._forecaster = forecaster
        self._predictions = predictions
        self._cri = cri
        self._settings = settings
        self._state = LendingState(view.now())
        self._forecast = UNSTATED
        self._forecast_at = -math.inf
        self._warnings: tuple[Notice, ...] = ()
        self._pacer = Pacer()
        self._turn = asyncio.Lock()
        self._has_written = False
        cluster = view.cluster
        cluster.pods.on_changed.append(self._note_pod)
        cluster.nodes.on_changed.append(self._note_node)
        for mirror in (cluster.pods, cluster.nodes):
            mirror.on_sync_changed.append(self._pacer.wake)

    async def run(self) -> None:
        await asyncio.sleep(START_SECONDS)
        await self._predictions.wait_for_first_answer()
        while True:
            if self._advertisement.is_watched:
                await self._renew_forecast()
            await self.advertise()
            if self._has_written:
                self._has_written = False
                await asyncio.sleep(QUIET_SECONDS)
            await self._pacer.rest(min(PASS_SECONDS, self._settings.usage_window / 2), waiting=not self.last.plan)

    async def advertise(self) -> bool:
        """Whether the Node is now as it should be."""
        async with self._turn:
            is_done = await self._advertise()
        problems = self._view.session.problems
        if failure := self._advertisement.failure:
            problems.report("lending", f"Cannot update what the Node lends. {failure}")
        else:
            problems.clear("lending")
        return is_done

    async def _advertise(self, obstacle: str | None = None) -> bool:
        view, advertisement, now = self._view, self._advertisement, self._view.now()
        live, node = self._live(), advertisement.node
        if not node or not advertisement.is_watched:
            self.last = Pass(live, self._forecast)
            return False
        placed, is_stopped = Ledger.of(view.pods).total, node.annotations.get(LENDING_ANNOTATION) == "stopped"
        obstacle = f"the Node has the annotation {LENDING_ANNOTATION}: stopped" if is_stopped else obstacle
        plan = plan_lending(
            node,
            live,
            self._state,
            now,
            forecast=self._forecast,
            placed=placed,
            leaving=self.leaving(),
            obstacle=obstacle or self._obstacle(),
            settings=view.settings,
        )
        lends_more = any(offer.lendable > max(offer.current or 0, offer.minimum) for offer in plan.writes)
        if lends_more and (obstacle := await probe_runtime(self._cri)):
            return await self._advertise(obstacle)
        self._warn(plan.warnings)
        patch, reason = plan.patch, ". ".join(offer.reason for offer in plan.writes)
        if is_stopped and not placed:
            patch = withdrawal_patch(node, placed, plan.profile)
            reason = f"Lending nothing, as the Node has the annotation {LENDING_ANNOTATION}: stopped"
            plan = replace(plan, cpu=replace(plan.cpu, reason=reason), memory=replace(plan.memory, reason=reason))
        self.last = Pass(live, self._forecast, plan)
        if not patch:
            advertisement.settle()
            return True
        figures = in_base_units("advertised", Amounts(plan.cpu.target, plan.memory.target)) | in_base_units(
            "placed", placed
        )
        if not await advertisement.write(patch, Decision("lending", view.root, reason, figures)):
            return False
        self._state, self._has_written = self._state.after_writing(plan, now), True
        self._actuator.announce(Notice("Normal", "UpdateNode", reason))
        return True

    def _live(self) -> LiveUsage | None:
        live, newest = self._view.live(self._settings.usage_window), self._memory.measure()
        # Never less than eviction goes by, or what it frees would be lent again.
        return replace(live, memory=max(live.memory or 0, newest.online)) if live and newest else live

    def _obstacle(self) -> str | None:
        if self._settings.forecast != "none" and self._forecast_at == -math.inf:
            return "there is no forecast yet"
        return blindness(self._view)

    async def _renew_forecast(self) -> None:
        settings, now = self._settings, self._view.now()
        if settings.forecast == "none" or now - self._forecast_at < settings.forecast_refresh:
            return
        forecast = self._predictions.peak()
        if None in (forecast.cpu, forecast.memory):  # An object that goes missing must not raise what is lent.
            forecast = forecast.otherwise(await self._forecaster.bounds(settings.forecast_window))
        if None not in (forecast.cpu, forecast.memory):  # Without samples there is none, which must not count as 0.
            self._forecast, self._forecast_at = forecast, now

    def _warn(self, warnings: tuple[Notice, ...]) -> None:
        for warning in warnings:
            if warning not in self._warnings:
                self._actuator.note(Decision("lending", self._view.root, warning.message))
                self._actuator.announce(warning)
        self._warnings = warnings

    def _note_node(self, old: Node | None, new: Node | None) -> None:
        # While pods are leaving there is no dead band, so the echo of each write would lead to the next.
        if not self._advertisement.is_echo(old, new):
            self._pacer.wake()

    def _note_pod(self, old: Pod | None, new: Pod | None) -> None:
        if Ledger.of([old] if old else []) != Ledger.of([new] if new else []):
            self._pacer.wake()
