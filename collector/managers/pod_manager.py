"""The pod resource manager: gives each lent or normalized limit a keeper, and gives back the quotas that lose theirs.

The switches that are active share one, which is the only writer of limits. Those in a dry run share another, so they
contribute nothing to what is written.
"""

import asyncio
import contextlib
import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Gauge, Histogram

from collector.actuator.actuator import Actuator
from collector.actuator.limit_files import LimitFiles, ManagedLimit, NotManaged
from collector.actuator.limit_writers import writer_for
from collector.config import Mode, Settings
from collector.kube.cluster import uid_on_node
from collector.loops.pacing import wait_for_event
from collector.loops.worker import Worker
from collector.managers.checkpoint import Checkpoint
from collector.managers.limit_keeper import LimitKeeper, Tools
from collector.managers.throttler import Throttler
from collector.managers.undo import Lifter, switched_off
from collector.managers.view import Borrower, View
from collector.policy.enforcement import ONE
from collector.policy.pods import Container, Pod
from collector.policy.resources import NOTHING, RESOURCES, Resource
from collector.runtime.cri import Cri
from collector.sampling.layout import SECOND
from collector.sampling.targets import Target

PASS_SECONDS = 30.0  # Only a safety net: inotify tells of each write to a limit.
BLIND_PASS_SECONDS = 0.5  # For lent limits only.
EXIT_SECONDS = 1.5

_Key = tuple[Target, Resource]


class _Stray(NamedTuple):
    """A quota that has no keeper any more, and may still be ours."""

    limit: ManagedLimit
    is_in_flight: bool = False


class PodManager:
    def __init__(
        self, settings: Settings, view: View, actuator: Actuator, registry: CollectorRegistry, cri: Cri | None
    ) -> None:
        """It serves the switches whose mode is the actuator's. Make it before the cluster's watch runs."""
        session, colocation = view.session, settings.colocation
        assert session.discovery
        mode: Mode = "dry-run" if actuator.is_dry_run else "active"
        self.throttler = Throttler(view, actuator, colocation.for_throttle, self._wake_lent_quotas)
        self._view = view
        self._discovery = session.discovery
        self._settings = settings
        self._is_active = mode == "active"
        self._lends = colocation.mode == mode
        self._normalizes = settings.amplification.mode == mode
        self._normalization = ONE
        self._files = LimitFiles(session.sampler.plan.hierarchies)
        write = writer_for(colocation.writer, self._files, cri)
        self._lifter = Lifter(session, view.cluster, actuator, write)
        self._tools = Tools(
            view,
            actuator,
            self._files,
            write,
            colocation.for_enforcement,
            lambda: self.throttler.throttle.factor,
            lambda: self._normalization,
            self._note_delay,
            self._report_failures,
        )
        self._keepers: dict[_Key, LimitKeeper] = {}
        self._keeping: dict[_Key, asyncio.Task[None]] = {}
        self._releasing: dict[str, asyncio.Task[None]] = {}
        self._has_news = asyncio.Event()
        self._is_unsaved = asyncio.Event()
        self._is_incomplete = False
        self._started_ns = 0
        if self._lends:
            self._delay = Histogram(
                "cgpulse_enforcement_delay_seconds",
                "From when a borrower's cgroup appeared until its lent limit was set.",
                ["resource"],
                buckets=(0.05, 0.1, 0.25, 0.5, 1, 2.5, 10),
                registry=registry,
            )
            ratio = Gauge(
                "cgpulse_throttle_ratio", "The share of their lent CPU that borrowers may use.", registry=registry
            )
            ratio.set_function(lambda: float(self.throttler.throttle.factor))
        if self._normalizes:
            ratio = Gauge("cgpulse_cpu_normalization_ratio", "What CPU limits are divided by.", registry=registry)
            ratio.set_function(lambda: float(self._normalization))

        self._checkpoint = Checkpoint.load(settings.checkpoint_file) if self._is_active else Checkpoint()
        self._strays = {limit.path: _Stray(limit) for limit in self._checkpoint.quotas}
        if self._lends:
            view.assume(self._checkpoint.node, self._checkpoint.pods)
        view.on_changed.append(self._has_news.set)
        for mirror in (view.cluster.pods, view.cluster.nodes):
            mirror.on_sync_changed.append(self._has_news.set)
        session.targets.on_limits_changed.append(self._wake)

    async def run(self) -> None:
        view = self._view
        self._started_ns, passed_at, looked_at = view.session.sampler.now(), view.now(), view.now()
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self.throttler.run())
                if self._is_active:
                    tasks.create_task(self._keep_checkpoint(tasks))
                self._assign_keepers(tasks)
                while True:
                    # By the clock, or on a node that always has news no pass would ever come.
                    lent = [keeper for keeper in self._keepers.values() if keeper.limit.is_lent]
                    is_hurried = (lent and self._discovery.is_blind) or self._is_incomplete
                    pass_at = passed_at + PASS_SECONDS
                    look_at = looked_at + BLIND_PASS_SECONDS if is_hurried else math.inf
                    has_news = await wait_for_event(self._has_news, min(pass_at, look_at) - view.now())
                    due: list[LimitKeeper] = []
                    if (now := view.now()) >= pass_at:
                        due, passed_at = list(self._keepers.values()), now
                    elif now >= look_at:
                        due, looked_at = lent, now
                    for keeper in due:
                        keeper.wake()
                    if has_news or self._is_incomplete or now >= pass_at:
                        self._assign_keepers(tasks)
        finally:
            await self._lift_throttles()

    def _assign_keepers(self, tasks: asyncio.TaskGroup) -> None:
        self._has_news.clear()
        self._follow_normalization()
        wanted = {(target, limit.resource): (pod, limit) for target, pod, limit in self._managed_limits()}
        self.throttler.follow(
            [
                Borrower(target, pod, limit.container)
                for (target, resource), (pod, limit) in wanted.items()
                if resource == "cpu" and limit.is_lent
            ]
        )
        for key in self._keepers.keys() - wanted.keys():
            keeper = self._keepers.pop(key)
            if task := self._keeping.pop(key, None):
                task.cancel()
            if keeper.failure:
                self._report_failures()
            if self._is_active and keeper.limit.resource == "cpu" and not keeper.target.ended_ns:
                self._strays[keeper.limit.path] = _Stray(keeper.record, keeper.is_writing)
        for key, (pod, limit) in wanted.items():
            if key not in self._keepers:
                self._add_keeper(tasks, key, pod, limit)
            elif ((keeper := self._keepers[key]).pod, keeper.limit) != (pod, limit):
                keeper.pod, keeper.limit = pod, limit
                keeper.wake()
        for path, stray in self._strays.items():
            # Until the API has answered, normalized quotas stay as they are: a restart is no reason to rewrite them.
            is_undecided = self._normalizes and not stray.limit.is_lent and self._view.cluster.heard_at is None
            if path not in self._releasing and not is_undecided:
                self._releasing[path] = tasks.create_task(self._release(stray))
        self._is_unsaved.set()

    def _add_keeper(self, tasks: asyncio.TaskGroup, key: _Key, pod: Pod, limit: ManagedLimit) -> None:
        target, settled = key[0], None
        if limit.resource == "cpu" and (stray := self._strays.pop(limit.path, None)):
            settled = stray.limit.container.accepted_limits
            if task := self._releasing.pop(limit.path, None):
                task.cancel()
        target.has_lent_limits |= self._is_active and limit.is_lent
        self._keepers[key] = keeper = LimitKeeper(self._tools, target, pod, limit, settled)
        if limit.is_lent or not self._is_active:  # An online container's waits until the checkpoint could undo it.
            self._keeping[key] = tasks.create_task(keeper.run())

    def _follow_normalization(self) -> None:
        node = self._view.node
        ratio: Fraction = node.normalization if node and self._normalizes else ONE
        if ratio != self._normalization:
            self._normalization = ratio
            for keeper in self._keepers.values():
                keeper.wake()

    def _managed_limits(self) -> Iterator[tuple[Target, Pod, ManagedLimit]]:
        self._is_incomplete = False
        for target, pod, container, resource in self._managed():
            if target.is_pushed or not (mount := self._files.mount(resource)):
                continue
            if not (inode := self._discovery.inode(target, mount)):
                self._is_incomplete = True  # On v1 a cgroup comes to its hierarchies one by one.
                continue
            if container.id != target.identity.container_id:  # The API learns it a second later.
                container = replace(container, id=target.identity.container_id)
            kept = self._keepers.get((target, resource))
            if kept and (kept.limit.container, kept.limit.inode) == (container, inode):
                yield target, pod, kept.limit
                continue
            with contextlib.suppress(NotManaged):  # Such as a Kata VM's cgroup.
                yield target, pod, ManagedLimit(resource, uid_on_node(pod), container, target.path, inode)

    def _managed(self) -> Iterator[tuple[Target, Pod, Container, Resource]]:
        view = self._view
        for borrower in view.borrowers if self._lends else ():
            yield from ((*borrower, resource) for resource in RESOURCES if borrower.container.borrows(resource))
        if self._normalization == 1 or view.cluster.heard_at is None:
            return
        has_lent_quotas = self._lends or self._settings.colocation.mode == "active"
        for target, pod, container in view.containers():
            is_exempt = target in view.pinned or pod.wants_exclusive_cpus
            if container.limits.cpu and not is_exempt and not (has_lent_quotas and container.borrows("cpu")):
                yield (
                    target,
                    pod,
                    replace(container, lent_limits=NOTHING) if container.lent_limits else container,
                    "cpu",
                )

    async def _release(self, stray: _Stray) -> None:
        limit = stray.limit
        if limit.is_lent:
            why = "its pod is no longer known as a borrower" if self._lends else switched_off(limit)
        else:
            why = "it is no longer normalized" if self._normalizes else switched_off(limit)
        await self._lifter.insist(limit, why, is_in_flight=stray.is_in_flight)
        del self._strays[limit.path], self._releasing[limit.path]
        self._is_unsaved.set()

    async def _lift_throttles(self) -> None:
        """Normalized quotas stay while the node offers more CPUs. After a cleanup, no agent may follow this one."""
        if not self._is_active:
            return
        lifts = (
            self._lifter.lift(
                limit,
                "the agent stops",
                normalization=self._normalization if limit.is_lent else ONE,
                is_in_flight=is_in_flight,
            )
            for limit, is_in_flight in self._quotas()
            if limit.is_lent or limit.path in self._releasing
        )
        with contextlib.suppress(TimeoutError):  # The checkpoint leaves the rest to the next start.
            async with asyncio.timeout(EXIT_SECONDS):
                await asyncio.gather(*lifts)

    def _quotas(self) -> list[tuple[ManagedLimit, bool]]:
        kept = ((each.record, each.is_writing) for each in self._keepers.values() if each.limit.resource == "cpu")
        return [*kept, *self._strays.values()]

    async def _keep_checkpoint(self, tasks: asyncio.TaskGroup) -> None:
        view, file, disk = self._view, self._settings.checkpoint_file, Worker("checkpoint")
        try:
            while True:
                await self._is_unsaved.wait()
                self._is_unsaved.clear()
                checkpoint, waiting = self._as_checkpoint(), self._keepers.keys() - self._keeping.keys()
                try:
                    if checkpoint != self._checkpoint:
                        await disk.run(functools.partial(checkpoint.save, file))
                except OSError as error:
                    view.session.problems.report(
                        "checkpoint",
                        f"Cannot save {file}: {error.strerror}. No further quota is normalized, and after a crash "
                        "throttles would stay until an active agent reaches the API. Make room there, or point "
                        "--state-dir at a writable folder.",
                    )
                else:
                    self._checkpoint = checkpoint
                    view.session.problems.clear("checkpoint")
                    for key in waiting & self._keepers.keys() - self._keeping.keys():
                        self._keeping[key] = tasks.create_task(self._keepers[key].run())
        finally:
            disk.stop()

    def _as_checkpoint(self) -> Checkpoint:
        view, quotas = self._view, tuple(limit for limit, _ in self._quotas())
        pinned = {target.identity.pod_uid for target in view.pinned}
        pods = (pod for pod in view.pods if (pod.is_borrower and not pod.is_finished) or uid_on_node(pod) in pinned)
        return Checkpoint(self._settings.colocation.writer, view.node, tuple(pods) if self._lends else (), quotas)

    def _wake(self, target: Target) -> None:
        for resource in RESOURCES:
            if keeper := self._keepers.get((target, resource)):
                keeper.wake()

    def _wake_lent_quotas(self) -> None:
        for keeper in self._keepers.values():
            if keeper.limit.resource == "cpu" and keeper.limit.is_lent:
                keeper.wake()

    def _note_delay(self, keeper: LimitKeeper) -> None:
        if keeper.limit.is_lent and (added_ns := keeper.target.added_ns) > self._started_ns:
            self._delay.labels(keeper.limit.resource).observe(self._view.now() - added_ns / SECOND)

    def _report_failures(self) -> None:
        problems = self._view.session.problems
        for kind, is_lent, is_served in (("lent", True, self._lends), ("normalized", False, self._normalizes)):
            failures = [
                each.failure for each in self._keepers.values() if each.failure and each.limit.is_lent == is_lent
            ]
            if failures:
                problems.report(f"{kind} limits", f"{len(failures)} {kind} limits are not enforced. {failures[0]}")
            elif is_served:
                problems.clear(f"{kind} limits")
