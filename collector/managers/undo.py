"""Taking back the throttles and the normalized quotas that enforcement wrote."""

import asyncio
import contextlib
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

from prometheus_client import CollectorRegistry

from collector.actuator.actuator import Actuator, Decision, Outcome, Vanished, WriteFailed
from collector.actuator.limit_files import LimitFiles, ManagedLimit
from collector.actuator.limit_writers import Write, writer_for
from collector.kube.cluster import Cluster
from collector.managers.checkpoint import Checkpoint
from collector.policy import enforcement
from collector.policy.pods import Container
from collector.runtime.cri import Cri
from collector.sampling.session import Session
from collector.series.events import EventLog

API_PATIENCE_SECONDS = 5.0
_API_POLL_SECONDS = 0.1
_TOPIC = "giving quotas back"


class Lifter:
    """Gives a borrower all its lent CPU again, and any other container the kubelet's quota. It only ever raises one."""

    def __init__(self, session: Session, cluster: Cluster, actuator: Actuator, write: Write) -> None:
        self._session = session
        self._cluster = cluster
        self._files = LimitFiles(session.sampler.plan.hierarchies)
        self._actuator = actuator
        self._write = write
        self._stuck: set[str] = set()

    async def lift(
        self, limit: ManagedLimit, why: str, *, normalization: Fraction = enforcement.ONE, is_in_flight: bool = False
    ) -> bool:
        """False if it failed. `is_in_flight`: the runtime may yet carry out a write that was sent to it."""
        try:
            found = self._files.read(limit)
        except (Vanished, WriteFailed) as error:
            return isinstance(error, Vanished)
        container = self._as_resized(limit)
        quota = enforcement.desired_limits(container, found, normalization=normalization).quota
        quota = quota or enforcement.kubelet_limits(container, found.period).quota
        assert quota
        assert found.quota
        if not (is_in_flight or 0 < found.quota < quota):
            return True
        subject = self._session.targets.cgroups.get(limit.path, self._session.targets.node)
        what = "Lifting a borrower's throttle" if limit.is_lent else "Putting back the kubelet's CPU quota"
        decision = Decision("limit", subject, f"{what}, as {why}", {"limit_cores": quota / found.period})
        outcome = await self._actuator.carry_out(decision, lambda: self._write(limit, quota, found.period))
        return outcome is not Outcome.FAILED

    async def insist(self, limit: ManagedLimit, why: str, *, is_in_flight: bool = False) -> None:
        """Returns once it is lifted or gone."""
        if not limit.is_lent:
            await self._wait_for_pods()
        pause, problems = enforcement.DEFAULTS.first_backoff, self._session.problems
        try:
            while not await self.lift(limit, why, is_in_flight=is_in_flight):
                self._stuck.add(limit.path)
                problems.report(
                    _TOPIC,
                    f"{len(self._stuck)} containers still have too small a CPU quota although {why}. "
                    "`cgpulse events` says why. Raising it needs a writable cgroup mount or the container runtime.",
                )
                await asyncio.sleep(pause)
                pause = min(2 * pause, enforcement.DEFAULTS.max_backoff)
        finally:
            self._stuck.discard(limit.path)
            if not self._stuck:
                problems.clear(_TOPIC)

    async def _wait_for_pods(self) -> None:
        """A container may have been resized while no agent ran."""
        for _ in range(round(API_PATIENCE_SECONDS / _API_POLL_SECONDS)):
            if not self._cluster.has_api or self._cluster.pods.heard_at is not None:
                return
            await asyncio.sleep(_API_POLL_SECONDS)

    def _as_resized(self, limit: ManagedLimit) -> Container:
        recorded, pod = limit.container, self._cluster.pod(limit.pod_uid)
        containers = pod.containers if pod and not pod.is_resize_pending else ()
        limits = next((each.limits for each in containers if each.name == recorded.name), recorded.accepted_limits)
        return replace(recorded, accepted_limits=limits)


async def lift_leftovers(file: Path, session: Session, cluster: Cluster, events: EventLog, cri: Cri | None) -> None:
    """For an agent that is not active, after one that was. This finishes that one's work, so it is never a dry run."""
    checkpoint = Checkpoint.load(file)
    write = writer_for(checkpoint.writer, LimitFiles(session.sampler.plan.hierarchies), cri, is_undoing=True)
    lifter = Lifter(session, cluster, Actuator(events, CollectorRegistry(), is_dry_run=False), write)
    await asyncio.gather(*(lifter.insist(limit, switched_off(limit)) for limit in checkpoint.quotas))
    with contextlib.suppress(OSError):  # Then the next start finds nothing to lift.
        await asyncio.to_thread(file.unlink)


def switched_off(limit: ManagedLimit) -> str:
    return f"{'colocation' if limit.is_lent else 'amplification'} is no longer active"
