"""Finds the cgroup hierarchies below a folder: from the mounts, or for a plain copy from its layout."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from collector.errors import UserError
from collector.sampling.files import UNIFIED

V1_CONTROLLERS = ("cpuacct", "cpu", "memory", "blkio", "pids")
_CURE = "Mount the host's /sys/fs/cgroup there, or point --cgroup-root at the folder that holds all of its mounts."


@dataclass(frozen=True)
class Hierarchies:
    folders: dict[str, Path]  # By v1 controller, and UNIFIED. Controllers that are mounted together share one.
    v2_controllers: frozenset[str] = frozenset()
    is_live: bool = False  # The kernel's own files, not a copy.
    has_local_events: bool = False  # memory.events leaves descendants out.
    is_one_pod: bool = False  # The root is a pod's cgroup, as for a sidecar.

    @property
    def version(self) -> str:
        if UNIFIED not in self.folders:
            return "v1"
        return "v2" if len(self.folders) == 1 else "hybrid"


class Mount(NamedTuple):
    device: int
    point: Path
    type: str
    source: str
    options: list[str]


def read_mounts(mountinfo: Path) -> list[Mount]:
    """A line reads: 37 36 0:33 / /sys/fs/cgroup/cpu rw,relatime - cgroup cgroup rw,cpuacct,cpu"""
    mounts = []
    for line in os.fsdecode(mountinfo.read_bytes()).split("\n") if mountinfo.exists() else ():
        if match := re.match(r"\d+ \d+ (\d+):(\d+) [^ ]+ ([^ ]+) .*? - ([^ ]+) ([^ ]*) ([^ ]+)$", line):
            point, source = (re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), match[i]) for i in (3, 5))
            device = os.makedev(int(match[1]), int(match[2]))
            mounts.append(Mount(device, Path(point), match[4], source, match[6].split(",")))
    return mounts


def find_hierarchies(cgroup_root: Path, proc_root: Path = Path("/proc")) -> Hierarchies:
    try:
        mounts = read_mounts(proc_root / "self/mountinfo")
        return _find(cgroup_root.resolve(), [mount for mount in mounts if mount.type in ("cgroup", "cgroup2")])
    except OSError as error:
        raise UserError(f"Cannot read cgroups: {error.filename}: {error.strerror}. {_CURE}") from None


def _find(root: Path, mounts: list[Mount]) -> Hierarchies:
    folders: dict[str, Path] = {}
    if (root / "cgroup.controllers").exists():
        folders[UNIFIED] = root
    else:
        options = {mount.point: mount.options for mount in mounts}
        for folder in sorted(path for path in root.iterdir() if not path.is_symlink() and os.path.isdir(path)):  # noqa: PTH112
            if os.path.exists(folder / "cgroup.controllers"):  # noqa: PTH110
                folders.setdefault(UNIFIED, folder)
            elif folder in options or (os.access(folder, os.R_OK) and any(folder.iterdir())):
                for controller in set(options.get(folder, folder.name.split(","))).intersection(V1_CONTROLLERS):
                    folders.setdefault(controller, folder)
    if not folders:
        raise UserError(f"Cannot read cgroups: {root} holds no cgroup hierarchy. {_CURE}")

    devices = {folder.stat().st_dev for folder in folders.values()}
    used = [mount for mount in mounts if mount.device in devices]
    return Hierarchies(
        {name: folders[name] for name in (*V1_CONTROLLERS, UNIFIED) if name in folders},
        frozenset((folders[UNIFIED] / "cgroup.controllers").read_text().split() if UNIFIED in folders else ()),
        is_live=bool(used),
        has_local_events=any("memory_localevents" in mount.options for mount in used),
    )
