"""Keeps the node's processor described on its Node, from which the controller takes the normalization ratio."""

import asyncio
import functools

from collector.actuator.actuator import Actuator, Decision, Outcome, WriteFailed
from collector.actuator.api import ApiWriter, refusal
from collector.config import Settings
from collector.loops.pacing import wait_for_event
from collector.managers.view import View
from collector.policy.normalization import CPU_INFO_ANNOTATION, CpuInfo
from collector.runtime.processor import read_processor

LOOK_SECONDS = 300.0  # Hyper-threading and turbo can be switched while the node runs.
FIRST_PAUSE_SECONDS = 1.0
_TOPIC = "CPU information"


class CpuPublisher:
    def __init__(self, settings: Settings, view: View, actuator: Actuator, api: ApiWriter) -> None:
        self._settings = settings
        self._view = view
        self._actuator = actuator
        self._api = api
        self._pretended: CpuInfo | None = None
        self._has_news = asyncio.Event()
        view.cluster.nodes.on_changed.append(lambda old, new: self._has_news.set())
        view.cluster.nodes.on_sync_changed.append(self._has_news.set)

    async def run(self) -> None:
        pause = FIRST_PAUSE_SECONDS
        while True:
            self._has_news.clear()
            if await self._publish():
                # Growing whether the write fails or something keeps undoing it.
                await asyncio.sleep(pause)
                pause = min(2 * pause, LOOK_SECONDS)
            elif not await wait_for_event(self._has_news, LOOK_SECONDS):
                pause = FIRST_PAUSE_SECONDS

    async def _publish(self) -> bool:
        """Whether it tried to write."""
        view, problems = self._view, self._view.session.problems
        if not (node := view.node) or not view.cluster.nodes.is_synced:
            return False
        try:
            cpu = await asyncio.to_thread(read_processor, self._settings.proc_root, self._settings.sys_root)
        except OSError as error:
            problems.report(_TOPIC, f"Cannot read {error.filename}: {error.strerror}. Check --proc-root.")
            return False
        if cpu in (CpuInfo.of(node), self._pretended):
            problems.clear(_TOPIC)
            return False
        decision = Decision("cpu_info", view.root, f"Publishing {cpu.annotation} as {CPU_INFO_ANNOTATION}")
        if await self._actuator.carry_out(decision, functools.partial(self._send, cpu)) is Outcome.DRY_RUN:
            self._pretended = cpu
        return True

    async def _send(self, cpu: CpuInfo) -> None:
        # Not through the status, so that this right and the right to lend can each be taken away alone.
        reply = await self._api.annotate_node(CPU_INFO_ANNOTATION, cpu.annotation)
        if cause := refusal(reply, "patch nodes"):
            self._view.session.problems.report(_TOPIC, f"Cannot publish {CPU_INFO_ANNOTATION} on the Node. {cause}")
            raise WriteFailed(cause)
