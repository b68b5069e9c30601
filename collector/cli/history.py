"""cgpulse history: an agent's minutes as CSV or JSON lines."""

import contextlib
import csv
import io
import itertools
import json
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import click
import msgspec
import numpy as np
from numpy.typing import NDArray

from collector.cli.options import DURATION, TIME, names_option, output_option, with_client, with_selector
from collector.cli.text import for_spreadsheet
from collector.client import Client, History, Selector
from collector.errors import UserError

_HEADER = ("series", "timestamp", "cpu_cores", "memory_bytes")
_MEMORY = "memory_peak_bytes"
_NAMES = ("kind", "node_name", "namespace", "workload_kind", "workload", "pod", "pod_uid", "container")


@click.command("history")
@with_selector
@names_option("-w", "--workload", "workloads", help="Pods of this Deployment, StatefulSet, CronJob or other owner.")
@click.option("--last", type=DURATION, help="Only this long before the end, such as 24h.  [default: all that is kept]")
@click.option("--start", type=TIME, help="Only minutes that start at this time or later.")
@click.option("--end", type=TIME, help="Only minutes that start before this time.")
@click.option(
    "--by",
    type=click.Choice(["pod", "workload"]),
    default="pod",
    show_default=True,
    help="A series for each container of each pod, or of each workload with the highest of its pods in each minute.",
)
@click.option(
    "--cpu",
    type=click.Choice(["mean", "p95", "peak"]),
    default="mean",
    show_default=True,
    help="Which figure of each minute cpu_cores is.",
)
@click.option("--wide", is_flag=True, help="Add every other column that is kept.")
@output_option("csv", "json")
@with_client
def command(
    client: Client,
    selector: Selector,
    workloads: Sequence[str],
    by: str,
    cpu: str,
    wide: bool,
    output: str,
    **window: float | None,
) -> None:
    """Export an agent's history: a row for each minute of the node and of each container.

    The CSV has the columns series, timestamp, cpu_cores and memory_bytes. JSON has a line for each series, with all
    that is kept of it.
    """
    has_all = wide or output == "json"
    if by == "workload" and has_all:
        raise UserError("--by workload merges pods, whose other columns do not add up. Use it with plain CSV.")
    if window["last"] is not None and window["start"] is not None:
        raise UserError("--last and --start both say where to begin. Give one of the two.")
    columns = [f"cpu_{cpu}_cores", _MEMORY]
    found = client.history(selector, () if has_all else columns, workloads=workloads, **window)
    # Nothing is printed before the first reply, so that a refused call leaves no file that looks like an export.
    if not (first := next(found, None)):
        click.echo("No minutes match. The agent saves each minute just after it ends.", err=True)
    with _progress(itertools.chain([first] if first else [], found)) as histories:
        if output == "json":
            lines: Iterator[bytes] = map(_json_line, histories)
        elif wide:
            lines = _wide_csv(histories, columns, list(first.columns) if first else [])
        else:
            lines = _csv(histories, columns, by)
        sys.stdout.buffer.writelines(lines)


@contextlib.contextmanager
def _progress(histories: Iterable[History]) -> Iterator[Iterable[History]]:
    if not sys.stderr.isatty() or sys.stdout.isatty():
        yield histories
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), redirect_stdout=False, refresh_per_second=5) as bar:
        task = bar.add_task("Exporting", total=1)

        def counted() -> Iterator[History]:
            minutes = 0
            for history in histories:
                yield history
                minutes += len(history.times)
                bar.update(task, completed=history.progress, description=f"Exporting {minutes:,} minutes")
            bar.update(task, completed=1, description=f"Exported {minutes:,} minutes")

        yield counted()


def _series_name(history: History, by: str) -> str:
    if history.kind != "container":
        return f"{history.kind}/{history.node_name}"
    if not history.pod:
        return f"container/{history.container}"
    if by == "pod":
        return f"{history.namespace}/{history.pod}/{history.container}"
    owner = f"{history.workload_kind}/{history.workload}" if history.workload else f"Pod/{history.pod}"
    return f"{history.namespace}/{owner}/{history.container}"


def _cells(*texts: str) -> bytes:
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(map(for_spreadsheet, texts))
    return line.getvalue().encode()


def _csv(histories: Iterable[History], columns: Sequence[str], by: str) -> Iterator[bytes]:
    yield _cells(*_HEADER) + b"\n"
    for name, group in itertools.groupby(histories, lambda history: _series_name(history, by)):
        times, values = _highest([(each.times, np.array([each.columns[c] for c in columns])) for each in group])
        yield _rows(_cells(name), times, zip(columns, values, strict=True))


def _wide_csv(histories: Iterable[History], first: Sequence[str], rest: Sequence[str]) -> Iterator[bytes]:
    rest = [name for name in rest if name != _MEMORY]
    yield _cells(*_HEADER, *rest, *_NAMES, "pod_labels") + b"\n"
    for history in histories:
        labels = ",".join(f"{key}={value}" for key, value in sorted(history.pod_labels.items()))
        tail = b"," + _cells(*(getattr(history, name) for name in _NAMES), labels)
        columns = ((name, history.columns[name]) for name in (*first, *rest))
        yield _rows(_cells(_series_name(history, "pod")), history.times, columns, tail)


def _highest(parts: Sequence[tuple[NDArray[Any], NDArray[Any]]]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Of several series' times and values: each time once, with the highest values that it has."""
    times, values = (np.concatenate(arrays, axis=-1) for arrays in zip(*parts, strict=True))
    if len(parts) == 1:
        return times, values
    order = np.argsort(times)
    distinct, firsts = np.unique(times[order], return_index=True)
    return distinct, np.fmax.reduceat(values[:, order], firsts, axis=1)


def _rows(head: bytes, times: NDArray[Any], columns: Iterable[tuple[str, NDArray[Any]]], tail: bytes = b"") -> bytes:
    """One formatting call for a whole series: a call for each row would take most of the export's time."""
    formats, cells = [b"%d"], [times.tolist()]
    for name, values in columns:
        is_whole = not name.endswith(("_cores", "_seconds"))
        is_plain = is_whole and np.isfinite(values).all()
        formats.append(b"%d" if is_plain else b"%.0f" if is_whole else b"%.6f")
        cells.append((values.astype(np.int64) if is_plain else values).tolist())
    text = b"\n".join([b",".join(formats)] * len(times)) % tuple(
        itertools.chain.from_iterable(zip(*cells, strict=True))
    )
    text = text.replace(b"nan", b"").replace(b"inf", b"Infinity")
    return b"%b,%b%b\n" % (head, text.replace(b"\n", b"%b\n%b," % (tail, head)), tail)


def _json_line(history: History) -> bytes:
    """What is absent is null. JSON has no number for a limit that is not set."""
    columns = {
        name: ["Infinity" if each == math.inf else each for each in values.tolist()]
        if np.isinf(values).any()
        else values.tolist()
        for name, values in history.columns.items()
    }
    names = {name: getattr(history, name) for name in (*_NAMES, "pod_labels")}
    # msgspec is the faster with numbers, but leaves in text what a terminal would obey.
    texts = {"series": _series_name(history, "pod"), **names}
    escaped = {key: msgspec.Raw(json.dumps(text, separators=(",", ":"))) for key, text in texts.items()}
    return msgspec.json.encode({**escaped, "timestamps": history.times.tolist(), **columns}) + b"\n"
