"""What every step of a cleanup shares: its scope, its writes, which a dry run leaves out, and its way of speaking."""

import asyncio
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Literal, get_args

from collector.kube import fleet
from collector.kube.admin import AdminApi
from collector.kube.fleet import Release
from collector.policy.pods import Json
from collector.policy.resources import Profile
from collector.wording import counted

Switch = Literal["colocation", "amplification", "sharing", "rightsizing"]
SWITCHES: tuple[Switch, ...] = get_args(Switch)

SETTLE_SECONDS = 2.0  # For agents, the scheduler and each API server's RBAC and admission to see a write.
_NAMES_SHOWN = 8


@dataclass(frozen=True, slots=True)
class Scope:
    """By default, everything that cgpulse wrote on any node."""

    release: Release | None = None
    selector: str = ""
    adopted: Profile | None = None  # Its resources go whoever wrote them.
    switches: Collection[Switch] = SWITCHES

    def ends(self, release: Release) -> bool:
        """Under a selector none does, since its other nodes go on."""
        return not self.selector and self.release in (None, release)


@dataclass(frozen=True, slots=True)
class Job:
    api: AdminApi
    scope: Scope
    say: Callable[[str], None]
    is_dry_run: bool = False

    def did(self, past: str, verb: str, what: str) -> None:
        self.say(f"Would {verb} {what}." if self.is_dry_run else f"{past} {what}.")

    async def patch(self, path: str, patch: Json) -> None:
        if not self.is_dry_run:
            await self.api.patch(path, patch)

    async def patch_nodes(self, patches: Mapping[str, Json]) -> None:
        """By NAME or NAME/status."""
        async with asyncio.TaskGroup() as tasks:
            for path, patch in patches.items():
                tasks.create_task(self.patch(f"{fleet.NODES}/{path}", patch))

    async def delete(self, path: str) -> None:
        if not self.is_dry_run:
            await self.api.delete(path)

    async def settle(self, at_least: float = 0) -> None:
        if not self.is_dry_run:
            await asyncio.sleep(max(SETTLE_SECONDS, at_least))


def listed(names: Collection[str], noun: str = "node") -> str:
    shown = ", ".join(sorted(names)[:_NAMES_SHOWN]) + (", ..." if len(names) > _NAMES_SHOWN else "")
    return counted(len(names), noun) + (f" ({shown})" if names else "")
