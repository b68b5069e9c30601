"""Writes an autoscaler's status when it would change."""

import functools
from collections.abc import Collection, Container

import msgspec

from collector.actuator.actuator import Outcome
from collector.actuator.cluster import Change
from collector.controller.feature import Frame
from collector.controller.rightsizing.backlog import Backlog
from collector.controller.rightsizing.catalog import Catalog
from collector.controller.rightsizing.objects import Autoscaler
from collector.controller.rightsizing.status import Report, quantities, render
from collector.policy.notice import Notice

_FIELDS = ("conditions", "recommendation", "currentEstimators")


class Publisher:
    def __init__(self, frame: Frame, catalog: Catalog, own_types: Collection[str]) -> None:
        self.backlog = Backlog()
        self._actuator = frame.actuator
        self._autoscalers = catalog.autoscalers
        self._own_types = own_types
        # Digests of the last report sent and the status that came of it. The two differ in a dry run, and under
        # crane's CRD, which drops the fields that it does not know.
        self._sent: dict[str, tuple[int, int]] = {}

    def keep_only(self, uids: Container[str]) -> None:
        self._sent = {uid: sent for uid, sent in self._sent.items() if uid in uids}

    def publish(self, uid: str, generation: int, report: Report) -> None:
        if self._pending(uid, generation, report):
            is_urgent = any(
                t.urgent_below for found, _ in report.recommendations.values() for t in found.targets.values()
            )
            self.backlog.put(uid, functools.partial(self._write, uid, generation, report), is_urgent=is_urgent)
        else:
            self.backlog.drop(uid)

    def _pending(self, uid: str, generation: int, report: Report) -> Autoscaler | None:
        autoscaler = self._autoscalers.items.get(uid)
        if autoscaler is None or autoscaler.generation != generation:
            return None
        if self._sent.get(uid) == (_digest(report, generation), _digest_of(autoscaler.status)):
            return None
        return None if render(report, autoscaler, self._own_types) == autoscaler.status else autoscaler

    async def _write(self, uid: str, generation: int, report: Report) -> None:
        if (autoscaler := self._pending(uid, generation, report)) is None:
            return
        ref, ready = autoscaler.ref, report.conditions[0]
        # The version keeps this from replacing a list to which another controller has just added.
        patch = {
            "metadata": {"resourceVersion": autoscaler.json["metadata"]["resourceVersion"]},
            "status": dict.fromkeys(_FIELDS) | render(report, autoscaler, self._own_types),
        }
        change = Change("autoscaler_status", ref, _describe(report), is_routine=not self._actuator.is_dry_run)
        written = await self._actuator.patch(change, patch, subresource="status")
        if written.outcome in (Outcome.DONE, Outcome.DRY_RUN):
            status = (written.reply.body or autoscaler.json).get("status")
            self._sent[uid] = _digest(report, generation), _digest_of(status)
            if not ready.is_true:
                self._actuator.announce(ref, Notice("Warning", ready.reason, ready.message))


def _describe(report: Report) -> str:
    targets = (
        f"{name} {resource} {amount}"
        for name, (recommendation, _) in report.recommendations.items()
        for resource, amount in quantities(recommendation.target).items()
    )
    said = ", ".join(targets)
    return f"Recommends {said}" if said else report.conditions[:2][-1].message.rstrip(".")


def _digest(report: Report, generation: int) -> int:
    figures = [
        (
            name,
            [(key, each.amount, each.uncapped, each.urgent_below) for key, each in found.targets.items()],
            found.by_estimator,
            guards,
        )
        for name, (found, guards) in report.recommendations.items()
    ]
    return _digest_of((generation, report.conditions, figures))


def _digest_of(value: object) -> int:
    return hash(msgspec.json.encode(value, order="sorted"))
