"""Gives a new member its limits."""

import itertools
import time
from collections import deque

from collector.actuator.cluster import Change, ClusterActuator
from collector.controller.feature import Admission
from collector.controller.sharing.roster import Roster
from collector.kube.ref import Ref
from collector.policy.pods import Json, Pod
from collector.policy.resources import Amounts, describe
from collector.policy.sharing import PROVISIONAL_SLOT, Respawning, assign, slots_taken, with_limits

# A pod with a generateName is named after admission, and a refusal of it cannot be told from a delay. A ReplicaSet over
# its quota tries without end, so such a pod holds slots only briefly, and only against other new pods.
UNNAMED_SECONDS = 5.0
MAX_UNNAMED = 1000
_KEPT_OF_A_PREFIX = 58  # The API server cuts a longer generateName.


class Webhook:
    def __init__(self, roster: Roster, actuator: ClusterActuator) -> None:
        self._roster = roster
        self._actuator = actuator
        self._unnamed = deque[Respawning](maxlen=MAX_UNNAMED)  # Named PREFIX#NUMBER.
        self._numbers = itertools.count()
        roster.on_arrival.append(self._recognise)

    def admit(self, admission: Admission) -> Json | None:
        roster, item = self._roster, admission.object
        metadata = item.get("metadata") or {}
        pod = roster.read_pod({**item, "metadata": {**metadata, "namespace": admission.namespace}})
        if admission.operation != "CREATE" or not roster.is_member(pod) or pod.mirror_hash:
            return None

        now, node = time.monotonic(), roster.node_of(pod)
        while self._unnamed and now - self._unnamed[0].since > UNNAMED_SECONDS:
            self._unnamed.popleft()
        prefix = metadata.get("generateName", "")[:_KEPT_OF_A_PREFIX]
        if node is None:
            limits = assign(pod, roster.nodes.items.values(), (), settings=roster.settings)
        else:
            earlier = self._earlier_pass(pod, prefix, node.name)
            expected = [*roster.respawning_on(node.name), *(each for each in self._unnamed if each is not earlier)]
            limits = assign(pod, [node], roster.members_on(node.name), expected, now, roster.settings)
            if not admission.is_dry_run and pod.name:
                roster.expect(pod, node.name)
            elif not admission.is_dry_run and not earlier:
                self._unnamed.append(Respawning(f"{prefix}#{next(self._numbers)}", node.name, slots_taken(pod), now))
        if limits is None:
            return None
        if not roster.pods.is_synced:  # No count. But a pod with no limits is BestEffort, and can never be given any.
            limits = PROVISIONAL_SLOT
        if self._actuator.is_dry_run or not admission.is_dry_run:
            self._note(pod, prefix, limits)
        return with_limits(item, limits, roster.ranges)

    def _earlier_pass(self, pod: Pod, prefix: str, node_name: str) -> Respawning | None:
        """The API server asks again once another webhook has changed the pod, which by then has our requests of 0."""
        if pod.name or not any(each.requests.cpu == each.requests.memory == 0 for each in pod.containers):
            return None
        mine = (each for each in self._unnamed if each.node_name == node_name and _prefix(each) == prefix)
        return next(mine, None)

    def _recognise(self, pod: Pod, node_name: str) -> None:
        for entry in self._unnamed:
            if entry.node_name == node_name and pod.name[:-5] == _prefix(entry):
                self._unnamed.remove(entry)
                return

    def _note(self, pod: Pod, prefix: str, limits: Amounts) -> None:
        subject = Ref("v1", "Pod", pod.namespace, pod.name or f"{prefix}*")
        reason = f"Admitted with a slot of {describe('cpu', limits.cpu)} and {describe('memory', limits.memory)}"
        self._actuator.note(Change("share_admit", subject, reason))


def _prefix(entry: Respawning) -> str:
    return entry.name.rpartition("#")[0]
