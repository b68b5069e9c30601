"""Cuts short the grace period of terminating borrowers when memory is running out.

A second eviction would not: the API server takes the shorter period, and the kubelet waits out the first.
"""

import math

from collector.actuator import containers
from collector.actuator.actuator import Actuator, Decision, Outcome
from collector.managers.view import Borrower, View
from collector.policy.eviction import EvictionSettings, Pressure, pods_to_hurry
from collector.policy.pods import Pod
from collector.runtime.cri import Cri


class Hurrier:
    def __init__(self, view: View, actuator: Actuator, cri: Cri | None, settings: EvictionSettings) -> None:
        self._view = view
        self._actuator = actuator
        self._cri = cri
        self._settings = settings
        self._terminating_since: dict[str, float] = {}  # By UID.
        self._not_before: dict[str, float] = {}  # By container id.
        for pod in view.pods:
            self._note_pod(None, pod)
        view.cluster.pods.on_changed.append(self._note_pod)

    def pick(self, pressure: Pressure) -> list[tuple[Borrower, str]]:
        """The containers to pass to `kill`, with the reason. Those that borrow no memory are left to the kubelet."""
        if not self._terminating_since:
            self._not_before.clear()
            return []
        view, now = self._view, self._view.now()
        reasons = pods_to_hurry(view.pods, pressure, self._terminating_since, now, self._settings)
        picked = [
            (each, reasons[each.pod.uid])
            for each in view.borrowers
            if each.pod.uid in reasons and each.container.borrows("memory")
            if now >= self._not_before.get(each.target.identity.container_id, now)
        ]
        self._not_before |= {each.target.identity.container_id: math.inf for each, _ in picked}
        return picked

    async def kill(self, borrower: Borrower, reason: str) -> None:
        target, pod, container = borrower
        container_id = target.identity.container_id
        decision = Decision("eviction", target, f"Killing the container {container.name} of {pod.key}. {reason}")
        if await self._actuator.carry_out(decision, lambda: containers.kill(self._cri, container_id)) is Outcome.FAILED:
            self._not_before[container_id] = self._view.now() + self._settings.first_backoff

    def _note_pod(self, old: Pod | None, new: Pod | None) -> None:
        if new and new.is_borrower and new.is_terminating and not new.is_finished:
            self._terminating_since.setdefault(new.uid, self._view.now())
        elif old:
            self._terminating_since.pop(old.uid, None)
