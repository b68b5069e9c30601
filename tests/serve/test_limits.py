"""Each limit of docs/limits.md on an agent with capped memory: it refuses clearly, and goes on serving."""

import asyncio
import contextlib
import resource
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import AsyncMock

import grpc
import psutil
import pytest
from aiohttp import web
from grpc_health.v1.health_pb2 import HealthCheckResponse

from collector.client import Client, ClientError, Selector, Unreachable
from collector.client import cgpulse_pb2 as pb
from collector.config import Address, Settings
from collector.serve.access import Guard
from collector.serve.connections import MAX_GRPC_CONNECTIONS, MAX_HTTP_CONNECTIONS, MAX_SCRAPES
from collector.serve.event_service import MAX_WATCHERS
from collector.serve.history_service import HistoryService
from collector.serve.http import HttpServer, listening
from collector.serve.rpc import MAX_CALLS, MAX_HEALTH_CALLS, MAX_LARGE_REQUESTS, RpcServer
from collector.serve.service import MAX_SUBSCRIBERS
from collector.serve.tls import load_tls
from tests.support.access import get, trusting
from tests.support.agent import eventually, run_agent, until
from tests.support.certificates import Authority
from tests.support.trees import Tree

MIB = 1 << 20
HEADROOM = 192 * MIB
TOKEN = "s3cret"
SCRAPE = f"GET /metrics HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {TOKEN}\r\n\r\n".encode()
NODE = Selector(kinds="node")
STATUS, CHECK, WATCH = "/cgpulse.v1.Collector/GetStatus", "/grpc.health.v1.Health/Check", "/grpc.health.v1.Health/Watch"


class Capped:
    """An agent with TLS and a token, as under the chart. Long names make its page outgrow the sockets' buffers."""

    def __init__(self, folder, stack, descriptors=4096):
        self.tree, self.authority = Tree.v2(folder), Authority("test")
        parent = "/".join(["x" * 250] * 12)
        for number in range(300):
            stat = "\n".join(f"{key} 1" for key in ("anon", "file", "file_mapped", "pgfault", "pgmajfault"))
            self.tree.add(f"/{parent}/{number}", memory=1, memory_stat=stat, memory_max="max", pids_current=1)
        certificate, key = self.authority.issue().save(folder / "tls")
        self.token_file = folder / "token"
        self.token_file.write_text(TOKEN)
        flags = [f"--tls-cert-file={certificate}", f"--tls-key-file={key}", f"--token-file={self.token_file}"]
        prefix = ["prlimit", f"--nofile={descriptors}"]
        self.agent = stack.enter_context(run_agent(*self.tree.arguments, *flags, prefix=prefix))
        self.tls, self.process = trusting(self.authority.certificate), psutil.Process(self.agent.process.pid)
        self.client = stack.enter_context(self.new_client())
        self.assert_serving()
        # From here, since the rings reserve far more addresses than they ever fill.
        self.process.rlimit(psutil.RLIMIT_DATA, (self.process.memory_info().data + HEADROOM,) * 2)

    def new_client(self):
        return Client(self.agent.grpc, token=TOKEN, ca=self.authority.certificate, timeout=60)

    def assert_serving(self):
        assert get(self.agent.http, "/healthz", tls=self.tls).status == 200
        assert "cgpulse_events_suppressed_total" in get(self.agent.http, "/metrics", TOKEN, self.tls).text
        assert self.client.status().cgroups > 300

    def open_to(self, address):
        port, sockets = Address.parse(address).port, self.process.net_connections("tcp")
        return sum(each.laddr.port == port and each.status != "LISTEN" for each in sockets)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with contextlib.ExitStack() as stack:
        yield Capped(tmp_path_factory.mktemp("host"), stack)


@pytest.fixture
def capped(shared):
    logged = len(shared.agent.log)
    yield shared
    shared.assert_serving()
    assert "Traceback" not in shared.agent.log[logged:]  # Or only the agent's exit shows it, and blames the last test.


@pytest.fixture
def held():
    with contextlib.ExitStack() as stack:
        yield stack


def dial(address, held, source="127.0.0.1"):
    parsed = Address.parse(address)
    return held.enter_context(socket.create_connection((parsed.host, parsed.port), 60, (source, 0)))


def dial_tls(capped, held, **options):
    plain = dial(capped.agent.http, held, **options)
    return held.enter_context(capped.tls.wrap_socket(plain, server_hostname="localhost"))


def test_leaked_connections_make_way_for_probes_and_cost_no_other_host_its_own(capped, held):
    prometheus = dial_tls(capped, held, source="127.0.0.2")
    for _ in range(1000):
        dial(capped.agent.http, held)
    capped.assert_serving()
    eventually(lambda: capped.open_to(capped.agent.http) <= MAX_HTTP_CONNECTIONS)
    prometheus.sendall(b"GET /healthz HTTP/1.1\r\nHost: a\r\n\r\n")
    assert prometheus.recv(100).startswith(b"HTTP/1.1 200")
    assert capped.agent.log.count("127.0.0.1 holds") == 1


def test_scrapers_that_stop_reading_make_way_for_one_that_reads(capped, held):
    stalled = [dial_tls(capped, held) for _ in range(2 * MAX_SCRAPES)]
    for each in stalled:
        each.sendall(SCRAPE)
        assert each.recv(12) == b"HTTP/1.1 200"
    capped.assert_serving()
    eventually(lambda: capped.open_to(capped.agent.http) <= MAX_SCRAPES)


async def test_a_connection_that_is_idle_or_takes_no_data_is_closed_in_time(monkeypatch, held):
    monkeypatch.setattr("collector.serve.http.HTTP_IDLE_SECONDS", 0.2)
    monkeypatch.setattr("collector.serve.connections.STALLED_SECONDS", 1)
    given_up = asyncio.Event()

    async def endless(request):
        response = web.StreamResponse()
        with contextlib.suppress(ConnectionError):
            await response.prepare(request)
            while True:
                await response.write(bytes(MIB))
        given_up.set()
        return response

    app = web.Application()
    app.router.add_get("/metrics", endless)
    async with listening(app, Address("127.0.0.1", 0), None, "--http", 8) as address, asyncio.timeout(60):
        silent, hesitant, stalled = (dial(str(address), held) for _ in range(3))
        hesitant.sendall(SCRAPE[:30])
        stalled.sendall(SCRAPE)
        assert [await asyncio.to_thread(each.recv, 1) for each in (silent, hesitant)] == [b"", b""]
        await given_up.wait()


@pytest.mark.parametrize("is_encrypted", [False, True])
async def test_a_page_ends_quietly_at_the_first_write_after_its_scraper_has_gone(tmp_path, held, caplog, is_encrypted):
    authority, written, ended = Authority("test"), [], asyncio.Event()
    certificate, key = authority.issue().save(tmp_path)
    settings = Settings(tls_cert_file=certificate, tls_key_file=key) if is_encrypted else Settings()

    def page(request, scope):
        try:
            scraper.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            scraper.close()
            for number in range(20):
                written.append(number)
                yield bytes(MIB)
        finally:
            ended.set()

    server = HttpServer(
        SimpleNamespace(namespaces=list), SimpleNamespace(is_ready=True), Guard(settings, settings.http)
    )
    server.add_page("/metrics", page)
    async with server.listen(Address("127.0.0.1", 0), load_tls(settings)) as address, asyncio.timeout(60):
        scraper = dial(str(address), held)
        if is_encrypted:
            tls = trusting(authority.certificate)
            scraper = await asyncio.to_thread(tls.wrap_socket, scraper, server_hostname="localhost")
        scraper.sendall(SCRAPE)
        await ended.wait()
    assert len(written) <= 3
    assert not caplog.messages


@pytest.mark.parametrize("headers", [b"A: " + b"a" * 9000 + b"\r\n", b"A: a\r\n" * 200], ids=["long", "many"])
def test_oversized_headers_are_refused(capped, held, headers):
    connection = dial_tls(capped, held)
    connection.sendall(b"GET /metrics HTTP/1.1\r\nHost: a\r\n" + headers + b"\r\n")
    assert b" 400 " in connection.recv(20)


def test_grpc_connections_past_the_limit_are_closed_and_their_places_come_back(capped):
    with contextlib.ExitStack() as held:
        for _ in range(MAX_GRPC_CONNECTIONS + 50):
            dial(capped.agent.grpc, held)
        with capped.new_client() as client, pytest.raises(Unreachable, match="too many connections"):
            client.status()
        assert capped.open_to(capped.agent.grpc) <= MAX_GRPC_CONNECTIONS
        capped.assert_serving()

    def is_let_in():
        with capped.new_client() as client, contextlib.suppress(Unreachable):
            return client.status()

    eventually(is_let_in)


def test_under_a_low_limit_on_open_files_connections_leave_the_sampler_its_share(tmp_path, held):
    capped = Capped(tmp_path, held, descriptors=256)
    for _ in range(300):
        dial(capped.agent.http, held)
        dial(capped.agent.grpc, held)
    capped.tree.add("/new", memory=7)
    eventually(
        lambda: (
            'container_memory_usage_bytes{id="/new"} 7' in get(capped.agent.http, "/metrics", TOKEN, capped.tls).text
        )
    )
    capped.assert_serving()
    assert "Too many open files" not in capped.agent.log


MANY_PODS = Selector(pods=[f"{number:040}" for number in range(10_000)])


@pytest.mark.parametrize(
    ("start", "most", "refusal"),
    [
        (lambda client: client.subscribe(NODE, "cpu_usage_seconds"), MAX_SUBSCRIBERS, "256 subscribers"),
        (lambda client: client.watch_events(), MAX_WATCHERS, "256 event streams"),
        (lambda client: client.watch_events(MANY_PODS), MAX_LARGE_REQUESTS, "16 requests of over 16 KiB"),
    ],
    ids=["subscribers", "watchers", "large"],
)
def test_one_stream_too_many_is_refused_until_another_ends(capped, start, most, refusal):
    with capped.new_client() as client:
        streams = [start(client) for _ in range(most)]
        with ThreadPoolExecutor(64) as pool:
            list(pool.map(next, streams))
        with pytest.raises(ClientError, match=refusal) as raised:
            next(start(client))
        assert raised.value.code is grpc.StatusCode.RESOURCE_EXHAUSTED
        streams.pop().close()

        def is_served():
            with contextlib.suppress(ClientError):
                return next(start(client)) is not None

        eventually(is_served)


@contextlib.asynccontextmanager
async def open_calls(capped, method, count, metadata=()):
    """Calls that have yet to send their request."""
    credentials = grpc.ssl_channel_credentials(capped.authority.certificate)
    async with grpc.aio.secure_channel(capped.agent.grpc, credentials, [("grpc.enable_http_proxy", 0)]) as channel:
        yield [channel.stream_stream(method)(metadata=metadata) for _ in range(count)]


async def refusals(calls, count):
    await until(lambda: sum(call.done() for call in calls) >= count)
    return {await call.code() for call in calls if call.done()}


async def test_one_call_too_many_is_refused(capped):
    async with open_calls(capped, STATUS, MAX_CALLS + 1, [("authorization", f"Bearer {TOKEN}")]) as calls:
        assert await refusals(calls, 1) == {grpc.StatusCode.RESOURCE_EXHAUSTED}

    def is_served():
        with contextlib.suppress(ClientError):
            return capped.client.status()

    eventually(is_served)


@pytest.mark.parametrize(
    ("method", "kept"),
    [(WATCH, MAX_HEALTH_CALLS), (CHECK, MAX_HEALTH_CALLS), (STATUS, 0), ("/cgpulse.v1.Collector/Subscribe", 0)],
)
async def test_calls_without_a_credential_leave_room_for_those_with_one(capped, method, kept):
    async with open_calls(capped, method, MAX_CALLS) as calls:
        codes = await refusals(calls, MAX_CALLS - kept)
        assert codes <= {grpc.StatusCode.RESOURCE_EXHAUSTED, grpc.StatusCode.UNAUTHENTICATED}
        capped.assert_serving()


async def test_a_call_that_holds_its_request_back_does_not_outlast_its_token(tmp_path, monkeypatch):
    def namespaces():
        checks.append(True)
        return []

    checks, settings = [], Settings(token_file=tmp_path / "token")
    settings.token_file.write_text(TOKEN)
    monkeypatch.setattr("collector.serve.rpc._READMIT_INTERVAL", 0)
    service = SimpleNamespace(GetStatus=AsyncMock(return_value=b""))
    server = RpcServer([service], SimpleNamespace(namespaces=namespaces), Guard(settings, settings.grpc))
    async with (
        server.listen(Address("127.0.0.1", 0), None) as address,
        grpc.aio.insecure_channel(str(address), [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        await server.set_ready(True)
        call = channel.stream_stream(STATUS)(metadata=[("authorization", f"Bearer {TOKEN}")], timeout=60)
        await until(lambda: checks)
        settings.token_file.write_text("another")
        await call.write(b"")
        with contextlib.suppress(grpc.RpcError):
            await call.read()
        assert await call.code() == grpc.StatusCode.UNAUTHENTICATED


async def test_health_is_told_without_a_credential_and_a_check_gets_past_any_number_of_watches(capped):
    async def status(call):
        await call.write(b"")
        return HealthCheckResponse.FromString(await call.read()).status

    async with open_calls(capped, WATCH, MAX_HEALTH_CALLS + 1) as watches:
        assert await refusals(watches, 1) == {grpc.StatusCode.RESOURCE_EXHAUSTED}
        async with open_calls(capped, CHECK, 1) as (check,):
            watch = next(each for each in watches if not each.done())
            assert await status(check) == await status(watch) == HealthCheckResponse.SERVING


@pytest.mark.parametrize(("scope", "most"), [(None, 8), (frozenset(["shop"]), 4)])
async def test_one_reader_of_the_history_too_many_is_refused(scope, most):
    async def read(*_):
        yield await asyncio.Event().wait()  # As from a disk that hangs.

    async def refuse(code, message):
        raise ClientError(message, code)

    service, caller = HistoryService(SimpleNamespace(read=read), "node"), SimpleNamespace(scope=scope, refuse=refuse)
    readers = [
        asyncio.ensure_future(anext(service.QueryHistory(pb.QueryHistoryRequest(), caller))) for _ in range(most + 1)
    ]
    with pytest.raises(ClientError, match="Too many are reading"):
        await asyncio.wait_for(readers.pop(), 30)
    assert all(reader.cancel() for reader in readers)


REFUSED = {
    "larger than max": lambda client: client.targets(Selector(pods="x" * 32 * MIB)),
    "10000 entries": lambda client: client.targets(Selector(ids=range(1, 10_002))),
    "100 subtrees": lambda client: client.targets(Selector(subtrees=[f"/{number}" for number in range(101)])),
    "longer than 4096 characters": lambda client: client.targets(Selector(label_selector="a," * 400_000 + "a")),
    "up to 32 quantiles": lambda client: client.summarize(NODE, quantiles=[0.5] * 33),
    "from 100ms to 1h": lambda client: list(client.query(NODE, step=1e-6)),
    "ends before it starts": lambda client: list(client.query(NODE, start=2e9, end=1e9)),
    "over 1000 workloads": lambda client: list(client.history(workloads=map(str, range(1001)))),
    "no metric": lambda client: list(client.query(NODE, "x" * 500_000)),
    "no column": lambda client: list(client.history(columns="x" * 500_000)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_request_past_a_limit_is_refused_with_that_limit(capped, message):
    with pytest.raises(ClientError, match=message):
        REFUSED[message](capped.client)


def test_a_range_of_decades_gives_what_is_kept(capped):
    [samples] = capped.client.query(NODE, "cpu_usage_seconds", start=1, end=4e9)
    assert 0 < len(samples.series["cpu_usage_seconds"].values) <= 901
    assert all(len(each.times) <= 15 * 1440 for each in capped.client.history(start=1, end=4e9))


def test_cgroups_nested_past_the_limit_are_left_to_their_parents_and_named_in_the_status(capped):
    path = "/".join(["d" * 34] * 105)
    (capped.tree.cgroups / path).mkdir(parents=True)
    eventually(lambda: "Nest them less deeply" in "".join(capped.client.status().problems))
    assert len(capped.client.targets(Selector(subtrees="/" + "d" * 34))) == 100


def test_a_caller_that_cannot_be_checked_is_told_so_and_not_to_check_its_address(capped):
    capped.token_file.write_text("")
    try:
        with pytest.raises(ClientError, match=r"just now: The \w+ cannot read its token file. Its log says why.$"):
            capped.client.status()
    finally:
        capped.token_file.write_text(TOKEN)
