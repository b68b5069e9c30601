"""The history's loop in a whole agent, whose wall clock the test sets."""

import asyncio
import contextlib
import time
import types

import numpy as np

from collector.agent import running
from collector.client import AsyncClient, Selector
from collector.config import Address, Settings
from collector.history import keeper
from collector.history.measure import Stretch
from collector.history.store import Store
from collector.loops import problems
from collector.sampling.layout import SECOND
from tests.support.fake_api import FakeApi, api_pod
from tests.support.history import ALL, MIDNIGHT
from tests.support.trees import Tree

CONTAINER_ID = "c" * 64
CONTAINER = f"kubepods/burstable/poduid-web/{CONTAINER_ID}"


async def until(ask):
    async with asyncio.timeout(90):
        while not (answer := await ask()):  # noqa: ASYNC110
            await asyncio.sleep(0.05)
    return answer


def settings_for(tree, **more):
    anywhere = Address("127.0.0.1", 0)
    return Settings(
        http=anywhere,
        grpc=anywhere,
        cgroup_root=tree.cgroups,
        proc_root=tree.proc,
        sys_root=tree.folder / "sys",
        cri_socket="none",
        state_dir=tree.folder / "state",
        node_name="node-1",
        **more,
    )


async def test_a_container_that_ended_during_an_outage_of_the_api_is_saved_at_the_minutes_end(tmp_path, monkeypatch):
    tree, api = Tree.v2(tmp_path), FakeApi(tmp_path)
    tree.write("/", {"memory.stat": "anon 8192\nfile 0\ninactive_file 0"})
    tree.add(CONTAINER, memory=4096, memory_stat="inactive_file 0")
    status = {"containerStatuses": [{"name": "app", "containerID": f"containerd://{CONTAINER_ID}"}]}
    api.put("pods", api_pod("web", resources={"requests": {"cpu": "250m"}}) | {"status": status})
    offset_ns = MIDNIGHT * SECOND - time.monotonic_ns()
    monkeypatch.setattr(keeper, "time", types.SimpleNamespace(time_ns=lambda: time.monotonic_ns() + offset_ns))
    monkeypatch.setattr(keeper, "AFTER_END_SECONDS", 0.1)
    settings = settings_for(tree, kubeconfig=api.kubeconfig)

    async with api.serving(), running(settings) as agent, AsyncClient(str(agent.grpc)) as client:

        async def is_watching():
            return api.queries("pods", watch=True) and api.queries("nodes", watch=True)

        async def knows_of_outage():
            return any("503" in problem for problem in (await client.status()).problems)

        async def saved():
            return [each async for each in client.history(Selector(namespaces="shop"))]

        await until(is_watching)
        api.refusal = lambda kind, query: 503
        api.send("pods", None)
        await until(knows_of_outage)
        await agent.session.wait_for_sweep(agent.session.sampler.sequence() + 15)
        offset_ns = (MIDNIGHT + 60) * SECOND - time.monotonic_ns()  # The minute is over.
        tree.remove(CONTAINER)
        [web] = await until(saved)

    assert (web.pod, web.container, web.times[0]) == ("web", "app", MIDNIGHT)
    assert (web.columns["cpu_request_cores"][0], web.columns["memory_peak_bytes"][0]) == (0.25, 4096)
    assert np.sum(web.columns["covered_seconds"]) >= 1.4


async def test_a_bug_in_the_history_costs_a_minute_and_not_the_agent(tmp_path, monkeypatch):
    offset_ns = (MIDNIGHT + 58) * SECOND - time.monotonic_ns()
    monkeypatch.setattr(keeper, "time", types.SimpleNamespace(time_ns=lambda: time.monotonic_ns() + offset_ns))
    monkeypatch.setattr(problems, "RESTART_SECONDS", 0.01)
    monkeypatch.setattr(keeper, "EXIT_SECONDS", 60)
    tree, measure = Tree.v2(tmp_path), Stretch.rows
    monkeypatch.setattr(Stretch, "rows", lambda _: 1 / 0)

    async with running(settings_for(tree)) as agent, AsyncClient(str(agent.grpc)) as client:

        async def has_failed():
            return any("ZeroDivisionError" in problem for problem in (await client.status()).problems)

        await until(has_failed)
        monkeypatch.setattr(Stretch, "rows", measure)
        await agent.session.wait_for_sweep(agent.session.sampler.sequence() + 5)
    with contextlib.closing(Store(tmp_path / "state/history/history.db", 8 << 20)) as store:
        assert len(store.read(ALL).entries) == 1
