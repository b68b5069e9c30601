"""What a proxy in front of Prometheus does: it asks for credentials, fails for a while and repeats what it is sent."""

import contextlib

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from collector.cli.recommend import prometheus_api
from collector.cli.recommend.prometheus_api import Access, PrometheusApi, TooMuch
from collector.cli.recommend.promql import parse_matchers
from collector.errors import UserError

SECRET = "s3cr3t-value"
ANSWER = {"data": {"result": [{"metric": {"pod": "web"}, "values": [[60, "0.5"], [120, "1e+21"]]}]}}


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    monkeypatch.setattr(prometheus_api, "RETRY_SECONDS", (0, 0, 0))


async def ask(*replies, url="http://{}", notices=None, **access):
    """The answer or the error, and the requests that the server had."""
    requests, replies = [], iter(replies)

    async def handle(request):
        requests.append(request)
        if (reply := next(replies)) is None:
            request.transport.close()
        return web.Response() if reply is None else reply

    async with RawTestServer(handle) as server:
        api = PrometheusApi(Access(url.format(f"127.0.0.1:{server.port}"), **access), (notices or []).append)
        async with contextlib.aclosing(api.client):
            try:
                return await api.query_range("up", 60, 120, 60), requests
            except UserError as error:
                return error, requests


async def test_passing_failures_are_retried_with_the_token_the_headers_and_the_prefix(tmp_path):
    (tmp_path / "token").write_text(f"\ufeff{SECRET}\r\n")
    (tmp_path / "headers").write_text("X-Key: a b\n\n")
    replies = web.Response(status=503), None, web.Response(status=429), web.json_response(ANSWER)
    headers = ["X-Scope-OrgID: team", f"@{tmp_path}/headers"]
    (series,), requests = await ask(
        *replies, url="http://{}/a/b/?dedup=true", token_file=tmp_path / "token", headers=headers
    )
    assert (series.labels, series.times.tolist(), series.values.tolist()) == ({"pod": "web"}, [60, 120], [0.5, 1e21])
    assert (len(requests), requests[-1].path, requests[-1].query["dedup"]) == (4, "/a/b/api/v1/query_range", "true")
    sent = [requests[-1].headers[name] for name in ("Authorization", "X-Scope-OrgID", "X-Key")]
    assert sent == [f"Bearer {SECRET}", "team", "a b"]


async def test_a_lasting_failure_ends_the_retries():
    error, requests = await ask(*(web.Response(status=502) for _ in range(9)))
    assert ("HTTP 502" in str(error), len(requests)) == (True, 4)


@pytest.mark.parametrize(
    ("status", "said"), [(504, "Gateway Timeout"), (503, "query timed out in expression evaluation")]
)
async def test_a_timeout_asks_for_a_smaller_piece_and_not_for_the_same_again(status, said):
    error, requests = await ask(web.json_response({"error": said}, status=status))
    assert (type(error), len(requests)) == (TooMuch, 1)


@pytest.mark.parametrize(
    "access",
    [
        {"url": f"http://me:{SECRET}@{{}}"},
        {"url": f"http://{{}}?key={SECRET}"},
        {"headers": [f"Authorization: Key {SECRET}"]},
    ],
)
async def test_a_secret_that_the_server_repeats_is_not_shown(access):
    error, _ = await ask(web.Response(status=401, text=f"bad key {SECRET}"), **access)
    assert "HTTP 401: bad key ***. Give credentials" in str(error)
    assert SECRET not in str(error)


@pytest.mark.parametrize(
    "access",
    [
        Access(f"ftp://me:{SECRET}@localhost"),
        Access(f"http://me:{SECRET}/x@localhost"),
        Access("http://localhost:1234/rest-of-s3cr3t-value@localhost"),
        Access("http://localhost", headers=[f"Bearer {SECRET}"]),
        Access("http://localhost", headers=[f"Key: {SECRET}\nOther: 1"]),
        Access("http://localhost", token_file=SECRET),
    ],
)
def test_a_secret_that_is_given_wrongly_is_refused_and_not_shown(access):
    with pytest.raises(UserError) as refusal:
        PrometheusApi(access, print)
    assert SECRET not in str(refusal.value)


async def test_a_login_page_or_a_redirect_is_not_taken_for_an_answer():
    error, _ = await ask(web.Response(text="<html>Log in</html>", content_type="text/html"))
    assert "does not answer as Prometheus does" in str(error)
    error, requests = await ask(web.Response(status=302, headers={"Location": "/login"}))
    assert ("Give the URL that it redirects to" in str(error), len(requests)) == (True, 1)


async def test_a_warning_of_a_partial_answer_is_passed_on():
    notices = ["first"]
    await ask(web.json_response(ANSWER | {"warnings": ["store b is down"]}), notices=notices)
    assert notices == ["first", "Prometheus warns: store b is down."]


def test_a_selector_is_matchers_and_nothing_else():
    assert parse_matchers("""{a=b, c!~'x,y', d="q\\"}"}""") == ['a="b"', "c!~'x,y'", 'd="q\\"}"']
    for text in ("", "prod", 'a="b"} or up{c="d"', 'a="b'):
        with pytest.raises(UserError, match="takes label matchers"):
            parse_matchers(text)
