"""The history's SQLite file. Every call blocks, and all must come from one thread.

A row for each series and minute would rewrite a page for each series every minute. So a minute of all series is
appended as one blob, and once its hour is over, the hour is regrouped into a blob for each series.
"""

import contextlib
import json
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from collector.history.rows import HOUR, MINUTE, Damaged, Key, Minute, Subject, make_rows, merge, pack, unpack
from collector.sampling.native import Floats

FORMAT_VERSION = 1
APPLICATION_ID = int.from_bytes(b"cgpH")
# Counted, not dated: a clock that is wrong by years for a moment must not expire everything.
KEPT_HOURS = 15 * 24

_PAGE_BYTES = 4096
_SPARE_BYTES = 16 * _PAGE_BYTES
_ROW_OVERHEAD = 100
# `data` is from `rows.pack`. Its labels are series ids in `minutes`, and Unix minutes in `blocks`.
_SCHEMA = f"""
BEGIN;
CREATE TABLE hours (id INTEGER PRIMARY KEY AUTOINCREMENT, start INTEGER NOT NULL);
CREATE TABLE series (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    kind TEXT NOT NULL, namespace TEXT NOT NULL, pod TEXT NOT NULL, pod_uid TEXT NOT NULL, container TEXT NOT NULL,
    workload_kind TEXT NOT NULL, workload TEXT NOT NULL, pod_labels TEXT NOT NULL,
    first_hour INTEGER NOT NULL, last_hour INTEGER NOT NULL,
    UNIQUE (pod, container, namespace, pod_uid, kind)
);
CREATE TABLE minutes (id INTEGER PRIMARY KEY, hour INTEGER NOT NULL, start INTEGER NOT NULL, data BLOB NOT NULL);
CREATE TABLE blocks (hour INTEGER NOT NULL, series INTEGER NOT NULL, data BLOB NOT NULL, UNIQUE (hour, series));
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""
_TABLES = {statement.strip() for statement in _SCHEMA.split(";") if "CREATE" in statement}
# Only the API knows a workload, and its labels are the newer: a restart without it must not replace them.
_PUT_SERIES = """
INSERT INTO series VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)
ON CONFLICT (pod, container, namespace, pod_uid, kind) DO UPDATE SET
    last_hour = excluded.last_hour,
    workload_kind = coalesce(nullif(excluded.workload_kind, ''), workload_kind),
    workload = coalesce(nullif(excluded.workload, ''), workload),
    pod_labels = CASE WHEN excluded.workload = '' AND workload != '' THEN pod_labels ELSE excluded.pod_labels END
"""
_FIND_SERIES = "SELECT max(id) FROM series WHERE (kind, namespace, pod, pod_uid, container) = (?, ?, ?, ?, ?)"
_SUBJECT = "kind, namespace, pod, pod_uid, container, workload_kind, workload, pod_labels"


class NewerFormat(Exception):
    pass


class Wanted(NamedTuple):
    """Minutes that start from `start` and before `end`, of series whose every named field has one of its values."""

    start: float
    end: float
    names: dict[str, list[str]]


class Entry(NamedTuple):
    series: int
    first_hour: int
    last_hour: int


class Store:
    def __init__(self, path: Path, max_bytes: int) -> None:
        self._log = path.with_name(f"{path.name}-wal")
        self._max_log_bytes = max_bytes // 8
        self._max_pages = (max_bytes - self._max_log_bytes) // _PAGE_BYTES
        self._ids: dict[Key, tuple[int, Subject]] = {}  # As last written in the open hour.
        self._check_header(path)
        self._db = sqlite3.connect(path, timeout=0.2)
        self._db.text_factory = bytes.decode  # So that damaged text raises a ValueError.
        try:
            self._prepare()
        except BaseException:
            self._db.close()
            raise

    def close(self) -> None:
        self._db.close()

    def append(self, minute: Minute) -> None:
        try:
            self._trim_log()
            hour = self._open_hour(minute.start // HOUR * HOUR)
            new = [each for each in minute.subjects if self._ids.get(each.key, (0, None))[1] != each]
            labels = [json.dumps(dict(each.pod_labels), separators=(",", ":")) for each in new]
            if self._make_room(minute.rows.nbytes + sum(map(len, labels)) + len(new) * 4 * _ROW_OVERHEAD):
                self.append(minute)  # The open hour had to go too.
                return
            with self._db:
                for each, text in zip(new, labels, strict=True):
                    values = (*each.key, each.workload_kind, each.workload, text, hour, hour)
                    self._db.execute(_PUT_SERIES, values)
                    self._ids[each.key] = self._value(_FIND_SERIES, *each.key), each
                ids = np.array([self._ids[each.key][0] for each in minute.subjects], float)
                data = pack(*merge(ids, minute.rows))
                self._db.execute("INSERT INTO minutes VALUES (NULL, ?, ?, ?)", (hour, minute.start, data))
            self._ids = {each.key: self._ids[each.key] for each in minute.subjects}
        except BaseException:
            self._ids = {}  # They may have been rolled back.
            raise

    def namespaces(self, count: int) -> frozenset[str]:
        """Those seen last."""
        query = "SELECT namespace FROM series WHERE namespace != '' GROUP BY 1 ORDER BY max(last_hour) DESC LIMIT ?"
        return msgspec.convert([name for (name,) in self._db.execute(query, (count,))], frozenset[str])

    def read(self, wanted: Wanted) -> "Reading":
        return Reading(self._db, wanted)

    @staticmethod
    def _check_header(path: Path) -> None:
        """Without SQLite, which would fold a newer version's log into its file just by closing it."""
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            header = file.read(72)
            version, application = int.from_bytes(header[60:64]), int.from_bytes(header[68:72])
            if application == APPLICATION_ID and version > FORMAT_VERSION:
                raise NewerFormat(version)

    def _prepare(self) -> None:
        found = self._value("PRAGMA application_id"), self._value("PRAGMA user_version")
        tables = {sql for (sql,) in self._db.execute("SELECT sql FROM sqlite_master")}
        if found[0] == APPLICATION_ID and found[1] > FORMAT_VERSION:
            raise NewerFormat(found[1])
        if tables and not (found == (APPLICATION_ID, FORMAT_VERSION) and tables >= _TABLES):
            raise Damaged("its tables are not those of a history")
        if not tables:
            self._db.executescript(f"PRAGMA page_size = {_PAGE_BYTES}; PRAGMA auto_vacuum = FULL; {_SCHEMA}")
        self._db.executescript(f"""
            PRAGMA journal_mode = WAL;
            PRAGMA synchronous = NORMAL;
            PRAGMA secure_delete = OFF;
            PRAGMA cache_size = -256;
            PRAGMA temp_store = MEMORY;
            PRAGMA wal_autocheckpoint = {min(256, self._max_log_bytes // _PAGE_BYTES // 8)};
            PRAGMA journal_size_limit = {self._max_log_bytes // 4};
        """)

    def _value(self, query: str, *parameters: str) -> int:
        return int(self._db.execute(query, parameters).fetchone()[0] or 0)

    def _trim_log(self) -> None:
        """The log cannot start over while another program reads the file."""
        is_long = self._log.exists() and self._log.stat().st_size > self._max_log_bytes // 2
        if is_long and self._value("PRAGMA wal_checkpoint(TRUNCATE)"):
            raise sqlite3.OperationalError("another program keeps a transaction open on it")

    def _open_hour(self, start: int) -> int:
        newest = self._db.execute("SELECT id, start FROM hours ORDER BY id DESC LIMIT 1").fetchone()
        if newest and newest[1] == start:
            return int(newest[0])
        self._ids = {}
        for _ in range(self._value("SELECT count(*) FROM hours") - KEPT_HOURS):
            self._drop_oldest_hour()
        blocks = list(self._regrouped())
        is_dropped = self._make_room(sum(len(data) + _ROW_OVERHEAD for _, data in blocks))
        with self._db:
            self._db.execute("DELETE FROM minutes")
            if not is_dropped:
                self._db.executemany("INSERT INTO blocks VALUES (?, ?, ?)", ((newest[0], *each) for each in blocks))
            self._db.execute("INSERT INTO hours VALUES (NULL, ?)", (start,))
            return self._value("SELECT last_insert_rowid()")

    def _regrouped(self) -> Iterator[tuple[int, bytes]]:
        recent = _Recent(self._db, -np.inf, np.inf)
        for series in recent.series():
            starts, rows = merge(*recent.of(series))
            yield series, pack(starts // MINUTE, rows)

    def _make_room(self, size: int) -> bool:
        """Drops the oldest hours until that many bytes fit. True if not even the newest could stay."""
        pages = (size * 3 // 2 + _SPARE_BYTES) // _PAGE_BYTES
        if pages > self._max_pages // 2:
            pages = self._max_pages // 2  # It may fit all the same; if not, SQLite refuses it.
        hours = left = self._value("SELECT count(*) FROM hours")
        while left and self._value("PRAGMA page_count") + pages > self._max_pages:
            self._drop_oldest_hour()
            left -= 1
        self._db.execute(f"PRAGMA max_page_count = {self._max_pages}")
        return hours > 0 and not left

    def _drop_oldest_hour(self) -> None:
        oldest = self._value("SELECT min(id) FROM hours")
        with self._db:
            for rows in ("blocks WHERE hour", "minutes WHERE hour", "series WHERE last_hour", "hours WHERE id"):
                self._db.execute(f"DELETE FROM {rows} <= ?", (oldest,))


class _Recent:
    """The minutes of the open hour, by series."""

    def __init__(self, db: sqlite3.Connection, start: float, end: float) -> None:
        found = db.execute("SELECT start, data FROM minutes WHERE start >= ? AND start < ?", (start, end)).fetchall()
        # Unpacked twice, so that the rows need be in memory only once: the allocator keeps what it was asked for.
        edges = np.cumsum([0, *(len(unpack(data)[0]) for _, data in found)])
        ids, self._starts, self._rows = np.empty(edges[-1]), np.empty(edges[-1]), make_rows(edges[-1])
        for (minute, data), first, last in zip(found, edges, edges[1:], strict=False):
            self._starts[first:last] = float(minute)
            ids[first:last], self._rows[:, first:last] = unpack(data)
        self._order = np.argsort(ids, kind="stable")
        self._ids = ids[self._order]

    def series(self) -> list[int]:
        return [int(each) for each in self._ids[np.diff(self._ids, prepend=0) > 0]]

    def of(self, series: int) -> tuple[Floats, Floats]:
        places = self._order[slice(*np.searchsorted(self._ids, [series, series + 1]))]
        return self._starts[places], self._rows[:, places]


class Reading:
    """The history as it was when this was made, less what has expired since.

    It holds no transaction, since a slow caller would then make the log grow.
    """

    def __init__(self, db: sqlite3.Connection, wanted: Wanted) -> None:
        self._db = db
        self._wanted = wanted
        self._span = wanted.start - HOUR, wanted.end
        first, last, self._open_hour = db.execute(
            "SELECT min(id), max(id), (SELECT max(id) FROM hours) FROM hours WHERE start > ? AND start < ?", self._span
        ).fetchone()
        self._recent = _Recent(db, wanted.start, wanted.end)
        conditions = "".join(f" AND {field} IN (SELECT value FROM json_each(?))" for field in wanted.names)
        found = db.execute(
            f"""SELECT id, max(first_hour, ?1), min(last_hour, ?2) FROM series
                WHERE last_hour >= ?1 AND first_hour <= ?2 {conditions}
                ORDER BY kind = 'container', kind, namespace, workload_kind, workload, container, pod, id""",
            (first, last, *map(json.dumps, wanted.names.values())),
        )
        self.entries = msgspec.convert(found.fetchall(), list[Entry])

    def subject(self, entry: Entry) -> Subject | None:
        if not (row := self._db.execute(f"SELECT {_SUBJECT} FROM series WHERE id = ?", (entry.series,)).fetchone()):
            return None
        labels = msgspec.json.decode(row[7], type=dict[str, str])
        return msgspec.convert(
            {"key": row[:5], "workload_kind": row[5], "workload": row[6], "pod_labels": labels}, Subject
        )

    def minutes(self, entry: Entry) -> tuple[Floats, Floats]:
        """Their starts, ascending, and their rows."""
        blocks = self._db.execute(
            """SELECT data FROM hours CROSS JOIN blocks ON hour = id AND series = ?
               WHERE id BETWEEN ? AND ? AND start > ? AND start < ?""",
            (entry.series, entry.first_hour, min(entry.last_hour, self._open_hour - 1), *self._span),
        )
        minutes, rows = unpack(*(data for (data,) in blocks))
        recent_starts, recent_rows = self._recent.of(entry.series)
        starts, rows = merge(np.concatenate([minutes * MINUTE, recent_starts]), np.hstack([rows, recent_rows]))
        inside = slice(*np.searchsorted(starts, [self._wanted.start, self._wanted.end]))
        return starts[inside], rows[:, inside]
