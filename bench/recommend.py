"""`cgpulse recommend` on 1,000 series of 14 days of made-up usage: python -m bench.recommend [csv] [prometheus]"""

import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from bench.report import heading, report
from collector.cli.usage_csv import COLUMNS
from tests.support.agent import CGPULSE
from tests.support.prometheus import backfill, run_prometheus
from tests.support.usage import START, made_up_usage

SERIES, DAYS = 1000, 14
SCRAPE_SECONDS = 150  # The fewest samples that give a rate for each 5 minutes, which keeps the back-fill short.


def measure(what, *arguments, at_most=None):
    started = time.monotonic()
    command = [CGPULSE, "recommend", "--no-cluster", "--output=json", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    seconds = time.monotonic() - started
    assert status == 0
    assert [row["status"] for row in json.loads(output)] == ["ok"] * SERIES
    note = f"{usage.ru_utime + usage.ru_stime:.1f} s of CPU, {usage.ru_maxrss / 1024:.0f} MiB"
    report(what, seconds, "s", at_most=at_most, note=note)


def from_csv(folder, step, *, by_time=False):
    """Twenty shapes take turns, as lines that begin where the name goes."""
    names, shapes = [f"shop/web{number}-7d9f8c6b54-x2k7p/app" for number in range(SERIES)], []
    for seed in range(20):
        times, cores = made_up_usage(seed, DAYS, step)
        rows = zip(times.tolist(), cores.tolist(), strict=True)
        shapes.append(["", *(f",{moment},{used:.6f},{int(used * 2**28)}\n" for moment, used in rows)])
    with (path := Path(folder, "usage.csv")).open("w") as file:
        file.write(",".join(COLUMNS) + "\n")
        if by_time:
            moments = itertools.islice(zip(*shapes, strict=True), 1, None)
            file.writelines("".join(map(str.__add__, names, itertools.cycle(tails))) for tails in moments)
        else:
            file.writelines(map(str.join, names, itertools.cycle(shapes)))
    rows = SERIES * (len(shapes[0]) - 1)
    what = f"From CSV{' by time' * by_time}, a row every {step // 60} min ({rows / 1e6:.0f} million)"
    measure(what, f"--from-csv={path}", at_most=10)


def from_prometheus(folder):
    times, cores = made_up_usage(0, DAYS, SCRAPE_SECONDS)
    metrics = {
        "container_cpu_usage_seconds_total": np.cumsum(cores * SCRAPE_SECONDS).round(3),
        "container_memory_working_set_bytes": (cores * 2**28).astype(int),
    }

    def lines():
        for metric, values in metrics.items():
            tails = ["", *(f" {value} {moment}\n" for value, moment in zip(values.tolist(), times + 30, strict=True))]
            for number in range(SERIES):
                yield f'{metric}{{namespace="shop",pod="web{number}-0",container="app"}}'.join(tails)

    with run_prometheus(blocks=backfill(folder, lines())) as server:
        source = f"--from-prometheus=http://{server.address}", f"--end={START + DAYS * 86400}"
        measure("From Prometheus on the same machine, in steps of 5 min", *source)
        report("  the server's CPU, from its start", server.cpu_seconds(), "s")


if __name__ == "__main__":
    heading(f"Recommend, {SERIES:,} series of {DAYS} days")
    parts = sys.argv[1:] or ["csv", "prometheus"]
    with tempfile.TemporaryDirectory() as scratch:
        if "csv" in parts:
            from_csv(scratch, 300)
            from_csv(scratch, 60)
            from_csv(scratch, 60, by_time=True)
        if "prometheus" in parts:
            from_prometheus(scratch)
