"""Usage from a file: bare series, or containers as `cgpulse history` names them."""

import re
import time
from collections.abc import Callable

import numpy as np

from collector.cli.recommend.inventory import Inventory
from collector.cli.recommend.tracks import CPU, EVIDENCE, MEMORY, Sink, Spec, Subject, Track
from collector.cli.text import counted
from collector.cli.usage_csv import Usage, read_usage
from collector.policy.rightsizing.summary import MAX_STEP, MINUTE, step_of

_LABEL, _NAME = "[a-z0-9][a-z0-9-]{0,62}", "[a-z0-9][a-z0-9.-]{0,252}"
_CONTAINER = re.compile(f"({_LABEL})/(?:([A-Z][A-Za-z0-9]*)/)?({_NAME})/({_LABEL})")
_NO_WORKLOAD = re.compile("(?:node|online|container)/[^/]*")
_OWNER = ("workload_kind", "workload")
_ROWS_FOR_A_STEP = 12


def read(path: str, inventory: Inventory, sink: Sink, notify: Callable[[str], None]) -> None:
    series = _without_strays(read_usage(path, EVIDENCE, _OWNER), time.time(), notify)
    containers = [usage for usage in series if _CONTAINER.fullmatch(usage.name)]
    steps = {usage.name: step_of(usage.times) for usage in containers if len(usage.times) >= _ROWS_FOR_A_STEP}
    # An export's step does not show in a few rows, or in those of a job that runs for a minute each hour.
    usual = steps.values() or (step_of(usage.times) for usage in containers if len(usage.times) > 1)
    shared_step = min(usual, default=MINUTE)
    for usage in series:
        if not (containers and _NO_WORKLOAD.fullmatch(usage.name)):
            subject, pod, is_guessed = _identify(usage, inventory)
            columns = {CPU: usage.cpu_cores, MEMORY: usage.memory_bytes, **usage.figures}
            if subject.is_bare:
                step = step_of(usage.times)
            else:
                step = shared_step if subject.is_job else steps.get(usage.name, shared_step)
            sink(Track(subject, pod, usage.times, step, columns, Spec.from_last_row(columns), is_guessed))


def _without_strays(series: list[Usage], now: float, notify: Callable[[str], None]) -> list[Usage]:
    """One row from a wrong clock would make all others old. A file that runs on into the future is only shifted."""
    splits = [(usage.times, int(usage.times.searchsorted(now, "right"))) for usage in series]
    past = [times[split - 1] for times, split in splits if split]
    future = np.concatenate([times[split:] for times, split in splits])
    if not past or not len(future):
        return series
    moments = np.unique(np.append(future, max(past)))
    end = moments[np.argmax(np.diff(moments, append=np.inf) > MAX_STEP)]
    if strays := int((future > end).sum()):
        first = next(usage.name for usage in series if usage.times[-1] > end)
        notify(f"Left out {counted(strays, 'row')} dated in the future, as in {first}. Check the clock of its source.")
    return [usage.until(end) for usage in series if usage.times[0] <= end]


def _identify(usage: Usage, inventory: Inventory) -> tuple[Subject, str | None, bool]:
    if not (match := _CONTAINER.fullmatch(usage.name)):
        return Subject.bare(usage.name), None, False
    namespace, kind, name, container = match.groups()
    if kind:
        return Subject(namespace, kind, name, container), None, False
    kind, workload = (usage.texts.get(column) for column in _OWNER)
    if kind and workload:
        return Subject(namespace, kind, workload, container), name, False
    return Subject(namespace, *inventory.owner_by_name(namespace, name), container), name, True
