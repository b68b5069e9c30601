"""A fault in one of the agent's side loops costs that loop's work for a while, and nothing else."""

import asyncio

import pytest

from collector.agent import running
from collector.config import Address, Settings
from collector.loops import problems
from collector.recorder.recorder import Recorder
from collector.runtime import catalog
from collector.runtime.cri import CriError
from collector.runtime.filesystems import Filesystems
from collector.runtime.network import Networks
from collector.runtime.stats import Guests, WritableLayers
from collector.runtime.tracker import Tracker
from tests.support.agent import until

ANY_PORT = Address("127.0.0.1", 0)


@pytest.mark.parametrize(
    ("part", "method"),
    [
        (Tracker, "run"),
        (Networks, "run"),
        (Guests, "run"),
        (WritableLayers, "measure"),
        (Filesystems, "measure"),
        (Recorder, "run"),
    ],
)
async def test_a_loop_that_fails_is_reported_and_started_again(tree, tmp_path, monkeypatch, caplog, part, method):
    real, calls = getattr(part, method), []

    async def fails_at_first(self):
        calls.append(self)
        if len(calls) == 1:
            raise KeyError("unforeseen")
        await real(self)

    monkeypatch.setattr(part, method, fails_at_first)
    monkeypatch.setattr(problems, "RESTART_SECONDS", 0.01)
    monkeypatch.setattr(problems, "RECOVERED_AFTER_SECONDS", 0.01)
    settings = Settings(
        http=ANY_PORT,
        grpc=ANY_PORT,
        cgroup_root=tree.cgroups,
        proc_root=tree.proc,
        cri_socket=str(tmp_path / "absent"),
        state_dir=tmp_path / "state",
        watch_pods=False,
    )
    async with running(settings) as (session, _, _):
        await until(lambda: len(calls) > 1 and "KeyError" not in "".join(session.problems.messages()))
        await session.wait_for_sweep(session.sampler.sequence() + 1)
    assert "unforeseen" in caplog.text
    assert "is started again" in caplog.text


async def test_a_loop_that_is_cancelled_by_accident_is_reported_and_started_again(monkeypatch):
    monkeypatch.setattr(problems, "RESTART_SECONDS", 0)
    known, turns = problems.Problems(), []

    async def loop():
        turns.append(None)
        if len(turns) == 1:
            asyncio.current_task().cancel()
            await asyncio.sleep(1)

    await known.keep_running("names", loop)
    assert (len(turns), "CancelledError" in known.messages()[0]) == (2, True)


async def test_a_call_to_the_runtime_that_fails_does_not_leave_the_loop_for_names_marked_as_cancelled():
    async def learn(item):
        raise CriError

    with pytest.raises(CriError):
        await catalog._for_each([1], learn)
    assert not asyncio.current_task().cancelling()
