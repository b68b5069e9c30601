"""Finds what to explain: a recorded event, or else the last minute in the rings."""

import numpy as np

from collector.client import Client, Event, Recording, Samples, Selector, Track
from collector.errors import UserError

_MAX_LIVE_TARGETS = 64
_LIVE_METRICS = ("cpu", "memory", "limits", "pressure")


def choose(
    client: Client, selector: Selector, kinds: tuple[str, ...], event_id: int | None, *, now: bool
) -> tuple[Event, Recording]:
    """The last minute comes as an event with the id 0."""
    events = [] if now else [event for event in client.events(selector, kinds) if event_id in (None, event.id)]
    if recorded := [event for event in events if event.has_recording or event_id]:
        return recorded[-1], client.recording(recorded[-1].id)
    if event_id or kinds or (selector == Selector() and not now):
        raise UserError("No recorded event matches. `cgpulse events` lists those that this agent has.")
    return _last_minute(client, selector, "" if now else "No event is recorded for it, so this is the last minute.")


def _last_minute(client: Client, selector: Selector, reason: str) -> tuple[Event, Recording]:
    status = client.status()
    cgroups = [target for target in client.targets(selector) if not target.device]
    chosen = [target for target in cgroups if target.kind == "container"] or cgroups
    if len(chosen) > _MAX_LIVE_TARGETS:
        raise UserError(f"That selects {len(chosen)} cgroups. Name a pod, or a cgroup with --path.")
    ids = [target.id for target in chosen]
    found = list(client.query(Selector(ids=ids), _LIVE_METRICS, last=60)) if ids else []
    if not found:
        raise UserError(
            f"Nothing of that name runs on {status.node_name} or has an event there. Check the name and the namespace."
        )
    subject = max(found, key=lambda each: (_rise(each, "cpu_throttled_periods"), _rise(each, "cpu_usage_seconds")))
    tracks = [Track(subject.target, subject.series, "subject")]
    for role, whole in (
        ("pod", Selector(ids=[subject.target.parent_id], kinds="pod")),
        ("node", Selector(kinds="node")),
    ):
        for each in client.query(whole, _LIVE_METRICS, last=60):
            if each.target != subject.target:
                tracks.append(Track(each.target, each.series, "pod" if role == "pod" or status.is_one_pod else "node"))
    event = Event(0, "", status.time, status.node_name, subject.target, reason, {}, 0, True)
    return event, Recording(status.time, status.interval, status.cpu_count, tuple(tracks))


def _rise(samples: Samples, metric: str) -> float:
    series = samples.series.get(metric)
    return float(np.nanmax(series.values) - np.nanmin(series.values)) if series else 0
