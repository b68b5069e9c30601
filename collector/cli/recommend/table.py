"""The advice for a person: two lines a container, notes where something needs a look, and then the totals."""

import math
import textwrap
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import click

from collector.cli.recommend.advice import Advice, Prices, Sizing, Total
from collector.cli.text import bars, counted, for_terminal
from collector.policy.resources import RESOURCES, Resource

_GAP = "  "
_LEAST_NAME_WIDTH, _MOST_NAME_WIDTH = 20, 44
_NOTABLE_THROTTLING = 0.001
_DOTS = {"none": "", "low": "●○○", "medium": "●●○", "high": "●●●"}


class Cell(NamedTuple):
    text: str = ""
    colour: str | None = None
    is_bold: bool = False

    @property
    def width(self) -> int:
        if self.text.isascii():
            return len(self.text)
        return sum(
            2 if unicodedata.east_asian_width(char) in "WF" else not unicodedata.combining(char) for char in self.text
        )

    def padded(self, width: int, *, to_the_right: bool = False) -> str:
        is_styled = self.text and (self.colour or self.is_bold)
        text = click.style(self.text, fg=self.colour, bold=self.is_bold or None) if is_styled else self.text
        space = " " * (width - self.width)
        return space + text if to_the_right else text + space


Row = Mapping[str, Cell]  # By column. The name is the first.
_FAINT = "bright_black"
_TITLES = {
    "name": "WORKLOAD",
    "resource": "",
    "chart": "BY DAY",
    "peak": "PEAK",
    "current": "REQUEST",
    "arrow": "",
    "recommended": "ADVISED",
    "saving": "SAVING",
    "money": "A MONTH",
    "evidence": "SURE",
}
_TOTAL_TITLES = {
    "name": "NAMESPACE",
    "cpu current": "CORES",
    "cpu arrow": "",
    "cpu recommended": "",
    "cpu saving": "SAVING",
    "memory current": "GiB",
    "memory arrow": "",
    "memory recommended": "",
    "memory saving": "SAVING",
    "money": "A MONTH",
}
_TO_THE_LEFT = ("name", "resource", "chart", "evidence")


@dataclass(frozen=True)
class Table:
    width: int
    prices: Prices | None
    currency: str

    def containers(self, groups: Mapping[str, Sequence[Advice]]) -> Iterator[str]:
        lines: list[Row | str] = []
        peaks = (sizing.daily_peaks for group in groups.values() for each in group for sizing in each.sizings.values())
        days = max(len(bars(each.tolist()).lstrip()) for each in peaks)
        for namespace, group in groups.items():
            if namespace:
                lines += [""] * bool(lines) + [click.style(for_terminal(namespace), bold=True, fg="cyan")]
            for advice in group:
                lines += self._rows(advice, days)
                lines += (
                    click.style(line, fg="yellow") for note in _notes(advice) for line in self._wrap(note, "    ! ")
                )
        yield from self._grid(_TITLES | ({} if any(groups) else {"name": "SERIES"}), lines)
        yield ""
        yield from (click.style(line, fg=_FAINT) for line in _legend(groups))

    def totals(self, groups: Mapping[str, Sequence[Advice]]) -> Iterator[str]:
        groups = {namespace: group for namespace, group in groups.items() if namespace}
        whole = Total.of([advice for group in groups.values() for advice in group])
        if whole.counted:
            rows = [self._total_row(Cell(for_terminal(name)), Total.of(group)) for name, group in groups.items()]
            if len(rows) > 1:
                rows.append(self._total_row(Cell("All", is_bold=True), whole))
            yield from self._grid(_TOTAL_TITLES, rows)
            yield ""
            yield from (click.style(line, bold=True) for line in self._wrap(self._verdict(whole)))
            if whole.counted < whole.containers:
                yield f"The totals count {whole.counted} of {whole.containers} containers."
        if unknown := sum(each.lacks_present_figures for group in groups.values() for each in group):
            yield from self._wrap(
                f"The requests or replicas of {counted(unknown, 'container')} are unknown, and so is the saving. "
                "They come from kube-state-metrics, `cgpulse history --wide`, or the cluster of kubectl's context."
            )

    def _rows(self, advice: Advice, days: int) -> Iterator[Row]:
        subject = advice.subject
        if subject.is_bare:
            names = Cell(for_terminal(subject.name)), Cell()
        else:
            name = subject.name if subject.name == subject.container else f"{subject.name}/{subject.container}"
            names = Cell(f"  {for_terminal(name)}"), Cell(f"  {_kind(advice)}", _FAINT)
        evidence = Cell(_DOTS[advice.confidence]), Cell(_span(advice.history_seconds), _FAINT)
        for resource, name_cell, evidence_cell in zip(RESOURCES, names, evidence, strict=True):
            sizing, saving = advice.sizings[resource], advice.saving(resource)
            money = self.prices and self.prices.monthly(*(saving if each == resource else None for each in RESOURCES))
            yield {
                "name": name_cell,
                "resource": Cell(resource[:3], _FAINT),
                "chart": Cell(bars(sizing.daily_peaks[-days:].tolist()) if days > 1 else "", "blue"),
                "peak": Cell(_amount(resource, sizing.peak)),
                **({} if subject.is_bare else _current(resource, sizing)),
                "recommended": _recommended(resource, sizing),
                "saving": _signed(_amount(resource, saving), saving),
                "money": self._money(money),
                "evidence": evidence_cell,
            }

    def _total_row(self, name: Cell, total: Total) -> Row:
        row = {"name": name, "money": self._money(self.prices and total.money(self.prices))}
        for resource, figures in total.sums.items():
            if figures:
                row[f"{resource} current"] = Cell(_large(resource, figures.current))
                row[f"{resource} arrow"] = Cell("→", _FAINT)
                row[f"{resource} recommended"] = Cell(_large(resource, figures.recommended))
                row[f"{resource} saving"] = _signed(_large(resource, figures.saving), figures.saving)
        return row

    def _money(self, amount: float | None) -> Cell:
        if amount is None:
            return Cell()
        return _signed(f"{'-' * (amount < 0)}{self.currency}{abs(amount):,.{2 if abs(amount) < 10 else 0}f}", amount)

    def _verdict(self, total: Total) -> str:
        def both(field: str) -> str:
            amounts = ((name, getattr(total.sums[name], field, 0)) for name in RESOURCES)
            return " and ".join(
                f"{_large(name, size)} {'cores' if name == 'cpu' else 'GiB'}" for name, size in amounts if size
            )

        freed, added = both("freed"), both("added")
        parts = [f"free {freed}"] * bool(freed) + [f"add {added} where too little is requested"] * bool(added)
        verdict = f"These requests {', and '.join(parts) or 'change nothing'}."
        if money := self.prices and total.money(self.prices):
            verdict += f" That {'saves' if money > 0 else 'costs'} {self._money(abs(money)).text} a month."
        return verdict

    def _grid(self, titles: Mapping[str, str], lines: Sequence[Row | str]) -> Iterator[str]:
        """Empty columns are left out, and so is the chart where there is no room. A long name gets its own line."""
        rows = [line for line in lines if not isinstance(line, str)]
        longest = {key: max((row[key].width for row in rows if key in row), default=0) for key in titles}
        widths = {key: max(width, len(titles[key])) for key, width in longest.items() if width and key != "name"}
        wanted = min(max(longest["name"], len(titles["name"])), _MOST_NAME_WIDTH)

        def gap(key: str) -> str:
            return " " if key.endswith(("arrow", " recommended")) else _GAP

        def room() -> int:
            return self.width - sum(len(gap(key)) + width for key, width in widths.items())

        if room() < min(wanted, _LEAST_NAME_WIDTH):
            widths.pop("chart", None)
        name_width = max(min(wanted, room()), len(titles["name"]))
        for line in ({key: Cell(title, is_bold=True) for key, title in titles.items()}, *lines):
            if isinstance(line, str):
                yield line
                continue
            if (name := line["name"]).width > name_width:
                yield name.padded(0)
                name = Cell()
            cells = (
                gap(key) + line.get(key, Cell()).padded(width, to_the_right=key not in _TO_THE_LEFT)
                for key, width in widths.items()
            )
            yield (name.padded(name_width) + "".join(cells)).rstrip()

    def _wrap(self, text: str, mark: str = "") -> list[str]:
        return textwrap.wrap(text, min(self.width, 100), initial_indent=mark, subsequent_indent=" " * len(mark))


def _kind(advice: Advice) -> str:
    replicas = "" if advice.replicas is None else f" \N{MULTIPLICATION SIGN}{advice.replicas:.4g}"
    if advice.replicas and advice.replicas % 1:
        replicas = f" \N{MULTIPLICATION SIGN}{advice.replicas:.2f}"
    return f"{for_terminal(advice.subject.kind)}{'?' * advice.is_guessed}{replicas}"


def _current(resource: Resource, sizing: Sizing) -> Row:
    if sizing.current is None and not sizing.is_unset:
        return {}
    current = Cell("none", "yellow") if sizing.current is None else Cell(_amount(resource, sizing.current))
    return {"current": current, "arrow": Cell("" if sizing.recommended is None else "→", _FAINT)}


def _recommended(resource: Resource, sizing: Sizing) -> Cell:
    if sizing.recommended is None:
        return Cell("-", _FAINT)
    floored = "*" if sizing.is_floored else ""
    return Cell(floored + _exact(resource, sizing.recommended), _FAINT if sizing.held else None, not sizing.held)


def _exact(resource: Resource, amount: int) -> str:
    """For a figure that is there to be copied."""
    return f"{amount}m" if resource == "cpu" else f"{math.ceil(amount / 2**20)}Mi"


def _notes(advice: Advice) -> Iterator[str]:
    lacking = [name for name, sizing in advice.sizings.items() if sizing.recommended is None]
    if short := [name for name in lacking if advice.sizings[name].peak is not None]:
        yield f"not enough data{'' if len(short) > 1 else f' for {short[0]}'}: {advice.lack}"
    if absent := [name for name in lacking if name not in short]:
        yield f"the history has no {' or '.join(absent)} usage"
    if advice.oom_kills:
        yield f"{counted(advice.oom_kills, 'OOM kill')}"
    for resource, sizing in advice.sizings.items():
        if sizing.held:
            yield f"keep its {resource} request: {for_terminal(sizing.held)}"
        if sizing.note:
            yield sizing.note
        if sizing.limit and sizing.new_limit:
            verb, was = "rise" if sizing.new_limit > sizing.limit else "fall", _amount(resource, sizing.limit)
            yield f"its {resource} limit of {was} must {verb} with the request, to {_exact(resource, sizing.new_limit)}"
    if advice.throttling and (limit := advice.sizings["cpu"].limit):
        share, needed = advice.throttling
        if share and share >= _NOTABLE_THROTTLING and needed > limit:
            now, then = _amount("cpu", limit), _amount("cpu", needed)
            percent = f"{share:.0%}" if share > 0.01 else f"{share:.1%}"
            yield f"throttled in {percent} of periods at its limit of {now}; {then} would end that"


def _legend(groups: Mapping[str, Sequence[Advice]]) -> Iterator[str]:
    advice = [each for group in groups.values() for each in group]
    yield "SURE is the confidence, with the length of the history below it."
    if any(each.saving(name) is not None for each in advice for name in RESOURCES):
        yield "SAVING is of all replicas. Below zero, more is needed."
    if any(sizing.is_floored for each in advice for sizing in each.sizings.values()):
        yield "* Raised to the floor: 100m and 256Mi, or the present request if that is less."
    if any(each.is_guessed for each in advice):
        yield "? The workload is guessed from its pods' names."


def _signed(text: str, amount: float | None) -> Cell:
    return Cell(text, "green" if amount > 0 else "yellow") if amount else Cell(text, _FAINT)


def _amount(resource: Resource, amount: float | None) -> str:
    """In the unit of the recommendation, until that takes five digits."""
    if amount is None:
        return ""
    small = amount if resource == "cpu" else amount / 2**20
    if abs(small) < 9999.5:
        return f"{round(small)}{'m' if resource == 'cpu' else 'Mi'}" if amount else "0"
    return _large(resource, amount) + ("" if resource == "cpu" else "Gi")


def _large(resource: Resource, amount: float) -> str:
    """In cores or GiB, to about three digits."""
    number = amount / (1000 if resource == "cpu" else 2**30)
    return f"{number:,.{2 if abs(number) < 9.99 else 1 if abs(number) < 100 else 0}f}"


def _span(seconds: float) -> str:
    minutes = round(seconds / 60)
    return f"{minutes}m" if minutes < 60 else f"{minutes // 60}h" if minutes < 2880 else f"{round(minutes / 1440)}d"
