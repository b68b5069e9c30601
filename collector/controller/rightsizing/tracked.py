"""An autoscaler with a target, as the leader follows it from pass to pass."""

from dataclasses import dataclass, field

from collector.controller.rightsizing.objects import Autoscaler, Template
from collector.controller.rightsizing.record import Record
from collector.policy.pods import Pod
from collector.policy.rightsizing.resize import Goal


@dataclass(slots=True, eq=False)
class Tracked:
    autoscaler: Autoscaler
    template: Template
    record: Record
    pods: list[Pod] = field(default_factory=list)  # All that it selected in the last pass.
    goals: dict[str, Goal] = field(default_factory=dict)  # By container, without what a horizontal one scales on.

    @property
    def uid(self) -> str:
        return self.autoscaler.ref.uid
