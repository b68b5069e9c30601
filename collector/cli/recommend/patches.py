"""The advice as partial manifests, for server-side apply or for Kustomize."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import yaml

from collector.cli.recommend.advice import Advice
from collector.cli.recommend.templates import API_VERSIONS, Key
from collector.cli.text import for_terminal
from collector.policy.pods import Container, Pod, Workload
from collector.policy.resize import Change, resize_patch
from collector.policy.resources import Resource, format_amount

_NAMED = 5
_SLIGHT = 0.05  # Estimates drift by this much from day to day, and a patch replaces every pod.
_STARTED_IN_ORDER = ("sidecar", "init")


class _Dumper(yaml.SafeDumper):
    """Quotes every value. Python would leave a name such as y or 1e3 bare, which kubectl reads as no string."""

    def represent_mapping(self, *arguments: object) -> yaml.MappingNode:
        node = super().represent_mapping(*arguments)  # type: ignore[arg-type]
        for _, value in node.value:
            if isinstance(value, yaml.ScalarNode):
                value.style = '"'
        return node


def as_patches(advice: Sequence[Advice], notify: Callable[[str], None]) -> str:
    workloads: dict[Key, list[Advice]] = defaultdict(list)
    left_out = defaultdict(list)
    for each in advice:
        if obstacle := _obstacle(each, workloads.get(each.subject[:3], ())):
            left_out[obstacle].append(each.subject.series)
        elif any(_changes(each)):
            workloads[each.subject[:3]].append(each)
        for resource, sizing in each.sizings.items():
            if sizing.held:
                left_out[sizing.held].append(f"the {resource} of {each.subject.series}")
    for key in [key for key, containers in workloads.items() if all(map(_is_slight, containers))]:
        left_out[f"no request would move by over {_SLIGHT:.0%}"].append("/".join(key))
        del workloads[key]
    for obstacle, names in left_out.items():
        more = f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else ""
        notify(f"No patch for {', '.join(names[:_NAMED])}{more}: {obstacle}.")
    documents = [_document(key, containers) for key, containers in workloads.items()]
    if not documents:
        return "# Nothing to change.\n"
    # A manager that applies again gives up, and so deletes, each field that it no longer names.
    manager = f"cgpulse-{hashlib.sha256(''.join(documents).encode()).hexdigest()[:8]}"
    head = (
        "# Requests from cgpulse recommend. Applying them replaces each workload's pods.\n"
        f"#   kubectl apply --server-side --force-conflicts --field-manager={manager} -f FILE\n"
    )
    if any(_is_raised(each) for containers in workloads.values() for each in containers):
        head += "# Some rise, and ResourceQuotas are not checked. See that they fit: kubectl describe quota -A\n"
    return head + "---\n".join(documents)


def _obstacle(advice: Advice, patched: Sequence[Advice]) -> str | None:
    """`patched` are the workload's other containers so far."""
    if not advice.has_answer:
        return "not enough data"
    if advice.subject.kind not in API_VERSIONS:
        return f"patches are for the kinds {', '.join(API_VERSIONS)}"
    if advice.template:
        return None if _in_template(advice) else "not in the workload's template, so set it where it is injected"
    if advice.role in _STARTED_IN_ORDER and any(each.role in _STARTED_IN_ORDER for each in patched):
        return "a patch of two sidecars could change the order in which they start, so use the cluster, or -c"
    return None


def _in_template(advice: Advice) -> Container | None:
    containers = advice.template.containers if advice.template else ()
    return next((each for each in containers if each.name == advice.subject.container), None)


def _changes(advice: Advice) -> Iterator[Change]:
    for resource, sizing in advice.sizings.items():
        if not sizing.held and sizing.recommended not in (None, _present(advice, resource)):
            yield Change(advice.subject.container, resource, sizing.recommended, sizing.new_limit)


def _present(advice: Advice, resource: Resource) -> int | None:
    container = _in_template(advice)
    return container.requests[resource] if container else advice.sizings[resource].current


def _is_raised(advice: Advice) -> bool:
    return any((change.request or 0) > (_present(advice, change.resource) or 0) for change in _changes(advice))


def _is_slight(advice: Advice) -> bool:
    steps = ((_present(advice, change.resource) or 0, change) for change in _changes(advice))
    return all(not change.limit and abs((change.request or 0) - was) <= _SLIGHT * was for was, change in steps)


def _document(key: Key, containers: Sequence[Advice]) -> str:
    namespace, kind, name = key
    changes = [change for each in containers for change in _changes(each)]
    assumed = tuple(Container(each.subject.container, each.role or "app") for each in containers)
    pod = containers[0].template or Pod("", namespace, name, Workload(kind, name), {}, assumed)
    spec: object = {"template": {"spec": resize_patch(pod, changes)["spec"]}}
    manifest = {
        "apiVersion": API_VERSIONS[kind],
        "kind": kind,
        "metadata": {"name": name, "namespace": namespace},
        "spec": {"jobTemplate": {"spec": spec}} if kind == "CronJob" else spec,
    }
    comments = "".join(f"# {for_terminal(line)}\n" for line in _comments(containers, changes))
    return comments + yaml.dump(manifest, Dumper=_Dumper, sort_keys=False, width=1000)


def _comments(containers: Sequence[Advice], changes: Sequence[Change]) -> Iterator[str]:
    for each in containers:
        for change in _changes(each):
            was, limit = (
                "-" if amount is None else format_amount(change.resource, amount)
                for amount in (_present(each, change.resource), each.sizings[change.resource].limit)
            )
            now = format_amount(change.resource, change.request or 0)
            moved = f", and its limit {limit} -> {format_amount(change.resource, change.limit)}" if change.limit else ""
            yield f"{change.container}: {change.resource} {was} -> {now}{moved} ({each.confidence} confidence)"
    if not containers[0].template:
        yield "Not checked against the cluster, which will refuse it if the kind, a sidecar or a limit is otherwise."
        if len(containers) > 1:
            yield "List the containers in the workload's own order, or applying this changes that order."
