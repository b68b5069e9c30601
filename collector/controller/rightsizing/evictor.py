"""Evicts a pod so that the webhook sizes its replacement: one at a time, and only while that works."""

import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from collector.actuator.actuator import Outcome
from collector.actuator.cluster import Change as Write
from collector.controller.feature import Frame
from collector.controller.rightsizing.catalog import Catalog
from collector.controller.rightsizing.checkpoints import Checkpoints
from collector.controller.rightsizing.record import Eviction
from collector.controller.rightsizing.status import published_goals
from collector.controller.rightsizing.tracked import Tracked
from collector.controller.rightsizing.wishes import wishes, without_horizontal
from collector.kube.ref import Ref
from collector.policy.notice import Notice
from collector.policy.pods import Json, Pod
from collector.policy.resize import changed
from collector.policy.resources import RESOURCES
from collector.policy.rightsizing.resize import Goal
from collector.policy.rightsizing.summary import HOUR, MINUTE

REPLACEMENT_SECONDS = 10 * MINUTE  # After that, fewer pods will do for a workload that was scaled down.
UNSIZED_PAUSE = 6 * HOUR
LONGEST_PAUSE = 10 * MINUTE


@dataclass(slots=True)
class _Progress:
    """Of one autoscaler. What a new leader must know is in its record."""

    not_before: float = 0.0
    refusals: int = 0  # In a row.
    unsettled_in: list[Pod] | None = None  # The pods of the last pass in which no ready one could go.


class Evictor:
    def __init__(self, frame: Frame, catalog: Catalog, checkpoints: Checkpoints) -> None:
        self._actuator = frame.actuator
        self._interval = frame.settings.rightsizing.interval
        self._unhooked = ("kube-system", frame.settings.namespace)  # The chart keeps webhooks out of these.
        self._catalog = catalog
        self._checkpoints = checkpoints
        self._progress: dict[str, _Progress] = {}

    def forget(self, uid: str) -> None:
        self._progress.pop(uid, None)

    async def evict(self, tracked: Tracked, pod: Pod, reason: str, keys: Collection[tuple[str, str]]) -> bool:
        """`keys` are the containers and resources that are to change. With none, any new pod will do."""
        progress, now = self._progress.setdefault(tracked.uid, _Progress()), time.time()
        if now < progress.not_before or (pod.is_ready and progress.unsettled_in is tracked.pods):
            return False
        current = (self._catalog.pods.items.get(each.uid) for each in tracked.pods)
        peers = [each for each in current if each and not each.is_finished]
        state, latest = tracked.record.state, self._catalog.autoscalers.items.get(tracked.uid, tracked.autoscaler)
        goals, previous = self._published(tracked, latest.status), state.eviction
        if goals is None or self._is_unsettled(pod, peers, previous, now):
            progress.unsettled_in = tracked.pods
            return False
        if obstacle := self._obstacle(tracked, pod, peers, goals, keys) or self._unsized(tracked, peers, now):
            self._actuator.announce(tracked.autoscaler.ref, Notice("Warning", "EvictionHeld", obstacle))
            return False
        if not self._actuator.is_dry_run:
            # Saved first, since this leader may not outlive the eviction.
            state.eviction = Eviction(now, pod.uid, frozenset(each.uid for each in peers), dict(latest.status))
            if not await self._checkpoints.save(tracked):
                state.eviction, progress.not_before = previous, now + self._interval
                message = "No pod is evicted while its UsageCheckpoint cannot be saved. Check the controller's log."
                self._actuator.announce(tracked.autoscaler.ref, Notice("Warning", "EvictionHeld", message))
                return False
        written = await self._actuator.evict(
            Write("resize_eviction", Ref.pod(pod), f"Evicted. {reason}", "EvictedForResize"), pod
        )
        if written.outcome is Outcome.FAILED:
            is_rejected = written.reply.result == "rejected" or written.reply.is_refusal
            if is_rejected or written.reply.result != "error":  # After a timeout, say, it may have landed.
                state.eviction = previous
                self._checkpoints.make_due(tracked)
            progress.not_before = now + max(
                min(self._interval * 2**progress.refusals, LONGEST_PAUSE),
                min(written.reply.retry_after or 0, LONGEST_PAUSE),
            )
            progress.refusals = min(progress.refusals + 1, 20)
            if is_rejected:
                said = written.reply.message[:500]
                self._actuator.announce(Ref.pod(pod), Notice("Warning", "EvictionFailed", f"Cannot evict it: {said}"))
            return False
        if written.outcome is Outcome.DRY_RUN:
            progress.not_before = now + HOUR
            return True
        self.forget(tracked.uid)
        for container in pod.containers:
            for resource in RESOURCES:
                if (container.name, resource) in keys:
                    tracked.record.note_change(pod.uid, container.name, resource, now)
        self._checkpoints.make_due(tracked)
        return True

    def _published(self, tracked: Tracked, status: Json) -> Mapping[str, Goal] | None:
        """What the webhook will go by, or None while the status lags behind the goals."""
        goals = tracked.goals if self._actuator.is_dry_run else self._goals_in(tracked, status)
        return goals if _amounts(goals) == _amounts(tracked.goals) else None

    def _goals_in(self, tracked: Tracked, status: Json) -> Mapping[str, Goal]:
        return without_horizontal(self._catalog, tracked.template.key, published_goals(tracked.autoscaler, status))

    def _is_unsettled(self, pod: Pod, peers: list[Pod], last: Eviction | None, now: float) -> bool:
        if any(each.is_terminating for each in peers):
            return True
        is_recent = last is not None and now - last.at < REPLACEMENT_SECONDS
        if last and is_recent and (len(peers) < len(last.peers) or any(each.uid == last.victim for each in peers)):
            return True
        # A pod that is not ready costs nothing to lose, and may be the one that needs more memory.
        others = (each for each in peers if each is not pod)
        return any(each.phase == "Pending" or (pod.is_ready and not each.is_ready) for each in others)

    def _obstacle(
        self, tracked: Tracked, pod: Pod, peers: list[Pod], goals: Mapping[str, Goal], keys: Collection[tuple[str, str]]
    ) -> str | None:
        if pod.workload.kind in ("Job", "CronJob", "Pod"):
            return "A pod of a Job or with no controller is not evicted, since its work would be lost."
        if pod.namespace in self._unhooked:
            return f"No pod is evicted in {pod.namespace}, where the webhook does not size new ones."
        if (ready := sum(each.is_ready for each in peers)) < tracked.autoscaler.least_ready:
            return f"An eviction takes {tracked.autoscaler.least_ready} ready pods, and there are {ready}."
        if len(peers) < (wanted := tracked.template.replicas):  # A quota or a policy may be refusing replacements.
            return f"The workload has {len(peers)} of its {wanted} pods. Its Events may say why."
        templates = {each.name: each for each in tracked.template.containers}
        fresh = replace(pod, containers=tuple(templates.get(each.name, each) for each in pod.containers))
        changes = wishes(self._catalog, fresh, goals, time.time(), is_new=True).changes
        if keys and all(
            changed(new, changes).requests[resource] == old.accepted_requests[resource]
            for old, new in zip(pod.containers, fresh.containers, strict=True)
            for resource in RESOURCES
            if (old.name, resource) in keys
        ):
            return f"The replacement of {pod.name} would be no different. Check the namespace's quotas."
        return None

    def _unsized(self, tracked: Tracked, peers: list[Pod], now: float) -> str | None:
        """Without this, a webhook that is down would have pods evicted without end."""
        last = tracked.record.state.eviction
        if last is None or now - last.at > UNSIZED_PAUSE:
            return None
        goals = self._goals_in(tracked, last.status)
        for each in peers:
            if each.uid not in last.peers and wishes(self._catalog, each, goals, now, is_new=True).changes:
                return (
                    f"The webhook did not size {each.name}, so evictions pause for 6 hours. Check the controller's log."
                )
        return None


def _amounts(goals: Mapping[str, Goal]) -> dict[tuple[str, str], int]:
    return {(name, key): target.amount for name, goal in goals.items() for key, target in goal.targets.items()}
