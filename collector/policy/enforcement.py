"""The CPU quota and memory limit that a container should have, and when to write them.

For each running container, call `reconcile`; if it asks for a write, try it and call `after_write`. Keep the state
under the container's id, so that a restarted container starts afresh.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from fractions import Fraction

from collector.policy.notice import Notice
from collector.policy.pods import Container, Pod
from collector.policy.resources import Stated, describe

UNLIMITED = -1
DEFAULT_PERIOD = 100_000
MIN_QUOTA = 1000  # The kernel refuses less.
ONE = Fraction(1)


@dataclass(frozen=True, slots=True)
class EnforcementSettings:
    """Durations are in seconds."""

    page_size: int = 4096  # The host's: 64 KiB on some ARM kernels.
    first_backoff: float = 1
    max_backoff: float = 60
    conflict_count: int = 3
    conflict_window: float = 60
    conflict_pause: float = 300


DEFAULTS = EnforcementSettings()


@dataclass(frozen=True, slots=True)
class Limits:
    """A quota in microseconds a period, and bytes. Either may be UNLIMITED, or None for "leave it alone"."""

    quota: int | None = None
    memory: int | None = None

    def __bool__(self) -> bool:
        return self.quota is not None or self.memory is not None


NO_LIMITS = Limits()


@dataclass(frozen=True, slots=True)
class Cgroup:
    """A container's cgroup as it is now. None is a value that could not be read."""

    quota: int | None = None  # UNLIMITED for -1 or "max".
    period: int = DEFAULT_PERIOD
    memory_limit: int | None = None  # UNLIMITED for "max".
    working_set: int | None = None
    has_exclusive_cpus: bool = False


@dataclass(frozen=True, slots=True)
class ContainerState:
    applied: Limits = NO_LIMITS  # What the cgroup was last known to hold of ours.
    has_our_quota: bool = False  # The kubelet's is to be put back when ours is no longer needed.
    settled_limits: Stated | None = None  # The last that the kubelet is known to have accepted.
    asked: tuple[Stated, Stated] | None = None  # The spec's requests and limits, to notice a resize.
    is_memory_exceeded: bool = False
    reverted_at: tuple[float, ...] = ()
    backoff: float = 0
    resume_at: float = -math.inf


FRESH = ContainerState()


@dataclass(frozen=True, slots=True)
class Correction:
    write: Limits  # False when there is nothing to write.
    period: int
    reason: str
    state: ContainerState
    notices: tuple[Notice, ...] = ()  # Each is given once, when its trouble begins.
    is_restoring: bool = False  # The quota to write is the kubelet's.


def running_containers(pods: Iterable[Pod]) -> Iterator[tuple[Pod, Container]]:
    for pod in pods:
        if not pod.is_finished:
            yield from ((pod, entry) for entry in pod.containers if entry.state == "running" and entry.id)


def desired_limits(
    container: Container, cgroup: Cgroup, throttle: Fraction = ONE, normalization: Fraction = ONE
) -> Limits:
    """Always from the spec and never from the cgroup's quota, so that passes do not compound."""
    quotas = []
    if container.borrows("cpu"):
        quotas.append(math.floor(container.lent_limits.cpu * throttle * cgroup.period / 1000))
    if (native := container.accepted_limits.cpu) and (quotas or normalization > 1):
        quotas.append(math.ceil(native * cgroup.period // 1000 / normalization))
    quota = max(MIN_QUOTA, min(quotas)) if quotas and not cgroup.has_exclusive_cpus else None
    return Limits(quota, desired_memory_limit(container))


def desired_memory_limit(container: Container) -> int | None:
    lent = container.lent_limits.memory
    return min(lent, container.accepted_limits.memory or lent) if lent > 0 else None


def kubelet_limits(container: Container, period: int = DEFAULT_PERIOD) -> Limits:
    """What the container would have without us, for cleaning up."""
    cpu, memory = container.accepted_limits.cpu, container.accepted_limits.memory
    return Limits(max(MIN_QUOTA, cpu * period // 1000) if cpu else UNLIMITED, memory or UNLIMITED)


def reconcile(
    pod: Pod,
    container: Container,
    cgroup: Cgroup,
    state: ContainerState,
    now: float,
    *,
    throttle: Fraction = ONE,
    normalization: Fraction = ONE,
    settings: EnforcementSettings = DEFAULTS,
) -> Correction:
    state = _following_resizes(pod, container, cgroup, state)
    if pod.is_resize_pending and state.settled_limits is not None:
        # The status echoes the runtime, and so would feed back what we wrote through CRI.
        container = replace(container, accepted_limits=state.settled_limits)
    if now < state.resume_at:
        why = "a write failed" if state.backoff else "something else keeps changing its limits"
        return Correction(NO_LIMITS, cgroup.period, f"Waiting {state.resume_at - now:.0f} s, as {why}", state)

    if pod.wants_exclusive_cpus:
        cgroup = replace(cgroup, has_exclusive_cpus=True)
    desired = desired_limits(container, cgroup, throttle, normalization)
    is_restoring = desired.quota is None and state.has_our_quota
    quota = kubelet_limits(container, cgroup.period).quota if is_restoring else desired.quota
    is_quota_right, is_quota_reverted = _compare(quota, cgroup.quota, state.applied.quota, 1)
    is_memory_right, is_memory_reverted = _compare(
        desired.memory, cgroup.memory_limit, state.applied.memory, settings.page_size
    )
    state = replace(
        state,
        applied=Limits(quota if is_quota_right else None, desired.memory if is_memory_right else None),
        has_our_quota=desired.quota is not None or not is_quota_right,
    )

    if is_quota_reverted or is_memory_reverted:
        times = (*(time for time in state.reverted_at if now - time <= settings.conflict_window), now)
        state = replace(state, reverted_at=times)
        if len(times) >= settings.conflict_count:
            reason = (
                f"Something else changed the limits of container {container.name} {len(times)} times in "
                f"{settings.conflict_window:g} s, so it is left alone for {settings.conflict_pause:g} s"
            )
            state = replace(state, reverted_at=(), backoff=0, resume_at=now + settings.conflict_pause)
            return Correction(NO_LIMITS, cgroup.period, reason, state, (Notice("Warning", "QuotaConflict", reason),))

    reasons = [] if is_quota_right else [_quota_reason(quota, cgroup.period, is_restoring, throttle, container)]
    memory, is_exceeded, notices = None, False, []
    if desired.memory is not None and not is_memory_right:
        limit = f"lent memory limit of {describe('memory', desired.memory)}"
        # On cgroup v2, a limit under the present use is an OOM kill.
        if cgroup.working_set is None:
            reasons.append(f"its {limit} waits until its working set is known")
        elif is_exceeded := cgroup.working_set > desired.memory:
            reasons.append(f"it uses {describe('memory', cgroup.working_set)}, so its {limit} is held back")
            if not state.is_memory_exceeded:
                notices.append(Notice("Warning", "LentMemoryExceeded", f"Container {container.name}: {reasons[-1]}"))
        else:
            memory = desired.memory
            reasons.append(f"setting its {limit}")
    return Correction(
        Limits(None if is_quota_right else quota, memory),
        cgroup.period,
        f"Container {container.name}: {'; '.join(reasons) or 'its limits are as they should be'}",
        replace(state, is_memory_exceeded=is_exceeded),
        tuple(notices),
        is_restoring,
    )


def after_write(
    correction: Correction, succeeded: bool, now: float, settings: EnforcementSettings = DEFAULTS
) -> ContainerState:
    """A container that has vanished is no failure: drop its state instead."""
    state, write = correction.state, correction.write
    if not succeeded:
        backoff = min(max(settings.first_backoff, 2 * state.backoff), settings.max_backoff)
        return replace(state, backoff=backoff, resume_at=now + backoff)
    applied = Limits(write.quota or state.applied.quota, write.memory or state.applied.memory)
    return replace(state, applied=applied, has_our_quota=state.has_our_quota and not correction.is_restoring, backoff=0)


def _following_resizes(pod: Pod, container: Container, cgroup: Cgroup, state: ContainerState) -> ContainerState:
    if state.asked != (asked := (container.requests, container.limits)):
        # The kubelet rewrites the limits for each resize, which is no conflict.
        state = replace(state, asked=asked, reverted_at=(), backoff=0, resume_at=-math.inf)
    if not pod.is_resize_pending:
        return replace(state, settled_limits=container.limits)
    # The cgroup shows an accepted resize before the status does. On v1, putting back the old quota would keep the
    # kubelet from lowering the pod's.
    resized = kubelet_limits(replace(container, accepted_limits=container.limits), cgroup.period).quota
    if state.settled_limits and state.applied.quota and state.applied.quota != cgroup.quota == resized:
        return replace(state, settled_limits=replace(state.settled_limits, cpu=container.limits.cpu))
    return state


def _compare(wanted: int | None, found: int | None, applied: int | None, unit: int) -> tuple[bool, bool]:
    """Whether the value is right, and whether someone else has replaced ours. The kernel rounds down to `unit`."""
    if wanted is None or found is None:
        return wanted in (None, applied), False
    is_right = found // unit == wanted // unit
    return is_right, not is_right and applied is not None and found // unit != applied // unit


def _quota_reason(quota: int | None, period: int, is_restoring: bool, throttle: Fraction, container: Container) -> str:
    if quota is None or is_restoring:
        return "putting back the kubelet's CPU quota"
    if not container.borrows("cpu"):
        why = "its limit, normalized"
    else:
        why = f"{describe('cpu', container.lent_limits.cpu)} lent"
        why += f", throttled to {float(throttle):.0%}" if throttle < 1 else ""
    return f"setting its CPU quota to {describe('cpu', quota * 1000 / period)} ({why})"
