"""What an active agent leaves on disk, so that the next can throttle, or give quotas back, without the API."""

import logging
import os
from pathlib import Path

import msgspec

from collector.actuator.limit_files import ManagedLimit
from collector.config import Writer
from collector.policy.nodes import Node
from collector.policy.pods import Pod

log = logging.getLogger(__name__)


class Checkpoint(msgspec.Struct, frozen=True):
    writer: Writer = "cgroupfs"
    node: Node | None = None
    pods: tuple[Pod, ...] = ()  # Borrowers, and those with exclusive CPUs.
    quotas: tuple[ManagedLimit, ...] = ()  # Any of these may be throttled or normalized.

    @classmethod
    def load(cls, file: Path) -> "Checkpoint":
        try:
            return msgspec.json.decode(file.read_bytes(), type=cls)
        except (FileNotFoundError, NotADirectoryError):
            return cls()
        except (OSError, msgspec.DecodeError) as error:
            log.warning(
                "Cannot use %s (%s). Only an active switch can now correct the quotas that it set.", file, error
            )
            return cls()

    def save(self, file: Path) -> None:
        """Without fsync: what loses the page cache also ends the containers."""
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = file.with_suffix(".draft")
        with open(draft, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as out:
            out.write(msgspec.json.encode(self))
        draft.replace(file)
