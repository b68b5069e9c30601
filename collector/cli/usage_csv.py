"""Reads usage history from CSV as `cgpulse history` writes it, or as a spreadsheet saved it again."""

import csv
import functools
import gzip
import io
import itertools
import math
import re
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, TextIO

import click
import numpy as np
from numpy.typing import NDArray

from collector.cli.decorators import Decorator
from collector.cli.series_rows import Names, SeriesRows
from collector.errors import UserError

Array = NDArray[np.float64]
Chunk = tuple[NDArray[Any], ...]  # The series' numbers, the times, and each column of figures.

MAX_ROWS = 50_000_000
MAX_SERIES = 100_000
MAX_LINE_LENGTH = 65_536
MAX_TITLE_LINES = 20
COLUMNS = ("series", "timestamp", "cpu_cores", "memory_bytes")

_BLOCK_LENGTH = 1 << 17
_CHUNK_ROWS = 512  # Few enough that rows are freed before the garbage collector would look at them.
_MAX_SECONDS = 7e9  # The year 2191. A later time is in a finer unit, or is no time.
_NAIVE_EPOCH = datetime(1970, 1, 1)  # A time with no zone is UTC, wherever the file is read.
_ABSENT = frozenset(("", "-", "na", "n/a", "#n/a", "nan", "null", "none"))
_YEAR_FIRST = re.compile(r"(?P<y>\d{4})[-/.](?P<m>\d\d?)[-/.](?P<d>\d\d?)[ T]+(?P<h>\d\d?)(?P<rest>:.*)")
_DAY_FIRST = re.compile(r"(?P<d>\d\d?)\.(?P<m>\d\d?)\.(?P<y>\d{4})[ T]+(?P<h>\d\d?)(?P<rest>:.*)")
_GROUPED = re.compile(r"[1-9]\d{0,2}(?P<mark>[,.'\s])\d{3}(?:(?P=mark)\d{3})*(?:(?!(?P=mark))[.,]\d*)?")


@dataclass(frozen=True, slots=True)
class Usage:
    """One series, in time order with no time repeated. NaN is no figure."""

    name: str
    times: Array  # Unix seconds.
    cpu_cores: Array
    memory_bytes: Array
    figures: Mapping[str, Array] = field(default_factory=dict)  # The other columns that were asked for and found.
    texts: Mapping[str, str] = field(default_factory=dict)  # Likewise: each one's last cell that is not empty.

    def until(self, time: float) -> "Usage":
        rows = slice(self.times.searchsorted(time, "right"))
        figures = {name: values[rows] for name, values in self.figures.items()}
        return Usage(self.name, self.times[rows], self.cpu_cores[rows], self.memory_bytes[rows], figures, self.texts)


class _BadCell(ValueError):
    """Its message completes a sentence that names the cell."""


def from_csv_option(*, required: bool = True) -> Decorator:
    help = f"History with the columns {', '.join(COLUMNS)}. It may be gzipped, or - for standard input."
    return click.option("--from-csv", "path", required=required, metavar="FILE", help=help)


def read_usage(path: str, figures: Sequence[str] = (), texts: Sequence[str] = ()) -> list[Usage]:
    """Series come in the order in which they first appear. Of rows with the same time, the highest values count."""
    name = "standard input" if path == "-" else path
    try:
        with _open(path) as file:
            return _Reader(file, name, figures, texts).read()
    except UnicodeDecodeError:
        raise UserError(f"{name} is not UTF-8 text. Save it as CSV in UTF-8.") from None
    except MemoryError:
        raise UserError(f"{name} does not fit in memory. Split it by series.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"Cannot read {name}: {getattr(error, 'strerror', None) or error}.") from None


def _open(path: str) -> TextIO:
    binary = sys.stdin.buffer if path == "-" else gzip.open(path) if path.endswith(".gz") else open(path, "rb")  # noqa: PTH123, SIM115
    return io.TextIOWrapper(binary, encoding="utf-8-sig", newline="")


class _Reader:
    """numpy parses each block that is plain. Any other goes a column of a chunk at a time, and then cell by cell."""

    def __init__(self, file: TextIO, name: str, figures: Sequence[str], texts: Sequence[str]) -> None:
        self._file = file
        self._name = name
        self._lines = self._lines_of(file)
        self._lines_read, self._delimiter, self._header = self._find_header()
        keys = [_column_key(title, (*COLUMNS, *figures, *texts)) for title in self._header]
        self._places = {key: place for place, key in enumerate(keys) if key}
        self._figures = [key for key in (*COLUMNS[2:], *figures) if key in self._places]
        self._texts: dict[str, dict[str, str]] = {key: {} for key in texts if key in self._places}
        types = {"timestamp": "i8"} | dict.fromkeys(self._figures, "f8")
        self._plain_row = np.dtype([(f"f{place}", types.get(key, "O")) for place, key in enumerate(keys)])
        self._names = Names()
        self._seconds = functools.lru_cache(maxsize=2**16)(_seconds)  # Series mostly share their times.

    def read(self) -> list[Usage]:
        rows, names = SeriesRows(1 + len(self._figures)), self._names.numbers
        while block := self._file.read(_BLOCK_LENGTH) + next(self._lines, ""):
            plain = self._convert_plain(block)
            for chunk in [plain] if plain else self._convert_carefully(block):
                rows.add(chunk)
            if rows.count > MAX_ROWS or len(names) > MAX_SERIES:
                limits = f"{MAX_ROWS:,} rows or {MAX_SERIES:,} series"
                raise UserError(f"{self._name} has more than {limits}. Split it by series.")
        if not names:
            raise UserError(f"{self._name} has no rows below its header. Export a time for which there is history.")
        return [self._usage(name, *columns) for name, columns in zip(names, rows.tables(), strict=True)]

    def _lines_of(self, file: TextIO) -> Iterator[str]:
        while line := file.readline(MAX_LINE_LENGTH + 2):
            if len(line) > MAX_LINE_LENGTH and len(line.rstrip("\r\n")) > MAX_LINE_LENGTH:
                raise UserError(
                    f"{self._name} has a line of over {MAX_LINE_LENGTH:,} characters, with {line[:40]!r} in it. "
                    "Check that it is CSV, with a line for each row."
                )
            yield line

    def _usage(self, name: str, times: Array, *columns: Array) -> Usage:
        figures = dict(zip(self._figures, columns, strict=True))
        cpu, memory = (figures.pop(key) if key in figures else np.full(len(times), np.nan) for key in COLUMNS[2:])
        texts = {key: cells[name].strip() for key, cells in self._texts.items() if name in cells}
        return Usage(name, times, cpu, memory, figures, texts)

    def _convert_plain(self, block: str) -> Chunk | None:
        """None unless each line is a whole row with no quote, a time in whole seconds and numbers in range."""
        if '"' in block or self._texts or block.isspace() or _may_have_long_line(block):
            return None
        lines = block.removesuffix("\n").split("\n")
        try:
            rows = np.loadtxt(lines, self._plain_row, comments=None, delimiter=self._delimiter, ndmin=1)
        except ValueError:
            return None
        names, *fields = (rows[f"f{self._places[key]}"] for key in ("series", "timestamp", *self._figures))
        numbers = [field.astype(np.float64) for field in fields]
        limits = _MAX_SECONDS, *map(_max_value, self._figures)
        if not all(map(_is_within, numbers, limits)) or any(map(_may_be_grouped, self._figures, numbers[1:])):
            return None
        try:
            ids = self._names.of(names.tolist())
        except KeyError:
            return None
        self._lines_read += len(lines)
        return ids, *numbers

    def _convert_carefully(self, block: str) -> Iterator[Chunk]:
        """Reads on past the block if that ends within a quoted cell."""
        lines = list(self._lines_of(io.StringIO(block, newline="")))
        source = itertools.chain(lines, self._lines)
        reader = csv.reader(source, delimiter=self._delimiter, skipinitialspace=True, strict=True)
        while (left := len(lines) - reader.line_num) > 0:
            self._first_line = self._lines_read + reader.line_num + 1
            try:
                self._chunk = list(itertools.islice(reader, min(left, _CHUNK_ROWS)))
            except csv.Error as error:
                line = self._lines_read + reader.line_num
                raise UserError(f"{self._name}, line {line}: {error}. Look for an unclosed quote above it.") from None
            yield self._convert_chunk()
        self._lines_read += reader.line_num

    def _find_header(self) -> tuple[int, str, list[str]]:
        nearest: list[str] = []
        for number, line in enumerate(itertools.islice(self._lines, MAX_TITLE_LINES + 1), 1):
            for delimiter in ",;\t|":
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
                found = [key for key in map(_column_key, cells) if key in COLUMNS]
                if {"series", "timestamp"} < set(found):
                    if repeated := [key for key in found if found.count(key) > 1]:
                        raise UserError(f"{self._name}, line {number}: two columns are named {repeated[0]}. Keep one.")
                    return number, delimiter, cells
                nearest = max(nearest, found, key=len)
        missing = " or ".join(key for key in COLUMNS if key not in nearest)
        problem = f"has no column named {missing}" if nearest else "has no header"
        raise UserError(f"{self._name} {problem}. Begin it with the line {','.join(COLUMNS)}.")

    def _convert_chunk(self) -> Chunk:
        if set(map(len, self._chunk)) == {len(self._header)}:
            try:
                return self._convert(self._chunk)
            except UserError:
                pass  # Perhaps only an empty row or a repeated header. If not, it is raised again below.
        return self._convert([row for row in self._chunk if self._holds_data(row)])

    def _holds_data(self, row: list[str]) -> bool:
        if not "".join(row).strip() or row == self._header or (row[0].startswith("#") and not any(row[1:])):
            return False
        if len(row) <= max(self._places.values()) or "".join(row[len(self._header) :]).strip():
            cure = (
                "Quote any cell that holds the separator" if len(row) > len(self._header) else "Complete or remove it"
            )
            raise self._error(row, f"the header has {len(self._header)} cells and this row {len(row)}. {cure}.")
        return True

    def _convert(self, rows: list[list[str]]) -> Chunk:
        cells = list(zip(*rows, strict=False)) or [()] * len(self._header)
        names, stamps = list(map(str.strip, cells[self._places["series"]])), cells[self._places["timestamp"]]
        if not all(names):
            raise self._error(rows[names.index("")], "its series is empty. Name the series in every row.")
        times = _quickly(int, stamps, _MAX_SECONDS)
        if times is None:
            times = self._cell_by_cell(rows, "timestamp", stamps, self._seconds)
        values = []
        for column in self._figures:
            converted = _quickly(float, texts := cells[self._places[column]], _max_value(column))
            if converted is None or (_may_be_grouped(column, converted) and "." in "".join(texts)):
                convert = functools.cache(functools.partial(self._number, column))
                converted = self._cell_by_cell(rows, column, texts, convert)
            values.append(converted)
        for column, last_cells in self._texts.items():
            texts = cells[self._places[column]]
            last_cells.update(itertools.compress(zip(names, texts, strict=True), texts))
        return self._names.of(names), times, *values

    def _cell_by_cell(
        self, rows: list[list[str]], column: str, texts: Sequence[str], convert: Callable[[str], float]
    ) -> Array:
        values: list[float] = []
        try:
            for text in texts:
                values.append(convert(text))
        except _BadCell as error:
            raise self._error(rows[len(values)], f"{column} is {text[:40]!r}, {error}") from None
        return np.array(values, dtype=np.float64)

    def _number(self, column: str, text: str) -> float:
        text = text.strip()
        if text.lower() in _ABSENT:
            return math.nan
        grouped = _GROUPED.fullmatch(text)
        if grouped and _is_whole(column):  # Then 1,234 is not a fraction.
            text = text.replace(grouped["mark"], "")
        elif grouped and grouped["mark"] == "," and self._delimiter != ";":
            raise _BadCell("where the comma could mark decimals or thousands. Write numbers like 1.234 or 1234.")
        try:
            value = float(text.replace(",", "."))
        except ValueError:
            raise _BadCell(f"which is no number. Write plain {column.rpartition('_')[2]}, with no unit.") from None
        if not 0 <= value <= _max_value(column):
            raise _BadCell(f"which is not from 0 to {_max_value(column):.0e}. Correct it, or leave the cell empty.")
        return value

    def _error(self, row: list[str], problem: str) -> UserError:
        earlier = list(itertools.takewhile(lambda other: other is not row, self._chunk))
        breaks = "".join(itertools.chain.from_iterable(earlier)).count("\n")  # Within quoted cells.
        return UserError(f"{self._name}, line {self._first_line + len(earlier) + breaks}: {problem}")


def _column_key(title: str, known: Sequence[str] = COLUMNS) -> str:
    """The same for "CPU (cores)" and "cpuCores" as for "cpu_cores"."""
    letters = re.sub(r"[\W_]", "", title.lower())
    return next((column for column in known if column.replace("_", "") == letters), "")


def _may_have_long_line(block: str) -> bool:
    """Such a line covers a whole stretch of half its length."""
    half = MAX_LINE_LENGTH // 2
    return any(block.find("\n", end - half, end) < 0 for end in range(half, len(block) + 1, half))


def _quickly(convert: Callable[[str], float], texts: Sequence[str], limit: float) -> Array | None:
    try:
        values = np.fromiter(map(convert, texts), np.float64, len(texts))
    except (ValueError, OverflowError):
        return None
    return values if _is_within(values, limit) else None


def _max_value(column: str) -> float:
    """A limit that is not set is infinite."""
    return math.inf if "_limit_" in column else 1e6 if column.endswith("_cores") else 2.0**63


def _is_whole(column: str) -> bool:
    return not column.endswith(("_cores", "_seconds"))


def _may_be_grouped(column: str, values: Array) -> bool:
    """Whether 512.000 may have been taken for 512."""
    return _is_whole(column) and bool(((values > 0) & (values < 1000)).any())


def _is_within(values: Array, limit: float) -> bool:
    return not ((values < 0) | (values > limit)).any()


def _seconds(text: str) -> float:
    text = text.strip()
    if ":" not in text and text.count("-") < 2:
        return _unix_seconds(text)
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        time = _loosely_written_time(text)
    return time.timestamp() if time.tzinfo else (time - _NAIVE_EPOCH).total_seconds()


def _loosely_written_time(text: str) -> datetime:
    text = re.sub(r" ?(UTC|GMT)$", "", text.upper())
    if match := _YEAR_FIRST.fullmatch(text) or _DAY_FIRST.fullmatch(text):
        try:
            return datetime.fromisoformat("{y}-{m:0>2}-{d:0>2}T{h:0>2}{rest}".format_map(match.groupdict()))
        except ValueError:
            pass
    raise _not_a_time("where the day and the month could be either way round" if re.match(r"\d\d?/", text) else "")


def _ungrouped(text: str) -> str:
    """For a number that does not begin as a Unix time does."""
    if re.fullmatch(r"\d[.,]?\d{0,8}[eE]\+?\d+", text):
        raise _not_a_time("which has lost its last digits")
    if re.fullmatch(r"\d{5}[.,]\d*[1-9]\d*", text):
        raise _not_a_time("which looks like a spreadsheet's count of days")
    grouped = _GROUPED.fullmatch(text)
    return text.replace(grouped["mark"], "") if grouped and text.count(grouped["mark"]) > 1 else text


def _unix_seconds(text: str) -> float:
    if not text[:9].isdecimal():
        text = _ungrouped(text)
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        raise _not_a_time() from None
    if 0 <= number <= _MAX_SECONDS:
        return number
    for per_second in (1e3, 1e6, 1e9):
        if _MAX_SECONDS / 10 <= number / per_second <= _MAX_SECONDS:
            return number / per_second
    raise _not_a_time()


def _not_a_time(why: str = "") -> _BadCell:
    return _BadCell(f"{why or 'which is no time'}. Write Unix seconds, or a time like 2026-01-31T14:05:00Z.")
