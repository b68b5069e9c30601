"""The leader's loop: a task for each node with members, so that a slow agent or write holds up only its own node."""

import asyncio
import time
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from collector.actuator.actuator import Outcome
from collector.actuator.cluster import Change
from collector.controller.agents import Agents
from collector.controller.backoff import Backoff
from collector.controller.feature import Frame
from collector.controller.mirrors import synced
from collector.controller.sharing.gauges import Gauges
from collector.controller.sharing.roster import Roster
from collector.controller.version import follow_resize_support
from collector.kube.ref import Ref
from collector.loops.pacing import wait_for_event
from collector.policy.notice import Notice
from collector.policy.resize import Change as Figures
from collector.policy.resize import Support, resize_patch
from collector.policy.sharing import Slot, count_containers, node_slot, node_warnings
from collector.policy.sharing_upkeep import Resize, Tenure, Upkeep, WorkingSets, deferral_notice, plan_upkeep

FIRST_RETRY_SECONDS = 1.0
ECHO_SECONDS = 5.0  # How long to wait for the watch to show a write.
STARTING_SECONDS = 5.0  # A container that has just started has no working set yet, which is worth no warning.
# Nodes with something to send. The rest wait before they plan, or their plans would go stale in the queue.
NODES_AT_ONCE = 32

_CONFLICT = Notice(
    "Warning",
    "ShareConflict",
    "Its limits keep being set back from its slot. Look for another autoscaler, webhook or release that resizes it.",
)


@dataclass(slots=True)
class _Sent:
    """What a pod has been sent under the present slot. The same again means that it did not last."""

    figures: set[Figures] = field(default_factory=set)
    backoff: Backoff = field(default_factory=lambda: Backoff(FIRST_RETRY_SECONDS))


@dataclass(slots=True)
class _Kept:
    """What is remembered of one node."""

    name: str
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    tenure: Tenure | None = None
    retry_pause: float = FIRST_RETRY_SECONDS
    deferred_since: dict[str, float] = field(default_factory=dict)  # By UID, like the next.
    sent: dict[str, _Sent] = field(default_factory=dict)
    said: set[Hashable] = field(default_factory=set)  # At this check, and so not again while it lasts.
    said_before: set[Hashable] = field(default_factory=set)

    def is_news(self, *what: Hashable) -> bool:
        is_news = what not in self.said and what not in self.said_before
        self.said.add(what)
        return is_news

    async def wait(self, seconds: float) -> None:
        await wait_for_event(self.changed, seconds)
        self.changed.clear()


class Keeper:
    def __init__(self, roster: Roster, frame: Frame) -> None:
        self._roster = roster
        self._frame = frame
        self._actuator = frame.actuator
        self._interval = frame.settings.sharing.check_interval
        self._gauges = Gauges(frame.registry)
        self._agents = Agents.of(frame.client, frame.settings)
        self._support = Support.NONE
        self._kept: dict[str, _Kept] = {}
        self._turn = asyncio.Lock()
        self._senders = asyncio.Semaphore(NODES_AT_ONCE)

    async def run(self) -> None:
        unkept, has_support = asyncio.Queue[str](), asyncio.Event()

        def take_support(support: Support) -> None:
            self._support = support
            has_support.set()

        def notice(node_name: str) -> None:
            if kept := self._kept.get(node_name):
                kept.changed.set()
            elif self._roster.members_on(node_name):
                self._kept[node_name] = _Kept(node_name)
                unkept.put_nowait(node_name)

        self._roster.on_changed.append(notice)
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._agents.run())
                tasks.create_task(follow_resize_support(self._frame.client, take_support))
                await has_support.wait()
                for node_name in self._roster.node_names():
                    notice(node_name)
                while True:
                    tasks.create_task(self._keep(self._kept[await unkept.get()]))
        finally:
            self._roster.on_changed.remove(notice)
            self._kept.clear()

    async def _keep(self, kept: _Kept) -> None:
        try:
            while self._roster.members_on(kept.name):
                kept.said_before, kept.said = kept.said, set()
                pause = await self._check(kept)
                if self._roster.members_on(kept.name):
                    await kept.wait(pause)
        finally:
            del self._kept[kept.name]
            self._gauges.clear(kept.name)

    async def _check(self, kept: _Kept) -> float:
        """Returns the seconds until the next check, should nothing change."""
        planned = await self._plan(kept, {})
        if not (planned and ((upkeep := planned[-1]).decreases or upkeep.increases or upkeep.pods_held_by_usage)):
            return await self._carry_out(kept, planned)
        async with self._senders:
            planned = await self._plan(kept, {})
            if planned and (pods := planned[-1].pods_held_by_usage):
                planned = await self._plan(kept, await self._agents.working_sets(pods))
            return await self._carry_out(kept, planned)

    async def _carry_out(self, kept: _Kept, planned: tuple[Slot, int, Upkeep] | None) -> float:
        if planned is None:
            return self._interval
        slot, taken, upkeep = planned
        self._gauges.show(kept.name, slot, taken, upkeep)
        self._report(kept, upkeep)
        is_sent = await self._send(kept, upkeep.decreases, slot)
        # After a change, the increases may be too large. The next check is at once.
        if is_sent and (self._actuator.is_dry_run or not (upkeep.decreases or kept.changed.is_set())):
            is_sent = await self._send(kept, upkeep.increases, slot)

        now = time.monotonic()
        due = [entry.since + self._roster.settings.respawn_window for entry in self._roster.respawning_on(kept.name)]
        due += [now + self._interval, upkeep.raise_at or now + self._interval]
        if is_sent and not upkeep.pods_held_by_usage:
            kept.retry_pause = FIRST_RETRY_SECONDS
        else:
            due.append(now + kept.retry_pause)
            kept.retry_pause = min(2 * kept.retry_pause, self._interval)
        return min(due) - now

    async def _plan(self, kept: _Kept, working_sets: WorkingSets) -> tuple[Slot, int, Upkeep] | None:
        roster = self._roster
        async with self._turn:  # One node in each turn of the event loop, which the webhooks share.
            await asyncio.sleep(0)
            await synced(roster.pods, roster.nodes, roster.limit_ranges)
            kept.changed.clear()
            now, node, members = time.monotonic(), roster.nodes.named(kept.name), roster.members_on(kept.name)
            taken = count_containers(kept.name, members, roster.respawning_on(kept.name), now, roster.settings)
            slot = node_slot(node, taken, roster.settings) if node else None
            for warning in node_warnings(node, slot, roster.settings) if node else ():
                self._warn(kept, "share_warning", Ref.node(kept.name), warning, warning.message)
            if slot is None:
                kept.tenure = None
                self._gauges.clear(kept.name)
                return None
            upkeep = plan_upkeep(
                slot,
                members,
                kept.tenure,
                now,
                roster.settings,
                working_sets=working_sets,
                support=self._support,
                ranges=roster.ranges,
            )
            is_same_slot = kept.tenure and kept.tenure.limits == slot.limits
            kept.sent = {pod.uid: kept.sent[pod.uid] for pod in members if is_same_slot and pod.uid in kept.sent}
            kept.tenure = upkeep.tenure
            return slot, taken, upkeep

    def _report(self, kept: _Kept, upkeep: Upkeep) -> None:
        now = time.monotonic()
        started = [(pod, held) for pod, held in upkeep.deferred if pod.phase == "Running"]
        if any(pod.uid not in kept.deferred_since for pod, _ in started):
            kept.retry_pause = FIRST_RETRY_SECONDS
        kept.deferred_since = {pod.uid: kept.deferred_since.get(pod.uid, now) for pod, _ in started}
        for pod, held in started:
            if now - kept.deferred_since[pod.uid] >= min(STARTING_SECONDS, self._interval):
                changes = tuple((each.change, each.cause) for each in held)
                self._warn(kept, "share_deferred", Ref.pod(pod), deferral_notice(held), changes)
        for pod, notice in upkeep.not_applicable:
            self._warn(kept, "share_not_applicable", Ref.pod(pod), notice)

    def _warn(self, kept: _Kept, kind: str, subject: Ref, notice: Notice, details: Hashable = None) -> None:
        if kept.is_news(kind, subject, details):
            self._actuator.note(Change(kind, subject, notice.message.rstrip(".")))
            self._actuator.announce(subject, notice)

    async def _send(self, kept: _Kept, resizes: Iterable[Resize], slot: Slot) -> bool:
        """Whether none failed or had to wait."""
        done, failures = [], 0
        for resize in resizes:
            subject = Ref.pod(resize.pod)
            if self._actuator.is_dry_run and not kept.is_news(subject, resize.changes):
                continue
            sent = kept.sent.setdefault(resize.pod.uid, _Sent())
            was_undone = not sent.figures.isdisjoint(resize.changes)
            if was_undone and time.monotonic() < sent.backoff.resume_at:
                failures += 1
                continue
            reason = f"Resized to one of {slot.count} slots of the shared slice: {'; '.join(map(str, resize.changes))}"
            change = Change("share_resize", subject, reason, event="ShareResized")
            outcome, reply = await self._actuator.resize(change, resize_patch(resize.pod, resize.changes)["spec"])
            if outcome is Outcome.DONE:
                done.append(resize)
                sent.figures.update(resize.changes)
                sent.backoff.note_write(time.monotonic(), was_undone=was_undone)
                if sent.backoff.is_conflict:
                    self._warn(kept, "share_warning", subject, _CONFLICT)
            elif outcome is Outcome.FAILED:
                failures += 1
                if reply.status:
                    said = f"The API server replied {reply.status} {reply.message}"
                    self._actuator.announce(subject, Notice("Warning", "ShareResizeFailed", said))
        await self._await_echo(kept, done)
        return not failures

    async def _await_echo(self, kept: _Kept, done: list[Resize]) -> None:
        """A check before the watch shows the writes would send them again."""
        deadline = time.monotonic() + ECHO_SECONDS
        while not all(map(self._is_shown, done)) and time.monotonic() < deadline:
            await kept.wait(deadline - time.monotonic())
        if done:
            kept.changed.set()

    def _is_shown(self, resize: Resize) -> bool:
        pod = self._roster.pods.items.get(resize.pod.uid)
        return not pod or [each.limits for each in pod.containers] != [each.limits for each in resize.pod.containers]
