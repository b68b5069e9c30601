"""Answers AdmissionReviews. Every answer allows, and whatever goes wrong leaves the object unchanged."""

import logging
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
from prometheus_client import CollectorRegistry, Counter, Histogram

from collector.controller.feature import Admission, Frame
from collector.loops.pacing import TokenBucket
from collector.policy.pods import Json

log = logging.getLogger(__name__)

_NULL = msgspec.Raw(b"null")
_LOG_EVERY_SECONDS = 60


class _Kind(msgspec.Struct):
    kind: str


class _Request(msgspec.Struct, rename="camel"):
    uid: str
    kind: _Kind = msgspec.field(default_factory=lambda: _Kind(""))
    operation: str = ""
    namespace: str = ""
    name: str = ""
    object: msgspec.Raw = _NULL
    old_object: msgspec.Raw = _NULL
    dry_run: bool | None = False


class _Review(msgspec.Struct):
    request: _Request


def json_patch(old: Any, new: Any, path: str = "") -> Iterator[Json]:
    """The operations of RFC 6902 that turn one into the other."""
    if old == new:
        return
    if isinstance(old, dict) and isinstance(new, Mapping):
        for key in old | dict(new):
            below = f"{path}/{key.replace('~', '~0').replace('/', '~1')}"
            if key not in new:
                yield {"op": "remove", "path": below}
            elif key not in old:
                yield {"op": "add", "path": below, "value": new[key]}
            else:
                yield from json_patch(old[key], new[key], below)
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from json_patch(pair[0], pair[1], f"{path}/{index}")
    else:
        yield {"op": "replace", "path": path, "value": new}


def _allowing(uid: str, patch: bytes) -> bytes:
    response = {"uid": uid, "allowed": True, **({"patchType": "JSONPatch", "patch": patch} if patch else {})}
    return msgspec.json.encode({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response})


class Admissions:
    def __init__(self, registry: CollectorRegistry) -> None:
        self._reviews = Counter(
            "cgpulse_webhook_reviews", "Admission reviews.", ["feature", "outcome"], registry=registry
        )
        self._seconds = Histogram(
            "cgpulse_webhook_duration_seconds",
            "How long a review took, once it had arrived.",
            ["feature"],
            buckets=(0.001, 0.0025, 0.005, 0.01, 0.05, 0.25, 1),
            registry=registry,
        )
        self._tracebacks = defaultdict[str, TokenBucket](lambda: TokenBucket(1, _LOG_EVERY_SECONDS))  # By feature.

    def answer(self, frame: Frame, body: bytes) -> bytes:
        with self._seconds.labels(frame.name).time():
            try:
                request = msgspec.json.decode(body, type=_Review).request
            except (ValueError, RecursionError, msgspec.DecodeError):
                uid, outcome, patch = "", "nonsense", b""
            else:
                uid, (outcome, patch) = request.uid, self._review(frame, request)
            self._reviews.labels(frame.name, outcome).inc()
            return _allowing(uid, patch)

    def _review(self, frame: Frame, request: _Request) -> tuple[str, bytes]:
        webhook = frame.webhooks.get(request.kind.kind)
        if not webhook or not bytes(request.object).startswith(b"{"):
            return "nonsense", b""
        if not all(mirror.is_synced or (webhook.accepts_stale and mirror.heard_at) for mirror in webhook.needs):
            return "unsynced", b""
        is_dry_run = bool(request.dry_run) or frame.actuator.is_dry_run
        try:
            item, old = msgspec.json.decode(request.object), msgspec.json.decode(request.old_object)
            changed = webhook.handler(Admission(request.operation, request.namespace, item, old, is_dry_run))
            operations = [] if changed is None else list(json_patch(msgspec.json.decode(request.object), changed))
            patch = msgspec.json.encode(operations)
        except Exception:
            if self._tracebacks[frame.name].admit(time.monotonic()):
                log.exception("The %s webhook failed, and left the object unchanged. Please report it.", frame.name)
            return "failed", b""
        if not operations:
            return "unchanged", b""
        if not frame.actuator.is_dry_run:
            return "changed", patch
        if not request.dry_run:
            subject = f"{request.kind.kind} {request.namespace}/{request.name}"
            log.info(
                "%s Dry run: would patch %r with %r", frame.name, subject[:400], patch[:2000].decode(errors="replace")
            )
        return "dry_run", b""
