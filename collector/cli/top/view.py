"""What the user has chosen to look at, and the screen's lines for it."""

import math
import textwrap
import time
from datetime import datetime
from typing import Literal

from rich.segment import Segment
from rich.style import Style

from collector.cli.text import counted, for_terminal, target_name
from collector.cli.top.board import Board
from collector.cli.top.charts import BAR, PLAIN, SELECTED, STALE, Line, fit
from collector.cli.top.detail import AXIS_WIDTH, detail
from collector.cli.top.feed import Feed
from collector.cli.top.table import Columns, Table, heading
from collector.cli.top.tree import ORDERS, Figures, Row, Tree
from collector.client import Event
from collector.config import format_duration

Page = Literal["table", "detail", "events", "help"]

_FIGURES_INTERVAL = 1.0  # Numbers and an order that changed with each frame could not be read.
_GAP_NOTICE_SECONDS = 20
_FIRST_SPAN_SECONDS = 10
_RECENT_EVENTS = 3
_LONGEST_FILTER = 300
_KEYS = {
    "table": "↵ detail,←→ fold,s sort,/ filter,p pause,+- zoom,e events,? help,q quit",
    "detail": "esc back,↑↓ other rows,p pause,+- zoom,q quit",
    "events": "esc back,↑↓ scroll,q quit",
    "help": "esc back,q quit",
}
_HELP = (
    ("CPU, PEAK", "text", "Mean and highest sample over the time charted; 1000m is a core"),
    ("THROT", "text", "Share of quota periods cut short; for a pod, its worst container"),
    ("MEM", "text", "Working set, red from 90% of the limit"),
    ("▁▂▃▅▇", "cpu", "CPU: a full bar is the limit. Each bar is the peak of its time"),
    ("▁▂▃▅▇", "alarm", "Throttled at that moment"),
    ("▁▂▃▅▇", "memory", "Memory with page cache: a full bar is the limit"),
    ("▁▂▃▅▇", "unlimited", "No limit, so scaled to fit"),
    ("╌╌╌╌╌", "cpu", "A gap in the agent's samples"),
    ("-", "text", "Not measured, which is never shown as zero"),
    ("", "text", ""),
    ("↑ ↓ j k", "accent", "Move; also PgUp, PgDn, Home, End and the mouse"),
    ("← → h l", "accent", "Fold and unfold"),
    ("s", "accent", f"Sort by {', '.join(ORDERS)} in turn"),
    ("/", "accent", "Filter by words of a name or path; Esc clears it"),
    ("p, space", "accent", "Pause; samples are still collected"),
    ("+ -", "accent", "Less or more time in each bar"),
)


class View:
    def __init__(self, feed: Feed, source: str) -> None:
        self.page: Page = "table"
        self.order = ORDERS[0]
        self.words = ""
        self.is_typing = False
        self._feed = feed
        self._source = source
        self._paused: Board | None = None
        self._zoom_levels = 0  # Doublings of the time in a bar, from what suits the width.
        self._opened: dict[str, bool] = {}
        self._selected: str | None = None  # A path, which outlasts sorting and the agent's restarts.
        self._cursor = self._first_row = self._first_event = self._rows_start = 0
        self._tree = Tree(())
        self._rows: list[Row] = []
        self._arranged: tuple[object, Figures, Table] | None = None

    @property
    def _board(self) -> Board:
        return self._paused or self._feed.board

    def move(self, rows: int) -> None:
        if self.page == "events":
            self._first_event = max(0, min(self._first_event + rows, len(self._feed.events or ()) - 1))
        elif self._rows:
            self._cursor = max(0, min(self._cursor + rows, len(self._rows) - 1))
            self._selected = self._tree.targets[self._rows[self._cursor].place].path

    def click(self, y: int) -> None:
        if self.page == "table" and 0 <= (row := self._first_row + y - self._rows_start) < len(self._rows):
            self.move(row - self._cursor)

    def fold(self, *, is_open: bool) -> None:
        if self._rows and self.page == "table":
            self._opened[self._tree.targets[self._rows[self._cursor].place].path] = is_open

    def toggle(self, page: Page) -> None:
        self.move(0)  # Pins the selection, so that a new order does not change whose details these are.
        self.page = "table" if self.page == page else page
        self._first_event = 0

    def type(self, text: str) -> None:
        self.words = (self.words + text)[:_LONGEST_FILTER]

    def sort(self) -> None:
        self.order = ORDERS[(ORDERS.index(self.order) + 1) % len(ORDERS)]

    def pause(self) -> None:
        self._paused = None if self._paused else self._feed.board.frozen()

    def zoom(self, levels: int) -> None:
        self._zoom_levels += levels

    def lines(self, width: int, height: int) -> list[Line]:
        top = [self._title(width), *self._notices()]
        free = max(height - len(top) - 1, 0)
        if self.page == "help":
            body = [[Segment(f"  {a:<11}", getattr(PLAIN, colour)), Segment(b, PLAIN.text)] for a, colour, b in _HELP]
        elif self.page == "events":
            body = self._event_page(width)
        elif not self._board.frame or self._feed.is_catching_up:
            body = [[Segment("  Reading the last minute…", PLAIN.faint)]]
        else:
            self._rows_start = len(top) + 1
            body = self._samples(width, free)
        return [*top, *body[:free], *([[]] * (free - len(body))), self._footer(width)]

    def _samples(self, width: int, height: int) -> list[Line]:
        board, columns = self._board, Columns(width)
        cells = max(width - AXIS_WIDTH, 1) if self.page == "detail" else columns.cpu_chart
        zoom = self._steps_in_a_bar(cells)
        steps = min(cells * zoom, board.depth)
        figures, table = self._arrange(columns, steps, width)
        is_stale = bool(self._feed.silence) and not self._paused
        palette = STALE if is_stale else PLAIN
        span = f"{steps * board.step:.2g}s"
        if self.page == "detail":
            place = self._rows[self._cursor].place if self._rows else None
            if place is None or self._selected not in (None, board.targets[place].path):
                return [[Segment("  This cgroup has ended.", PLAIN.warning)]]
            caption = f" The last {span}, a bar for each {format_duration(zoom * board.step)}"
            tall = detail(board, self._tree, figures, place, (width, height - 1), zoom, palette)
            return [*tall, [Segment(caption.rjust(width), PLAIN.faint)]]

        most = max(min(_RECENT_EVENTS, height // 7), min(height - len(self._rows) - 3, 3 * _RECENT_EVENTS))
        events = list(self._feed.events or ())[-most:] if most else []
        recent = [[Segment(fit("  RECENT EVENTS", width), BAR.text)], *map(_event_line, reversed(events))]
        recent = recent if events else []
        room = max(height - 1 - len(recent), 1)
        self._first_row = max(min(self._first_row, self._cursor, len(self._rows) - room), self._cursor - room + 1, 0)
        shown = self._rows[self._first_row : self._first_row + room]
        palettes = [SELECTED if self._first_row + n == self._cursor else palette for n in range(len(shown))]
        nothing = "  Nothing matches the filter. Esc clears it." if self.words else "  No target matches yet."
        body = table.lines(board, shown, palettes, zoom) if shown else [[Segment(nothing, PLAIN.faint)]]
        return [heading(columns, self.order, span), *body, *([[]] * (room - len(body))), *recent]

    def _steps_in_a_bar(self, cells: int) -> int:
        first = math.ceil(_FIRST_SPAN_SECONDS / self._board.step / cells)
        most = max(math.ceil(self._board.depth / cells), first)
        lowest, highest = -math.ceil(math.log2(first)), math.ceil(math.log2(most / first))
        self._zoom_levels = max(lowest, min(self._zoom_levels, highest))
        return int(max(1, min(first * 2**self._zoom_levels, most)))

    def _arrange(self, columns: Columns, steps: int, width: int) -> tuple[Figures, Table]:
        board = self._board
        second = int(board.steps * board.step / _FIGURES_INTERVAL)
        inputs = (board, second, steps, width, self.order, self.words, dict(self._opened))
        if board.targets is not self._tree.targets:
            self._tree, self._arranged = Tree(board.targets), None
        if not self._arranged or self._arranged[0] != inputs:
            figures = Figures(board, self._tree, steps, self._feed.status.cpu_count)
            keys = self._tree.labels if self.order == "name" else figures.keys(self.order)
            self._rows = self._tree.rows(keys, self.words, self._opened)
            paths = [board.targets[row.place].path for row in self._rows]
            self._cursor = paths.index(self._selected) if self._selected in paths else self._cursor
            self._cursor = max(0, min(self._cursor, len(paths) - 1))
            self._arranged = inputs, figures, Table(self._tree, figures, columns)
        return self._arranged[1:]

    def _title(self, width: int) -> Line:
        status, frame = self._feed.status, self._board.frame
        clock = f" {datetime.fromtimestamp(frame.time):%H:%M:%S} " if frame else " "
        state = Segment(" ● live" + clock, BAR.cpu)
        if self._paused or self._feed.silence:
            state = Segment(" ‖ paused" + clock, BAR.warning) if self._paused else Segment(" ○ lost" + clock, BAR.alarm)
        pods = len(self._tree.containers_of)
        count = counted(pods, "pod") if pods else counted(len(self._tree.targets), "cgroup")
        about = for_terminal(f"{status.node_name} · {counted(status.cpu_count, 'CPU')} · {count} · {self._source}")
        problems = Segment(f" {counted(len(status.problems), 'problem')} (e)" if status.problems else "", BAR.warning)
        room = width - len(" cgpulse " + problems.text + state.text)
        return [Segment(" cgpulse ", BAR.accent), Segment(fit(about, room), BAR.text), problems, state]

    def _notices(self) -> list[Line]:
        feed = self._feed
        if feed.silence:
            return [[Segment(f" No samples from the agent for {feed.silence:.0f} s. Reconnecting.", PLAIN.alarm)]]
        if feed.last_gap and time.monotonic() - feed.last_gap[0] < _GAP_NOTICE_SECONDS:
            return [[Segment(f" {feed.last_gap[1]}", PLAIN.warning)]]
        return []

    def _footer(self, width: int) -> Line:
        words = fit(for_terminal(self.words), max(width - 20, 8) if self.is_typing else 16).rstrip()
        line = [Segment(f" /{words}{'▏' * self.is_typing} ", BAR.warning)] if words or self.is_typing else []
        keys = "↵ keep,esc clear" if self.is_typing else _KEYS[self.page]
        for key, _, meaning in (each.partition(" ") for each in keys.split(",")):
            line += Segment(f" {key} ", BAR.accent), Segment(meaning + " " * (width >= 100), BAR.text)
        return [*line, Segment(" " * width, BAR.text)]

    def _event_page(self, width: int) -> list[Line]:
        def wrapped(text: str, indent: int, style: Style) -> list[Line]:
            parts = textwrap.wrap(for_terminal(text), max(width - indent - 1, 20))
            return [[Segment(" " * indent + part, style)] for part in parts]

        events, problems = self._feed.events, () if self._first_event else self._feed.status.problems
        lines = [line for problem in problems for line in (*wrapped(problem, 2, PLAIN.warning), [])]
        if not events:
            why = "No events yet." if events is not None else "Only an agent records events. Start one: cgpulse run"
            return [*lines, *wrapped(why, 2, PLAIN.faint)]
        for event in list(reversed(events))[self._first_event :][:100]:
            lines += _event_line(event)[:-1], *wrapped(event.reason, 11, PLAIN.faint)
        return lines


def _event_line(event: Event) -> Line:
    moment = datetime.fromtimestamp(event.time)
    when = f"{moment:%H:%M:%S}" if moment.date() == datetime.now().date() else f"{moment:%b %d}"
    return [
        Segment(f"  {when:<9}", PLAIN.faint),
        Segment(f"{for_terminal(event.kind):<11} ", PLAIN.alarm if event.kind == "oom_kill" else PLAIN.warning),
        Segment(f"{for_terminal(target_name(event.subject))}  ", PLAIN.text),
        Segment(for_terminal(event.reason), PLAIN.faint),
    ]
