"""Notices as Kubernetes Events, for `kubectl describe`. They are best effort: the log has every decision."""

import asyncio
import logging
import secrets
import time
from typing import Any

from collector.actuator.api import ApiSender, refusal
from collector.kube.ref import Ref
from collector.policy.notice import Notice
from collector.policy.pods import Pod, api_time
from collector.series.cooldowns import Cooldowns
from collector.series.subjects import Name

log = logging.getLogger(__name__)

MAX_WAITING = 64
_MAX_MESSAGE = 1024


class KubeEvents:
    def __init__(
        self, api: ApiSender, host: str, cooldowns: Cooldowns | None = None, max_waiting: int = MAX_WAITING
    ) -> None:
        self._api = api
        self._host = host
        self._cooldowns = cooldowns or Cooldowns()
        self._waiting = asyncio.Queue[dict[str, Any]](max_waiting)

    def announce(self, notice: Notice, pod: Pod | None) -> None:
        """About the pod, or else the agent's node."""
        self.announce_on(Ref.pod(pod) if pod else Ref.node(self._host), notice)

    def announce_on(self, subject: Ref, notice: Notice) -> None:
        """A repeat within a growing pause is only counted. A warning repeats even if its figures have changed."""
        name = Name(notice.message if notice.type == "Normal" else "", subject.uid or subject.path)
        repeats = self._cooldowns.admit(notice.reason, name, time.monotonic(), times=1)
        if repeats is not None and not self._waiting.full():
            self._waiting.put_nowait(self._event(notice, subject, 1 + repeats))

    async def run(self) -> None:
        while True:
            event = await self._waiting.get()
            if cause := refusal(await self._api.create_event(event), "create events", "service account"):
                log.warning("Cannot record the Kubernetes Event %s. %s", event["reason"], cause)

    def _event(self, notice: Notice, subject: Ref, count: int) -> dict[str, Any]:
        # As for the kubelet, a node's name stands for its UID: every version of `kubectl describe` looks for that.
        uid = subject.name if subject.kind == "Node" else subject.uid
        involved = {"apiVersion": subject.api_version, "kind": subject.kind, "namespace": subject.namespace}
        involved |= {"name": subject.name, "uid": uid}
        now = api_time(time.time())
        return {
            "metadata": {
                "name": f"{subject.name[:200].rstrip('.-')}.{secrets.token_hex(8)}",
                "namespace": subject.namespace or "default",
            },
            "involvedObject": {key: value for key, value in involved.items() if value},
            "type": notice.type,
            "reason": notice.reason,
            "message": notice.message[:_MAX_MESSAGE],
            "count": count,
            "firstTimestamp": now,
            "lastTimestamp": now,
            "source": {"component": "cgpulse", "host": self._host},
        }
