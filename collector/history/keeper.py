"""The loop that keeps the history. It wakes once a minute, and soon after a container has ended."""

import asyncio
import contextlib
import time

from collector.history.archive import Archive
from collector.history.minutes import Minutes
from collector.history.roster import Roster
from collector.recorder.recorder import SOONEST_LOOK_SECONDS, Recorder
from collector.sampling.layout import SECOND
from collector.sampling.metrics import Cadence
from collector.sampling.session import Session
from collector.sampling.targets import Kind, Target

AFTER_END_SECONDS = 10.0  # Long enough to gather several, and well within the time that their rings stay.
RETRY_SECONDS = 10.0
EXIT_SECONDS = 0.7
_LONGEST_DELAY_NS = 15 * SECOND


async def keep_history(session: Session, recorder: Recorder, roster: Roster, archive: Archive) -> None:
    """Start it after the recorder's first look."""
    sampler = session.sampler
    # A minute is summed up once the samples after its end are in. cAdvisor's arrive late.
    delay_ns = sampler.intervals_ns[Cadence.DETAIL] + SECOND // 4
    delay_ns = min(delay_ns, _LONGEST_DELAY_NS) if session.discovery else _LONGEST_DELAY_NS
    has_ended = asyncio.Event()

    def note_end(target: Target) -> None:
        if target.kind is Kind.CONTAINER:
            has_ended.set()

    def offset_ns() -> int:
        return time.time_ns() - sampler.now()

    session.targets.on_removed.append(note_end)
    minutes = Minutes(recorder.subjects, roster, sampler.now(), offset_ns())
    recorder.on_kill.append(minutes.count_kill)

    async def follow() -> None:
        while True:
            seconds = (minutes.end_ns + delay_ns - sampler.now()) / SECOND
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(seconds, RETRY_SECONDS) if archive.is_behind else seconds):
                    await has_ended.wait()
                    await asyncio.sleep(AFTER_END_SECONDS)
            to_ns = sampler.now() - delay_ns
            recorder.look_soon()  # So that the kills up to there are known.
            await asyncio.sleep(SOONEST_LOOK_SECONDS + 0.25)
            if not any(each.ended_ns and each.kind is Kind.CONTAINER for each in session.targets.since(to_ns)):
                has_ended.clear()
            if archive.is_behind:
                await archive.catch_up()
            for minute in minutes.advance(to_ns, offset_ns()):
                await archive.append(minute)

    try:
        await archive.open()
        await session.problems.keep_running("the history", follow)
    finally:
        now_ns = sampler.now()
        await archive.close(minutes.advance(now_ns, offset_ns()) + minutes.close(now_ns), EXIT_SECONDS)
