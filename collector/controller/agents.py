"""The nodes' agents: found through the API, and asked over gRPC with deadlines.

An agent's certificate proves nothing, so it gets only a token that no other agent, kubelet or API server takes,
unless the agents are set up to take one shared token and no other.
"""

import asyncio
import contextlib
import logging
import math
import ssl
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import grpc
import httpx2
from cryptography import x509

from collector.client import AsyncClient, ClientError, History, Selector, Unreachable
from collector.config import Address, ControllerSettings
from collector.controller.turns import Turns
from collector.kube.agent_pods import AGENT_LABELS, grpc_port, unverified_tls
from collector.kube.api import API_ERRORS
from collector.kube.audiences import node_audience
from collector.kube.mirror import Mirror
from collector.kube.reflector import Reflector
from collector.policy.pods import Json, Pod, unix_time

log = logging.getLogger(__name__)

T = TypeVar("T")

DEADLINE_SECONDS = 4.0
REST_SECONDS = (10, 30, 120, 300)  # How long an agent is left alone after each failure in a row.
TOKEN_SECONDS = 6 * 3600
WORKING_SET_SECONDS = 30  # Longer than cAdvisor's interval, where that is the agent's source.
MAX_MESSAGE_BYTES = 1 << 20
MAX_SERIES = 20_000  # In one answer.
MAX_MINUTES = 1_000_000  # A day of nearly 700 containers.

_OPTIONS = {
    "grpc.max_receive_message_length": MAX_MESSAGE_BYTES,
    "grpc.http2.bdp_probe": 0,  # Keeps the window, and so what an agent can have us buffer, small.
    "grpc.enable_channelz": 0,
    "grpc.enable_retries": 0,
}


class AgentFailure(Exception):
    """A node's agent gave no usable answer. The message says why."""


class Endpoint(NamedTuple):
    node: str
    address: Address | None  # None while it is not running.

    @classmethod
    def from_api(cls, pod: Json) -> "Endpoint":
        spec, status = pod["spec"], pod.get("status") or {}
        is_up = status.get("phase") == "Running" and status.get("podIP") and "deletionTimestamp" not in pod["metadata"]
        address = Address(status["podIP"], port) if is_up and (port := grpc_port(pod)) else None
        return cls(spec.get("nodeName", ""), address)


class _Client(AsyncClient):
    def _open(self, credentials: grpc.ChannelCredentials | None, options: list[tuple[str, Any]]) -> grpc.aio.Channel:
        return super()._open(credentials, [*(dict(options) | _OPTIONS).items()])

    def use_token(self, token: str) -> None:
        self._token = token


@dataclass(slots=True)
class _Link:
    address: Address
    client: _Client | None = None
    token: str = ""
    renew_at: float = -math.inf
    failure: str = ""
    failures: int = 0
    rests_until: float = -math.inf


class Agents:
    """Agents are sought in one namespace only: whoever may create pods in another could copy their labels."""

    def __init__(
        self, api: httpx2.AsyncClient, namespace: str, service_account: str, token_file: Path | None = None
    ) -> None:
        """Agents are shown the file's token, or else tokens of `service_account`, which needs get on nodes/metrics."""
        self._token_file = token_file
        self.endpoints = Mirror[Endpoint]()
        self._api = api
        self._pods_path = f"api/v1/namespaces/{namespace}/pods"
        self._token_path = f"api/v1/namespaces/{namespace}/serviceaccounts/{service_account}/token"
        self._links: dict[str, _Link] = {}
        self._turns = Turns()
        self._retired: asyncio.Queue[_Client] = asyncio.Queue()
        self._tls = unverified_tls()
        self.endpoints.on_changed.append(self._follow)

    @classmethod
    def of(cls, api: httpx2.AsyncClient, settings: ControllerSettings) -> "Agents":
        """A controller that admits its own callers by a shared token alone expects the same of the agents."""
        token_file = None if settings.kubernetes_auth else settings.token_file
        return cls(api, settings.namespace, f"{settings.name}-reader", token_file)

    async def run(self) -> None:
        reflector = Reflector(self._api, self._pods_path, "", Endpoint.from_api, self.endpoints, AGENT_LABELS)
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(reflector.run())
                while True:
                    await (await self._retired.get()).close()
        finally:
            for link in self._links.values():
                self._hang_up(link)
            while not self._retired.empty():
                await self._retired.get_nowait().close()

    def failures(self) -> dict[str, str]:
        """By node, why the last call to its agent failed."""
        return {node: link.failure for node, link in self._links.items() if link.failure}

    async def working_sets(self, pods: Iterable[Pod]) -> dict[str, dict[str, int]]:
        """By pod UID and container name, the highest bytes of the last half minute. What is unknown is left out."""
        by_node: dict[str, dict[str, Pod]] = defaultdict(dict)
        for pod in pods:
            if pod.node_name:
                by_node[pod.node_name][pod.uid] = pod
        found: dict[str, dict[str, int]] = {}

        async def ask(node: str, asked: dict[str, Pod]) -> None:
            selector = Selector(kinds="container", pods=[pod.name for pod in asked.values()])
            with contextlib.suppress(AgentFailure):
                summaries = await self._call(
                    node,
                    lambda client: client.summarize(selector, "memory_working_set_bytes", last=WORKING_SET_SECONDS),
                    DEADLINE_SECONDS,
                )
                for summary in summaries:
                    target = summary.target
                    if target.pod_uid in asked and 0 <= summary.max < math.inf:  # A node speaks only for its own.
                        sizes = found.setdefault(target.pod_uid, {})
                        sizes[target.container] = max(sizes.get(target.container, 0), math.ceil(summary.max))

        await asyncio.gather(*(ask(node, asked) for node, asked in by_node.items()))
        return found

    async def history(
        self,
        node: str,
        selector: Selector,
        columns: Sequence[str],
        start: float,
        end: float,
        take: Callable[[History], None],
        seconds: float | None = None,
    ) -> None:
        """Hands each series to `take` as it arrives, so some may have been handed over when AgentFailure is raised.

        Its minutes are ascending, within the window and complete in `columns`. Whose they are is the caller's to check.
        """
        series = minutes = 0

        async def read(client: _Client) -> None:
            nonlocal series, minutes
            if series:
                raise AgentFailure("It hung up in the middle of its history.")
            async with contextlib.aclosing(client.history(selector, columns, start=start, end=end)) as replies:
                async for history in replies:
                    series, minutes = series + 1, minutes + len(history.times)
                    if series > MAX_SERIES or minutes > MAX_MINUTES:
                        raise AgentFailure(f"It sent over {MAX_SERIES} series or {MAX_MINUTES} minutes.")
                    if not _is_sound(history, columns, start, end):
                        raise AgentFailure("It sent minutes that were not asked for, or are out of order.")
                    take(history)

        await self._call(node, read, seconds or DEADLINE_SECONDS)

    def _follow(self, old: Endpoint | None, new: Endpoint | None) -> None:
        if old and (link := self._links.get(old.node)) and link.address == old.address:
            self._hang_up(self._links.pop(old.node))
        if new and new.address:
            if link := self._links.get(new.node):
                self._hang_up(link)
            self._links[new.node] = _Link(new.address)

    def _hang_up(self, link: _Link) -> None:
        if link.client:
            self._retired.put_nowait(link.client)
            link.client = None

    async def _call(self, node: str, use: Callable[[_Client], Awaitable[T]], seconds: float) -> T:
        link = self._links.get(node)
        if link is None:
            raise AgentFailure("No agent runs there.")
        if time.monotonic() < link.rests_until:
            raise AgentFailure(link.failure)
        try:
            async with self._turns.take(), asyncio.timeout(seconds):
                result = await self._attempt(node, link, use)
        except (Exception, asyncio.CancelledError) as error:  # A malformed answer can fail to decode in any way.
            # Closing a channel cancels its calls in the same way as cancelling this task does.
            if isinstance(error, asyncio.CancelledError) and (task := asyncio.current_task()) and task.cancelling():
                raise
            cause = f"No answer within {seconds:g} s." if isinstance(error, TimeoutError) else str(error)[:300]
            if not link.failure:
                log.warning("Cannot ask the agent of %s: %r", node, cause)
            link.failure = cause or type(error).__name__
            link.rests_until = time.monotonic() + REST_SECONDS[min(link.failures, len(REST_SECONDS) - 1)]
            link.failures += 1
            if isinstance(error, ClientError) and error.code is grpc.StatusCode.UNAUTHENTICATED:
                link.renew_at = -math.inf
            if not isinstance(error, TimeoutError):  # It may have been we who were slow, and dialling is dear.
                self._hang_up(link)
            raise AgentFailure(link.failure) from None
        link.failure, link.failures = "", 0
        return result

    async def _attempt(self, node: str, link: _Link, use: Callable[[_Client], Awaitable[T]]) -> T:
        if not self._token_file and time.monotonic() >= link.renew_at:
            await self._renew_token(node, link)
        if link.client:
            link.client.use_token(link.token)
            try:
                return await use(link.client)
            except Unreachable:  # An agent that restarts has a new certificate.
                self._hang_up(link)
        client = await self._dial(link)
        if self._links.get(node) is not link:
            self._retired.put_nowait(client)
            raise AgentFailure("It has ended.")
        if link.client:  # Another call was quicker.
            self._retired.put_nowait(client)
        link.client = link.client or client
        return await use(link.client)

    async def _renew_token(self, node: str, link: _Link) -> None:
        spec = {"audiences": [node_audience(node)], "expirationSeconds": TOKEN_SECONDS}
        try:
            response = await self._api.post(self._token_path, json={"kind": "TokenRequest", "spec": spec})
            status = response.raise_for_status().json()["status"]
        except API_ERRORS as error:
            raise AgentFailure(
                f"Cannot make a token for it, which takes `create` on {self._token_path}: {error}"
            ) from None
        lifetime = (unix_time(status["expirationTimestamp"]) or 0) - time.time()  # A cluster may cap it.
        link.token, link.renew_at = status["token"], time.monotonic() + lifetime / 2

    async def _dial(self, link: _Link) -> _Client:
        """gRPC cannot be told to skip verification, so it is told to trust the certificate that is there now."""
        transport, _ = await asyncio.get_running_loop().create_connection(
            asyncio.Protocol, link.address.host, link.address.port, ssl=self._tls
        )
        certificate = transport.get_extra_info("ssl_object").getpeercert(binary_form=True)
        transport.abort()
        pem = ssl.DER_cert_to_PEM_cert(certificate).encode()
        return _Client(
            str(link.address),
            token=link.token or None,
            token_file=self._token_file,
            ca=pem,
            server_name=_a_name(certificate),
            timeout=3600,
        )


def _a_name(certificate: bytes) -> str:
    try:
        names = x509.load_der_x509_certificate(certificate).extensions.get_extension_for_class(
            x509.SubjectAlternativeName
        )
        first = [*names.value.get_values_for_type(x509.DNSName), *names.value.get_values_for_type(x509.IPAddress)][0]
    except Exception:  # cryptography's errors for an odd certificate share no base.
        raise AgentFailure("Its certificate names no host. Give it a subject alternative name.") from None
    return str(first).replace("*", "agent")


def _is_sound(history: History, columns: Sequence[str], start: float, end: float) -> bool:
    times = history.times
    return (
        all(len(history.columns.get(name, ())) == len(times) for name in columns)
        and len(times) > 0
        and start <= times[0]
        and times[-1] < end
        and bool(len(times) == 1 or (times[1:] // 60 > times[:-1] // 60).all())
    )
