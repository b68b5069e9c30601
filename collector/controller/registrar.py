"""Keeps the webhooks' credentials in the Secret, and their authorities and paths in the webhook configurations.

Every replica does so, since webhooks must work with no leader. Each write names the version that it was decided on.
"""

import asyncio
import base64
import hmac
import ssl
import time
from collections.abc import Collection
from urllib.parse import urlsplit

from collector.actuator.api import refusal
from collector.actuator.cluster import Change, ClusterActuator
from collector.config import ControllerSettings
from collector.controller.assembly import Assembly
from collector.controller.credentials import RENEWED_AT, Credentials, issue, to_serve
from collector.controller.feature import webhook_configuration
from collector.kube.ref import Ref
from collector.loops.pacing import wait_for_event
from collector.policy.eviction_api import Reply
from collector.policy.pods import Json

LONGEST_PAUSE = 600.0  # A change to the Secret or a configuration cuts it short.
PAUSE_AFTER_FAILURE = 5.0
SHORTEST_PAUSE = 0.2

_TOPIC = "webhook certificates"


class _Refused(Exception):
    pass


class _Outdated(Exception):
    """Another replica wrote first."""


def _version(item: Json) -> str:
    return str(item["metadata"]["resourceVersion"])


class Registrar:
    def __init__(self, settings: ControllerSettings, assembly: Assembly, features: Collection[str]) -> None:
        self.known: list[Credentials] = []  # The oldest first.
        self.stored_in: Ref | None = None
        self._assembly = assembly
        self._actuator = ClusterActuator(assembly.outlet, is_dry_run=False, needs_lease=False)
        self._lifetime = settings.certificate_lifetime
        self._host = f"{settings.name}.{settings.namespace}.svc"
        self._secret = Ref("v1", "Secret", settings.namespace, settings.name)
        self._configurations = {name: webhook_configuration(settings, name) for name in features}
        self._changed = asyncio.Event()
        for ref in (self._secret, *self._configurations.values()):
            mirror = assembly.mirrors.collection(ref.collection, _version, fields=f"metadata.name={ref.name}")
            mirror.on_changed.append(lambda old, new: self._changed.set())

    def context(self) -> ssl.SSLContext:
        """With no credentials yet, one that fails every handshake."""
        return to_serve(self.known, time.time()).context if self.known else ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)

    def accepts(self, token: str) -> bool:
        return token.isascii() and any(hmac.compare_digest(token, each.token) for each in self.known)

    async def run(self) -> None:
        while True:
            self._changed.clear()
            pause = min(self._lifetime / 24, LONGEST_PAUSE)
            try:
                await self._reconcile()
                self._assembly.problems.clear(_TOPIC)
            except _Outdated:
                pause = 0
            except _Refused as error:
                self._assembly.problems.report(_TOPIC, f"{error} Until then, webhooks may leave objects unchanged.")
                pause = min(pause, PAUSE_AFTER_FAILURE)
            await asyncio.sleep(SHORTEST_PAUSE)
            await wait_for_event(self._changed, pause)

    async def _reconcile(self) -> None:
        # In this order, what is read of the Secret is no older than what another replica put in a configuration.
        replies = {name: await self._assembly.outlet.api.get(ref.path) for name, ref in self._configurations.items()}
        await self._renew()
        refusals = []
        for name, reply in replies.items():
            try:
                await self._register(name, _body(reply, self._configurations[name], "get"))
            except _Refused as error:
                refusals.append(error)
        if refusals:
            raise refusals[0]

    async def _renew(self) -> None:
        reply = await self._assembly.outlet.api.get(self._secret.path)
        if reply.status == 404:
            self.stored_in = None  # A Lease that it owned would be collected at once, and every replica would lead.
            change = Change(
                "webhook_certificate", self._secret, "Made it, for the webhooks' certificates", is_contested=True
            )
            reply = (await self._actuator.create(change, {"metadata": {"name": self._secret.name}})).reply
            if reply.status == 403:
                raise _Refused(f"{self._secret} is missing. Run `helm upgrade`, which makes it again.")
        secret = _body(reply, self._secret, "get")
        stale = self._adopt(secret)
        now, data = time.time(), dict[str, bytes | None].fromkeys(stale)
        reason = "Removed an expired or unusable certificate"
        if not self.known or now >= self.known[-1].time_at(RENEWED_AT):
            data[f"{int(now)}.pem"], reason = issue(self._host, now, self._lifetime), "Issued a certificate"
        if data:
            self._adopt(await self._patch("webhook_certificate", self._secret, secret, reason, {"data": data}))

    def _adopt(self, secret: Json) -> list[str]:
        """Returns the keys that are of no more use."""
        read = {
            key: Credentials.from_pem(base64.b64decode(text), self._host)
            for key, text in (secret.get("data") or {}).items()
            if key.endswith(".pem")
        }
        valid = {key: each for key, each in read.items() if each and time.time() < each.expires_at}
        self.known = sorted(valid.values(), key=lambda each: each.made_at)
        self.stored_in = self._secret._replace(uid=secret["metadata"]["uid"])
        return [key for key in read if key not in valid]

    async def _register(self, feature: str, configuration: Json) -> None:
        bundle = base64.b64encode(b"".join(each.authority for each in self.known)).decode()
        served = to_serve(self.known, time.time())
        # A newer path stays, or replicas whose clocks differ would undo each other's.
        paths = [f"/{each.token}/{feature}" for each in self.known[self.known.index(served) :]]
        changes = []
        for webhook in configuration.get("webhooks") or ():
            client = webhook["clientConfig"]
            url = urlsplit(client.get("url", ""))
            old_path = url.path if "url" in client else client["service"].get("path")
            path = old_path if old_path in paths else paths[0]
            if (client.get("caBundle"), old_path) != (bundle, path):
                place = {"url": url._replace(path=path).geturl()} if "url" in client else {"service": {"path": path}}
                changes.append({"name": webhook["name"], "clientConfig": {"caBundle": bundle, **place}})
        if changes:
            subject, reason = self._configurations[feature], "Set its authorities and path"
            await self._patch("webhook_registration", subject, configuration, reason, {"webhooks": changes})

    async def _patch(self, kind: str, subject: Ref, seen: Json, reason: str, patch: Json) -> Json:
        patch = {**patch, "metadata": {"resourceVersion": _version(seen)}}
        written = await self._actuator.patch(Change(kind, subject, reason, is_contested=True), patch, "strategic-merge")
        return _body(written.reply, subject, "patch")


def _body(reply: Reply, subject: Ref, verb: str) -> Json:
    if reply.status == 409:
        raise _Outdated
    if reply.status == 404:
        raise _Refused(f"{subject} is missing. Install it, as the chart does.")
    if (cause := refusal(reply, f"{verb} it", "controller")) or not reply.body:
        raise _Refused(f"Cannot {verb} {subject}. {cause or 'The answer is not JSON.'}")
    return reply.body
