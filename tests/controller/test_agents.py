"""The controller's calls to agents: a real one, and simulated ones that fail."""

import asyncio
import contextlib
import json

import httpx2
import pytest

from collector.client import Selector
from collector.controller import agents as module
from collector.controller.agents import AgentFailure, Agents, Endpoint
from collector.policy.pods import Pod
from tests.support.agent import run_agent, until
from tests.support.history import MIDNIGHT, minute, subject, write_history
from tests.support.objects import container, pod_json
from tests.support.simulated_agents import Series, SimulatedAgents, agent_pod, token_reply


@pytest.fixture
async def agents():
    def answer(request):
        if request.url.path != "/api/v1/namespaces/cgpulse/serviceaccounts/reader/token":
            return httpx2.Response(503)
        made.token_requests.append(json.loads(request.content))
        return httpx2.Response(201, json=token_reply(made.token_requests[-1]))

    async with httpx2.AsyncClient(transport=httpx2.MockTransport(answer), base_url="http://api") as api:
        made = Agents(api, "cgpulse", "reader")
        made.token_requests = []
        running = asyncio.create_task(made.run())
        yield made
        running.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await running


@pytest.fixture
async def fleet():
    async with SimulatedAgents().serving() as fleet:
        yield fleet


def place(agents, node, port):
    agents.endpoints.put(node, Endpoint.from_api(agent_pod(node, port)))


def web_on(node, fleet, told_by=None):
    described = pod_json(f"web-{node}", container("app"), spec={"nodeName": node})
    fleet.series[told_by or node].append(Series(described, working_set=1000, columns={"cpu_mean_cores": 1}))
    return Pod.from_api(described)


async def history(agents, node, namespace="batch", minutes=3):
    found, window = [], (MIDNIGHT, MIDNIGHT + 60 * minutes)
    await agents.history(node, Selector(namespaces=namespace), ["cpu_mean_cores"], *window, found.append, 30)
    return found


async def test_a_real_agent_is_reached_again_when_it_has_restarted_with_a_new_certificate(agents, tree, tmp_path):
    write_history(tmp_path, [minute(number, [subject("web")]) for number in range(5)])
    port = 0
    for _ in range(2):
        with run_agent(
            *tree.arguments, "--tls-self-signed", f"--state-dir={tmp_path}", f"--grpc=127.0.0.1:{port}"
        ) as real:
            port = int(real.grpc.rpartition(":")[2])
            place(agents, "node-1", port)
            (web,) = await history(agents, "node-1", "shop")
            assert (web.pod, web.columns["cpu_mean_cores"].tolist()) == ("web", [0.5] * 3)


async def test_each_agent_gets_a_token_of_its_own_made_once(agents, fleet):
    pods = [web_on(node, fleet) for node in ("a", "b")]
    for node in ("a", "b"):
        place(agents, node, fleet.port)
    for _ in range(2):
        assert await agents.working_sets(pods) == {"uid-web-a": {"app": 1000}, "uid-web-b": {"app": 1000}}
    assert sorted(each["spec"]["audiences"] for each in agents.token_requests) == [["cgpulse/a"], ["cgpulse/b"]]


async def test_a_node_is_not_believed_about_another_nodes_pod(agents, fleet):
    pods = [web_on("a", fleet), web_on("b", fleet, told_by="a")]
    for node in ("a", "b"):
        place(agents, node, fleet.port)
    assert await agents.working_sets(pods) == {"uid-web-a": {"app": 1000}}


async def test_dead_and_hanging_agents_do_not_keep_the_rest_waiting_and_are_then_left_alone(agents, fleet, monkeypatch):
    monkeypatch.setattr(module, "DEADLINE_SECONDS", 2)
    ports = {"dead": fleet.dead_port, "silent": fleet.silent_port, "hanging": fleet.port, "sound": fleet.port}
    fleet.hanging.add("hanging")
    for node, port in ports.items():
        place(agents, node, port)
    pods = [web_on(node, fleet) for node in (*ports, "without")]
    for _ in range(2):
        assert await agents.working_sets(pods) == {"uid-web-sound": {"app": 1000}}
    assert sorted(agents.failures()) == ["dead", "hanging", "silent"]
    assert sorted(node for node, _ in fleet.calls) == ["hanging", "sound", "sound"]


async def test_a_new_agent_is_asked_at_once_where_the_old_one_failed(agents, fleet):
    web = web_on("a", fleet)
    place(agents, "a", fleet.dead_port)
    assert await agents.working_sets([web]) == {}
    place(agents, "a", fleet.port)
    assert await agents.working_sets([web])


async def test_an_agent_that_is_deleted_during_a_call_fails_only_that_call(agents, fleet):
    place(agents, "a", fleet.port)
    fleet.hanging.add("a")
    asking = asyncio.create_task(agents.working_sets([web_on("a", fleet)]))
    await until(lambda: fleet.calls)
    agents.endpoints.put("a", None)
    assert await asking == {}


@pytest.mark.parametrize(("limit", "minutes"), [("MAX_SERIES", 3), ("MAX_MINUTES", 3), (None, 200_000)])
async def test_an_agent_can_send_only_so_much(agents, fleet, monkeypatch, limit, minutes):
    if limit:
        monkeypatch.setattr(module, limit, 1)
    web_on("a", fleet), web_on("a", fleet)
    place(agents, "a", fleet.port)
    with pytest.raises(AgentFailure, match=r"It sent over|larger than max"):
        await history(agents, "a", minutes=minutes)
