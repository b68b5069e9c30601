"""Gives every cgroup its kind and names: from its path at once, and from the runtime as soon as that answers."""

import asyncio
import contextlib
import re
import time
from collections.abc import Callable

from collector.loops.pacing import Pacer
from collector.loops.problems import Problems
from collector.runtime.catalog import Catalog, Container
from collector.runtime.cri import Cri, CriError
from collector.runtime.paths import Place, Role, locate
from collector.runtime.pods import Pod
from collector.sampling.native import SamplerFull
from collector.sampling.targets import Identity, Kind, Target, Targets

RELIST_SECONDS = 30.0  # Finds containers that have no cgroup to announce them.
RETRY_SECONDS = 5.0
HIDDEN_AFTER_SECONDS = 2.0  # An ordinary container's cgroup also goes a moment before the runtime says that it exited.
_ISOLATING_HANDLER = re.compile("kata|runsc|gvisor")


class Tracker:
    """Listeners in `on_pod_changed` get a pod whose cgroups or names changed, also when its last cgroup has gone."""

    def __init__(
        self, targets: Targets, cri: Cri | None, problems: Problems, has_run: Callable[[Target], bool]
    ) -> None:
        self.pods: dict[str, Pod] = {}  # By uid.
        self.on_pod_changed: list[Callable[[Pod], None]] = []
        self.first_attempt_over = asyncio.Event()
        self._failing = False
        self._problems = problems
        self._targets = targets
        self._cri = cri
        self._catalog = Catalog(cri) if cri else None
        self._has_run = has_run
        self._pacer = Pacer()
        self._unseen_since: dict[str, float] = {}
        targets.on_added.append(self._added)
        targets.on_removed.append(self._removed)
        targets.on_limits_changed.append(self._limits_changed)
        for target in list(targets.cgroups.values()):
            self._added(target)

    @property
    def has_runtime(self) -> bool:
        return self._cri is not None and not self._failing

    def container_of(self, target: Target) -> Container | None:
        return self._catalog.containers.get(target.identity.container_id) if self._catalog else None

    def look_again(self) -> None:
        self._pacer.wake()

    async def run(self) -> None:
        while self._catalog:
            waiting = bool(self.pods) and await self._refresh(self._catalog)
            self.first_attempt_over.set()
            longest = RETRY_SECONDS if self._failing else RELIST_SECONDS
            await self._pacer.rest(longest if self.pods else None, waiting=waiting)
        self.first_attempt_over.set()

    def _added(self, target: Target) -> None:
        place = locate(target.path)
        if place.pod_uid:
            self._join_pod(target, place)
        elif place.role is Role.QOS:
            self._targets.identify(target, Kind.QOS, Identity(qos_class=place.qos_class))
        elif place.role is Role.CONTAINER:
            self._targets.identify(
                target, Kind.CONTAINER, Identity(container_id=place.container_id, name=place.container_id)
            )

    def _join_pod(self, target: Target, place: Place) -> None:
        pod = self.pods.setdefault(place.pod_uid, Pod(place.pod_uid, place.qos_class))
        if place.role is Role.POD:
            pod.cgroup = target
        # Beside a CRI-O sandbox's scope or a Kata VM, an empty cgroup may carry the same id.
        elif (
            place.container_id not in pod.members
            or place.role is Role.VIRTUAL_MACHINE
            or target.path.endswith(".scope")
        ):
            if displaced := pod.members.get(place.container_id):
                self._targets.identify(displaced, Kind.CGROUP, Identity())
            pod.members[place.container_id] = target
            pod.isolated |= place.role is Role.VIRTUAL_MACHINE
        self._name(pod)
        self._pacer.wake()

    def _removed(self, target: Target) -> None:
        place = locate(target.path)
        if not (pod := self.pods.get(place.pod_uid)):
            return
        if pod.members.get(place.container_id) is target:
            del pod.members[place.container_id]
        elif pod.cgroup is target:
            pod.cgroup = None
            self._set_guests(pod, {})
        if not pod.cgroup and not pod.members:
            del self.pods[pod.uid]
        self._announce(pod)

    def _limits_changed(self, target: Target) -> None:
        if self._catalog and (container := self.container_of(target)):
            if target.has_lent_limits:  # Left to the periodic list, or each step of a throttle would cause one.
                self._catalog.outdated.add(container.id)
            else:  # The runtime records a resize after it has written the cgroup.
                asyncio.get_running_loop().call_later(0.5, self._ask_again, self._catalog, container.id)

    def _ask_again(self, catalog: Catalog, container_id: str) -> None:
        catalog.outdated.add(container_id)
        self._pacer.wake()

    async def _refresh(self, catalog: Catalog) -> bool:
        """Whether something is still unanswered."""
        pods = self.pods.copy()
        try:
            await catalog.refresh(pods, {key for pod in pods.values() for key in pod.members})
        except CriError as error:
            self._failing = True
            self._problems.report(
                "container runtime",
                f"Cannot ask the container runtime: {error}. New pods have no names until it answers. Check that it "
                "runs and that the agent is root, or point --cri-socket at its socket ('none' to do without).",
            )
        else:
            self._failing = False
            self._problems.clear("container runtime")
        for sandbox in sorted(catalog.sandboxes.values(), key=lambda sandbox: sandbox.attempt):
            if pod := self.pods.get(sandbox.pod_uid):
                pod.sandbox = sandbox
                pod.isolated |= bool(_ISOLATING_HANDLER.search(sandbox.runtime_handler))
        if not self._failing:
            self._find_guests(catalog)
        for pod in self.pods.values():
            self._name(pod)
        unnamed = any(not pod.sandbox or not all(key in catalog for key in pod.members) for pod in self.pods.values())
        return unnamed or self._failing or bool(self._unseen_since)

    def _find_guests(self, catalog: Catalog) -> None:
        now = time.monotonic()
        earlier, self._unseen_since = self._unseen_since, {}
        guests: dict[Pod, dict[str, Container]] = {pod: {} for pod in self.pods.values()}
        for container in map(catalog.containers.__getitem__, catalog.running):
            pod = self.pods.get(container.sandbox.pod_uid)
            if not pod or not pod.cgroup:
                continue
            cgroup = pod.members.get(container.id)
            if cgroup and self._has_run(cgroup):
                continue
            since = earlier.get(container.id, now)
            if pod.isolated or container.id in pod.guests or now - since >= HIDDEN_AFTER_SECONDS:
                guests[pod][container.id] = container
            else:
                self._unseen_since[container.id] = since
        for pod, containers in guests.items():
            self._set_guests(pod, containers)

    def _set_guests(self, pod: Pod, containers: dict[str, Container]) -> None:
        for key in pod.guests.keys() - containers.keys():
            self._targets.remove(pod.guests.pop(key))
        for key in containers.keys() - pod.guests.keys():
            assert pod.cgroup
            with contextlib.suppress(SamplerFull):  # Discovery reports that.
                pod.guests[key] = self._targets.add_pushed(f"{pod.cgroup.path}/guest-{key}", containers[key].created)

    def _name(self, pod: Pod) -> None:
        version = self._targets.version
        if pod.cgroup:
            self._targets.identify(pod.cgroup, Kind.POD, pod.identity())
        for key, target in (*pod.members.items(), *pod.guests.items()):
            self._targets.identify(target, *self._describe(pod, key, target))
        if self._targets.version != version or self._failing:
            self._announce(pod)

    def _describe(self, pod: Pod, key: str, target: Target) -> tuple[Kind, Identity]:
        if self._cri and self._catalog:
            if sandbox := self._catalog.sandboxes.get(key):
                return Kind.SANDBOX, pod.sandbox_identity(sandbox, self._cri.runtime_name)
            if container := self._catalog.containers.get(key):
                may_stand_in = (pod.isolated or key in pod.guests) and target is not pod.guests.get(key)
                if may_stand_in and not self._has_run(target):
                    return Kind.CGROUP, Identity()  # gVisor's empty cgroup, whose zeros are not the container's.
                return Kind.CONTAINER, pod.container_identity(container, self._cri.runtime_name)
        # With a pod's name but no container's, it would be taken for the pod's own cgroup.
        return Kind.CONTAINER, Identity(pod_uid=pod.uid, qos_class=pod.qos_class, container_id=key)

    def _announce(self, pod: Pod) -> None:
        for listener in self.on_pod_changed:
            listener(pod)
