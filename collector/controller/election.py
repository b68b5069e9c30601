"""Leader election on a Lease, by client-go's rules.

No clock is compared with another: a Lease has run out once it has not changed for its duration, as seen from here.
"""

import asyncio
import contextlib
import logging
import math
import random
import secrets
import socket
import time
from collections.abc import Callable, Coroutine
from datetime import UTC, datetime
from typing import Any

from collector.actuator.api import ApiSender, refusal
from collector.kube.ref import Ref
from collector.loops.problems import Problems
from collector.policy.eviction_api import Reply
from collector.policy.pods import Json

log = logging.getLogger(__name__)

# Shares of the duration. With 15 s these are client-go's 10 s and 2 s.
RENEW_DEADLINE = 2 / 3
RETRY_PERIOD = 2 / 15
RELEASE_SECONDS = 1.0


class Election:
    def __init__(self, api: ApiSender, namespace: str, name: str, duration: float, problems: Problems) -> None:
        self.identity = f"{socket.gethostname()}_{secrets.token_hex(4)}"
        self.owner: Callable[[], Ref | None] = lambda: None  # The Lease is deleted with it.
        self._api = api
        self._lease = Ref("coordination.k8s.io/v1", "Lease", namespace, name)
        self._duration = duration
        self._problems = problems
        self._seen: Json = {}  # The spec.
        self._seen_at = -math.inf
        self._renewed_at = -math.inf  # When the request was sent, which is before anyone could see its effect.

    def time_to_write(self) -> float:
        """The seconds before another replica could lead. 0 from well before then, and unless this one leads."""
        age = time.monotonic() - self._renewed_at
        return self._duration - age if age < RENEW_DEADLINE * self._duration else 0.0

    async def run(self, lead: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Runs `lead` during each term. Cancelling it ends the term, and then hands the Lease over."""
        try:
            while True:
                await self._try()
                if self.time_to_write():
                    await self._serve_term(lead)
                await asyncio.sleep(RETRY_PERIOD * self._duration * random.uniform(0.8, 1.2))
        finally:
            await self._release()

    async def _serve_term(self, lead: Callable[[], Coroutine[Any, Any, None]]) -> None:
        log.info("Leading, as %s.", self.identity)
        async with asyncio.TaskGroup() as tasks:
            leading = tasks.create_task(lead())
            while self.time_to_write():
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout_at(self._renewed_at + RENEW_DEADLINE * self._duration):
                        await asyncio.sleep(RETRY_PERIOD * self._duration)
                        await self._try()
            leading.cancel()
        log.warning("No longer leading: the Lease was not renewed in time, or another replica holds it.")

    async def _try(self) -> None:
        patience = self._duration * RENEW_DEADLINE / 2  # So that one hung connection does not end a term.
        reply = await self._api.get(self._lease.path, patience)
        if reply.status == 200 and reply.body:
            self._see(reply.body.get("spec") or {})
        elif reply.status != 404:
            return self._check(reply)
        # The holder of a Lease that was deleted may not know it yet, so that one has to run out too.
        holder = self._seen.get("holderIdentity")
        # So has one that went with its owner: made again during an uninstall, it would be left behind.
        is_mine = holder == self.identity and (reply.status == 200 or self.owner() is not None)
        if not is_mine:
            self._renewed_at = -math.inf
            if holder and time.monotonic() < self._seen_at + (self._seen.get("leaseDurationSeconds") or 0):
                return self._problems.clear("Lease")
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = {**self._seen, "holderIdentity": self.identity, "renewTime": now}
        spec["leaseDurationSeconds"] = math.ceil(self._duration)
        if not is_mine:
            spec |= {"acquireTime": now, "leaseTransitions": self._seen.get("leaseTransitions", -1) + 1}
        sent_at = time.monotonic()
        reply = await self._store(reply.body if reply.status == 200 else None, spec, patience)
        if reply.status in (200, 201):
            self._see(spec)
            self._renewed_at = sent_at
        return self._check(reply)

    async def _release(self) -> None:
        self._renewed_at = -math.inf
        if self._seen.get("holderIdentity") == self.identity:
            stored = (await self._api.get(self._lease.path, RELEASE_SECONDS)).body or {}
            if (spec := stored.get("spec") or {}).get("holderIdentity") == self.identity:
                await self._store(stored, {**spec, "holderIdentity": ""}, RELEASE_SECONDS)

    async def _store(self, stored: Json | None, spec: Json, patience: float) -> Reply:
        """Refused with a 409 if the Lease is no longer as `stored`."""
        lease = self._lease
        metadata = dict(stored["metadata"]) if stored else {"name": lease.name}
        if owner := self.owner():
            metadata["ownerReferences"] = [owner.as_owner]
        body = {"apiVersion": lease.api_version, "kind": lease.kind, "metadata": metadata, "spec": spec}
        method, path = ("PUT", lease.path) if stored else ("POST", lease.collection)
        return await self._api.send(method, path, body, patience=patience)

    def _see(self, spec: Json) -> None:
        if spec != self._seen:
            self._seen, self._seen_at = spec, time.monotonic()

    def _check(self, reply: Reply) -> None:
        if reply.status != 409 and (cause := refusal(reply, "get, create and update it", "controller")):
            self._problems.report("Lease", f"Cannot use {self._lease}, so this replica cannot lead. {cause}")
        else:
            self._problems.clear("Lease")
