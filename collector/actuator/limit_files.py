"""The CPU quota and memory limit of managed containers, as files. No other cgroup can be reached from here."""

import contextlib
import errno
import functools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from collector.actuator.actuator import Vanished, WriteFailed
from collector.policy.enforcement import UNLIMITED, Cgroup
from collector.policy.pods import Container
from collector.policy.resources import Resource
from collector.runtime.paths import Role, locate
from collector.sampling.files import UNIFIED
from collector.sampling.mounts import Hierarchies

_V1_UNLIMITED = 2**62  # v1 shows no limit as the largest multiple of a page.
_CURES = {
    errno.EROFS: "Mount the cgroups writable, or set colocation.writer to cri.",
    errno.EACCES: "Run the agent as root.",
    errno.ENOENT: "Enable the controller for the pods' cgroups.",
}

_Opener = Callable[[str, str], IO[str]]


class NotManaged(ValueError):
    pass


@dataclass(frozen=True, slots=True)
class ManagedLimit:
    """The right to set one limit of one container's cgroup: one that is lent, or a CPU limit to be normalized."""

    resource: Resource
    pod_uid: str
    container: Container
    path: str
    inode: int  # Of its folder, in the hierarchy that has the resource's controller.

    def __post_init__(self) -> None:
        place = locate(self.path)
        is_its_cgroup = (place.role, place.pod_uid, place.container_id) == (
            Role.CONTAINER,
            self.pod_uid,
            self.container.id,
        )
        can_be_normalized = self.resource == "cpu" and self.container.limits.cpu
        if not (is_its_cgroup and self.pod_uid and (self.is_lent or can_be_normalized)):
            raise NotManaged(f"{self.path} is not the cgroup of a container whose {self.resource} is ours to limit")

    @property
    def is_lent(self) -> bool:
        return self.container.borrows(self.resource)


class LimitFiles:
    """Its calls raise Vanished or WriteFailed."""

    def __init__(self, hierarchies: Hierarchies) -> None:
        self._hierarchies = hierarchies

    def mount(self, resource: Resource) -> Path | None:
        """None if the host lacks the controller."""
        folders = self._hierarchies.folders
        return folders[UNIFIED] if resource in self._hierarchies.v2_controllers else folders.get(resource)

    def read(self, limit: ManagedLimit) -> Cgroup:
        is_v2 = limit.resource in self._hierarchies.v2_controllers
        with self._folder(limit, "read") as open_file:

            def words(name: str) -> list[str]:
                with open_file(name, "r") as file:
                    return file.read().split()

            if limit.resource == "cpu":
                quota, period = words("cpu.max") if is_v2 else words("cpu.cfs_quota_us") + words("cpu.cfs_period_us")
                return Cgroup(quota=_number(quota), period=int(period))
            # Not from the rings: on v2, a limit that is set by a figure one second old can be an OOM kill.
            (size,) = words("memory.max" if is_v2 else "memory.limit_in_bytes")
            (used,) = words("memory.current" if is_v2 else "memory.usage_in_bytes")
            stat = words("memory.stat")
            inactive = int(stat[stat.index("inactive_file" if is_v2 else "total_inactive_file") + 1])
            return Cgroup(memory_limit=_number(size), working_set=max(0, int(used) - inactive))

    def write(self, limit: ManagedLimit, value: int, period: int) -> None:
        """A memory limit blocks for as long as the kernel reclaims."""
        if limit.resource in self._hierarchies.v2_controllers:
            text = "max" if value == UNLIMITED else str(value)
            name, text = ("cpu.max", f"{text} {period}") if limit.resource == "cpu" else ("memory.max", text)
        else:
            name, text = "cpu.cfs_quota_us" if limit.resource == "cpu" else "memory.limit_in_bytes", str(value)
        with self._folder(limit, "set") as open_file, open_file(name, "w") as file:
            file.write(f"{text}\n")

    @contextlib.contextmanager
    def _folder(self, limit: ManagedLimit, verb: str) -> Iterator[_Opener]:
        """Files are opened through the folder that was checked, so nothing can take its place in between."""
        try:
            if not (mount := self.mount(limit.resource)):
                raise Vanished
            try:
                folder = os.open(f"{mount}{limit.path}", os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW)
            except (FileNotFoundError, NotADirectoryError):
                raise Vanished from None
            try:
                if os.fstat(folder).st_ino != limit.inode:
                    raise Vanished
                yield functools.partial(_open_in, folder)
            finally:
                os.close(folder)
        except OSError as error:
            is_removed = error.errno == errno.ENOENT and not os.access(f"{mount}{limit.path}", os.F_OK)
            if error.errno == errno.ENODEV or is_removed:
                raise Vanished from None
            cure = _CURES.get(error.errno or 0, "")
            raise WriteFailed(f"Cannot {verb} the {limit.resource} limit: {error.strerror}. {cure}".strip()) from None


def _open_in(folder: int, name: str, mode: str) -> IO[str]:
    return open(name, mode, opener=lambda _, flags: os.open(name, flags & ~os.O_CREAT | os.O_NOFOLLOW, dir_fd=folder))


def _number(text: str) -> int:
    return UNLIMITED if text == "max" or int(text) >= _V1_UNLIMITED else int(text)
