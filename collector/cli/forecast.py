"""cgpulse forecast: the agent's forecaster, run on a file."""

import json
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass

import click
import numpy as np

from collector.cli.options import Parsed, output_option
from collector.cli.text import bars, for_terminal, human_bytes, iso_time
from collector.cli.usage_csv import Array, Usage, from_csv_option, read_usage
from collector.config import duration_between, format_duration
from collector.policy.forecast import DAY, HOUR, MAX_HORIZON, Forecast, forecast_peak

_CHART_WIDTH = 24
_HORIZON = Parsed(duration_between("1m", format_duration(MAX_HORIZON)))


@dataclass(frozen=True)
class _Result:
    usage: Usage
    cpu: Forecast | None
    memory: Forecast | None


@click.command("forecast")
@from_csv_option()
@click.option("--horizon", type=_HORIZON, default="1h", show_default=True, help="How far ahead, from 1m to 1d.")
@output_option("table", "json")
def command(path: str, horizon: float, output: str) -> None:
    """Bound the coming peak of each series in a CSV file of usage.

    Each series is forecast by itself, from its last row on.
    """
    series = read_usage(path)
    is_quick = len(series) < 200 or not sys.stderr.isatty()
    with click.progressbar(series, label="Forecasting", file=sys.stderr, hidden=is_quick) as progress:
        results = [_forecast(usage, horizon) for usage in progress]
    if output == "json":
        click.echo(json.dumps([_record(result) for result in results], indent=2))
    else:
        _print_table(results, horizon)


def _forecast(usage: Usage, horizon: float) -> _Result:
    cpu, memory = (
        forecast_peak(usage.times, values, horizon, now=usage.times[-1])
        for values in (usage.cpu_cores, usage.memory_bytes)
    )
    return _Result(usage, cpu, memory)


def _record(result: _Result) -> dict[str, object]:
    cpu, memory = result.cpu, result.memory
    return {
        "series": result.usage.name,
        "from": iso_time(result.usage.times[-1]),
        "cpu_cores": cpu and math.ceil(cpu.bound * 1e6) / 1e6,
        "memory_bytes": memory and math.ceil(memory.bound),
        "confidence": round(min((forecast.confidence for forecast in (cpu, memory) if forecast), default=0), 2),
    }


def _print_table(results: list[_Result], horizon: float) -> None:
    rows = [["SERIES", "", "LAST 24 HOURS".ljust(_CHART_WIDTH) + " NEXT", "LATEST", "BOUND", "HISTORY"]]
    for result in results:
        usage = result.usage
        rows.append([for_terminal(usage.name), "cpu", *_cells(usage.times, usage.cpu_cores, result.cpu, _cores)])
        rows.append(["", "memory", *_cells(usage.times, usage.memory_bytes, result.memory, human_bytes)])
    widths = [min(max(map(len, column)), 60) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo("  ".join(map("{:{}{}}".format, row, "<<<>><", widths)).rstrip())
    ahead = format_duration(horizon)
    click.echo(f"\nThe bound is on the peak in the {ahead} after each series' last row.", err=True)
    if any(row[-1].endswith("*") for row in rows):
        click.echo("* Too little history to rely on, so the bound is kept high.", err=True)


def _cells(times: Array, values: Array, forecast: Forecast | None, show: Callable[[float], str]) -> list[str]:
    if forecast is None:
        return ["no figures", "-", "-", "-"]
    seconds = forecast.history_seconds
    history = format_duration(seconds // HOUR * HOUR or seconds) + ("*" if forecast.confidence < 1 else "")
    return [_chart(times, values, forecast.bound), show(values[~np.isnan(values)][-1]), show(forecast.bound), history]


def _chart(times: Array, values: Array, bound: float) -> str:
    """A bar for each hour's peak and one for the bound, on a scale from zero. A gap is blank."""
    ages = ((times[-1] - times) * _CHART_WIDTH // DAY).astype(np.intp)
    shown = ages < _CHART_WIDTH
    peaks = np.full(_CHART_WIDTH, np.nan)
    np.fmax.at(peaks, ages[shown], values[shown])
    chart = bars([*peaks[::-1].tolist(), bound])
    return f"{chart[:-1]} {chart[-1]}"


def _cores(cores: float) -> str:
    return f"{cores:.2f}" if cores >= 1 else f"{cores * 1000:.0f}m"
