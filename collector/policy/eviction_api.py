"""What to send to the Eviction API, and what each reply means. A refusal never leads to deleting the pod."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from collector.policy.eviction import DEFAULTS, Backoff, Eviction, EvictionSettings, ReclaimState
from collector.policy.notice import Notice
from collector.policy.pods import Json, Pod

Result = Literal["evicted", "gone", "budget", "overloaded", "rejected", "error"]
Evictor = Literal["cgpulse", "cgpulse-controller"]  # A label, by which the chart's admission policies select evictions.


@dataclass(frozen=True, slots=True)
class Reply:
    status: int | None = None  # None if there was no reply.
    body: Json | None = None  # The Status object, if the body was one.
    retry_after: float | None = None  # Seconds, from the header.

    @property
    def message(self) -> str:
        return str((self.body or {}).get("message", ""))

    @property
    def is_refusal(self) -> bool:
        """By validation, RBAC or admission: nothing was written, and the same request would fail again."""
        return self.status in (400, 403, 422)

    @property
    def result(self) -> Result:
        if self.status in (200, 201):
            return "evicted"
        if self.status in (404, 409):
            return "gone"
        if self.status == 429:
            causes = ((self.body or {}).get("details") or {}).get("causes") or ()
            return "budget" if any(cause.get("reason") == "DisruptionBudget" for cause in causes) else "overloaded"
        return "rejected" if self.status == 500 else "error"


@dataclass(frozen=True, slots=True)
class Outcome:
    result: Result
    reason: str
    state: ReclaimState
    notices: tuple[Notice, ...] = ()  # For the pod.


def eviction_body(pod: Pod, grace_seconds: int, evictor: Evictor = "cgpulse") -> dict[str, Any]:
    """The UID keeps a newer pod of the same name from being evicted in its place."""
    return {
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"name": pod.name, "namespace": pod.namespace, "labels": {"app.kubernetes.io/managed-by": evictor}},
        "deleteOptions": {"preconditions": {"uid": pod.uid}, "gracePeriodSeconds": grace_seconds},
    }


def after_reply(
    state: ReclaimState, eviction: Eviction, reply: Reply, now: float, settings: EvictionSettings = DEFAULTS
) -> Outcome:
    uid, key, result = eviction.pod.uid, eviction.pod.key, reply.result
    if result in ("evicted", "gone"):
        state = replace(state, picked=state.picked - {uid}, evicted=state.evicted | {uid})
        if result == "gone":
            return Outcome(result, f"{key} had already gone", state)
        notice = Notice("Normal", "Reclaimed", eviction.reason)
        return Outcome(result, f"Evicted {key}. {eviction.reason}", state, (notice,))

    state = state.without(eviction)
    if result == "overloaded":
        # Capped, so that one odd header cannot end reclaim for good.
        pause = min(reply.retry_after or settings.overload_pause, settings.max_backoff)
        state = replace(state, paused_until=max(state.paused_until, now + pause))
        return Outcome(result, f"The API server is shedding load, so evictions pause for {pause:g} s", state)

    doubled = 2 * state.backoffs[uid].seconds if uid in state.backoffs else settings.first_backoff
    seconds = settings.max_backoff if result == "rejected" else min(doubled, settings.max_backoff)
    state = replace(state, backoffs={**state.backoffs, uid: Backoff(now + seconds, seconds)})
    reason = f"Cannot evict {key}, and will not try for {seconds:g} s: {_cause(reply)}"
    notices = (Notice("Warning", "EvictionFailed", reason),) if result == "rejected" else ()
    return Outcome(result, reason, state, notices)


def _cause(reply: Reply) -> str:
    if reply.result == "budget":
        return "its disruption budget forbids it"
    if reply.status is None:
        return "the API server did not reply"
    return f"the API server replied {reply.status} {reply.message[:300]}".rstrip()
