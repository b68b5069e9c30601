"""What the Node says that it lends, and changing that."""

import contextlib
import math
import time
from dataclasses import replace

from collector.actuator.actuator import Actuator, Decision, Outcome, WriteFailed
from collector.actuator.api import ApiWriter, refusal
from collector.actuator.markers import Marker
from collector.kube.cluster import Cluster
from collector.policy.nodes import Node
from collector.policy.pods import Json
from collector.policy.resources import PROFILES, UNSTATED

SILENT_SECONDS = 100.0  # A sound watch is heard from at least every 90 s.
CATCH_UP_SECONDS = 1.0  # A watch that has just opened is yet to deliver what it missed.
FIRST_RETRY_SECONDS = 1.0
LONGEST_RETRY_SECONDS = 60.0


class Advertisement:
    def __init__(self, cluster: Cluster, actuator: Actuator, api: ApiWriter, marker: Marker) -> None:
        self.failure = ""  # Of the last write.
        self.profile = PROFILES[marker.profile]
        self._cluster = cluster
        self._actuator = actuator
        self._api = api
        self._marker = marker
        self._written: tuple[Node | None, Node] | None = None  # What the watch showed then, and what the write made.
        self._sent = UNSTATED
        self._pretended: dict[str, str] = {}
        self._retry_at = -math.inf
        self._retry_seconds = FIRST_RETRY_SECONDS
        self._caught_up_at = -math.inf
        for mirror in (cluster.pods, cluster.nodes):
            mirror.on_sync_changed.append(self._note_sync)

    @property
    def is_watched(self) -> bool:
        """Whether the ledger is current. If not, any figure could be under what is placed, so none is written."""
        heard_at, now = self._cluster.heard_at or -math.inf, time.monotonic()
        return self._cluster.is_synced and self._caught_up_at <= now < heard_at + SILENT_SECONDS

    @property
    def node(self) -> Node | None:
        """With our last write, which the watch may not have shown yet, and which a dry run only pretends."""
        node = self._cluster.node
        if node and self._actuator.is_dry_run:
            lent = self.profile.read(self._pretended)
            return replace(node, lent_capacity=lent, lent_allocatable=lent)
        return self._written[1] if self._written and self._written[0] is node else node

    @property
    def is_empty(self) -> bool:
        node = self.node
        return node is not None and node.lent_capacity == node.lent_allocatable == UNSTATED

    def is_echo(self, old: Node | None, new: Node | None) -> bool:
        """Whether the watch shows nothing new but the figures that were sent last. It may be quicker than the reply."""
        if (
            not (old and new)
            or replace(new, lent_capacity=old.lent_capacity, lent_allocatable=old.lent_allocatable) != old
        ):
            return False
        return new.lent_capacity == new.lent_allocatable == self._sent.otherwise(old.lent_capacity)

    async def write(self, patch: Json, decision: Decision) -> bool:
        """Whether it is done. After a failure it does nothing for a growing while."""
        if time.monotonic() < self._retry_at:
            return False
        if await self._actuator.carry_out(decision, lambda: self._send(patch)) is Outcome.FAILED:
            self._retry_at = time.monotonic() + self._retry_seconds
            self._retry_seconds = min(2 * self._retry_seconds, LONGEST_RETRY_SECONDS)
            return False
        self.failure, self._retry_seconds = "", FIRST_RETRY_SECONDS
        self._pretended |= patch["status"]["capacity"]
        return True

    def settle(self) -> None:
        """There is nothing to write: the Node is as it should be."""
        self.failure = ""
        if self._actuator.is_dry_run:
            return
        if self.is_empty:
            self._marker.clear()
        else:
            with contextlib.suppress(WriteFailed):  # The next write will say so.
                self._marker.set()

    def _note_sync(self) -> None:
        self._caught_up_at = time.monotonic() + CATCH_UP_SECONDS
        self._written = None  # A new list shows no change if our write was undone meanwhile.
        self._retry_at, self._retry_seconds = -math.inf, FIRST_RETRY_SECONDS  # The outage may be over.

    async def _send(self, patch: Json) -> None:
        try:
            if any(value not in (None, "0") for value in patch["status"]["capacity"].values()):
                self._marker.set()
            self._sent = self.profile.read(patch["status"]["capacity"])
            before, reply = self._cluster.node, await self._api.patch_node_status(patch)
            if cause := refusal(reply, "patch nodes/status"):
                raise WriteFailed(cause)
        except WriteFailed as error:
            self.failure = str(error)
            raise
        if reply.body:
            self._written = before, Node.from_api(reply.body, self.profile)
