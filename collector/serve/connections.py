"""Bounds what leaked, idle and stalled callers can hold: descriptors, TLS buffers and half-written pages."""

import asyncio
import asyncio.sslproto
import contextlib
import logging
import os
import resource
import socket
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from typing import Any

from collector.loops.pacing import TokenBucket

log = logging.getLogger(__name__)

MAX_HTTP_CONNECTIONS = 64
MAX_WEBHOOK_CONNECTIONS = 256
MAX_GRPC_CONNECTIONS = 512
MAX_SCRAPES = 8
HTTP_IDLE_SECONDS = 310  # Prometheus hangs up first, after 5 minutes.
STALLED_SECONDS = 60
STALLED_IN_A_CROWD_SECONDS = 1.0

_AMPLE_DESCRIPTORS = 2048  # From here on the sampler leaves 1,024 free, and below it half.
_WARNING_PAUSE_SECONDS = 600

# asyncio gives each TLS connection 256 KiB, which a failed handshake leaves to the cycle collector. A record fits.
asyncio.sslproto.SSLProtocol.max_size = 17 * 1024


def _explain_shortage(record: logging.LogRecord) -> bool:
    """asyncio logs a traceback for it, and listens again a second later."""
    if record.exc_info and str(record.msg).startswith("socket.accept() out of system resource"):
        log.warning("A connection has to wait: %s. Raise the limit on open files.", record.exc_info[1])
        return False
    return True


logging.getLogger("asyncio").addFilter(_explain_shortage)


def affordable(connections: int) -> int:
    """Fewer under a low limit on open files."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return max(4, connections * min(limit, _AMPLE_DESCRIPTORS) // _AMPLE_DESCRIPTORS)


class Port:
    """When it is full, a newcomer is let in and another must go. Refusing it would fail the health probes."""

    def __init__(self, flag: str, max_connections: int) -> None:
        self._flag = flag
        self._max_connections = affordable(max_connections)
        self._hosts: dict[socket.socket, str] = {}  # Oldest first.
        self._warnings = TokenBucket(1, _WARNING_PAUSE_SECONDS)

    async def bind(self, host: str | None, port: int) -> list[socket.socket]:
        """One socket for each of the host's addresses."""
        server = await asyncio.get_running_loop().create_server(asyncio.Protocol, host, port, start_serving=False)
        with contextlib.closing(server):
            return [_Listener(os.dup(each.fileno()), self._let_in) for each in server.sockets]

    def _let_in(self, connection: socket.socket, host: str) -> None:
        self._hosts = {each: its_host for each, its_host in self._hosts.items() if each.fileno() >= 0}
        if len(self._hosts) >= self._max_connections:
            [(greediest, count)] = Counter(self._hosts.values()).most_common(1)
            oldest = next(each for each, its_host in self._hosts.items() if its_host == greediest)
            del self._hosts[oldest]
            with contextlib.suppress(OSError):
                oldest.shutdown(socket.SHUT_RDWR)  # Its transport sees the end, and closes it.
            self._warn(greediest, count)
        self._hosts[connection] = host

    def _warn(self, host: str, count: int) -> None:
        if self._warnings.admit(time.monotonic()):
            log.warning(
                "The %s port is at its limit of %d connections, so old ones are closed. %s holds %d: look there "
                "for a client that leaks them.",
                *(self._flag, self._max_connections, host, count),
            )


class _Listener(socket.socket):
    """asyncio shows a connection only after its TLS handshake, which a stalled caller never ends."""

    def __init__(self, descriptor: int, let_in: Callable[[socket.socket, str], None]) -> None:
        super().__init__(fileno=descriptor)
        self._let_in = let_in
        self._is_pausing = False
        # Connections inherit it. The kernel ends one whose peer takes no data, so no timer wakes Python.
        self.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, STALLED_SECONDS * 1000)

    def accept(self) -> tuple[socket.socket, Any]:
        # One for each turn of the loop, so that those that made room are closed as fast as others come.
        self._is_pausing = not self._is_pausing
        if not self._is_pausing:
            raise BlockingIOError
        connection, peer = super().accept()
        self._let_in(connection, peer[0])
        return connection, peer


class Scrapes:
    """A page that is being written holds its values and a family's text, so only a few are written at once."""

    def __init__(self) -> None:
        self._progressed_at: dict[asyncio.Transport, float] = {}
        self._queue = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def turn(self, transport: asyncio.Transport) -> AsyncIterator[Callable[[], None]]:
        """Gives a function to call after each write."""

        def note_progress() -> None:
            self._progressed_at[transport] = time.monotonic()

        async with self._queue:
            while len(self._progressed_at) >= MAX_SCRAPES:
                if transport.is_closing():
                    raise ConnectionResetError
                for other, progressed_at in self._progressed_at.items():
                    if time.monotonic() - progressed_at > STALLED_IN_A_CROWD_SECONDS:
                        other.abort()
                await asyncio.sleep(0.02)
            note_progress()
        try:
            yield note_progress
        finally:
            del self._progressed_at[transport]
