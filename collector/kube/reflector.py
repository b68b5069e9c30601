"""Lists a collection of the API and then watches it, through any outage.

lightkube's own watch will not do: it asks for no bookmarks, waits for ever on a dead connection, reconnects without a
pause, and cuts an event in two at a U+0085, which anyone can put in an annotation.
"""

import asyncio
import logging
import random
import time
from collections.abc import AsyncIterator, Callable
from typing import Any, Generic, TypeVar

import httpx2
import msgspec

from collector.kube.api import API_ERRORS
from collector.kube.mirror import Mirror
from collector.loops.breathing import breathe

log = logging.getLogger(__name__)

T = TypeVar("T")
Json = dict[str, Any]

PAGE_SIZE = 250
FIRST_PAUSE = 0.5
LONGEST_PAUSE = 30.0
LONGEST_PAUSE_WITHOUT_RIGHTS = 300.0
SILENCE_SECONDS = 90.0  # The API server sends a bookmark about once a minute.
WATCH_SECONDS = (300, 600)
STEADY_SECONDS = 10.0  # A watch that ends sooner does not reset the back-off.
LIST_SECONDS = 60.0

_ANY_VERSION, _NEWEST_VERSION = "0", ""
_VERSION_REFUSED = (410, 504)  # Too old, or newer than the server's, as after a restore of etcd.


class _Position(msgspec.Struct):
    version: str = msgspec.field(name="resourceVersion")
    next_page: str = msgspec.field(name="continue", default="")


class Page(msgspec.Struct):
    metadata: _Position
    items: list[msgspec.Raw] | None  # Decoded one at a time.


class _Event(msgspec.Struct):
    type: str
    object: Json


class _Refused(Exception):
    def __init__(self, code: int) -> None:
        super().__init__(f"HTTP {code} {httpx2.codes.get_reason_phrase(code)}".strip())
        self.code = code


class Reflector(Generic[T]):
    """Keeps a mirror up to date. Only what `view` makes of an object outlives its event."""

    def __init__(
        self,
        client: httpx2.AsyncClient,
        path: str,
        fields: str,
        view: Callable[[Json], T],
        mirror: Mirror[T],
        labels: str = "",
        *,
        is_large: bool = False,
    ) -> None:
        """The API server's cache may ignore a limit, so a large collection is always listed afresh, in pages."""
        self._is_large = is_large
        self._client = client
        self._path = path
        self._selectors = {key: text for key, text in (("fieldSelector", fields), ("labelSelector", labels)) if text}
        self._view = view
        self._mirror = mirror
        self._version = _ANY_VERSION
        self._must_list = True

    async def run(self) -> None:
        pause, was_outdated = FIRST_PAUSE, False
        while True:
            started, longest = time.monotonic(), LONGEST_PAUSE
            try:
                if self._must_list:
                    await self._list()
                await self._watch()
            except _Refused as refusal:
                if refusal.code == 410:  # Routine, and after an outage the sign that it is over.
                    self._mirror.lose_sync()
                    pause, was_outdated = pause if was_outdated else FIRST_PAUSE, True
                else:
                    self._mirror.lose_sync(str(refusal), is_forbidden=refusal.code == 403)
                if refusal.code == 403:
                    longest = LONGEST_PAUSE_WITHOUT_RIGHTS
            except Exception as error:  # Also a listener's, which must not end the sampling.
                if not isinstance(error, API_ERRORS) and not self._mirror.failure:
                    log.exception("Cannot follow %s. Please report it.", self._path)
                self._mirror.lose_sync(f"{type(error).__name__}: {error}".rstrip(": "))
            if self._mirror.heard_at is not None and self._mirror.heard_at - started >= STEADY_SECONDS:
                pause, was_outdated = FIRST_PAUSE, False
            # At random, so that a fleet does not return to a restarted API server all at once.
            await asyncio.sleep(pause * random.uniform(0.5, 1))
            pause = min(2 * pause, longest)

    async def _list(self) -> None:
        """From the API server's cache if it can be: etcd would have to read every pod of the cluster."""
        if self._is_large:
            self._version = _NEWEST_VERSION
        query: Json = {"resourceVersion": self._version}
        if self._version in (_ANY_VERSION, _NEWEST_VERSION):  # With any other, a limit would mean exactly that one.
            query["limit"] = PAGE_SIZE
        views: dict[str, T] = {}
        while True:
            response = await self._client.get(self._path, params=query | self._selectors, timeout=LIST_SECONDS)
            if response.status_code in _VERSION_REFUSED:
                self._version = _NEWEST_VERSION
            _check(response)
            page = msgspec.json.decode(response.content, type=Page)
            for item in map(msgspec.json.decode, page.items or ()):
                if (view := self._readable_view(item)) is not None:
                    uid = item["metadata"]["uid"]
                    known = self._mirror.items.get(uid)
                    views[uid] = known if known is not None and known == view else view  # Or memory would double.
                await breathe()
            if not page.metadata.next_page:
                break
            query = {"limit": PAGE_SIZE, "continue": page.metadata.next_page}
        self._mirror.replace(views)
        self._version, self._must_list = page.metadata.version, False

    async def _watch(self) -> None:
        query: Json = {
            "watch": "true",
            "allowWatchBookmarks": "true",
            "resourceVersion": self._version,
            "timeoutSeconds": random.randint(*WATCH_SECONDS),
            **self._selectors,
        }
        timeout = httpx2.Timeout(10, read=SILENCE_SECONDS)
        try:
            async with self._client.stream("GET", self._path, params=query, timeout=timeout) as response:
                _check(response)
                self._mirror.hear()
                try:
                    async for line in _lines(response):
                        self._apply(msgspec.json.decode(line, type=_Event))
                        await breathe()
                except httpx2.ReadTimeout:
                    return  # Bookmarks are not promised. The next connection tells whether the server is there.
                self._mirror.hear()
        except _Refused as refusal:
            self._must_list = refusal.code in _VERSION_REFUSED
            raise

    def _apply(self, event: _Event) -> None:
        if event.type == "ERROR":
            raise _Refused(event.object.get("code", 500))
        metadata = event.object["metadata"]
        if event.type == "DELETED":
            self._mirror.put(metadata["uid"], None)
        elif event.type != "BOOKMARK" and (view := self._readable_view(event.object)) is not None:
            self._mirror.put(metadata["uid"], view)
        self._version = metadata["resourceVersion"]
        self._mirror.hear()

    def _readable_view(self, item: Json) -> T | None:
        """One odd object must not hide the others. It keeps the view that it had."""
        try:
            return self._view(item)
        except Exception as error:
            log.warning("Cannot read %r of %s: %r. Please report it.", item["metadata"].get("name"), self._path, error)
            return self._mirror.items.get(item["metadata"]["uid"])


def _check(response: httpx2.Response) -> None:
    if not response.is_success:
        raise _Refused(response.status_code)


async def _lines(response: httpx2.Response) -> AsyncIterator[bytes]:
    rest = b""
    async for chunk in response.aiter_bytes():
        *lines, rest = (rest + chunk).split(b"\n")
        for line in filter(None, lines):
            yield line
