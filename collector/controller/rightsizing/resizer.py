"""Brings running pods to their goals, in place or by eviction. Each job decides afresh when its turn comes."""

import functools
import time
from collections import deque
from collections.abc import Collection, Mapping
from dataclasses import replace

from collector.actuator.actuator import Outcome
from collector.actuator.cluster import Change as Write
from collector.actuator.cluster import Written
from collector.controller.agents import Agents
from collector.controller.feature import Frame
from collector.controller.rightsizing.backlog import Backlog
from collector.controller.rightsizing.catalog import Catalog
from collector.controller.rightsizing.checkpoints import Checkpoints
from collector.controller.rightsizing.evictor import Evictor
from collector.controller.rightsizing.pod_limits import note_raises, nudges, stranded
from collector.controller.rightsizing.record import PodNotes, Refusal
from collector.controller.rightsizing.tracked import Tracked
from collector.controller.rightsizing.wishes import Wishes, wishes
from collector.kube.ref import Ref
from collector.policy.notice import Notice
from collector.policy.pods import Pod
from collector.policy.resize import Change, Plan, Support, lowers_memory_limit, plan_resize, resize_patch, undo_resize
from collector.policy.rightsizing.resize import Decision
from collector.policy.rightsizing.summary import DAY, HOUR

INFEASIBLE_SECONDS = 7 * DAY  # It passes what the node has, and that hardly changes.
REFUSED_SECONDS = HOUR  # By the API server, as for a quota.
RETRY_UNDER = 0.9  # Of a refused increase, so that a target which creeps down is not tried at each step.

_RUNNING_MODES = ("Auto", "InPlaceOrRecreate", "Recreate")


class Resizer:
    def __init__(self, frame: Frame, catalog: Catalog, agents: Agents, checkpoints: Checkpoints) -> None:
        self.backlog = Backlog()
        self.support: Support | None = None
        self.evictor = Evictor(frame, catalog, checkpoints)
        self._actuator = frame.actuator
        self._patience = frame.settings.rightsizing.deferred_patience
        self._catalog = catalog
        self._agents = agents
        self._checkpoints = checkpoints
        self._outdated = deque[Pod](maxlen=100)  # Snapshots from before a patch, which the mirror may still hold.

    def consider(self, tracked: Tracked, pod: Pod, now: float) -> None:
        """Cheap for a pod that needs nothing."""
        notes = tracked.record.state.pods[pod.uid]
        if pod.is_terminating or pod.is_finished or (tracked.autoscaler.mode not in _RUNNING_MODES and not notes.asked):
            return
        wanted = self._wishes(tracked, pod, notes, now)
        if wanted.changes or wanted.ruled_out or (pod.resize_state and notes.asked) or notes.unproven:
            is_urgent = any(decision.is_urgent for decision in wanted.changes.values())
            job = functools.partial(self._take_turn, tracked, pod.uid)
            self.backlog.put((tracked.uid, pod.uid), job, is_urgent=is_urgent)

    def _wishes(self, tracked: Tracked, pod: Pod, notes: PodNotes, now: float) -> Wishes:
        mode = tracked.autoscaler.mode
        if mode not in _RUNNING_MODES:
            return Wishes({}, [])
        goals = tracked.goals
        if notes.changed_at:
            goals = {name: replace(goal, changed_at=notes.changed_at.get(name, {})) for name, goal in goals.items()}
        # Only a new pod can leave the BestEffort class.
        return wishes(self._catalog, pod, goals, now, is_new=mode != "Auto" and pod.qos_class == "BestEffort")

    def _current(self, tracked: Tracked, uid: str) -> Pod | None:
        """The pod, if it is still this object's to change, under the spec that the goals came from."""
        pod, catalog = self._catalog.pods.items.get(uid), self._catalog
        if not (pod and catalog.pods.is_synced and catalog.autoscalers.is_synced) or pod.is_terminating:
            return None
        sizer = catalog.sizer_of(pod)
        is_same = sizer and (sizer.ref.uid, sizer.generation) == (tracked.uid, tracked.autoscaler.generation)
        return pod if is_same and not any(each is pod for each in self._outdated) else None

    async def _take_turn(self, tracked: Tracked, uid: str) -> None:
        await self._settle(tracked, uid)
        # A checkpoint holds all of a workload's pods, so it waits for the last in a row, or for the next pass.
        following = self.backlog.next_key
        if not (isinstance(following, tuple) and following[0] == tracked.uid):
            self._checkpoints.save_if_due(tracked)

    async def _settle(self, tracked: Tracked, uid: str) -> None:
        pod, notes, now = self._current(tracked, uid), tracked.record.state.pods.get(uid), time.time()
        if pod is None or notes is None or self.support is None or pod.resize_state == "proposed":
            return None
        mode, wanted = tracked.autoscaler.mode, self._wishes(tracked, pod, notes, now)
        for change in wanted.ruled_out:
            self._warn(pod, "ResizeHeld", f"Cannot set {change}: a LimitRange or a quota of the namespace forbids it.")
        if pod.resize_state == "infeasible" and _is_as_asked(pod, notes):
            return await self._undo(tracked, pod, notes, self.support)
        if (
            pod.resize_state in ("deferred", "error")
            and _is_as_asked(pod, notes)
            and now - (pod.resize_since or now) >= self._patience
        ):
            cause = "The node has no room for its resize" if pod.resize_state == "deferred" else "Its resize fails"
            self._warn(pod, "ResizeDelayed", f"{cause}. The kubelet keeps trying.")
            if mode == "InPlaceOrRecreate" and await self.evictor.evict(tracked, pod, cause, _keys(notes.asked)):
                return None
        if not wanted.changes:
            return await self._raise_pod_limit(tracked, pod, notes, self.support)
        if mode == "Recreate":
            await self.evictor.evict(tracked, pod, _reasons(wanted.changes), _keys(wanted.changes))
            return None
        return await self._resize(tracked, pod, notes, wanted.changes, self.support)

    async def _raise_pod_limit(self, tracked: Tracked, pod: Pod, notes: PodNotes, support: Support) -> None:
        if tracked.autoscaler.mode not in _RUNNING_MODES:
            return
        if changes := plan_resize(pod, nudges(pod, notes), support, {}).changes:
            write = Write("resize", Ref.pod(pod), "Added 1Mi, so that the kubelet raises the pod's own memory limit")
            written = await self._patch(write, pod, changes)
            if written.outcome is Outcome.DONE or written.reply.is_refusal:  # Once for each run.
                note_raises(pod, notes, changes)
                self._checkpoints.make_due(tracked)
        elif killed := stranded(pod, notes):
            cause = f"{killed[0].name} was down when its memory was raised, so the kubelet kept the pod's old limit"
            self._warn(pod, "ResizeStranded", f"{cause}. Delete the pod: its replacement gets the new size.")
            if tracked.autoscaler.mode != "Auto":
                await self.evictor.evict(tracked, pod, cause, ())

    async def _resize(
        self, tracked: Tracked, pod: Pod, notes: PodNotes, wanted: Mapping[Change, Decision], support: Support
    ) -> None:
        refused = [change for change, decision in wanted.items() if _was_refused(pod, notes, change, decision)]
        open_changes = {change: decision for change, decision in wanted.items() if change not in refused}
        # An urgent change goes alone, so that a refusal of another cannot take it along.
        changes = {change: each for change, each in open_changes.items() if each.is_urgent} or open_changes
        containers = {container.name: container for container in pod.containers}
        sizes: Mapping[str, int] = {}
        if support is Support.FULL and any(lowers_memory_limit(containers[each.container], each) for each in changes):
            sizes = (await self._agents.working_sets([pod])).get(pod.uid, {})
            if self._current(tracked, pod.uid) is not pod:
                return
        plan = plan_resize(pod, changes, support, sizes)
        may_evict = tracked.autoscaler.mode == "InPlaceOrRecreate"
        if not may_evict and pod.qos_class == "Burstable":
            plan = _with_limits_kept(pod, plan, support, sizes)
        for held in plan.held:
            self._warn(pod, "ResizeHeld", f"Cannot set {held.change} in place: {held.reason}.")
        decisions = {(each.container, each.resource): each for each in changes.values()}
        if plan.changes:
            await self._send(
                tracked, pod, notes, {each: decisions[each.container, each.resource] for each in plan.changes}
            )
        elif may_evict and (
            stuck := [*refused, *(held.change for held in plan.held if held.cause not in ("busy", "usage"))]
        ):
            reason = f"It cannot be resized in place. {_reasons({change: wanted[change] for change in stuck})}"
            await self.evictor.evict(tracked, pod, reason, _keys(stuck))

    async def _send(self, tracked: Tracked, pod: Pod, notes: PodNotes, changes: Mapping[Change, Decision]) -> None:
        written = await self._patch(Write("resize", Ref.pod(pod), _reasons(changes), "Resized"), pod, changes)
        now = time.time()

        def as_refusals(seconds: float) -> tuple[Refusal, ...]:
            return tuple(
                Refusal(change.container, change.resource, change.request or 0, decision.is_urgent, now + seconds)
                for change, decision in changes.items()
            )

        if written.outcome is Outcome.DRY_RUN:
            _refuse(notes, as_refusals(REFUSED_SECONDS), now)  # Or the log would repeat it on every pass.
        elif written.reply.is_refusal:
            _refuse(notes, as_refusals(REFUSED_SECONDS), now)
            said = written.reply.message[:500]
            self._warn(pod, "ResizeRefused", f"The API server refused its resize, which is left for an hour: {said}")
            self._checkpoints.make_due(tracked)
        elif written.outcome is Outcome.DONE or written.reply.status is None:  # With no reply it may have landed.
            notes.asked = as_refusals(INFEASIBLE_SECONDS)
            if not pod.is_resize_pending:
                notes.cpu_limits = {each.name: each.limits.cpu for each in pod.containers if each.limits.cpu}
            note_raises(pod, notes, changes)
            for change in changes:
                tracked.record.note_change(pod.uid, change.container, change.resource, now)
            self._checkpoints.make_due(tracked)

    async def _undo(self, tracked: Tracked, pod: Pod, notes: PodNotes, support: Support) -> None:
        """The scheduler counts the larger of the spec and what runs, so an infeasible spec would block the node."""
        self._warn(pod, "ResizeInfeasible", "Its node can never fit the resize, which is taken back.")
        # The status echoes the runtime, where an agent's `cri` writer may have put a normalized or throttled quota.
        undoing = [
            replace(each, limit=notes.cpu_limits.get(each.container, each.limit)) if each.resource == "cpu" else each
            for each in undo_resize(pod)
        ]
        plan = _with_limits_kept(pod, plan_resize(pod, undoing, support, {}), support, {})
        if plan.changes:
            written = await self._patch(
                Write("undo_resize", Ref.pod(pod), "Took an infeasible resize back"), pod, plan.changes
            )
            if written.outcome is Outcome.FAILED and not written.reply.is_refusal:
                return
        _refuse(notes, notes.asked, time.time())
        # What did not happen starts no window, which would also keep InPlaceOrRecreate from evicting.
        notes.changed_at = {
            name: {resource: at for resource, at in times.items() if (name, resource) not in _keys(notes.asked)}
            for name, times in notes.changed_at.items()
        }
        notes.asked, notes.unproven = (), {}
        self._checkpoints.make_due(tracked)

    async def _patch(self, write: Write, pod: Pod, changes: Collection[Change]) -> Written:
        written = await self._actuator.resize(write, resize_patch(pod, changes)["spec"])
        if written.outcome is Outcome.DONE:
            self._outdated.append(pod)
        return written

    def _warn(self, pod: Pod, reason: str, message: str) -> None:
        self._actuator.announce(Ref.pod(pod), Notice("Warning", reason, message))


def _with_limits_kept(pod: Pod, plan: Plan, support: Support, sizes: Mapping[str, int]) -> Plan:
    """Where only the limit is in the way, as on Kubernetes 1.33, the request goes without it."""
    alone = [replace(held.change, limit=None) for held in plan.held if held.cause == "restart"]
    second = plan_resize(pod, [*plan.changes, *alone], support, sizes) if alone else plan
    if len(second.changes) <= len(plan.changes):
        return plan
    return Plan(second.changes, (*second.held, *(held for held in plan.held if held.cause != "restart")))


def _is_as_asked(pod: Pod, notes: PodNotes) -> bool:
    """Whether the resize in its spec is the controller's."""
    requests = {each.name: each.requests for each in pod.containers}
    return bool(notes.asked) and all(requests[each.container][each.resource] == each.request for each in notes.asked)


def _was_refused(pod: Pod, notes: PodNotes, change: Change, decision: Decision) -> bool:
    current = next(each.requests[change.resource] or 0 for each in pod.containers if each.name == change.container)
    request = change.request or 0
    return any(
        (each.container, each.resource, each.is_urgent) == (change.container, change.resource, decision.is_urgent)
        and time.time() < each.until
        and (request >= RETRY_UNDER * each.request if each.request > current else request < current)
        for each in notes.refusals
    )


def _refuse(notes: PodNotes, refusals: tuple[Refusal, ...], now: float) -> None:
    notes.refusals = (*(each for each in notes.refusals if each.until > now), *refusals)


def _keys(changes: Collection[Change] | Collection[Refusal]) -> set[tuple[str, str]]:
    return {(each.container, each.resource) for each in changes}


def _reasons(changes: Mapping[Change, Decision]) -> str:
    return ". ".join(f"Set {change} ({decision.reason})" for change, decision in changes.items())
