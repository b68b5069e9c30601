"""The callers that stay throughout, and write down what the agent tells them."""

import contextlib
import math
import re
import time

import numpy as np

from collector.client import Selector
from tests.lab.soak.agent import patiently
from tests.lab.soak.crew import OUTAGE, every
from tests.lab.soak.record import Delivery, Sum

_CPU = "cpu_usage_seconds"
_CONTAINER = re.compile(r"/pod[^/]+/[0-9a-f]{64}")
_LINE = re.compile(r"(?m)^(container_\w+_total|cgpulse_\w+_total|cgpulse_cpu_peak_cores)(\{.*\})? (\S+)")
_POD = re.compile(r'[{,]pod="([^"]+)"')


def _note(values, value):
    if not values or values[-1] != value:
        values.append(value)


def _subscriber(agent, record, name, stride, use, **request):
    """One stream through all faults: it resumes at its cursor, at whatever address the agent then has."""
    deliveries = record.deliveries[name, stride] = []

    def job(stop):
        cursor = None
        while not stop.wait(0.2):
            with contextlib.suppress(*OUTAGE), agent.client() as client:
                for frame in client.subscribe(period=stride / 10, resume_after=cursor, reconnect_for=1, **request):
                    cursor, at = frame.cursor, frame._clock.monotonic_nanos / 1e9  # Its `time` jumps with the clock.
                    deliveries.append(Delivery(cursor.instance, cursor.sequence, at, frame.gap))
                    if stop.is_set() or not use(frame, at, stop):
                        break

    return job


def steady_subscriber(agent, record):
    with agent.client() as client:
        counters = [each.name for each in client.metrics() if each.type == "counter" and each.available]
    latest, values, places = {}, {}, {}
    total = 0.0

    def use(frame, at, stop):
        nonlocal total
        if frame.added or frame.removed:
            values.clear()
            places.clear()
            places.update((n, each) for n, each in enumerate(frame.targets) if _CONTAINER.search(each.path))
        for metric in counters:
            now = frame.values(metric)
            changed = np.flatnonzero(~np.isnan(now) & (now != values.get(metric, math.nan))).tolist()
            values[metric] = now
            for place in places.keys() & changed:
                _note(record.counters[places[place].path, places[place].device, metric], now[place].item())
        read_nanos = frame._column(_CPU).read_nanos
        for place, target in places.items():
            if not math.isnan(used := values[_CPU][place].item()):
                _note(record.cpu_reads[target.path], (read_nanos[place].item() / 1e9, used))
                total += used - latest.get(target.path, 0)
                latest[target.path] = used
        record.sums.append(Sum(frame.cursor.instance, at, total))
        return True

    selector = Selector(subtrees="/kubepods")
    return _subscriber(agent, record, "the steady subscriber", 1, use, selector=selector, metrics=counters)


def stalling_subscriber(agent, record, seconds):
    """Stops reading for that long, in turn with its stream open and with it closed."""
    stalls, due = 0, time.monotonic()

    def use(frame, at, stop):
        nonlocal stalls, due
        if record.end or time.monotonic() < due:
            return True
        stalls += 1
        until = time.monotonic() + seconds
        while time.monotonic() < until and not record.end and not stop.wait(0.2):
            pass
        due = time.monotonic() + seconds
        return stalls % 2

    return _subscriber(agent, record, "the stalling subscriber", 2, use, metrics="cpu")


def scraper(agent, record):
    born = {}  # By series: the scrape since which it has been in each. One that comes back starts afresh.

    def step():
        nonlocal born
        life, began = record.lives[-1], time.monotonic()
        text = agent.scrape()
        if life.ended < math.inf:
            return
        present, unnamed = {}, 0
        for family, labels, value in _LINE.findall(text):
            pod = _POD.search(labels)
            if family == "cgpulse_cpu_peak_cores":
                record.peaks.append(float(value))
            elif family.startswith("container_"):
                if _CONTAINER.search(labels):
                    _note(record.counters[family, labels], float(value))
            elif family == "cgpulse_oom_kills_total" and not pod:
                unnamed += float(value)
            elif pod or 'id="' not in labels:
                series = family, labels, life.ready
                present[series] = born.get(series, began)
                _note(record.counters[*series, present[series]], float(value))
                if family == "cgpulse_oom_kills_total" and pod and float(value):
                    life.kills[pod[1]] = float(value)
        born, life.scraped, life.unnamed_kills = present, began, max(unnamed, life.unnamed_kills)

    return every(2, step)


def read_history(agent, record):
    def read():
        with agent.client() as client:
            return list(client.history(columns=["covered_seconds", "cpu_peak_cores", "oom_kills"]))

    for series in patiently(read):
        peaks = series.columns["cpu_peak_cores"]
        record.peaks += peaks[~np.isnan(peaks)].tolist()
        kills = np.nansum(series.columns["oom_kills"]).item()
        if series.kind == "node":
            record.kept_node_kills = kills
            record.covered = dict(zip(series.times.tolist(), series.columns["covered_seconds"].tolist(), strict=True))
        elif kills:
            record.kept_kills[series.pod] = record.kept_kills.get(series.pod, 0) + kills
