"""Right-sizing on a fake API and simulated agents: for weeks of history, faults and orders that the lab cannot give."""

import contextlib
import copy
import time

import pytest
from aiohttp import web

from collector.controller import agents
from collector.policy.pods import Pod
from tests.support.agent import until
from tests.support.autoscalers import AUTOSCALERS, OVERSIZED, conditions, replica, targets, workload
from tests.support.fake_cluster import controlling, merged
from tests.support.objects import MI, container
from tests.support.simulated_agents import Series, SimulatedAgents, agent_pod, token_reply

QUIET = {"cpu_mean_cores": 0.2, "cpu_peak_cores": 0.3, "memory_peak_bytes": 400 * MI}


class Shop:
    """The namespace of that name, on the nodes a, b and c."""

    def __init__(self, api, fleet):
        self.api, self.fleet = api, fleet
        self.refusals = {}  # By the end of a path: a status and a body.
        self.controller = None
        api.write_refusal = self._answer
        for node in "abc":
            api.put("pods", agent_pod(node, fleet.port))

    def put(self, kind, item, **metadata):
        name = item["metadata"]["name"]
        defaults = {"namespace": "shop", "uid": f"{kind}-{name}"}
        self.api.put(kind, item | {"metadata": defaults | item["metadata"] | metadata})

    def autoscale(self, item, **metadata):
        old = self.api.find(AUTOSCALERS, item["metadata"]["name"]) or {"metadata": {"generation": 0}}
        self.put(AUTOSCALERS, old | item, generation=old["metadata"]["generation"] + 1, **metadata)

    def deploy(self, nodes="a", *containers, app="web", days=8, **usage):
        """A Deployment with a pod on each node, named after both."""
        containers = containers or [container("app", **OVERSIZED)]
        self.put("deployments", workload(app, *containers))
        for node in nodes:
            self.run(replica(app, f"{app}-{node}", node, *copy.deepcopy(containers)), days, **usage)

    def run(self, pod, days=8, **usage):
        self.put("pods", pod)
        self.record(pod, days, **usage)

    def record(self, pod, days=8, node=None, end=float("inf"), **usage):
        series = Series(pod, start=time.time() - days * 86400, end=end, columns=QUIET | usage, working_set=400 * MI)
        self.fleet.series[node or pod["spec"]["nodeName"]].append(series)

    def change(self, name, patch):
        self.api.put("pods", merged(self.api.find("pods", name), patch, by_name=True))

    def size(self, name="web-a"):
        """Millicores and MiB of the first container: its requests, then its limits."""
        return size_of(self.api.find("pods", name))

    def admitted_size(self, pod):
        return size_of(self.controller.admit("rightsizing", "Pod", pod))

    def targets(self, name="web"):
        return targets(self.api.find(AUTOSCALERS, name))

    def conditions(self, name="web"):
        return conditions(self.api.find(AUTOSCALERS, name))

    def subjects(self, subresource):
        return [write.path.split("/")[-2] for write in self.api.writes if write.path.endswith(f"/{subresource}")]

    def events(self, reason):
        return [each["message"] for each in self.api.written("/events") if each["reason"] == reason]

    async def passes(self, count=3):
        """Until so many whole passes have run, and left no work."""

        def number():
            return self.controller.metric("cgpulse_rightsizing_passes_total")

        wanted = number() + count + 1
        await until(
            lambda: number() >= wanted and not self.controller.metric("cgpulse_rightsizing_backlog", of="history")
        )

    @contextlib.asynccontextmanager
    async def running(self, **flags):
        flags = {"rightsizing_mode": "active", "rightsizing_interval": "50ms"} | flags
        async with controlling(self.api, **flags) as self.controller:
            yield self.controller
        assert not self.controller.problems.messages()

    def _answer(self, write):
        if write.path.endswith("/token"):
            return web.json_response(token_reply(write.body))
        for suffix, (status, body) in self.refusals.items():
            if write.path.endswith(suffix):
                return web.json_response(body, status=status)
        return None


def size_of(pod):
    first = Pod.from_api(pod).containers[0]
    return tuple(
        figure for each in (first.requests, first.limits) for figure in (each.cpu, each.memory and each.memory // MI)
    )


@pytest.fixture
async def shop(api, monkeypatch):
    monkeypatch.setattr(agents, "REST_SECONDS", (0,))
    async with SimulatedAgents().serving() as fleet:
        yield Shop(api, fleet)
