"""Keeps the targets in step with the cgroup tree: by inotify, with a periodic walk as the safety net."""

import asyncio
import contextlib
import errno
import os
import time
from collections import defaultdict, deque
from dataclasses import dataclass, field
from pathlib import Path

import psutil
from inotify_simple import INotify, flags

from collector.loops.problems import Problems
from collector.sampling.metrics import BY_NAME
from collector.sampling.native import SamplerFull
from collector.sampling.targets import Kind, Target, Targets, as_text

MAX_PATH_BYTES = 3500
WALK_INTERVAL = 300.0
_BATCH_DELAY = 0.01  # A runtime makes a cgroup in each hierarchy and then sets its limits: take those together.
_CHURN_BATCH_DELAY = 0.06  # Waking up costs more than the work, so a steady stream is taken in larger batches.
_FOLDER_EVENTS = flags.CREATE | flags.DELETE | flags.MOVED_FROM | flags.MOVED_TO | flags.ONLYDIR
_LOST_TRACK = flags.Q_OVERFLOW | flags.MOVED_FROM | flags.MOVED_TO
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
_KUBELET_ROOTS = (b"kubelet", b"kubelet.slice")  # Where kind and its like put kubepods.
_WATCHED_LIMITS = ("cpu_quota_microseconds", "memory_limit_bytes")

Found = defaultdict[bytes, dict[Path, int]]  # By relative path: its inode in each hierarchy.


@dataclass(slots=True)
class _Cgroup:
    target: Target
    inodes: dict[Path, int]
    left: set[Path] = field(default_factory=set)  # Coming back to one of these restarts its counters.


class Discovery:
    def __init__(self, targets: Targets, problems: Problems, most_cgroups: int) -> None:
        self._targets = targets
        self._most_cgroups = most_cgroups
        self._problems = problems
        plan = targets.sampler.plan
        self._roots = {folder: os.fsencode(folder) + b"/" for folder in plan.hierarchies.folders.values()}
        # The files themselves are watched: a folder's watch would also wake us for each change of memory.events.
        limits = [plan.ordinary[BY_NAME[name]].files[0] for name in _WATCHED_LIMITS if BY_NAME[name] in plan.ordinary]
        self._limit_files = {
            root: [b"/" + file.name.encode() for file in limits if plan.folder(file) == root] for root in self._roots
        }
        self._cgroups: dict[bytes, _Cgroup] = {}
        self._watches: dict[tuple[Path, bytes], list[int]] = {}
        self._watched: dict[int, tuple[Path, bytes]] = {}
        self._inotify: INotify | None = None
        self._newcomers: set[bytes] = set()  # Found, and about to be adopted.
        self._reported: set[str] = set()  # Topics of the problems that were met in the last walk, or since.
        self._boot_time = psutil.boot_time()

    @property
    def watch_count(self) -> int:
        return len(self._watched)

    @property
    def is_blind(self) -> bool:
        """Whether some folder has no watch, so that a new cgroup or a write to a limit could go unnoticed."""
        return not self._reported.isdisjoint(("inotify", "listing"))

    def inode(self, target: Target, root: Path) -> int | None:
        """Of the target's folder in that hierarchy, as it was discovered."""
        cgroup = self._cgroups.get(target.path[1:].encode())
        return cgroup.inodes.get(root) if cgroup and cgroup.target is target else None

    def close(self) -> None:
        if self._inotify:
            self._inotify.close()

    async def follow(self) -> None:
        """Runs until cancelled."""
        loop = asyncio.get_running_loop()
        walked_at, walk_took, handled_at = loop.time(), 0.0, 0.0
        while True:
            # Without watches only a walk finds new cgroups: walk as often as a fiftieth of a core allows.
            walk_at = walked_at + (max(1, 50 * walk_took) if self.is_blind else WALK_INTERVAL)
            if loop.time() < walk_at and await self._wait_for_events(walk_at):
                await asyncio.sleep(max(_BATCH_DELAY, handled_at + _CHURN_BATCH_DELAY - loop.time()))
                self.handle_events()
                handled_at = loop.time()
            else:
                started = time.thread_time()
                self.walk()
                walked_at, walk_took = loop.time(), time.thread_time() - started

    async def _wait_for_events(self, deadline: float) -> bool:
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        with contextlib.ExitStack() as stack, contextlib.suppress(TimeoutError):
            if self._inotify:
                loop.add_reader(self._inotify, readable.set)
                stack.callback(loop.remove_reader, self._inotify)
            async with asyncio.timeout_at(deadline):
                await readable.wait()
        return readable.is_set()

    def walk(self) -> None:
        """Compares the whole tree with what is known."""
        earlier, self._reported = self._reported, set()
        try:
            self._inotify = self._inotify or INotify()
        except OSError:
            self._go_blind("fs.inotify.max_user_instances")
        found: Found = defaultdict(dict)
        for root in self._roots:
            self._scan(root, b"", found)
        known = {(root, path) for path, cgroup in self._cgroups.items() for root in cgroup.inodes}
        for root, path in known.union(self._watches):
            if path and root not in found.get(path, ()) and "listing" not in self._reported:
                self._forget(root, path)
        self._adopt(found)
        for topic in earlier - self._reported:
            self._problems.clear(topic)

    def handle_events(self) -> None:
        created: set[tuple[Path, bytes]] = set()
        limited: set[bytes] = set()
        lost_track = False
        for event in self._inotify.read(timeout=0) if self._inotify else ():
            lost_track |= bool(event.mask & _LOST_TRACK)
            if event.wd not in self._watched:
                continue
            root, folder = self._watched[event.wd]
            path = _join(folder, os.fsencode(event.name))
            if event.mask & flags.MODIFY:
                limited.add(folder)
            elif event.mask == flags.ISDIR | flags.CREATE:
                created.add((root, path))
            elif event.mask == flags.ISDIR | flags.DELETE:
                self._forget(root, path)
        for path in limited & self._cgroups.keys():
            self._targets.limits_changed(self._cgroups[path].target)
        found: Found = defaultdict(dict)
        for root, path in created:
            self._scan(root, path, found)
        self._adopt(found)
        self._note_missed(created)
        if lost_track:
            self.walk()

    def _note_missed(self, created: set[tuple[Path, bytes]]) -> None:
        """A container that went before it was looked at is added and ended, since the runtime can say how it died."""
        missed = {
            path
            for root, path in created
            if path not in self._cgroups
            and (parent := self._cgroups.get(path.rpartition(b"/")[0]))
            and parent.target.kind is Kind.POD
            and not os.path.exists(self._roots[root] + path)  # noqa: PTH110
        }
        # On v1 each hierarchy tells of it, perhaps in another batch.
        ended = {target.path for target in self._targets.ended} if missed else ()
        for path in sorted(missed):
            if (name := "/" + as_text(path)) not in ended and name not in self._targets.cgroups:
                with contextlib.suppress(SamplerFull):
                    self._targets.remove(self._targets.add_cgroup(name, path, {}, time.time()))

    def _scan(self, root: Path, top: bytes, found: Found) -> None:
        pending = deque([top])
        while pending:
            path = pending.popleft()
            if len(path) > MAX_PATH_BYTES:
                self._report(
                    "paths",
                    f"Cgroups with paths of over {MAX_PATH_BYTES} bytes, such as {as_text(path[:80])!r}..., are "
                    "counted in their parents only. Nest them less deeply.",
                )
                continue
            if not self._admit(path):
                self._report_full()
                continue
            # Watch first and look second, so that no child can slip between the two.
            self._watch(root, path)
            try:
                status = os.stat(self._roots[root] + path)  # noqa: PTH116
                found[path][root] = status.st_ino
                if status.st_nlink != 2:  # Two links: it has no folders.
                    with os.scandir(self._roots[root] + path) as entries:
                        pending += [_join(path, entry.name) for entry in entries if entry.is_dir(follow_symlinks=False)]
            except PermissionError:
                self._report(
                    "hidden cgroups", f"Cannot list the cgroup {as_text(path)!r}. Run as root to see those below it."
                )
            except OSError as error:
                if error.errno in _SHORTAGES:
                    self._report(
                        "listing",
                        f"Cannot list cgroups: {error.strerror}. New ones are found once that is over. Raise the "
                        "limit on open files (ulimit -n), or on memory.",
                    )
                else:
                    self._unwatch(root, path)  # Already removed.

    def _admit(self, path: bytes) -> bool:
        """The last quarter of the room is kept for pods, or a leak of other cgroups would hide new ones."""
        if path in self._cgroups or path in self._newcomers:
            return True
        is_for_pods = b"kubepods" in path or path in _KUBELET_ROOTS
        room = self._most_cgroups if is_for_pods else self._most_cgroups * 3 // 4
        if has_room := len(self._cgroups) + len(self._newcomers) < room:
            self._newcomers.add(path)
        return has_room

    def _adopt(self, found: Found) -> None:
        self._newcomers.clear()
        for path in sorted(found):  # Parents first.
            inodes, cgroup = found[path], self._cgroups.get(path)
            if cgroup and path and any(_is_remade(cgroup, root, inode) for root, inode in inodes.items()):
                self._targets.remove(self._cgroups.pop(path).target)
                for root in inodes:  # Any watch is the old folder's.
                    self._unwatch(root, path)
                    self._watch(root, path)
                inodes, cgroup = cgroup.inodes | inodes, None
            if cgroup is None:
                self._add(path, inodes)
                continue
            for root in inodes.keys() - cgroup.inodes.keys():
                cgroup.inodes[root] = inodes[root]
                self._targets.sampler.set_inode(cgroup.target.handle, root, inodes[root])

    def _add(self, path: bytes, inodes: dict[Path, int]) -> None:
        name = "/" + as_text(path)
        while (holder := self._targets.cgroups.get(name)) and not holder.is_pushed:
            name += "~"  # A stray byte is spelled \xNN, which a sibling's name may hold as plain text.
        try:
            target = self._targets.add_cgroup(name, path, inodes, self._start_time(path, inodes))
        except SamplerFull:
            self._report_full()
        else:
            self._cgroups[path] = _Cgroup(target, inodes)

    def _forget(self, root: Path, path: bytes) -> None:
        self._unwatch(root, path)
        cgroup = self._cgroups.get(path)
        if cgroup is None or cgroup.inodes.pop(root, None) is None:
            return
        if cgroup.inodes:
            cgroup.left.add(root)
            self._targets.sampler.set_inode(cgroup.target.handle, root, 0)
        else:
            self._targets.remove(self._cgroups.pop(path).target)

    def _start_time(self, path: bytes, inodes: dict[Path, int]) -> float:
        """From the files, so that it does not move when the agent restarts. The root is as old as the boot."""
        if not path:
            return self._boot_time
        folder = next(prefix for root, prefix in self._roots.items() if root in inodes) + path
        times = [time.time()]
        for name in (b"", b"/cgroup.events", b"/cgroup.clone_children"):
            with contextlib.suppress(OSError):
                times.append(os.stat(folder + name).st_mtime)  # noqa: PTH116
        return max(min(times), self._boot_time)

    def _watch(self, root: Path, path: bytes) -> None:
        if self._inotify is None or "inotify" in self._reported or (root, path) in self._watches:
            return
        folder, descriptors = self._roots[root] + path, []
        try:
            descriptors.append(self._inotify.add_watch(folder, _FOLDER_EVENTS))
            for name in self._limit_files[root]:
                with contextlib.suppress(FileNotFoundError):  # On v2 its controller may be off here.
                    descriptors.append(self._inotify.add_watch(folder + name, flags.MODIFY))
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.ENOMEM):
                self._go_blind("fs.inotify.max_user_watches")
        if descriptors:
            self._watches[root, path] = descriptors
            self._watched.update(dict.fromkeys(descriptors, (root, path)))

    def _unwatch(self, root: Path, path: bytes) -> None:
        """The kernel keeps the watch of a removed cgroup until it is told otherwise."""
        for descriptor in self._watches.pop((root, path), ()):
            # A folder that was renamed keeps its watch, under the new name.
            if self._inotify and self._watched.get(descriptor) == (root, path):
                del self._watched[descriptor]
                with contextlib.suppress(OSError):
                    self._inotify.rm_watch(descriptor)

    def _go_blind(self, setting: str) -> None:
        self._report(
            "inotify",
            f"Out of inotify resources, so new cgroups are found by periodic walks, seconds late. Raise {setting}.",
        )

    def _report_full(self) -> None:
        self._report(
            "targets",
            "There are more cgroups than the agent has room for, so the newest are not measured. Look for a program "
            "that leaks cgroups, or raise the agent's memory limit.",
        )

    def _report(self, topic: str, message: str) -> None:
        self._reported.add(topic)
        self._problems.report(topic, message)


def _is_remade(cgroup: _Cgroup, root: Path, inode: int) -> bool:
    return root in cgroup.left or cgroup.inodes.get(root, inode) != inode


def _join(folder: bytes, name: bytes) -> bytes:
    return folder + b"/" + name if folder else name
