"""Amplification: keeps each node's ratio annotations as the ConfigMap says, and applies them to its status."""

import asyncio
import collections
import functools
import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

import msgspec
from prometheus_client import Gauge

from collector.actuator.actuator import Outcome
from collector.actuator.api import PATIENCE_SECONDS
from collector.actuator.cluster import Change
from collector.controller.backoff import Backoff
from collector.controller.feature import Admission, Frame
from collector.controller.mirrors import synced
from collector.kube.api import API_ERRORS
from collector.kube.ref import Ref
from collector.kube.reflector import Page
from collector.loops.breathing import breathe
from collector.policy.amplification import Plan, ResourceAmplification, lowered, overcommitted, plan_node
from collector.policy.amplified_status import RATIO_ANNOTATION, amplify_status
from collector.policy.nodes import Node
from collector.policy.notice import Notice
from collector.policy.pods import Json, Pod

log = logging.getLogger(__name__)

FIRST_PAUSE_SECONDS = 1.0
NUDGES_BEFORE_WARNING = 5

State = Literal["raw", "amplified", "pending", "failed"]

_UNAPPLIED = Notice(
    "Warning",
    "AmplificationNotApplied",
    "The node's allocatable does not follow its ratio. Check that the API server can reach the controller's webhook.",
)
_CONFLICT = Notice(
    "Warning",
    "AmplificationConflict",
    "The node's ratios keep being set back. Stop Koordinator, and give every release the same config_map.",
)


def set_up(frame: Frame) -> None:
    frame.while_leading(Annotator(frame).run)
    if not frame.actuator.is_dry_run:
        frame.on_admission("Node", _admit)


def _admit(admission: Admission) -> Json | None:
    """It needs no mirror, so it works on any replica and through an outage of the watches."""
    stored = Node.from_api(admission.old) if admission.operation == "UPDATE" and admission.old else None
    mutation = amplify_status(Node.from_api(admission.object), stored)
    return mutation.applied_to(admission.object) if mutation else None


class _ConfigMap(NamedTuple):
    uid: str
    data: Mapping[str, str]

    @classmethod
    def from_api(cls, item: Json) -> "_ConfigMap":
        return cls(item["metadata"]["uid"], item.get("data") or {})


@dataclass(slots=True)
class _Progress:
    """What the leader remembers of one node."""

    state: State = "pending"
    warnings: tuple[Notice, ...] = ()
    pretended: Mapping[str, str | None] = field(default_factory=dict)
    nudges: int = 0
    backoff: Backoff = field(default_factory=lambda: Backoff(FIRST_PAUSE_SECONDS))
    written: Mapping[str, str | None] = field(default_factory=dict)
    written_on: Node | None = None  # Until the watch shows the write, the mirror has this very snapshot.
    timer: asyncio.TimerHandle | None = None


class Annotator:
    def __init__(self, frame: Frame) -> None:
        namespace, _, name = frame.settings.amplification.config_map.rpartition("/")
        self._frame = frame
        self._source = Ref("v1", "ConfigMap", namespace or frame.settings.namespace, name)
        self._plugin = ResourceAmplification()
        self._nodes = frame.mirrors.nodes()
        self._configs = frame.mirrors.collection(
            self._source.collection, _ConfigMap.from_api, fields=f"metadata.name={name}"
        )
        self._read: list[_ConfigMap] | None = None
        self._progress: dict[str, _Progress] = {}  # By uid, like the next.
        self._due = collections.OrderedDict[str, None]()
        self._has_news = asyncio.Event()
        # On every replica, so that a new leader has the last good settings too.
        self._configs.on_changed.append(lambda old, new: self._read_config())
        self._configs.on_sync_changed.append(self._read_config)
        self._nodes.on_changed.append(self._note_node)
        nodes = Gauge("cgpulse_amplification_nodes", "Nodes, on the leader.", ["state"], registry=frame.registry)
        for state in get_args(State):
            nodes.labels(state).set_function(functools.partial(self._count, state))

    async def run(self) -> None:
        self._start_over()
        try:
            while True:
                await self._has_news.wait()
                await breathe()
                await synced(self._nodes, self._configs)
                if not self._due:
                    self._has_news.clear()
                elif node := self._nodes.items.get(self._due.popitem(last=False)[0]):
                    await self._reconcile(node, self._progress.setdefault(node.uid, _Progress()))
        finally:
            self._progress.clear()

    def _count(self, state: State) -> int:
        return sum(each.state == state for each in self._progress.values())

    def _read_config(self) -> None:
        if not self._configs.is_synced or (found := list(self._configs.items.values())) == self._read:
            return
        self._read, problems = found, self._frame.problems
        self._source = self._source._replace(uid=found[0].uid if found else "")
        problems.clear(str(self._source))
        if warnings := self._plugin.setup(found[0].data if found else None):
            problems.report(str(self._source), f"{self._source}: {' '.join(each.message for each in warnings[:5])}")
        self._start_over()

    def _start_over(self) -> None:
        for warning in self._plugin.config.warnings:
            self._frame.actuator.announce(self._source, warning)
        for progress in self._progress.values():
            progress.backoff = Backoff(FIRST_PAUSE_SECONDS)
        for uid in self._nodes.items:
            self._look_at(uid)

    def _note_node(self, old: Node | None, new: Node | None) -> None:
        if new:
            self._look_at(new.uid)
        elif old:
            self._progress.pop(old.uid, None)
            self._due.pop(old.uid, None)

    def _look_at(self, uid: str) -> None:
        self._due[uid] = None
        self._has_news.set()

    async def _reconcile(self, node: Node, progress: _Progress) -> None:
        actuator, subject, plan = self._frame.actuator, Ref.node(node.name, node.uid), plan_node(self._plugin, node)
        # After an outage of the webhook, a kubelet that finds its own figures sends nothing for minutes.
        needs_nudge = not (plan.changes or actuator.is_dry_run) and bool(amplify_status(node, node))
        progress.nudges = progress.nudges if needs_nudge else 0
        warnings = (*plan.warnings, *([_UNAPPLIED] if progress.nudges >= NUDGES_BEFORE_WARNING else ()))
        for warning in warnings:
            if warning not in progress.warnings:
                self._warn(subject, warning)
        progress.warnings = warnings
        settled: State = "amplified" if RATIO_ANNOTATION in node.annotations else "raw"
        progress.state = "failed" if warnings else "pending" if plan.changes or needs_nudge else settled
        if not plan.changes:
            progress.pretended = {}
        if plan.changes == progress.pretended and not needs_nudge:
            return
        if time.monotonic() >= progress.backoff.resume_at:
            progress.nudges += needs_nudge
            await self._write(node, plan, progress)
        if progress.timer:
            progress.timer.cancel()
        progress.timer = asyncio.get_running_loop().call_at(progress.backoff.resume_at, self._look_at, node.uid)

    async def _write(self, node: Node, plan: Plan, progress: _Progress) -> None:
        """Each write lengthens the pause before the next, whether it fails, has no effect, or is undone by another."""
        subject = Ref.node(node.name, node.uid)
        was_undone = bool(plan.changes) and plan.changes == progress.written and node is not progress.written_on
        progress.backoff.note_write(time.monotonic(), was_undone=was_undone)
        if was_undone and progress.backoff.is_conflict:
            self._warn(subject, _CONFLICT)
        if plan.changes:
            said = " and ".join(f"{key} to {text or 'nothing'}" for key, text in plan.changes.items())
            event = "AmplificationChanged" if RATIO_ANNOTATION in plan.changes else ""
            change = Change("amplification", subject, f"Setting {said}", event)
        else:
            change = Change("amplification_nudge", subject, "Having the webhook apply the ratio", is_routine=True)
        # Through the status, so that the webhook acts at once.
        patch = {"metadata": {"annotations": dict(plan.changes)}}
        outcome = (await self._frame.actuator.patch(change, patch, subresource="status")).outcome
        if outcome is Outcome.DRY_RUN:
            progress.pretended = plan.changes
        elif plan.changes:
            progress.written, progress.written_on = plan.changes if outcome is Outcome.DONE else {}, node
        is_lowered = outcome is not Outcome.FAILED and plan.changes and lowered(plan.node)
        if is_lowered and (warning := overcommitted(plan.node, await self._pods_on(subject.name))):
            self._warn(subject, warning)

    async def _pods_on(self, name: str) -> list[Pod]:
        """Asked for only when a ratio falls, which spares a copy of every pod of the cluster."""
        query, pods = {"fieldSelector": f"spec.nodeName={name}", "resourceVersion": "0"}, []
        try:
            response = await self._frame.client.get("api/v1/pods", params=query, timeout=PATIENCE_SECONDS)
            for item in msgspec.json.decode(response.raise_for_status().content, type=Page).items or ():
                await breathe()
                pods.append(Pod.from_api(msgspec.json.decode(item)))
        except (*API_ERRORS, msgspec.DecodeError) as error:
            log.warning("Cannot check that the pods of %s still fit (%s). Let the controller list pods.", name, error)
        return pods

    def _warn(self, subject: Ref, warning: Notice) -> None:
        self._frame.actuator.note(Change("amplification_warning", subject, f"{warning.reason}: {warning.message}"))
        self._frame.actuator.announce(subject, warning)
