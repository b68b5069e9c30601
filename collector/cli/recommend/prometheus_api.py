"""Prometheus's HTTP API, patient with a busy server. No message holds a credential."""

import asyncio
import base64
import re
import ssl
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import httpx2
import msgspec
import numpy as np

from collector.cli.usage_csv import Array
from collector.errors import UserError

RETRY_SECONDS = (0.5, 1, 2, 4, 8)
PATIENCE_SECONDS = 150  # Past Prometheus's own two minutes, so that it is the one to say what took too long.

Labels = dict[str, str]
Data = TypeVar("Data")

_PASSING = (429, 500, 502, 503)
# As Prometheus, Thanos, Mimir and VictoriaMetrics word it.
_TOO_MUCH = re.compile(r"too many samples|exceed|limit|timed out|timeout|too (?:long|large|many points)", re.IGNORECASE)
_CREDENTIALS = "Give credentials with --prometheus-token-file or --prometheus-header."
_PATH = "Give the URL that comes before /api/v1/query, with any path prefix."
_CURES = {400: "Check --prometheus-selector.", 401: _CREDENTIALS, 403: _CREDENTIALS, 404: _PATH}


class TooMuch(UserError):
    """The server might answer for a shorter time."""


class Series(NamedTuple):
    labels: Labels
    times: Array
    values: Array


class _Reply(msgspec.Struct, Generic[Data]):
    data: Data
    warnings: list[str] | None = None


class _Row(msgspec.Struct):
    metric: Labels
    values: msgspec.Raw


class _Matrix(msgspec.Struct):
    result: list[_Row] | None


@dataclass(frozen=True, repr=False)
class Access:
    url: str
    token_file: str | None = None
    headers: Sequence[str] = ()
    ca_file: str | None = None


class PrometheusApi:
    def __init__(self, access: Access, notify: Callable[[str], None]) -> None:
        url, headers = _url(access.url), _headers(access)
        if url.userinfo:
            pair = f"{url.username}:{url.password}".encode()
            headers.setdefault("authorization", f"Basic {base64.b64encode(pair).decode()}")
        self.name = f"{url.scheme}://{url.netloc.decode()}"
        self._secrets = {url.password, *url.params.values(), *headers.values()}
        self._secrets |= {secret.rpartition(" ")[2] for secret in self._secrets}
        self._notify = notify
        self._has_answered = False
        self._parameters = dict(url.params)
        self.client = httpx2.AsyncClient(
            base_url=url.copy_with(userinfo=b"", query=None, fragment=None),
            headers=headers,
            verify=_trust(access.ca_file),
            timeout=httpx2.Timeout(PATIENCE_SECONDS, connect=10),
            trust_env=url.host not in ("localhost", "127.0.0.1", "::1"),  # No proxy leads to a port-forward.
        )

    async def query_range(self, query: str, start: int, end: int, step: int) -> list[Series]:
        """The query must give no NaN."""
        matrix: _Matrix = await self._get("query_range", _Matrix, query=query, start=start, end=end, step=step)
        try:
            return [Series(row.metric, *_points(row.values)) for row in matrix.result or ()]
        except ValueError:
            raise UserError(f"{self.name} sent a sample that is no finite number. Leave its series out.") from None

    async def series(self, selector: str, start: int, end: int) -> list[Labels]:
        """From the index alone, so it reads no samples."""
        return await self._get("series", list[Labels] | None, **{"match[]": selector}, start=start, end=end) or []

    async def _get(self, path: str, shape: Any, **parameters: str | int) -> Any:
        response = await self._send(f"api/v1/{path}", self._parameters | parameters)
        try:
            reply = msgspec.json.decode(response.content, type=_Reply[shape])
        except msgspec.DecodeError:
            raise UserError(f"{self.name} does not answer as Prometheus does. {_PATH} {_CREDENTIALS}") from None
        for warning in reply.warnings or ():
            self._notify(f"Prometheus warns: {self._quoted(warning)}.")
        return reply.data

    async def _send(self, path: str, parameters: dict[str, Any]) -> httpx2.Response:
        for pause in (*RETRY_SECONDS, None):
            try:
                response = await self.client.get(path, params=parameters)
            except httpx2.ReadTimeout:
                raise TooMuch(f"{self.name} gave no answer in {PATIENCE_SECONDS} s.") from None
            except httpx2.HTTPError as error:
                cause = self._quoted(str(error) or type(error).__name__)
                is_untrusted = "CERTIFICATE_VERIFY_FAILED" in cause
                cure = "Give its authority with --prometheus-ca-file." if is_untrusted else "Check the URL."
                failure = UserError(f"Cannot reach Prometheus at {self.name}: {cause}. {cure}")
                if isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout) and not self._has_answered:
                    break
            else:
                self._has_answered = True
                if response.is_success:
                    return response
                failure = self._refusal(response)
                if isinstance(failure, TooMuch) or response.status_code not in _PASSING:
                    break
                if pause and (asked := response.headers.get("Retry-After", "")).isdecimal():
                    pause = max(pause, min(int(asked), 60))
            if pause is not None:
                await asyncio.sleep(pause)
        raise failure

    def _refusal(self, response: httpx2.Response) -> UserError:
        status = response.status_code
        try:
            said = str(msgspec.json.decode(response.content, type=dict)["error"])
        except (msgspec.DecodeError, KeyError):
            is_text = response.headers.get("Content-Type", "").startswith("text/plain")
            said = response.text if is_text else response.reason_phrase
        problem = f"Prometheus at {self.name} answered HTTP {status}: {self._quoted(said)}."
        if status in (413, 504) or (status in (400, 422, 500, 503) and _TOO_MUCH.search(said)):
            return TooMuch(problem)
        if response.is_redirect:  # Following it could hand the headers to another host.
            return UserError(f"{problem} Give the URL that it redirects to, or credentials if that is a login page.")
        return UserError(f"{problem} {_CURES.get(status, 'Check its log, and run this again.')}")

    def _quoted(self, text: str) -> str:
        """A server or a proxy may repeat what it was sent."""
        for secret in sorted(self._secrets, key=len, reverse=True):
            if len(secret) > 3:
                text = text.replace(secret, "***")
        return " ".join(text[:300].split()).rstrip(".")


def _points(pairs: msgspec.Raw) -> Array:
    """Times and values from [[1,"2"],...]. As one flat list it decodes several times faster."""
    numbers = msgspec.json.decode(b"[%b]" % bytes(pairs).translate(None, b'[]"'), type=list[float])
    return np.fromiter(numbers, np.float64, len(numbers)).reshape(-1, 2).T


def _url(text: str) -> httpx2.URL:
    try:
        url = httpx2.URL(text.strip())
        # An unescaped mark in a password would make part of it the host or the path.
        if (
            url.scheme in ("http", "https")
            and url.host
            and (url.port or 0) < 2**16
            and ("@" in text) <= bool(url.userinfo)
        ):
            return url
    except (httpx2.InvalidURL, ValueError):
        pass
    raise UserError("--from-prometheus takes a URL like http://localhost:9090. Percent-encode any password in it.")


def _headers(access: Access) -> dict[str, str]:
    lines = [line for given in access.headers for line in (_lines(given[1:]) if given[:1] == "@" else [given])]
    headers = {}
    for line in lines:
        if not (match := re.fullmatch(r"([A-Za-z0-9_.-]+): *([!-~][ -~]*)", line.strip())):
            raise UserError("Write each --prometheus-header as 'Name: value' in ASCII, or as @FILE with one a line.")
        headers[match[1].lower()] = match[2]
    if access.token_file is not None:
        token = "\n".join(_lines(access.token_file)).strip()
        if not re.fullmatch(r"[!-~]+", token):
            raise UserError("The file given with --prometheus-token-file must hold the token alone, in ASCII.")
        headers["authorization"] = f"Bearer {token}"
    return headers


def _lines(path: str) -> list[str]:
    try:
        return list(filter(str.strip, Path(path).read_text("utf-8-sig", "replace").splitlines()))
    except OSError as error:  # The name is left out, since it may be the token itself, given by mistake.
        raise UserError(
            f"Cannot read the file of the token or the headers: {error.strerror}. Check its path."
        ) from None


def _trust(ca_file: str | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise UserError(f"Cannot use {ca_file} as an authority: {error.strerror}. Give a PEM certificate.") from None
