"""Holds one limit of one container at its desired value.

CPU and memory have a keeper each, so a memory write that is slow, failing or contested never delays a throttle.
"""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from fractions import Fraction

from collector.actuator.actuator import Actuator, Decision, Outcome, Vanished, WriteFailed
from collector.actuator.limit_files import LimitFiles, ManagedLimit
from collector.actuator.limit_writers import Write
from collector.loops.pacing import wait_for_event
from collector.managers.view import View
from collector.policy import enforcement
from collector.policy.enforcement import UNLIMITED, Cgroup, Correction, EnforcementSettings
from collector.policy.pods import Pod
from collector.policy.resources import Amounts, Stated
from collector.sampling.targets import Target

RETRY_SECONDS = 1.0  # For a memory limit that is held back, and for a cgroup that cannot be read.
QUIET_SECONDS = 1.0  # A resize takes the kubelet several writes, and the watch may show it only after them.
MAX_QUIET_WAITS = 5
LEAVING_SHARE = Fraction(1, 4)  # Exiting and freeing memory take CPU, and an eviction is waiting for them.
_KINDS = {"QuotaConflict": "limit_conflict", "LentMemoryExceeded": "limit_held"}


@dataclass(frozen=True, slots=True)
class Tools:
    """What all keepers share."""

    view: View
    actuator: Actuator
    files: LimitFiles
    write: Write
    settings: EnforcementSettings
    throttle: Callable[[], Fraction]
    normalization: Callable[[], Fraction]
    on_first_set: Callable[["LimitKeeper"], None]
    on_failure_changed: Callable[[], None]


class LimitKeeper:
    def __init__(self, tools: Tools, target: Target, pod: Pod, limit: ManagedLimit, settled: Stated | None) -> None:
        """`settled`: the limits that the kubelet had accepted, if an earlier keeper knew."""
        self.target = target
        self.pod = pod
        self.limit = limit
        self.failure = ""
        self.is_writing = False
        self._tools = tools
        self._state = replace(enforcement.FRESH, settled_limits=settled)
        self._was_set = False
        self._woken = asyncio.Event()

    @property
    def record(self) -> ManagedLimit:
        """What undoing its writes takes. During a resize the pod's status can be an echo of them."""
        container = self.limit.container
        if not (self.pod.is_resize_pending and (settled := self._state.settled_limits)):
            return self.limit
        return replace(self.limit, container=replace(container, accepted_limits=settled))

    def wake(self) -> None:
        self._woken.set()

    async def run(self) -> None:
        """Until the container has gone."""
        with contextlib.suppress(Vanished):
            while True:
                self._woken.clear()
                await wait_for_event(self._woken, await self._reconcile())
                if not self.limit.is_lent:
                    await self._let_the_kubelet_finish()
        self._set_failure("")

    async def _let_the_kubelet_finish(self) -> None:
        """Meanwhile the container has at most its own limit, so there is no hurry."""
        for _ in range(MAX_QUIET_WAITS):
            self._woken.clear()
            if not await wait_for_event(self._woken, QUIET_SECONDS):
                return

    async def _reconcile(self) -> float | None:
        """How soon to look again unasked."""
        tools, target, pod = self._tools, self.target, self.pod
        container, resource = self.limit.container, self.limit.resource
        try:
            found = tools.files.read(self.limit)
        except WriteFailed as error:
            self._set_failure(str(error))
            return RETRY_SECONDS
        if found.quota == UNLIMITED and not self.limit.is_lent:
            # The kubelet sets no quota with exclusive CPUs or with cpuCFSQuota off, so there is none to divide.
            self._set_failure("")
            return None
        applied = self._state.applied
        if tools.actuator.is_dry_run:  # As if its writes had been made, or it would decide them over and over.
            found = replace(
                found, quota=applied.quota or found.quota, memory_limit=applied.memory or found.memory_limit
            )
        correction = enforcement.reconcile(
            pod,
            replace(container, lent_limits=Amounts(**{resource: container.lent_limits[resource]})),
            replace(found, has_exclusive_cpus=target in tools.view.pinned),
            self._state,
            tools.view.now(),
            throttle=max(tools.throttle(), LEAVING_SHARE) if pod.is_terminating else tools.throttle(),
            normalization=tools.normalization() if resource == "cpu" else enforcement.ONE,
            settings=tools.settings,
        )
        self._state = correction.state
        for notice in correction.notices:
            tools.actuator.note(Decision(_KINDS[notice.reason], target, notice.message))
            if self.limit.is_lent:
                tools.actuator.announce(notice, pod)
            else:  # It may record Events only about borrowers and its node.
                tools.actuator.announce(replace(notice, message=f"Pod {pod.key}: {notice.message}"), None)
        if correction.write:
            is_ours = applied.quota is not None and found.quota == applied.quota
            await self._carry_out(correction, found, follows_throttle=is_ours and self.limit.is_lent)
        if self._state.applied:
            self._set_failure("")
        if (wait := self._state.resume_at - tools.view.now()) > 0:
            return wait
        return RETRY_SECONDS if self._state.is_memory_exceeded else None

    async def _carry_out(self, correction: Correction, found: Cgroup, *, follows_throttle: bool) -> None:
        tools, limit, value = self._tools, self.limit, correction.write.quota or correction.write.memory
        assert value

        async def write() -> None:
            try:
                await tools.write(limit, value, found.period)
            except WriteFailed as error:
                self._set_failure(str(error))
                raise

        figures = {"limit_cores": value / found.period} if correction.write.quota else {"limit_bytes": float(value)}
        decision = Decision("limit", self.target, correction.reason, figures, is_routine=follows_throttle)
        self.is_writing = True  # And it stays so if the write is cancelled.
        outcome = await tools.actuator.carry_out(decision, write)
        self.is_writing = False
        if outcome is Outcome.VANISHED:
            raise Vanished
        self._state = enforcement.after_write(
            correction, outcome is not Outcome.FAILED, tools.view.now(), tools.settings
        )
        if outcome is Outcome.DONE and not self._was_set:
            self._was_set = True
            tools.on_first_set(self)

    def _set_failure(self, failure: str) -> None:
        if failure != self.failure:
            self.failure = failure
            self._tools.on_failure_changed()
