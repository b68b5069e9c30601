"""What policies and the history need to know of a pod. Its environment, commands and volumes are never kept."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from sys import intern
from typing import Any, Literal, NamedTuple

from collector.policy.pins import Pin, read_pin
from collector.policy.resources import DEFAULT_PROFILE, NOTHING, RESOURCES, UNSTATED, Amounts, Profile, Resource, Stated

Json = Mapping[str, Any]
Role = Literal["app", "sidecar", "init"]
State = Literal["waiting", "running", "terminated"]
# `proposed`: the kubelet has yet to look. It retries `deferred` and `error`, and never `infeasible`.
ResizeState = Literal["proposed", "deferred", "infeasible", "in-progress", "error"]

MIRROR_ANNOTATION = "kubernetes.io/config.mirror"
CPU_MANAGER_ANNOTATION = "qos.gocrane.io/cpu-manager"
_REPLICA_SET_OWNERS = {"pod-template-hash": "Deployment", "rollouts-pod-template-hash": "Rollout"}
_RESIZE_BEFORE_1_33: dict[str, ResizeState] = {
    "Proposed": "proposed",
    "Deferred": "deferred",
    "Infeasible": "infeasible",
    "InProgress": "in-progress",
}


class Workload(NamedTuple):
    kind: str
    name: str


@dataclass(frozen=True, slots=True)
class Container:
    name: str
    role: Role = "app"
    id: str | None = None  # Without its "containerd://". None until it has started.
    state: State = "waiting"
    restarts: int = 0
    requests: Stated = UNSTATED
    limits: Stated = UNSTATED  # As the spec asks.
    accepted_limits: Stated = UNSTATED  # The same, unless a resize is pending.
    accepted_requests: Stated = UNSTATED
    restarts_on_resize: tuple[Resource, ...] = ()  # By its resizePolicy.
    oom_killed_at: float | None = None  # Unix seconds, if that is how its last run ended.
    lent_requests: Amounts = NOTHING
    lent_limits: Amounts = NOTHING

    def borrows(self, resource: Resource) -> bool:
        """Whether its use of the resource is borrowers' usage, as opposed to online usage."""
        return self.lent_limits[resource] > 0


@dataclass(frozen=True, slots=True)
class Pod:
    uid: str
    namespace: str
    name: str
    workload: Workload  # A pod with no controller is its own.
    labels: Mapping[str, str]
    containers: tuple[Container, ...]  # Init containers and sidecars in their order, then the others.
    lent_request: Amounts = NOTHING  # What the scheduler counts for the whole pod.
    node_name: str | None = None
    pin: Pin | None = None  # Until it is bound.
    phase: str = "Pending"
    qos_class: str | None = None
    priority: int = 0
    start_time: float | None = None  # Unix seconds.
    grace_seconds: int = 30
    is_terminating: bool = False
    is_ready: bool = False
    is_resize_pending: bool = False  # The kubelet has not accepted what the spec asks.
    resize_state: ResizeState | None = None
    resize_since: float | None = None  # Unix seconds, where the kubelet says.
    resize_barrier: str | None = None  # Why Kubernetes would refuse any resize of it.
    wants_exclusive_cpus: bool = False  # By annotation. The kubelet's own pinning does not show in the API.
    mirror_hash: str | None = None  # A static pod's UID on its node, where its cgroup is named after it.

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def is_finished(self) -> bool:
        return self.phase in ("Succeeded", "Failed")

    @property
    def request(self) -> Amounts:
        """What the scheduler counts for its containers' own CPU and memory."""
        return _peak(self.containers, lambda container: container.requests.or_zero())

    @property
    def is_borrower(self) -> bool:
        return bool(self.lent_request)

    @classmethod
    def from_api(cls, pod: Json, profile: Profile = DEFAULT_PROFILE) -> "Pod":
        """From the API's JSON. Snapshots compare equal unless something that is kept has changed."""
        metadata, spec, status = pod.get("metadata") or {}, pod.get("spec") or {}, pod.get("status") or {}
        annotations = metadata.get("annotations") or {}
        statuses = {
            entry["name"]: entry
            for field in ("initContainerStatuses", "containerStatuses")
            for entry in status.get(field) or ()
        }
        conditions = {each.get("type"): each for each in status.get("conditions") or () if each.get("status") == "True"}
        resize_state, resize_since = _resize(metadata, status, conditions)
        is_resize_pending = resize_state in ("proposed", "deferred", "infeasible")
        containers = tuple(
            _container(entry, _role(field, entry), statuses.get(entry["name"], {}), is_resize_pending, profile)
            for field in ("initContainers", "containers")
            for entry in spec.get(field) or ()
        )
        grace = spec.get("terminationGracePeriodSeconds")
        return cls(
            uid=metadata.get("uid", ""),
            namespace=intern(metadata.get("namespace") or "default"),
            name=metadata.get("name", ""),
            workload=_workload(metadata),
            labels={intern(key): intern(value) for key, value in (metadata.get("labels") or {}).items()},
            containers=containers,
            lent_request=lent_request(containers, profile.read(spec.get("overhead")).or_zero()),
            node_name=intern(spec["nodeName"]) if spec.get("nodeName") else None,
            pin=None if spec.get("nodeName") else read_pin(spec),
            phase=intern(status.get("phase") or "Pending"),
            qos_class=intern(status["qosClass"]) if status.get("qosClass") else None,
            priority=spec.get("priority") or 0,
            start_time=unix_time(status.get("startTime")),
            grace_seconds=30 if grace is None else grace,
            is_terminating=bool(metadata.get("deletionTimestamp")),
            is_ready="Ready" in conditions,
            is_resize_pending=is_resize_pending,
            resize_state=resize_state,
            resize_since=resize_since,
            resize_barrier=_resize_barrier(annotations, spec, status),
            wants_exclusive_cpus=annotations.get(CPU_MANAGER_ANNOTATION) == "exclusive",
            mirror_hash=annotations.get(MIRROR_ANNOTATION),
        )


def lent_request(containers: tuple[Container, ...], overhead: Amounts = NOTHING) -> Amounts:
    return _peak(containers, lambda container: container.lent_requests) + overhead or NOTHING


def _peak(containers: tuple[Container, ...], request: Callable[[Container], Amounts]) -> Amounts:
    """The scheduler's rule: the most that the pod needs at any one time, from its first init container on."""
    running = startup = NOTHING
    for container in containers:
        if container.role == "init":
            startup = startup.at_least(running + request(container))
        else:
            running += request(container)
    return running.at_least(startup)


def unix_time(text: str | None) -> float | None:
    return datetime.fromisoformat(text).timestamp() if text else None


def api_time(unix_seconds: float) -> str:
    return datetime.fromtimestamp(unix_seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _role(field: str, container: Json) -> Role:
    if field == "containers":
        return "app"
    return "sidecar" if container.get("restartPolicy") == "Always" else "init"


def _container(spec: Json, role: Role, status: Json, is_resize_pending: bool, profile: Profile) -> Container:
    resources = spec.get("resources") or {}
    limits = accepted = Stated.from_api(resources.get("limits"))
    requests = accepted_requests = Stated.from_api(resources.get("requests"))
    if is_resize_pending and status.get("resources") is not None:
        # The status echoes the runtime, which may hold a lent limit that the spec never had.
        reported = Stated.from_api(status["resources"].get("limits"))
        accepted = Stated(limits.cpu and reported.cpu, limits.memory and reported.memory)
        accepted_requests = Stated.from_api(status.get("allocatedResources") or status["resources"].get("requests"))
    lent_limits = profile.read(resources.get("limits"))
    states = status.get("state") or {}
    ended = states.get("terminated") or (status.get("lastState") or {}).get("terminated") or {}
    policies = {each.get("resourceName"): each.get("restartPolicy") for each in spec.get("resizePolicy") or ()}
    return Container(
        name=intern(spec["name"]),
        role=role,
        id=(status.get("containerID") or "").rpartition("://")[2] or None,
        state="running" if "running" in states else "terminated" if "terminated" in states else "waiting",
        restarts=status.get("restartCount") or 0,
        requests=requests,
        limits=limits,
        accepted_limits=accepted,
        accepted_requests=accepted_requests,
        restarts_on_resize=tuple(name for name in RESOURCES if policies.get(name) == "RestartContainer"),
        oom_killed_at=unix_time(ended.get("finishedAt")) if ended.get("reason") == "OOMKilled" else None,
        lent_requests=profile.read(resources.get("requests")).otherwise(lent_limits).or_zero(),
        lent_limits=lent_limits.or_zero(),
    )


def _resize(metadata: Json, status: Json, conditions: Json) -> tuple[ResizeState | None, float | None]:
    generation = metadata.get("generation", 0)
    if pending := conditions.get("PodResizePending"):
        if 0 < pending.get("observedGeneration", 0) < generation:  # The verdict on an earlier spec.
            return "proposed", None
        since = unix_time(pending.get("lastTransitionTime"))
        return "infeasible" if pending.get("reason") == "Infeasible" else "deferred", since
    if 0 < (status.get("observedGeneration") or 0) < generation:
        return "proposed", None
    if running := conditions.get("PodResizeInProgress"):
        since = unix_time(running.get("lastTransitionTime"))
        return "error" if running.get("reason") == "Error" else "in-progress", since
    return _RESIZE_BEFORE_1_33.get(status.get("resize", "")), None


def _resize_barrier(annotations: Json, spec: Json, status: Json) -> str | None:
    if MIRROR_ANNOTATION in annotations:
        return "a static pod cannot be resized"
    if (spec.get("os") or {}).get("name") == "windows":
        return "a Windows pod cannot be resized"
    if any((spec.get("resources") or {}).values()):
        return "a pod with pod-level resources cannot be resized"
    # The API server's own test: a kubelet that can resize reports the resources of running containers.
    running = (each for each in status.get("containerStatuses") or () if "running" in (each.get("state") or ()))
    if any(each.get("resources") is None for each in running):
        return "its node has no in-place resize"
    return None


def _workload(metadata: Json) -> Workload:
    owner = next((owner for owner in metadata.get("ownerReferences") or () if owner.get("controller")), None)
    if owner is None or owner["kind"] == "Node":
        return Workload("Pod", metadata.get("name", ""))
    if owner["kind"] == "ReplicaSet":
        for label, kind in _REPLICA_SET_OWNERS.items():
            name, _, suffix = owner["name"].rpartition("-")
            if name and suffix == (metadata.get("labels") or {}).get(label):
                return Workload(kind, intern(name))
    if owner["kind"] == "Job" and (name := _cron_job(owner["name"], metadata.get("creationTimestamp"))):
        return Workload("CronJob", intern(name))
    return Workload(intern(owner["kind"]), intern(owner["name"]))


def _cron_job(job: str, pod_created: str | None) -> str | None:
    """A pod does not name its CronJob, but that names each Job after itself and the Unix minute when it was due."""
    if not (pod_created and (match := re.fullmatch(r"(.+)-([0-9]{8})", job))):
        return None
    days_after = (datetime.fromisoformat(pod_created).timestamp() - int(match[2]) * 60) / 86400
    return match[1] if -1 < days_after < 31 else None
