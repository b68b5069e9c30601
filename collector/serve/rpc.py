"""The gRPC listener: binds the API's methods to services, admits callers, and adds health and reflection."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Any, NoReturn

import grpc
from google.protobuf import message_factory
from google.protobuf.descriptor import MethodDescriptor
from grpc_health.v1 import health, health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2_grpc

from collector.client import cgpulse_pb2 as pb
from collector.client.connection import REFUSAL_MARK
from collector.config import Address
from collector.errors import AuthUnavailable, Forbidden, Unauthenticated, UserError
from collector.sampling.targets import Targets
from collector.series.selector import Scope
from collector.serve.access import Guard
from collector.serve.connections import MAX_GRPC_CONNECTIONS, affordable
from collector.serve.messages import parse_request
from collector.serve.tls import Tls

SERVICE = pb.DESCRIPTOR.services_by_name["Collector"]
MAX_REQUEST_BYTES = 1 << 20
MAX_CALLS = 1024
MAX_HEALTH_CALLS = 64  # Of each method. They take no credential, so they must not fill MAX_CALLS.
LARGE_REQUEST_BYTES = 16 << 10
MAX_LARGE_REQUESTS = 16  # A call holds its request, parsed, for as long as it lasts.

_READMIT_INTERVAL = 5.0
_REFUSALS = {
    Unauthenticated: grpc.StatusCode.UNAUTHENTICATED,
    Forbidden: grpc.StatusCode.PERMISSION_DENIED,
    AuthUnavailable: grpc.StatusCode.UNAVAILABLE,
}
_OPTIONS = (
    ("grpc.so_reuseport", 0),  # Or a second agent would silently share the port.
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    ("grpc.server_handshake_timeout_ms", 10_000),
    ("grpc.max_connection_idle_ms", 60_000),  # A channel connects again by itself at its next call.
    ("grpc.keepalive_time_ms", 60_000),  # Frees the place of a subscriber whose host has vanished.
    ("grpc.keepalive_timeout_ms", 120_000),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    ("grpc.enable_channelz", 0),
)

Context = grpc.aio.ServicerContext[Any, Any]


class Caller:
    def __init__(self, context: Context, guard: Guard, targets: Targets) -> None:
        self.scope: Scope = frozenset()
        self._context = context
        self._guard = guard
        self._targets = targets
        self._admitted_until = 0.0

    async def current_scope(self, *, refresh: bool = False) -> Scope:
        """Rights can be withdrawn and namespaces appear, so a stream asks before each message."""
        if refresh or time.monotonic() >= self._admitted_until:
            authorization = dict(self._context.invocation_metadata() or ()).get("authorization")
            has_certificate = bool(self._context.auth_context().get("x509_pem_cert"))
            try:
                self.scope = await self._guard.admit(
                    str(authorization or ""), has_certificate, self._targets.namespaces()
                )
            except (Unauthenticated, Forbidden, AuthUnavailable) as refusal:
                await self.refuse(_REFUSALS[type(refusal)], str(refusal))
            self._admitted_until = time.monotonic() + _READMIT_INTERVAL
        return self.scope

    async def refuse(self, code: grpc.StatusCode, message: str) -> NoReturn:
        await _refuse(self._context, code, message)


async def _refuse(context: Context, code: grpc.StatusCode, message: str) -> NoReturn:
    await context.abort(code, message, ((REFUSAL_MARK, "1"),))


async def _read(context: Context) -> bytes:
    data = await context.read()
    if not isinstance(data, bytes):
        raise UserError("The call ended without a request. Send one message.")
    return data


def _serialize(reply: Any) -> bytes:
    return reply if isinstance(reply, bytes) else bytes(reply.SerializeToString())


class RpcServer:
    """A service is any object with methods named as in the .proto, which take a request and a Caller."""

    def __init__(self, services: Iterable[object], targets: Targets, guard: Guard) -> None:
        self._targets = targets
        self._guard = guard
        self._is_ready = False
        self._large_requests = 0
        self._health = health.aio.HealthServicer()
        self._handlers = {
            method.name: self._handler(method, getattr(service, method.name))
            for service in services
            for method in SERVICE.methods
            if hasattr(service, method.name)
        }

    async def set_ready(self, is_ready: bool) -> None:
        self._is_ready = is_ready
        states = health_pb2.HealthCheckResponse
        for name in ("", SERVICE.full_name):
            await self._health.set(name, states.SERVING if is_ready else states.NOT_SERVING)

    @contextlib.asynccontextmanager
    async def listen(self, address: Address, tls: Tls | None) -> AsyncIterator[Address]:
        async with self.listen_at(str(address), tls) as port:
            yield Address(address.host, port)

    @contextlib.asynccontextmanager
    async def listen_at(self, where: str, tls: Tls | None) -> AsyncIterator[int]:
        """Takes HOST:PORT or unix:PATH, and gives the port."""
        health_handlers = {"Check": _health_handler(self._health.Check), "Watch": _health_handler(self._health.Watch)}
        handlers = [
            grpc.method_handlers_generic_handler(SERVICE.full_name, self._handlers),
            grpc.method_handlers_generic_handler(health.SERVICE_NAME, health_handlers),
        ]
        options = (*_OPTIONS, ("grpc.max_allowed_incoming_connections", affordable(MAX_GRPC_CONNECTIONS)))
        server = grpc.aio.server(handlers=handlers, options=options, maximum_concurrent_rpcs=MAX_CALLS)
        reflection_pb2_grpc.add_ServerReflectionServicer_to_server(_GuardedReflection(self._admit), server)  # type: ignore[no-untyped-call]
        await self.set_ready(False)
        try:
            port = server.add_secure_port(where, tls.grpc_credentials()) if tls else server.add_insecure_port(where)
        except RuntimeError:
            raise UserError(
                f"Cannot listen on {where}: it is in use, or not this host's. Choose another address with --grpc."
            ) from None
        await server.start()
        try:
            yield port
        finally:
            await server.stop(None)

    async def _admit(self, context: Context) -> Caller:
        caller = Caller(context, self._guard, self._targets)
        await caller.current_scope()
        return caller

    def _handler(
        self, method: MethodDescriptor, call: Callable[[Any, Caller], Any]
    ) -> "grpc.RpcMethodHandler[Any, Any]":
        request_type = message_factory.GetMessageClass(method.input_type)

        async def handle(context: Context) -> None:
            caller = await self._admit(context)
            if not self._is_ready:
                await caller.refuse(grpc.StatusCode.UNAVAILABLE, "The agent is taking its first samples. Try again.")
            data = await _read(context)
            await caller.current_scope()  # The request may have been held back for longer than the rights lasted.
            is_large = len(data) > LARGE_REQUEST_BYTES
            if is_large and self._large_requests >= MAX_LARGE_REQUESTS:
                await caller.refuse(
                    grpc.StatusCode.RESOURCE_EXHAUSTED,
                    f"This agent serves {MAX_LARGE_REQUESTS} requests of over {LARGE_REQUEST_BYTES >> 10} KiB at once. "
                    "Select by a common subtree, namespace or label instead.",
                )
            self._large_requests += is_large
            try:
                request = parse_request(request_type, data)
                if method.server_streaming:
                    async with contextlib.aclosing(call(request, caller)) as replies:
                        async for reply in replies:
                            await context.write(reply)
                else:
                    await context.write(await call(request, caller))
            finally:
                self._large_requests -= is_large

        return _bound(handle)


def _health_handler(call: Callable[[Any, Context], Any]) -> "grpc.RpcMethodHandler[Any, Any]":
    places = asyncio.Semaphore(MAX_HEALTH_CALLS)

    async def handle(context: Context) -> None:
        if places.locked():
            message = f"This agent serves {MAX_HEALTH_CALLS} such health calls at once. End another one."
            await _refuse(context, grpc.StatusCode.RESOURCE_EXHAUSTED, message)
        async with places:
            if len(data := await _read(context)) > LARGE_REQUEST_BYTES:
                raise UserError(f"That is too long for a service's name. Give {SERVICE.full_name}, or none.")
            await context.write(await call(parse_request(health_pb2.HealthCheckRequest, data), context))

    return _bound(handle)


def _bound(handle: Callable[[Context], Awaitable[None]]) -> "grpc.RpcMethodHandler[Any, Any]":
    """As a stream each way, which is the same on the wire.

    Otherwise gRPC would wait for the request and send the reply itself, and a stranger who stalled either would hold
    one of MAX_CALLS unseen.
    """

    async def explain(context: Context) -> None:
        try:
            await handle(context)
        except UserError as error:
            await _refuse(context, grpc.StatusCode.INVALID_ARGUMENT, str(error))

    async def serve(requests: object, context: Context) -> None:
        try:
            await explain(context)
        except grpc.aio.InternalError:  # The caller has gone, and gRPC would log a fault if it has yet to hear of that.
            raise asyncio.CancelledError from None

    return grpc.stream_stream_rpc_method_handler(serve, None, _serialize)


class _GuardedReflection(reflection.aio.ReflectionServicer):
    def __init__(self, admit: Callable[[Context], Any]) -> None:
        super().__init__([SERVICE.full_name, health.SERVICE_NAME, reflection.SERVICE_NAME])
        self._admit = admit

    # The stubs mistake this generator for a coroutine.
    async def ServerReflectionInfo(self, requests: Any, context: Context) -> AsyncIterator[Any]:  # type: ignore[override]
        await self._admit(context)
        async for reply in super().ServerReflectionInfo(requests, context):  # type: ignore[attr-defined]
            yield reply
