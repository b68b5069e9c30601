"""Records as UsageCheckpoint objects. Each has the name of its autoscaler, which owns it."""

import asyncio
import base64
import functools
import logging
import random
import time
from dataclasses import dataclass

import msgspec

from collector.actuator.actuator import Outcome
from collector.actuator.cluster import Change
from collector.controller.feature import Frame
from collector.controller.rightsizing.backlog import Backlog
from collector.controller.rightsizing.objects import Autoscaler
from collector.controller.rightsizing.record import Record
from collector.controller.rightsizing.tracked import Tracked
from collector.kube.api import API_ERRORS
from collector.kube.ref import Ref
from collector.kube.reflector import LIST_SECONDS, Page
from collector.loops.breathing import breathe
from collector.policy.notice import Notice
from collector.policy.rightsizing.checkpoint import BadCheckpoint, NewerCheckpoint

log = logging.getLogger(__name__)

API_VERSION, KIND, FORMAT = "cgpulse.io/v1alpha1", "UsageCheckpoint", 1
MAX_BYTES = 1_000_000  # As base64 that is still under etcd's 1.5 MiB.
PAGE_SIZE = 50
RETRY_SECONDS = 5.0

_TOPIC = "usage checkpoints"
_Name = tuple[str, str]


class _Metadata(msgspec.Struct):
    namespace: str
    name: str


class _Checkpoint(msgspec.Struct):
    metadata: _Metadata
    format: int = 0
    data: str = ""


@dataclass(slots=True)
class _Saved:
    version: int  # Of the record.
    due_at: float
    exists: bool
    is_pressing: bool = False
    is_newer: bool = False


class Checkpoints:
    def __init__(self, frame: Frame) -> None:
        self.backlog = Backlog()
        self._frame = frame
        self._interval = frame.settings.rightsizing.checkpoint_interval
        self._found: dict[_Name, _Checkpoint] = {}
        self._saved: dict[str, _Saved] = {}
        self._writing = asyncio.Lock()  # Or an older record could land after a newer one.

    async def load(self) -> None:
        """Waits until all are read: to go on without one would overwrite it."""
        while True:
            try:
                self._found = await self._list()
            except API_ERRORS as error:
                cure = "Install its CRD, and let the controller list it, as the chart does"
                self._frame.problems.report(_TOPIC, f"Cannot list {KIND}s, so nothing is sized: {error!r}. {cure}.")
                await asyncio.sleep(RETRY_SECONDS)
            else:
                return self._frame.problems.clear(_TOPIC)

    def restore(self, autoscaler: Autoscaler, target: tuple[str, str]) -> Record | None:
        """By name and target and not by UID, so that a restore from a backup keeps the history."""
        ref = autoscaler.ref
        found, record = self._found.pop((ref.namespace, ref.name), None), None
        # At random, so that the writes of many objects spread over the interval.
        due_at = time.monotonic() + self._interval * random.random()
        saved = self._saved[ref.uid] = _Saved(0, due_at, exists=found is not None)
        try:
            if found and found.format > FORMAT:
                raise NewerCheckpoint
            record = found and Record.from_bytes(base64.b64decode(found.data))
        except NewerCheckpoint:
            saved.is_newer = True
            self._warn(ref, "is from a newer cgpulse, so it is neither read nor written. Upgrade, or delete it")
        except (BadCheckpoint, ValueError):
            self._warn(ref, "is damaged, so the usage is read from the nodes again")
        return record if record and record.state.target == target else None

    def keep_only(self, names: set[_Name], uids: set[str]) -> None:
        self._found = {name: found for name, found in self._found.items() if name in names}
        for uid in self._saved.keys() - uids:
            del self._saved[uid]
            self.backlog.drop(uid)

    def make_due(self, tracked: Tracked) -> None:
        """For what the nodes could not tell again."""
        if saved := self._saved.get(tracked.uid):
            saved.is_pressing = True

    def save_if_due(self, tracked: Tracked) -> None:
        if (saved := self._saved.get(tracked.uid)) is None:
            return
        is_due = saved.is_pressing or (saved.version != tracked.record.version and time.monotonic() >= saved.due_at)
        if is_due and not self._frame.actuator.is_dry_run:
            self.backlog.put(tracked.uid, functools.partial(self.save, tracked))

    async def save(self, tracked: Tracked) -> bool:
        """Whether the next leader will know all that the record holds now."""
        async with self._writing:
            saved = self._saved.get(tracked.uid)
            return saved is not None and not saved.is_newer and await self._write(tracked, saved)

    async def _write(self, tracked: Tracked, saved: _Saved) -> bool:
        owner, version, data = tracked.autoscaler.ref, tracked.record.version, tracked.record.to_bytes()
        was_pressing, saved.is_pressing = saved.is_pressing, False
        if len(data) > MAX_BYTES:
            saved.due_at = time.monotonic() + self._interval
            self._warn(owner, f"would be over {MAX_BYTES} bytes. Name fewer containers in the policies")
            return False
        item = {"apiVersion": API_VERSION, "kind": KIND, "format": FORMAT, "data": data}
        item["metadata"] = {"name": owner.name, "ownerReferences": [owner.as_owner]}
        change = Change(
            "usage_checkpoint", Ref(API_VERSION, KIND, owner.namespace, owner.name), "Saved", is_routine=True
        )
        written = await (self._frame.actuator.patch if saved.exists else self._frame.actuator.create)(change, item)
        if written.outcome is Outcome.DONE:
            saved.version, saved.exists, saved.due_at = version, True, time.monotonic() + self._interval
            return True
        saved.is_pressing |= was_pressing
        saved.exists = written.reply.status == 409 or (saved.exists and written.outcome is not Outcome.VANISHED)
        return False

    async def _list(self) -> dict[_Name, _Checkpoint]:
        found, query = {}, {"limit": str(PAGE_SIZE)}
        while True:
            path = f"apis/{API_VERSION}/{KIND.lower()}s"
            response = await self._frame.client.get(path, params=query, timeout=LIST_SECONDS)
            page = msgspec.json.decode(response.raise_for_status().content, type=Page)
            for item in page.items or ():
                each = msgspec.json.decode(item, type=_Checkpoint)
                found[each.metadata.namespace, each.metadata.name] = each
                await breathe()
            if not page.metadata.next_page:
                return found
            query["continue"] = page.metadata.next_page

    def _warn(self, owner: Ref, problem: str) -> None:
        log.warning("The checkpoint of %s %s.", owner, problem)
        self._frame.actuator.announce(owner, Notice("Warning", "BadCheckpoint", f"Its {KIND} {problem}."))
