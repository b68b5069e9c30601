"""The HTTP listener: Prometheus pages behind the guard, and the health paths in front of it."""

import asyncio
import contextlib
import logging
import os
import re
import ssl
from collections.abc import AsyncIterator, Callable, Collection, Iterator
from typing import Protocol

from aiohttp import hdrs, web
from aiohttp.http_exceptions import HttpProcessingError
from isal import isal_zlib

from collector.config import Address
from collector.errors import AuthUnavailable, Forbidden, Unauthenticated, UserError
from collector.series.selector import Scope
from collector.serve.access import Guard
from collector.serve.connections import HTTP_IDLE_SECONDS, MAX_HTTP_CONNECTIONS, Port, Scrapes
from collector.serve.exposition import CONTENT_TYPE, Chunks, Scraper
from collector.serve.tls import Tls

Page = Callable[[web.Request, Scope], Chunks]

_WRITE_SIZE = 128 * 1024  # Few system calls, yet small enough to stay in the CPU's cache.
_REFUSALS = {Unauthenticated: 401, Forbidden: 403, AuthUnavailable: 503}


def _is_agents_fault(record: logging.LogRecord) -> bool:
    """aiohttp would log each malformed request with a traceback and the offending header, which may be a token."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))


logging.getLogger("aiohttp.server").addFilter(_is_agents_fault)


def _accepts_gzip(request: web.Request) -> bool:
    offer = re.search(r"\bgzip\s*(?:;\s*q=([01](?:\.\d*)?))?", request.headers.get(hdrs.ACCEPT_ENCODING, ""), re.I)
    return bool(offer and float(offer[1] or 1))


def scraper_of(request: web.Request) -> Scraper:
    return Scraper(request.remote, hash((request.headers.get(hdrs.USER_AGENT), request.query_string)))


def _batches(chunks: Chunks) -> Iterator[bytes]:
    batch, size = [], 0
    for chunk in chunks:
        batch.append(chunk)
        size += len(chunk)
        if size >= _WRITE_SIZE:
            yield b"".join(batch)
            batch, size = [], 0
    yield b"".join(batch)


def _gzipped(chunks: Chunks) -> Iterator[bytes]:
    compressor = isal_zlib.compressobj(1, wbits=31)
    yield from map(compressor.compress, chunks)
    yield compressor.flush()


@contextlib.asynccontextmanager
async def listening(
    app: web.Application, address: Address, context: ssl.SSLContext | None, flag: str, max_connections: int
) -> AsyncIterator[Address]:
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.2, keepalive_timeout=HTTP_IDLE_SECONDS)
    await runner.setup()
    try:
        try:
            # As for gRPC, 0.0.0.0 takes in IPv6, all that some pods have. Port 0 would differ between the two.
            host = None if address.host == "0.0.0.0" and address.port else address.host
            for listener in await Port(flag, max_connections).bind(host, address.port):
                await web.SockSite(runner, listener, ssl_context=context, backlog=1024).start()
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            raise UserError(f"Cannot listen on {address}: {cause}. Choose another address with {flag}.") from None
        yield Address(address.host, runner.addresses[0][1])
    finally:
        await runner.cleanup()


class Health(Protocol):
    @property
    def is_ready(self) -> bool: ...
    def is_stuck(self) -> bool: ...


class Tenants(Protocol):
    def namespaces(self) -> Collection[str]: ...


class HttpServer:
    def __init__(self, targets: Tenants, health: Health, guard: Guard) -> None:
        self._targets = targets
        self._health = health
        self._guard = guard
        self._scrapes = Scrapes()
        self._app = web.Application()
        self._app.router.add_get("/healthz", self._is_alive)
        self._app.router.add_get("/readyz", self._is_ready)

    def add_page(self, path: str, page: Page) -> None:
        """A page in Prometheus's text format. It may raise UserError before it yields."""

        async def handle(request: web.Request) -> web.StreamResponse:
            return await self._serve(request, page)

        self._app.router.add_get(path, handle, allow_head=False)

    def listen(self, address: Address, tls: Tls | None) -> contextlib.AbstractAsyncContextManager[Address]:
        return listening(self._app, address, tls.http_context() if tls else None, "--http", MAX_HTTP_CONNECTIONS)

    async def _is_alive(self, request: web.Request) -> web.Response:
        if self._health.is_stuck():
            return web.Response(status=503, text="Sampling is stuck in a read. Restart the agent.\n")
        return web.Response(text="ok\n")

    async def _is_ready(self, request: web.Request) -> web.Response:
        return web.Response(text="ok\n") if self._health.is_ready else _not_ready()

    async def _serve(self, request: web.Request, page: Page) -> web.StreamResponse:
        try:
            scope = await self._guard.admit(
                request.headers.get(hdrs.AUTHORIZATION),
                bool(request.get_extra_info("peercert")),
                self._targets.namespaces(),
            )
            # Series that appear without their labels, and then with them, would be counted twice.
            if not self._health.is_ready:
                return _not_ready()
            chunks = page(request, scope)
        except (Unauthenticated, Forbidden, AuthUnavailable) as refusal:
            challenge = {"WWW-Authenticate": "Bearer"} if isinstance(refusal, Unauthenticated) else None
            return web.Response(status=_REFUSALS[type(refusal)], text=f"{refusal}\n", headers=challenge)
        except UserError as error:
            return web.Response(status=400, text=f"{error}\n")

        response = web.StreamResponse(headers={hdrs.CONTENT_TYPE: CONTENT_TYPE, hdrs.VARY: hdrs.ACCEPT_ENCODING})
        if _accepts_gzip(request):
            response.headers[hdrs.CONTENT_ENCODING] = "gzip"
            chunks = _gzipped(chunks)
        with contextlib.suppress(ConnectionError):  # The scraper gave up.
            await response.prepare(request)
            if request.transport:
                async with self._scrapes.turn(request.transport) as note_progress:
                    for batch in _batches(chunks):
                        await response.write(batch)
                        note_progress()
                        await asyncio.sleep(0)  # TLS hears of a failed write only in the loop's next turn.
        return response


def _not_ready() -> web.Response:
    return web.Response(status=503, text="It is still starting. Try again in a moment.\n")
