"""The event log: what happened and what was decided. Each event is logged, streamed and kept on disk."""

import asyncio
import contextlib
import json
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from sys import intern

from collector.client import cgpulse_pb2 as pb
from collector.errors import UserError
from collector.loops.problems import Problems
from collector.loops.worker import Worker
from collector.sampling.native import Sampler
from collector.sampling.targets import Target
from collector.series import protos
from collector.series.event_files import Damaged, EventFiles, compress, decompress
from collector.series.subjects import name_of

log = logging.getLogger("cgpulse.events")

# Each kind has its own room, so that a flood of one cannot push out another.
MAX_PER_KIND = 500
MAX_BYTES_PER_KIND = 16 << 20
MAX_RECORDINGS_PER_SUBJECT = 8
MAX_UNSAVED_RECORDINGS = 32
RETRY_SECONDS = 30.0
PATIENCE_SECONDS = 5.0
EXIT_SECONDS = 0.7

_HUNG = "the disk does not answer"


class Entry:
    """Holds its event encoded, beside what it is selected by: a message takes several times the memory."""

    def __init__(self, event: pb.Event, size: int, *, is_saved: bool, unsaved_recording: bytes = b"") -> None:
        self.id = event.id
        self.kind = intern(event.kind)
        self.unix_ns = event.time.ToNanoseconds()
        self.subject = protos.detached_target(event.subject)
        self.has_recording = event.has_recording
        self.size = size
        self.is_saved = is_saved
        self.unsaved_recording = unsaved_recording  # Compressed.
        self._encoded = event.SerializeToString()

    @property
    def event(self) -> pb.Event:
        event = pb.Event.FromString(self._encoded)
        event.has_recording = self.has_recording
        return event


class EventLog:
    """Use it from the event loop, and call `load` first."""

    def __init__(self, folder: Path, sampler: Sampler, node_name: str, problems: Problems) -> None:
        self.entries: dict[int, Entry] = {}  # By id, oldest first.
        self.last_id = 0
        self.recorded: Counter[str] = Counter()  # By kind, since the agent started.
        self._files = EventFiles(folder)
        self._disk = Worker("events")
        self._sampler = sampler
        self._node_name = node_name
        self._problems = problems
        self._by_kind: dict[str, list[Entry]] = {}
        self._to_delete: list[int] = []
        self._has_work = asyncio.Event()
        self._news = asyncio.Event()

    def record(
        self,
        kind: str,
        subject: Target,
        reason: str,
        figures: Mapping[str, float] | None = None,
        *,
        at_ns: int | None = None,
        repeats: int = 0,
        recording: pb.Recording | None = None,
    ) -> pb.Event:
        """Returns at once, and cannot fail. Figures that are not finite are left out.

        Whoever may see the subject's namespace reads the reason, so it must not name other namespaces' pods.
        """
        self.last_id = max(self.last_id + 1, time.time_ns() // 10**6)
        event = pb.Event(
            id=self.last_id,
            kind=kind,
            time=protos.clock(self._sampler, self._sampler.now() if at_ns is None else at_ns).time,
            node_name=self._node_name,
            subject=protos.target(subject),
            reason=reason,
            figures={name: value for name, value in (figures or {}).items() if math.isfinite(value)},
            repeats=repeats,
            has_recording=recording is not None,
        )
        compressed = compress(recording) if recording else b""
        size = event.ByteSize() + len(compressed)
        self._keep(Entry(event, size, is_saved=False, unsaved_recording=compressed))
        self.recorded[kind] += 1
        log.info("event %s", _as_json(event))
        self._has_work.set()
        self._news.set()
        self._news = asyncio.Event()
        return event

    async def wait_for_event_after(self, event_id: int) -> None:
        if self.last_id <= event_id:
            await self._news.wait()

    def namespaces(self) -> set[str]:
        return {entry.subject.identity.namespace for entry in self.entries.values()} - {""}

    async def recording(self, entry: Entry) -> pb.Recording:
        if not entry.has_recording:
            raise UserError(f"Event {entry.id} has no recording. Choose one that has.")
        if not entry.is_saved:
            return decompress(entry.unsaved_recording)
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                return await self._disk.run(partial(self._files.read_recording, entry.id))
        except (Damaged, FileNotFoundError):
            entry.has_recording = False
            raise UserError(f"The recording of event {entry.id} is damaged or gone. Choose another.") from None
        except OSError as error:
            cause = error.strerror or _HUNG
            raise UserError(f"Cannot read the recording of event {entry.id}: {cause}.") from None

    async def load(self) -> None:
        """A slow disk holds up the start only so long. Its events then join the others once they are read."""
        loading = self._disk.run(lambda: {e.id: Entry(e, size, is_saved=True) for e, size in self._files.load()})
        loading.add_done_callback(self._add_earlier)
        await asyncio.wait([loading], timeout=PATIENCE_SECONDS)

    def _add_earlier(self, loading: asyncio.Future[dict[int, Entry]]) -> None:
        try:
            entries = loading.result() | self.entries
        except OSError as error:
            log.warning("Cannot read earlier events from %s: %s.", self._files.folder, error.strerror)
            return
        self.entries, self._by_kind = {}, {}
        for event_id in sorted(entries):
            self._keep(entries[event_id])
            self.last_id = event_id

    async def run(self) -> None:
        """Keeps the disk in step, until cancelled."""
        try:
            while True:
                await self._has_work.wait()
                if not await self.save():
                    await asyncio.sleep(RETRY_SECONDS)
        finally:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(EXIT_SECONDS):
                    await self.save()

    async def save(self) -> bool:
        """Whether all is now on disk."""
        self._has_work.clear()
        try:
            while self._to_delete:
                await self._change(partial(self._files.delete, self._to_delete[0]))
                del self._to_delete[0]
            for entry in [entry for entry in self.entries.values() if not entry.is_saved]:
                await self._change(partial(self._files.write, entry.event, entry.unsaved_recording))
                entry.is_saved, entry.unsaved_recording = True, b""
                if entry.id not in self.entries:  # Pushed out meanwhile, which also set `_has_work`.
                    self._to_delete.append(entry.id)
        except OSError as error:
            self._report(error.strerror)
            self._has_work.set()
            return False
        self._problems.clear("events")
        return True

    async def _change(self, job: Callable[[], None]) -> None:
        alarm = asyncio.get_running_loop().call_later(PATIENCE_SECONDS, self._report, _HUNG)
        try:
            await self._disk.run(job)
        finally:
            alarm.cancel()

    def _report(self, cause: str | None) -> None:
        self._problems.report(
            "events",
            f"Cannot save events in {self._files.folder}: {cause}. They are kept in memory, and lost at a restart. "
            "Make room there, or point --state-dir at a writable folder.",
        )

    def _keep(self, entry: Entry) -> None:
        self.entries[entry.id] = entry
        same_kind = self._by_kind.setdefault(entry.kind, [])
        same_kind.append(entry)
        if entry.has_recording:
            name = name_of(entry.subject)
            for old in [each for each in same_kind if name_of(each.subject) == name][:-MAX_RECORDINGS_PER_SUBJECT]:
                self._drop(old)
            if not entry.is_saved:
                for old in [each for each in self.entries.values() if each.unsaved_recording][:-MAX_UNSAVED_RECORDINGS]:
                    old.has_recording, old.unsaved_recording = False, b""
        while len(same_kind) > MAX_PER_KIND or sum(each.size for each in same_kind) > MAX_BYTES_PER_KIND:
            self._drop(same_kind[0])

    def _drop(self, entry: Entry) -> None:
        del self.entries[entry.id]
        self._by_kind[entry.kind].remove(entry)
        if entry.is_saved:
            self._to_delete.append(entry.id)
            self._has_work.set()


def _as_json(event: pb.Event) -> str:
    subject = event.subject
    fields = {
        "id": event.id,
        "kind": event.kind,
        "time": event.time.ToJsonString(),
        "node": event.node_name,
        "namespace": subject.namespace,
        "pod": subject.pod,
        "container": subject.container,
        "path": subject.path,
        "reason": event.reason,
        "figures": dict(sorted(event.figures.items())),
        "repeats": event.repeats,
    }
    return json.dumps({name: value for name, value in fields.items() if value})
