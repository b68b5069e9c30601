"""Usage from a file: bare series, or containers as `cgpulse history` names them."""

import re

from collector.cli.recommend.inventory import Inventory
from collector.cli.recommend.tracks import CPU, EVIDENCE, MEMORY, Sink, Spec, Subject, Track
from collector.cli.usage_csv import Usage, read_usage
from collector.policy.rightsizing.summary import MINUTE, step_of

_LABEL, _NAME = "[a-z0-9][a-z0-9-]{0,62}", "[a-z0-9][a-z0-9.-]{0,252}"
_CONTAINER = re.compile(f"({_LABEL})/(?:([A-Z][A-Za-z0-9]*)/)?({_NAME})/({_LABEL})")
_NO_WORKLOAD = re.compile("(?:node|online|container)/[^/]*")
_OWNER = ("workload_kind", "workload")


def read(path: str, inventory: Inventory, sink: Sink) -> None:
    series = read_usage(path, EVIDENCE, _OWNER)
    containers = [usage for usage in series if _CONTAINER.fullmatch(usage.name)]
    # An export has one step, which the rows of a job that runs for a minute each hour do not show.
    steps = [step_of(usage.times) for usage in containers if len(usage.times) > 1]
    shared_step = min(steps, default=MINUTE)
    for usage in series:
        if not (containers and _NO_WORKLOAD.fullmatch(usage.name)):
            subject, pod, is_guessed = _identify(usage, inventory)
            columns = {CPU: usage.cpu_cores, MEMORY: usage.memory_bytes, **usage.figures}
            step = step_of(usage.times) if subject.is_bare else shared_step
            sink(Track(subject, pod, usage.times, step, columns, Spec.from_last_row(columns), is_guessed))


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
