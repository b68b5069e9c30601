"""What bursts and events are about, under names that outlast a container's restarts."""

import time
from collections.abc import Iterator
from typing import NamedTuple

from collector.sampling.layout import SECOND
from collector.sampling.targets import Kind, Target, Targets

NAMING_NS = 5 * SECOND  # How long a pod's new cgroup is left out, so that it does not appear under two names.


class Name(NamedTuple):
    """As Prometheus labels: Kubernetes' names where there are any, and otherwise the cgroup's path."""

    container: str = ""
    id: str = ""
    namespace: str = ""
    pod: str = ""


def name_of(target: Target) -> Name:
    names = target.identity
    return Name(names.container, "", names.namespace, names.pod) if names.pod else Name(id=target.path)


def lineage(target: Target) -> Iterator[Target]:
    """It, and then its ancestors."""
    above: Target | None = target
    while above:
        yield above
        above = above.parent


def enclosing(target: Target, kind: Kind) -> Target | None:
    return next((each for each in lineage(target) if each.kind is kind), None)


class Subjects:
    """Lists of targets that have rings, so the lately ended too. A list stays the same object until it changes."""

    def __init__(self, targets: Targets) -> None:
        self.targets = targets
        self._start_time = time.time()
        self._first_look_ns = 0
        self._last_old_id = 0
        self._version = -1
        self._valid_until_ns = 0
        self._cgroups: list[Target] = []
        self._workloads: list[Target] = []

    def cgroups(self) -> list[Target]:
        self._update()
        return self._cgroups

    def workloads(self) -> list[Target]:
        """Containers, and outside Kubernetes the innermost cgroups, such as services."""
        self._update()
        return self._workloads

    def is_new(self, target: Target) -> bool:
        """Whether it was made after the first look, so that all that its counters hold happened since."""
        # A clock that is set back spoils its start time, and one that is set forward before it is found, its age.
        by_age = target.added_ns - target.age_ns >= self._first_look_ns - SECOND
        return target.id > self._last_old_id and (by_age or target.start_time >= self._start_time - 1)

    def _update(self) -> None:
        targets, now_ns = self.targets, self.targets.sampler.now()
        if self._version == targets.version and now_ns < self._valid_until_ns:
            return
        ended = (each for each in targets.ended if each.handle and not each.is_device)
        self._cgroups = sorted([*targets.cgroups.values(), *ended], key=lambda each: each.id)  # Parents first.
        self._last_old_id = self._last_old_id or max(targets.live, default=0)
        self._first_look_ns = self._first_look_ns or now_ns
        self._version, self._valid_until_ns = targets.version, 2**63
        parents = {each.parent for each in self._cgroups}
        self._workloads = []
        for each in self._cgroups:
            named_by_ns = each.added_ns + NAMING_NS
            if each.identity.pod_uid and not each.identity.pod and self.is_new(each) and now_ns < named_by_ns:
                self._valid_until_ns = min(self._valid_until_ns, named_by_ns)
            elif each.kind is Kind.CONTAINER or (each.kind is Kind.CGROUP and each not in parents and _is_plain(each)):
                self._workloads.append(each)


def _is_plain(target: Target) -> bool:
    return all(each.kind in (Kind.CGROUP, Kind.NODE) for each in lineage(target))
