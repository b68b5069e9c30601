"""cAdvisor as the source of samples, for hosts where the agent cannot read cgroupfs."""

import asyncio
import contextlib
import logging
import ssl
import time
from urllib.parse import urlsplit

import aiohttp

from collector.config import Settings
from collector.config.agent import SERVICE_ACCOUNT
from collector.errors import UserError
from collector.runtime.cadvisor_page import Cgroup, Page, read_page
from collector.runtime.feed import Feed
from collector.runtime.prometheus_text import Sample
from collector.sampling.metrics import Table
from collector.sampling.native import SamplerFull
from collector.sampling.session import Session
from collector.sampling.targets import Target

log = logging.getLogger(__name__)

FASTEST_SECONDS, SLOWEST_SECONDS = 1.0, 10.0
STALE_SECONDS = 60.0
TIMEOUT_SECONDS = 20.0
MAX_PAGE_BYTES = 128 << 20


class _FetchError(Exception):
    """The message names the cause and the cure."""


class CadvisorSource:
    def __init__(self, settings: Settings, session: Session) -> None:
        assert settings.cadvisor_url
        self._url = settings.cadvisor_url
        url = urlsplit(self._url)
        self._token_file, ca_file = settings.cadvisor_token_file, settings.cadvisor_ca_file
        if self._token_file and (url.scheme != "https" or url.username):
            raise UserError("A token is sent only over TLS. Give an https --cadvisor-url with no user name in it.")
        # The pod's own credentials go only to what looks like a kubelet, and has a certificate of the cluster's.
        is_kubelet = url.scheme == "https" and url.path.endswith("/metrics/cadvisor") and not url.username
        if is_kubelet and (SERVICE_ACCOUNT / "token").exists():
            self._token_file, ca_file = (
                self._token_file or SERVICE_ACCOUNT / "token",
                ca_file or SERVICE_ACCOUNT / "ca.crt",
            )
        try:
            self._tls = ssl.create_default_context(cafile=ca_file)
        except OSError as error:
            raise UserError(
                f"Cannot use {ca_file}: {error.strerror}. Give --cadvisor-ca-file a PEM certificate."
            ) from None
        self._session = session
        self._targets = session.targets
        self._problems = session.problems
        self._feed = Feed(session.targets)
        self._page = Page({}, [])
        self._first_attempt_over = asyncio.Event()
        self._targets.add_pushed("/", time.time())

    def machine(self) -> list[Sample]:
        return self._page.machine

    async def wait_until_complete(self) -> None:
        await self._first_attempt_over.wait()

    async def run(self) -> None:
        log.info("Samples come at cAdvisor's pace, seconds apart. Bursts and anything else shorter will not show.")
        pause, answered_at = FASTEST_SECONDS, time.monotonic()
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(TIMEOUT_SECONDS)) as client:
            while True:
                try:
                    page = await asyncio.to_thread(read_page, await self._fetch(client))
                    if not page.cgroups:
                        raise _FetchError(
                            "The page has no container metrics. On a kubelet they are at /metrics/cadvisor."
                        )
                except _FetchError as error:
                    self._problems.report("cAdvisor", f"Cannot read --cadvisor-url. {error}")
                    page = self._page if time.monotonic() - answered_at < STALE_SECONDS else Page({}, [])
                else:
                    self._problems.clear("cAdvisor")
                    answered_at = time.monotonic()
                pause = _next_pause(pause, self._page, page)
                self._session.source_interval_ns = round(pause * 1e9)
                if page is not self._page:
                    with contextlib.suppress(SamplerFull):
                        self._take(page)
                self._first_attempt_over.set()
                await asyncio.sleep(pause)

    async def _fetch(self, client: aiohttp.ClientSession) -> str:
        headers = {"Accept": "text/plain;version=0.0.4"}
        try:
            if self._token_file:  # Read each time, since Kubernetes rotates it.
                headers["Authorization"] = f"Bearer {self._token_file.read_text('utf-8-sig').strip()}"
            async with client.get(self._url, headers=headers, ssl=self._tls, allow_redirects=False) as response:
                if response.status in (401, 403):
                    raise _FetchError(
                        f"HTTP {response.status}: give --cadvisor-token-file a token that may get nodes/metrics."
                    )
                if response.status != 200:
                    raise _FetchError(f"HTTP {response.status}: check the URL's path.")
                body = bytearray()
                async for chunk in response.content.iter_any():
                    body += chunk
                    if len(body) > MAX_PAGE_BYTES:
                        raise _FetchError(f"The page is over {MAX_PAGE_BYTES >> 20} MiB. Have cAdvisor export less.")
                return body.decode(errors="replace")
        except aiohttp.ClientConnectorCertificateError as error:
            cure = "Give --cadvisor-ca-file the authority that signed it, and use a name that it lists."
            raise _FetchError(f"Its certificate is not trusted: {error.certificate_error}. {cure}") from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            # Their own messages may repeat the URL or a header, and so a secret.
            cause = getattr(error, "strerror", None) or type(error).__name__
            raise _FetchError(
                f"{cause}. Check that cAdvisor listens there, and that any token file is readable."
            ) from None

    def _take(self, page: Page) -> None:
        before, self._page = self._page, page
        for path, target in list(self._targets.cgroups.items()):
            now = page.cgroups.get(path)
            if path != "/" and (now is None or now.start_time != before.cgroups[path].start_time):
                self._targets.remove(target)
        for path, cgroup in sorted(page.cgroups.items()):  # Parents first.
            target = self._targets.cgroups.get(path) or self._targets.add_pushed(path, cgroup.start_time or time.time())
            self._record(target, cgroup)
        if "/" in page.cgroups:
            self._targets.node.start_time = page.cgroups["/"].start_time or self._targets.node.start_time
        else:
            self._record(self._targets.node, Cgroup(tables={table: {} for table in self._targets.node.tables}))

    def _record(self, target: Target, cgroup: Cgroup) -> None:
        if target.path != "/":
            self._targets.identify(target, cgroup.kind, cgroup.identity)
        for table, values in cgroup.tables.items():
            self._feed.push(target, table, cgroup.unix_ns, values)
        present: set[tuple[Table, str]] = set()
        for (table, name), values in cgroup.devices.items():
            key = cgroup.disk_numbers.get(name, name) if table is Table.DISK else name
            present.add((table, key))
            self._feed.push(self._targets.add_pushed_device(target, table, name, key), table, cgroup.unix_ns, values)
        for gone in target.devices.keys() - present:
            self._targets.remove(target.devices[gone])


def _next_pause(pause: float, before: Page, now: Page) -> float:
    """Follows cAdvisor's pace: a page costs a kubelet 200 ms, so it should bring news for about half the cgroups."""
    known = now.cgroups.keys() & before.cgroups.keys()
    if not known:
        return pause
    # A page without timestamps is always news.
    renewed = sum(now.cgroups[path].unix_ns != (before.cgroups[path].unix_ns or -1) for path in known) / len(known)
    factor = 0.5 if renewed > 0.9 else 1.5 if renewed < 0.5 else 1
    return min(max(pause * factor, FASTEST_SECONDS), SLOWEST_SECONDS)
