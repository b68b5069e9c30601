"""How to reach an agent, and what to say when that fails."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, TypeVar

import grpc
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from collector.client import cgpulse_pb2 as pb
from collector.errors import UserError

File = str | os.PathLike[str]
Channel = TypeVar("Channel", grpc.Channel, grpc.aio.Channel)

REFUSAL_MARK = "cgpulse-refusal"  # In the trailers of a status that the agent chose, and not gRPC for it.

_SERVICE = pb.DESCRIPTOR.services_by_name["Collector"]
_MAX_CREDENTIAL_BYTES = 4 << 20
_CHANNEL_OPTIONS = {
    "grpc.max_receive_message_length": 256 << 20,
    # Pings notice a node that vanished without closing its connections.
    "grpc.keepalive_time_ms": 20_000,
    "grpc.keepalive_timeout_ms": 10_000,
    "grpc.http2.ping_timeout_ms": 10_000,
    "grpc.http2.max_pings_without_data": 0,
    # gRPC's own backoff grows to two minutes, by when the rings would have dropped what was missed.
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 2000,
    "grpc.use_local_subchannel_pool": 1,
    # An agent is dialled directly: a web proxy from the environment should not see its token.
    "grpc.enable_http_proxy": 0,
}


class ClientError(UserError):
    def __init__(self, message: str, code: grpc.StatusCode = grpc.StatusCode.INVALID_ARGUMENT) -> None:
        super().__init__(message)
        self.code = code


class Unreachable(ClientError):
    """No agent answered."""


class AccessDenied(ClientError):
    """The agent answered, and did not accept the caller."""


def _read(source: File | bytes) -> bytes:
    if isinstance(source, bytes):
        return source
    try:
        with Path(source).open("rb") as file:
            content = file.read(_MAX_CREDENTIAL_BYTES + 1)
    except OSError as error:
        raise ClientError(f"Cannot read {source}: {error.strerror}. Check the path and its permissions.") from None
    if len(content) > _MAX_CREDENTIAL_BYTES:
        raise ClientError(f"{source} is too large to be a token, a certificate or a key. Check the path.")
    return content.removeprefix(b"\xef\xbb\xbf")


def _pem(source: File | bytes | None, label: str) -> bytes | None:
    if source is None:
        return None
    content = _read(source)
    if f"{label}-----".encode() not in content:
        name = "The data given" if isinstance(source, bytes) else source
        raise ClientError(f"{name} holds no {label.lower()} in PEM form. Check the path, or convert it with openssl.")
    return content


class Connection(ABC, Generic[Channel]):
    def __init__(
        self,
        address: str = "127.0.0.1:9811",
        *,
        token: str | None = None,
        token_file: File | None = None,
        tls: bool = False,
        ca: File | bytes | None = None,
        cert: File | bytes | None = None,
        key: File | bytes | None = None,
        server_name: str | None = None,
        timeout: float = 10.0,
    ) -> None:
        """Nothing is sent before the first call.

        Args:
            address: The agent's HOST:PORT.
            token: A bearer token.
            token_file: Holds the bearer token. It is read for each call, so the token may rotate.
            tls: Use TLS with the public authorities. Each of the next four also turns TLS on.
            ca: The authority of the agent's certificate: a PEM file's path, or its bytes.
            cert: This client's certificate, likewise.
            key: That certificate's private key, likewise.
            server_name: The name that the agent's certificate must bear, if not the address's host.
            timeout: Seconds to wait for a call that has a single reply.
        """
        if token is not None and token_file is not None:
            raise ClientError("Both a token and a token file were given. Give one of the two.")
        if (cert is None) != (key is None):
            raise ClientError("A client certificate and its key go together. Give the two, or neither.")
        self.address = address
        self._token = token
        self._token_file = token_file
        self._timeout = timeout
        self._closed = False
        self._tls = tls or any(given is not None for given in (ca, cert, server_name))
        credentials = None
        if self._tls:
            credentials = grpc.ssl_channel_credentials(
                _pem(ca, "CERTIFICATE"), _pem(key, "PRIVATE KEY"), _pem(cert, "CERTIFICATE")
            )
        options: list[tuple[str, Any]] = [*_CHANNEL_OPTIONS.items()]
        if server_name:
            options.append(("grpc.ssl_target_name_override", server_name))
        self._channel: Channel = self._open(credentials, options)

    @abstractmethod
    def _open(self, credentials: grpc.ChannelCredentials | None, options: list[tuple[str, Any]]) -> Channel: ...

    def _require_open(self) -> None:
        if self._closed:
            raise ClientError("This client is closed. Make a new one.", grpc.StatusCode.CANCELLED)

    def _start(self, name: str, request: Message) -> Any:
        """Calls a method of the service. The result is what the channel's kind of stub would give."""
        self._require_open()
        method = _SERVICE.methods_by_name[name]
        make: Callable[..., Any] = self._channel.unary_stream if method.server_streaming else self._channel.unary_unary
        stub = make(
            f"/{_SERVICE.full_name}/{name}",
            type(request).SerializeToString,
            GetMessageClass(method.output_type).FromString,
        )
        return stub(request, metadata=self._metadata(), timeout=None if method.server_streaming else self._timeout)

    def _metadata(self) -> tuple[tuple[str, str], ...]:
        token = self._token if self._token_file is None else _read(self._token_file).decode(errors="replace")
        if token is None:
            return ()
        if not re.fullmatch(r"[ -~]+", token.strip()):
            raise ClientError(f"{self._token_file or 'The token'} must be one line of ASCII text, and not empty.")
        return (("authorization", f"Bearer {token.strip()}"),)

    def _explain(self, error: grpc.RpcError) -> ClientError:
        code, details = error.code(), error.details() or ""
        # The stubs do not know that these are pairs.
        trailers: dict[str, str] = dict(error.trailing_metadata() or ())  # type: ignore[arg-type]
        agent = f"The agent at {self.address}"
        match code:
            case grpc.StatusCode.UNAVAILABLE if REFUSAL_MARK in trailers:
                return ClientError(f"{agent} cannot take the call just now: {details}", code)
            case grpc.StatusCode.UNAVAILABLE:
                return Unreachable(f"Cannot reach an agent at {self.address}: {self._diagnose(details)}", code)
            case grpc.StatusCode.DEADLINE_EXCEEDED:
                return Unreachable(
                    f"No answer from {self.address} within {self._timeout:g} s. Check the address and the network.",
                    code,
                )
            case grpc.StatusCode.UNAUTHENTICATED | grpc.StatusCode.PERMISSION_DENIED:
                return AccessDenied(f"{agent} refused the call: {details}", code)
            case grpc.StatusCode.INVALID_ARGUMENT | grpc.StatusCode.FAILED_PRECONDITION:
                return ClientError(details, code)
            case grpc.StatusCode.UNIMPLEMENTED:
                return ClientError(f"{agent} lacks this call. Check that it is cgpulse, and not an older one.", code)
        return ClientError(f"{agent} ended the call with {code.name}: {details}", code)

    def _diagnose(self, details: str) -> str:
        cause = details.rpartition("last error: ")[2]
        if "Connection refused" in cause:
            return "connection refused. Start one with `cgpulse run`, or check the address."
        if self._tls:
            hint = "that it serves TLS under this authority and server name, and whether it wants a client certificate"
        else:
            hint = "that it is the gRPC port, and whether the agent serves TLS"
        return f"{cause.rstrip('. ')}. Check the address, {hint}. An agent with too many connections also hangs up."
