"""A sampler at work on an event loop: its news, its upkeep, and waiting for its sweeps."""

import asyncio
import contextlib
import errno
import logging
import os
import secrets
import time
from dataclasses import dataclass
from pathlib import Path

from collector.errors import UserError
from collector.loops.problems import Problems
from collector.sampling import budget
from collector.sampling.discovery import Discovery
from collector.sampling.files import Format
from collector.sampling.metrics import Table
from collector.sampling.mounts import find_hierarchies
from collector.sampling.native import Notice, NoticeKind, Sampler, SamplerFull, trim_heap
from collector.sampling.plan import Plan, make_plan
from collector.sampling.pod_tree import narrow_to_pod
from collector.sampling.targets import Targets

log = logging.getLogger(__name__)

_UPKEEP_INTERVAL = 5.0
_CATCHING_UP_SECONDS = 15.0
_HEALED_AFTER_NS = 60 * 10**9  # A file that still fails is tried several times in that while.
_WORTH_A_TRIM = 32  # Targets forgotten at once. So many have swollen the heap.
_CURES = {errno.EOPNOTSUPP: "Boot with psi=1.", errno.EMFILE: "Raise the limit on open files."}


@dataclass
class _Failing:
    message: str
    count: int = 0
    last_ns: int = 0


def plan_for(cgroup_root: Path, proc_root: Path, pod_uid: str | None = None) -> Plan:
    if not proc_root.is_dir():
        raise UserError(f"Cannot read {proc_root}: it is not a directory. Point --proc-root at the host's /proc.")
    hierarchies = find_hierarchies(cgroup_root, proc_root)
    return make_plan(narrow_to_pod(hierarchies, pod_uid) if pod_uid else hierarchies, proc_root)


class Session:
    def __init__(self, sampler: Sampler, sys_root: Path = Path("/sys"), memory_limit: int | None = None) -> None:
        self.instance = secrets.token_hex(8)
        self.start_time = time.time()
        self.sampler = sampler
        self.problems = Problems()
        self.source_interval_ns = 0  # Set by a source that is slower than the sweeps.
        self.targets = Targets(sampler, sys_root)
        self.discovery = None
        if sampler.plan.hierarchies.folders:
            self.discovery = Discovery(self.targets, self.problems, budget.cgroup_budget(memory_limit))
        self._waiting: dict[int, asyncio.Event] = {}  # By sequence.
        self._failing: dict[tuple[str, str], _Failing] = {}  # By file name and failure.
        self._reopens = 0
        self._last_slow_read_ns = 0
        self._memory_limit = memory_limit
        self._descriptors_by_limit = budget.descriptors_by_limit()
        self._will_flush = False
        if self.discovery:
            for name, message in sampler.plan.missing_controllers().items():
                self.problems.report(f"{name} controller", message)

    @classmethod
    def for_plan(
        cls, plan: Plan, interval: float, detail_interval: float, sys_root: Path, memory_limit: int | None = None
    ) -> "Session":
        # In a copy nothing ties a child's counters to its parent's, and an edited file may be a new inode.
        is_live = plan.hierarchies.is_live
        if is_live:
            budget.raise_descriptor_limit()
        descriptors = budget.descriptor_budget(memory_limit) if is_live else 0
        return cls(Sampler(plan, interval, detail_interval, descriptors, skip=is_live), sys_root, memory_limit)

    @property
    def source(self) -> str:
        return self.sampler.plan.hierarchies.version if self.discovery else "cadvisor"

    async def run(self) -> None:
        """Samples until cancelled."""
        loop = asyncio.get_running_loop()
        try:
            if self.discovery:
                self.discovery.walk()
            self.sampler.on_work = self._flush_soon
            loop.add_reader(self.sampler.event_fd, self._on_news)
            self.sampler.start()
            async with asyncio.TaskGroup() as tasks:
                if self.discovery:
                    tasks.create_task(self.discovery.follow())
                while True:
                    self.targets.awake_until_ns = due_ns = self.sampler.now() + round(_UPKEEP_INTERVAL * 1e9)
                    await asyncio.sleep(_UPKEEP_INTERVAL)
                    if self.sampler.now() - due_ns > _UPKEEP_INTERVAL * 1e9:
                        # The process was stopped. What ended just before has yet to be saved from its rings.
                        await asyncio.sleep(_CATCHING_UP_SECONDS)
                    self.upkeep()
        finally:
            loop.remove_reader(self.sampler.event_fd)
            self.sampler.stop()
            if self.discovery:
                self.discovery.close()

    async def wait_for_sweep(self, sequence: int) -> None:
        """Python is woken only for sweeps that somebody waits for."""
        if self.sampler.sequence() >= sequence:
            return
        if sequence not in self._waiting:
            self._waiting[sequence] = asyncio.Event()
            self.sampler.notify_at(min(self._waiting))
        await self._waiting[sequence].wait()

    async def wait_until_complete(self) -> None:
        """Until each target so far has had its first sample, or a read seems to have stalled."""
        await self.wait_for_sweep(1)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(5):
                while self.sampler.stats().unread_tables or self.take_notices():  # noqa: ASYNC110
                    await asyncio.sleep(0.01)
            async with asyncio.timeout(0.15):  # On v2 the node's fast memory figure follows its first memory.stat.
                await self.wait_for_sweep(self.sampler.sequence() + 1)

    def take_notices(self) -> int:
        notices = list(self.sampler.notices())
        for notice in notices:
            with contextlib.suppress(SamplerFull):  # A device is reported again at its next read.
                self._handle(notice)
        return len(notices)

    def _handle(self, notice: Notice) -> None:
        target = self.targets.by_handle(notice.handle)
        if notice.kind is NoticeKind.DEVICE_SEEN:
            self.targets.device_seen(notice.handle, notice.table, notice.key)
        elif notice.kind is NoticeKind.FIRST_FAILURE:
            self._report_failure(notice, target.path if target else "a removed cgroup")
        elif target and notice.kind is NoticeKind.DEVICE_GONE:
            self.targets.remove(target)
        elif target and notice.table is Table.MEMORY:
            self._last_slow_read_ns = self.sampler.now()
            self.problems.report(
                "slow reads",
                f"memory.stat of {target.path!r} is slow to read, so it is read less often. The usual cause is "
                "many dying cgroups, kept alive by their page cache.",
            )

    def _report_failure(self, notice: Notice, path: str) -> None:
        name = notice.file.name
        if notice.failure == "missing":
            # Usual: an older kernel, or a controller that is not enabled for that part of the tree.
            log.info("Some cgroups, such as %r, have no %s; its metrics are absent there.", path, name)
            return
        if notice.failure == "garbled":
            message = f"Cannot parse {name} of {path!r}, so its metrics are absent. Please report its content."
        elif notice.file.format is Format.PROCESSES and notice.errno in (errno.EACCES, errno.EPERM):
            message = (
                "Descriptors and sockets of other users' processes are not counted. To count them, run as root "
                "with CAP_SYS_PTRACE and CAP_DAC_READ_SEARCH."
            )
        else:
            self._follow_descriptor_limit()
            cure = _CURES.get(notice.errno, "Run `cgpulse doctor` for the cure.")
            message = f"Cannot read {name} of {path!r}: {os.strerror(notice.errno)}. Its metrics are absent. {cure}"
        self._failing[name, notice.failure] = _Failing(message)
        self.problems.report(f"{notice.failure} {name}", message)

    def _on_news(self) -> None:
        os.eventfd_read(self.sampler.event_fd)
        newest = self.sampler.sequence()
        for sequence in [sequence for sequence in self._waiting if sequence <= newest]:
            self._waiting.pop(sequence).set()
        if self._waiting:
            self.sampler.notify_at(min(self._waiting))
        self.take_notices()

    def _flush_soon(self) -> None:
        def flush() -> None:
            self._follow_descriptor_limit()  # Before a new cgroup's files are opened.
            self._will_flush = False
            self.sampler.flush()

        if not self._will_flush:
            self._will_flush = True
            asyncio.get_running_loop().call_soon(flush)

    def _follow_descriptor_limit(self) -> None:
        """prlimit can change it under a running agent."""
        earlier, self._descriptors_by_limit = self._descriptors_by_limit, budget.descriptors_by_limit()
        if earlier == self._descriptors_by_limit or not self.sampler.descriptor_budget:
            return
        self.sampler.set_descriptor_budget(budget.descriptor_budget(self._memory_limit))
        # The limit is on a descriptor's number, and the lowest are held by files that may not be read for a minute.
        for cgroup in self.targets.cgroups.values():
            for table in cgroup.tables:
                self.sampler.refresh(cgroup.handle, table)

    def upkeep(self) -> None:
        ended = len(self.targets.ended)
        self.targets.expire()
        self.sampler.shrink()
        if ended - len(self.targets.ended) > _WORTH_A_TRIM:
            trim_heap()
        self._follow_descriptor_limit()
        stats = self.sampler.stats()
        for (name, failure), failing in self._failing.items():
            if stats.failures[name, failure] > failing.count:
                failing.count, failing.last_ns = stats.failures[name, failure], self.sampler.now()
                self.problems.report(f"{failure} {name}", failing.message)
            elif self.sampler.now() - failing.last_ns > _HEALED_AFTER_NS:
                self.problems.clear(f"{failure} {name}")
        # The count includes other tables, which may rest for good.
        if not stats.slow_tables or self.sampler.now() - self._last_slow_read_ns > _HEALED_AFTER_NS:
            self.problems.clear("slow reads")
        reopens = sum(lane.reopens for lane in stats.lanes.values())
        if reopens > self._reopens and self.sampler.descriptor_budget:
            needed = budget.descriptors_needed(len(self.targets.cgroups))
            self.problems.report(
                "descriptors",
                "There is too little memory to keep every cgroup file open, so sampling costs more CPU. Raise the "
                "agent's memory limit."
                if self.sampler.descriptor_budget < self._descriptors_by_limit
                else "There are too few descriptors to keep every cgroup file open, so sampling costs more CPU. Raise "
                f"the hard limit on open files (ulimit -Hn) to {needed} or more.",
            )
        elif stats.descriptors < self.sampler.descriptor_budget / 2:
            self.problems.clear("descriptors")
        self._reopens = reopens
