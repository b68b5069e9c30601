"""The node's filesystems: their space from statfs, and their disks' counters from /proc/diskstats."""

import contextlib
import os
import re
import select
from collections.abc import Iterable
from pathlib import Path

from collector.loops.problems import Problems
from collector.runtime.statfs import Statfs
from collector.sampling.metrics import Table
from collector.sampling.mounts import Mount, read_mounts
from collector.sampling.targets import Targets, as_text

_TYPES = re.compile(r"ext[234]|nfs4?|xfs|btrfs|zfs|tmpfs|overlay")
# Every pod brings a few of these. They would add thousands of series that change with each pod.
_OF_A_POD = re.compile(r"/pods/[^/]+/volume|[0-9a-f]{64}|/overlay2?/")
# The first eleven counters of a line, each with what it is divided by.
_DISKSTATS = {
    "filesystem_reads": 1,
    "filesystem_reads_merged": 1,
    "filesystem_sectors_read": 1,
    "filesystem_read_seconds": 1000,
    "filesystem_writes": 1,
    "filesystem_writes_merged": 1,
    "filesystem_sectors_written": 1,
    "filesystem_write_seconds": 1000,
    "filesystem_io_in_progress": 1,
    "filesystem_io_seconds": 1000,
    "filesystem_io_weighted_seconds": 1000,
}


def name_filesystems(mounts: Iterable[Mount]) -> dict[str, Mount]:
    """One mount of each filesystem, by cAdvisor's `device` label."""
    named: dict[str, Mount] = {}
    for mount in {mount.point: mount for mount in mounts}.values():  # A later mount hides an earlier one.
        point = str(mount.point)
        if not _TYPES.fullmatch(mount.type) or (mount.type in ("tmpfs", "overlay") and _OF_A_POD.search(point)):
            continue
        by_type = {"tmpfs": point, "overlay": f"{mount.source}_{os.major(mount.device)}-{os.minor(mount.device)}"}
        named.setdefault(as_text(os.fsencode(by_type.get(mount.type, mount.source))), mount)
    return named


class Filesystems:
    def __init__(self, targets: Targets, problems: Problems, proc_root: Path, host_root: Path) -> None:
        self.size_bytes: dict[str, int] = {}  # By device.
        self.used_bytes: dict[str, int] = {}
        self._targets = targets
        self._problems = problems
        self._proc_root = proc_root
        self._host_root = host_root
        self._statfs = Statfs()
        self._mounts: dict[str, Mount] = {}
        self._paths: dict[str, Path] = {}
        self._mountinfo = -1
        self._changes = select.poll()

    def close(self) -> None:
        if self._mountinfo >= 0:
            os.close(self._mountinfo)

    def device_holding(self, path: str) -> str:
        """The device of the innermost filesystem above a path of the host."""
        above = [name for name, mount in self._mounts.items() if Path(path).is_relative_to(mount.point)]
        return max(above, key=lambda name: len(self._mounts[name].point.parts), default="")

    async def measure(self) -> None:
        self._follow_mounts()
        remote = {self._paths[name] for name, mount in self._mounts.items() if mount.type.startswith("nfs")}
        results = await self._statfs.measure((path for path in self._paths.values() if path not in remote), remote)
        spaces = {
            name: found
            for name, path in self._paths.items()
            if isinstance(found := results.get(path), os.statvfs_result)
        }
        self.size_bytes = {name: space.f_blocks * space.f_frsize for name, space in spaces.items()}
        self.used_bytes = {name: (space.f_blocks - space.f_bfree) * space.f_frsize for name, space in spaces.items()}
        self._report(refused=not spaces and any(isinstance(found, PermissionError) for found in results.values()))

        node, counters, now_ns = self._targets.node, self._read_diskstats(), self._targets.sampler.now()
        for (table, name), device in list(node.devices.items()):
            if table is Table.FILESYSTEM and name not in spaces:
                self._targets.remove(device)
        for name, space in spaces.items():
            mount = self._mounts[name]
            # btrfs has a device number of its own, so its disk is found by name.
            numbers = counters.get(mount.device) or counters.get(mount.source) or ()
            values: dict[str, float] = {
                "filesystem_usage_bytes": self.used_bytes[name],
                "filesystem_size_bytes": self.size_bytes[name],
                **{metric: int(text) / unit for (metric, unit), text in zip(_DISKSTATS.items(), numbers, strict=False)},
            }
            if space.f_files:  # btrfs has no fixed number.
                values |= {"filesystem_inodes": space.f_files, "filesystem_inodes_free": space.f_ffree}
            device = self._targets.add_pushed_device(node, Table.FILESYSTEM, name)
            self._targets.push(device, Table.FILESYSTEM, now_ns, values)

    def _follow_mounts(self) -> None:
        """The table has hundreds of lines on a full node, so it is read only when the kernel flags a change."""
        with contextlib.suppress(OSError):
            if self._mountinfo < 0:
                self._mountinfo = os.open(self._proc_root / "1/mountinfo", os.O_RDONLY)
                self._changes.register(self._mountinfo, select.POLLPRI)
            elif not self._changes.poll(0):
                return
            self._mounts = name_filesystems(read_mounts(self._proc_root / "1/mountinfo"))
            self._paths = {name: self._host_root / str(mount.point).lstrip("/") for name, mount in self._mounts.items()}

    def _read_diskstats(self) -> dict[int | str, list[str]]:
        """By device number and by path. A line reads: 254 0 vda 57845 13547 2950394 4409 ..."""
        counters: dict[int | str, list[str]] = {}
        with contextlib.suppress(OSError, ValueError):
            for major, minor, name, *numbers in map(
                str.split, (self._proc_root / "diskstats").read_text().splitlines()
            ):
                counters[os.makedev(int(major), int(minor))] = counters[f"/dev/{name}"] = numbers
        return counters

    def _report(self, *, refused: bool) -> None:
        stuck = self._statfs.stuck
        if names := [name for name, path in self._paths.items() if path in stuck]:
            message = f"No answer from the filesystems {names}, so they are not measured. Check their servers or disks."
            self._problems.report("filesystems", message)
        elif refused:
            message = (
                f"Cannot look into {self._host_root}, so filesystems are not measured. Run as root with CAP_SYS_PTRACE."
            )
            self._problems.report("filesystems", message)
        else:
            self._problems.clear("filesystems")
