"""The store as the event loop sees it: on a thread of its own, locked against other agents, and allowed to fail."""

import asyncio
import contextlib
import fcntl
import os
import sqlite3
import tempfile
import time
from collections.abc import AsyncGenerator, Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

from collector.history.backlog import Backlog
from collector.history.rows import HOUR, Damaged, Minute, Subject
from collector.history.store import FORMAT_VERSION, Entry, NewerFormat, Reading, Store, Wanted
from collector.loops.problems import Problems
from collector.loops.worker import Worker
from collector.sampling.native import Floats

T = TypeVar("T")

FILE_NAME = "history.db"
MAX_NAMESPACES = 256  # Each costs a tenant's call a question to the API server.
MAX_SET_ASIDE = 4  # They are never deleted, and a failing disk would add one each minute.
PATIENCE_SECONDS = 10.0
_SERIES_AT_ONCE = 64
_HOURS_AT_ONCE = 360
_DAMAGE_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CONSTRAINT)
_DAMAGE_ERRORS = (Damaged, TypeError, ValueError)  # SQLite has no checksums, so a damaged cell can hold anything.


class Unavailable(Exception):
    """The message names the cause and the cure."""


class Series(NamedTuple):
    subject: Subject
    starts: Floats  # Of its minutes, in Unix seconds.
    rows: Floats
    progress: float  # How much of the reading is done with this series, from 0 to 1.


class Archive:
    def __init__(self, folder: Path, max_bytes: int, problems: Problems) -> None:
        self.namespaces: frozenset[str] = frozenset()
        self._path = folder / FILE_NAME
        self._max_bytes = max_bytes
        self._problems = problems
        self._worker = Worker("history")
        self._is_stuck = False
        self._backlog = Backlog()
        self._hour: int | None = None
        self._loop = asyncio.get_running_loop()
        # These two are the worker's.
        self._store: Store | None = None
        self._lock: int | None = None

    async def open(self) -> None:
        """Only so that a fault is known at once, and tenants are: any later call opens it too."""
        try:
            self.namespaces = await self._call(lambda store: store.namespaces(MAX_NAMESPACES))
        except Unavailable as error:
            self._problems.report("history", str(error))

    async def append(self, minute: Minute) -> None:
        """A minute that cannot be written is reported as a problem, and waits for `catch_up`."""
        self._backlog.add(minute)
        if not await self.catch_up():
            return
        present = {subject.key.namespace for subject in minute.subjects} - {""}
        if self._hour != minute.start // HOUR or not present <= self.namespaces:
            self._hour = minute.start // HOUR
            await self.open()
            self.namespaces |= present

    @property
    def is_behind(self) -> bool:
        return bool(self._backlog)

    async def catch_up(self) -> bool:
        """Whether all that waited is now written."""
        try:
            await self._call(self._write_backlog)
        except Unavailable as error:
            self._problems.report("history", str(error))
            return False
        self._problems.clear("history")
        return True

    async def read(self, wanted: Wanted, is_wanted: Callable[[Subject], bool]) -> AsyncGenerator[Series, None]:
        """Each series that has minutes in the window: the node's, then the containers' by namespace and workload."""
        began_with, reading = await self._call(lambda store: (store, store.read(wanted)))
        total, done = sum(map(_hours, reading.entries)), 0

        def read_some(store: Store) -> list[Series]:
            nonlocal done
            if store is not began_with:
                raise Unavailable("The history was set aside as damaged during this call. Call again.")
            found = []
            for entry in _take(reading):
                done += _hours(entry)
                if (subject := reading.subject(entry)) and is_wanted(subject):
                    found.append(Series(subject, *reading.minutes(entry), done / total))
            return found

        reading.entries.reverse()
        while reading.entries:
            for series in await self._call(read_some, again=False):
                if len(series.starts):
                    yield series

    async def close(self, last: list[Minute], seconds: float) -> None:
        """Gives the disk only so long. The file is sound wherever the process ends."""
        for minute in last:
            self._backlog.add(minute)

        def finish() -> None:
            if self._backlog:
                with contextlib.suppress(Unavailable):
                    self._attempt(self._write_backlog, again=False)
            self._close_store()
            if self._lock is not None:
                os.close(self._lock)

        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._worker.run(finish)
        self._worker.stop()

    def _write_backlog(self, store: Store) -> None:
        self._backlog.drain(store.append)

    async def _call(self, use: Callable[[Store], T], *, again: bool = True) -> T:
        if not self._is_stuck:
            result = self._worker.run(lambda: self._attempt(use, again=again))
            try:
                async with asyncio.timeout(PATIENCE_SECONDS):
                    return await result
            except TimeoutError:
                self._is_stuck = True  # Until the worker gets to this, so that no work piles up behind it.
                self._worker.run(lambda: None).add_done_callback(lambda _: setattr(self, "_is_stuck", False))
        raise Unavailable(f"History is paused: the disk of {self._path} does not answer. Sampling goes on.")

    def _attempt(self, use: Callable[[Store], T], *, again: bool) -> T:
        try:
            try:
                return use(self._store or self._open_store())
            except (*_DAMAGE_ERRORS, sqlite3.Error) as error:
                if (
                    isinstance(error, sqlite3.Error)
                    and getattr(error, "sqlite_errorcode", 0) & 0xFF not in _DAMAGE_CODES
                ):
                    raise
                message = self._set_aside(error)
                if not again:
                    raise Unavailable(message) from None
            return use(self._open_store())
        except NewerFormat as error:
            self._backlog.clear()
            raise Unavailable(
                f"History is off: {self._path} has format {error}, and this cgpulse knows only {FORMAT_VERSION}. "
                "The file is untouched. Run the newer cgpulse, or move the file away."
            ) from None
        except (OSError, sqlite3.Error, *_DAMAGE_ERRORS) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise Unavailable(
                f"History is paused: cannot use {self._path}: {cause}. Sampling goes on, and the latest minutes wait "
                "in memory. Make the folder writable and free some space, or choose another with --state-dir."
            ) from None

    def _open_store(self) -> Store:
        self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
        if self._lock is None:
            self._lock = os.open(self._path.parent, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._backlog.clear()  # The other agent has these minutes.
            raise Unavailable(
                f"History is paused: another agent keeps its own in {self._path.parent}. This one takes over when "
                "that one stops. To run both, give each its own --state-dir."
            ) from None
        self._store = Store(self._path, self._max_bytes)
        return self._store

    def _close_store(self) -> None:
        if self._store:
            self._store.close()
            self._store = None

    def _set_aside(self, error: Exception) -> str:
        self._close_store()
        if len(list(self._path.parent.glob("damaged-*"))) >= MAX_SET_ASIDE:
            raise Unavailable(
                f"History is paused: {self._path} is damaged ({error}), as were {MAX_SET_ASIDE} before it. Check the "
                "disk, and delete the damaged-* folders beside it."
            )
        stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        aside = Path(tempfile.mkdtemp(prefix=f"damaged-{stamp}-", dir=self._path.parent))
        for suffix in ("-wal", "-shm", "-journal", ""):  # The file last, so that no new one can meet the old log.
            with contextlib.suppress(FileNotFoundError):
                Path(f"{self._path}{suffix}").rename(aside / f"{FILE_NAME}{suffix}")
        message = (
            f"The history was damaged ({error}) and starts afresh. The old one is in {aside}: delete it when done."
        )
        self._loop.call_soon_threadsafe(self._report_damage, message)
        return message

    def _report_damage(self, message: str) -> None:
        self._problems.report("damaged history", message)
        self._loop.call_later(HOUR, self._problems.clear, "damaged history")


def _hours(entry: Entry) -> int:
    return max(entry.last_hour - entry.first_hour, 0) + 1


def _take(reading: Reading) -> list[Entry]:
    """Enough for one turn on the worker, and little enough to hold in memory."""
    taken: list[Entry] = []
    while reading.entries and len(taken) < _SERIES_AT_ONCE and sum(map(_hours, taken)) < _HOURS_AT_ONCE:
        taken.append(reading.entries.pop())
    return taken
