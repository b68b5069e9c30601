"""The controller's actuator. Each feature has its own, for its own mode; they share the rate limit and the Events."""

import asyncio
import logging
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from prometheus_client import CollectorRegistry

from collector.actuator.actuator import Gate, Outcome, Vanished, WriteFailed, count_decisions
from collector.actuator.api import PATIENCE_SECONDS, ApiSender, PatchKind, refusal
from collector.actuator.kube_events import KubeEvents
from collector.kube.ref import Ref
from collector.loops.pacing import TokenBucket
from collector.policy.eviction_api import Reply, eviction_body
from collector.policy.notice import Notice
from collector.policy.pods import Json, Pod
from collector.series.cooldowns import Cooldowns

log = logging.getLogger(__name__)

EVENT_BURST = 200  # Of one reason, after which there is one more each second.


@dataclass(frozen=True, slots=True)
class Change:
    kind: str  # A label of the metric, such as "share_resize".
    subject: Ref
    reason: str  # A sentence for the log, with no full stop.
    event: str = ""  # The reason of a Normal Event with that sentence, made once the write has succeeded.
    is_routine: bool = False  # Logged only if it fails.
    is_contested: bool = False  # Others write it too, so a 409 is no failure: the version that it was for has VANISHED.


class Written(NamedTuple):
    outcome: Outcome
    reply: Reply  # Its status is None in a dry run, and if there was no reply.


class Outlet:
    """What the actuators of one controller share."""

    def __init__(
        self, api: ApiSender, registry: CollectorRegistry, rate: int, time_to_write: Callable[[], float]
    ) -> None:
        """`time_to_write` gives the seconds in which a write must land, and 0 unless this replica leads."""
        self.api = api
        self.decisions = count_decisions(registry)
        self.events = KubeEvents(api, socket.gethostname(), Cooldowns(EVENT_BURST, 1), 5 * EVENT_BURST)
        self.time_to_write = time_to_write
        self._writes = TokenBucket(rate, 1 / rate)
        self._turns = asyncio.Lock()

    async def wait_for_turn(self) -> None:
        """First come, first served."""
        async with self._turns:
            await asyncio.sleep(self._writes.take(time.monotonic()))


class ClusterActuator(Gate[Change]):
    """A write never raises and is never repeated: the caller's next pass decides afresh. A 404 is VANISHED."""

    def __init__(self, outlet: Outlet, *, is_dry_run: bool, needs_lease: bool = True) -> None:
        super().__init__(outlet.decisions, _log, is_dry_run=is_dry_run)
        self._outlet = outlet
        self._queue = asyncio.Lock()  # Only its first write waits at the outlet, so features take turns.
        self._time_to_write = outlet.time_to_write if needs_lease else lambda: PATIENCE_SECONDS

    async def patch(
        self, change: Change, patch: Json | Sequence[Json], how: PatchKind = "merge", subresource: str = ""
    ) -> Written:
        """A JSON patch is a list. The others carry the subject's UID, so that they miss a newer object of its name."""
        if not isinstance(patch, Sequence) and change.subject.uid:
            patch = {**patch, "metadata": {**patch.get("metadata", {}), "uid": change.subject.uid}}
        return await self._write(change, "PATCH", subresource, patch, how)

    async def resize(self, change: Change, spec: Json) -> Written:
        """`spec` is like {"containers": [{"name": ..., "resources": ...}]}. Sidecars are under "initContainers"."""
        return await self.patch(change, {"spec": spec}, "strategic-merge", "resize")

    async def evict(self, change: Change, pod: Pod) -> Written:
        """With the pod's own grace period. `reply.result` says what a refusal means."""
        return await self._write(
            change, "POST", "eviction", eviction_body(pod, pod.grace_seconds, "cgpulse-controller")
        )

    async def create(self, change: Change, item: Json) -> Written:
        return await self._write(change, "POST", "", item)

    async def delete(self, change: Change) -> Written:
        uid = change.subject.uid
        return await self._write(change, "DELETE", "", {"preconditions": {"uid": uid}} if uid else {})

    def announce(self, subject: Ref, notice: Notice) -> None:
        """Makes a Kubernetes Event, unless it repeats a recent one. Only an active leader does."""
        if not self.is_dry_run and self._time_to_write():
            self._outlet.events.announce_on(subject, notice)

    async def _write(
        self, change: Change, method: str, subresource: str, body: object, how: PatchKind = "merge"
    ) -> Written:
        subject, reply = change.subject, Reply()
        suffix = f"/{subresource}" if subresource else ""
        is_creation = method == "POST" and not subresource

        async def write() -> None:
            nonlocal reply
            async with self._queue:
                await self._outlet.wait_for_turn()
            if not (patience := min(self._time_to_write(), PATIENCE_SECONDS)):
                raise WriteFailed("This replica is not the leader.")
            reply = await self._outlet.api.send(
                method, subject.collection if is_creation else subject.path + suffix, body, how, patience
            )
            # A 404 that names no object is of a subresource or kind that this cluster lacks.
            if reply.status == 404 and not is_creation and ((reply.body or {}).get("details") or {}).get("name"):
                raise Vanished
            if reply.status == 409 and change.is_contested:
                raise Vanished
            verb = "create" if method == "POST" else method.lower()
            if cause := refusal(reply, f"{verb} {subject.plural}{suffix}", "controller"):
                raise WriteFailed(cause)

        outcome = await self.carry_out(change, write)
        if outcome is Outcome.DONE and change.event:
            self.announce(subject, Notice("Normal", change.event, change.reason))
        return Written(outcome, reply)


def _log(change: Change, outcome: Outcome, text: str) -> None:
    line = "".join(letter if letter.isprintable() else " " for letter in f"{change.subject}: {text}"[:2000])
    log.log(logging.WARNING if outcome is Outcome.FAILED else logging.INFO, "%s %s", change.kind, line)
