"""`cgpulse recommend`, and made-up containers as a file or as the kubelet would show them."""

import csv
import json
import os
from typing import NamedTuple

import numpy as np

from tests.support.desk import cgpulse
from tests.support.usage import START

DAY, STEP, MIB = 86400, 300, 2**20
NO_CLUSTER = {"KUBECONFIG": os.devnull}  # Not the developer's own.


def recommend(*arguments, **expected):
    return cgpulse("recommend", *arguments, **NO_CLUSTER | {"COLUMNS": "100"} | expected)


def by_series(*arguments, **expected):
    return {row["series"]: row for row in json.loads(recommend(*arguments, "-ojson", **expected).stdout)}


class Run(NamedTuple):
    """A container's life. Its usage is one figure, or one for each step."""

    series: str
    cores: object = 0.5
    memory: object = 1024 * MIB
    since: float = 0  # Days after START.
    until: float = 3
    columns: dict = {}  # noqa: RUF012

    def rows(self):
        times = START + np.arange(round(self.since * DAY), round(self.until * DAY), STEP)
        usage = (np.resize(figure, len(times)).tolist() for figure in (self.cores, self.memory))
        return list(zip(times.tolist(), *usage, strict=True))


def write_csv(path, *runs):
    others = list(dict.fromkeys(name for run in runs for name in run.columns))
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["series", "timestamp", "cpu_cores", "memory_bytes", *others])
        writer.writerows([run.series, *row, *map(run.columns.get, others)] for run in runs for row in run.rows())
    return f"--from-csv={path}"


def samples(metric, labels, points):
    names = ",".join(f"{name}={json.dumps(value)}" for name, value in labels.items())
    return (f"{metric}{{{names}}} {value} {time}\n" for time, value in points)


def cadvisor_samples(run, **labels):
    """Scraped each minute. A step's memory is at its peak in one scrape only."""
    labels = dict(zip(("namespace", "pod", "container"), run.series.split("/"), strict=True)) | labels
    used, counter, gauge = 1000.0, [], []
    for time, cores, memory in run.rows():
        counter += [(time + offset, used + cores * offset) for offset in range(30, STEP, 60)]
        gauge += [(time + offset, memory if offset == 90 else memory // 2) for offset in range(30, STEP, 60)]
        used += cores * STEP
    yield from samples("container_cpu_usage_seconds_total", labels | {"cpu": "total"}, counter)
    yield from samples("container_memory_working_set_bytes", labels, gauge)
