"""Right-sizing's pass in a large cluster, with a tenth of the agents dead or hanging.

python -m bench.controller [--quick]

The controller is a process of its own. This one is the API server and every node's agent, over TLS on loopback.
Passes come every few seconds, and each has a new minute to read.
"""

import asyncio
import base64
import contextlib
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from aiohttp import web

from bench.measure import cpu_seconds, peak_resident_mib
from bench.report import heading, report
from collector.controller.rightsizing.record import Record, Source
from collector.controller.rightsizing.usage import horizon
from collector.policy.rightsizing.summary import DAY, UsageSummary
from tests.support.autoscalers import AUTOSCALERS, autoscaler, replica, targets, workload
from tests.support.controller import run_controller
from tests.support.fake_cluster import FakeCluster
from tests.support.objects import MI, container
from tests.support.simulated_agents import Series, SimulatedAgents, agent_pod, token_reply

CONTAINERS_PER_NODE = 10
INTERVAL_SECONDS = 10
SIZE = {"requests": {"cpu": "400m", "memory": "512Mi"}, "limits": {"memory": "1Gi"}}
RANDOM = np.random.default_rng(0)
USAGE = {
    "cpu_mean_cores": lambda times: RANDOM.gamma(9, 0.02, len(times)),
    "cpu_p95_cores": 0.4,
    "cpu_peak_cores": 0.8,
    "memory_peak_bytes": lambda times: RANDOM.uniform(380 * MI, 420 * MI, len(times)),
}


class Pass(NamedTuple):
    seconds: float
    cpu_seconds: float  # With all else that it did since the pass before.
    peak_mib: float


class Cluster(FakeCluster):
    """With pages as long as are asked for, and quick to find an object."""

    def __init__(self, folder):
        self._named = {}
        super().__init__(folder)
        self.write_refusal = lambda write: (
            web.json_response(token_reply(write.body)) if "/token" in write.path else None
        )

    def put(self, kind, item, **options):
        super().put(kind, item, **options)
        self._named[kind, item["metadata"]["name"]] = item["metadata"].get("uid", f"uid-{item['metadata']['name']}")

    def find(self, kind, name, namespace=None):
        return self.objects[kind].get(self._named.get((kind, name)))

    def _page(self, items, query):
        start = int(query.get("continue", 0))
        end = start + int(query.get("limit", len(items)))
        position = {"resourceVersion": str(self.version), "continue": str(end) if end < len(items) else ""}
        return web.json_response({"metadata": position, "items": items[start:end]})


def populate(api, fleet, nodes, replicas, has_checkpoints):
    for number in range(nodes):
        fault = number // 10 % 3 if number % 10 == 0 else None
        api.put("pods", agent_pod(f"node-{number}", {0: fleet.dead_port, 1: fleet.silent_port}.get(fault, fleet.port)))
        if fault == 2:
            fleet.hanging.add(f"node-{number}")
    usage, until = UsageSummary(), horizon(time.time()) - 60
    times = np.arange(until - 15 * DAY, until, 60)
    columns = {name: np.full(len(times), each(times) if callable(each) else each) for name, each in USAGE.items()}
    usage.add(times, columns["cpu_mean_cores"], columns["memory_peak_bytes"], columns=columns)
    containers = nodes * CONTAINERS_PER_NODE
    for first in range(0, containers, replicas):
        app, namespace = f"app-{first}", f"team-{first // 300}"
        record = Record.new(("Deployment", app), time.time() - DAY, until)
        record.usage["app"], record.state.is_filled, record.state.matched_until = usage, True, until
        for number in range(first, min(first + replicas, containers)):
            node = f"node-{number % nodes}"
            pod = replica(app, f"pod-{number}", node, container("app", **SIZE), namespace=namespace)
            api.put("pods", pod)
            fleet.series[node].append(Series(pod, columns=USAGE))
            record.state.sources[node] = Source(until)
        items = {"deployments": workload(app, container("app", **SIZE)), AUTOSCALERS: autoscaler(app)}
        if has_checkpoints:
            items["usagecheckpoints"] = {"format": 1, "data": base64.b64encode(record.to_bytes()).decode()}
        for kind, item in items.items():
            api.put(
                kind,
                item | {"metadata": {"name": app, "namespace": namespace, "uid": f"{kind}-{app}", "generation": 1}},
            )


@contextlib.asynccontextmanager
async def controlled(nodes, replicas, *flags, has_checkpoints=True, program=None):
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        async with Cluster(Path(folder)).serving() as api, SimulatedAgents().serving() as fleet:
            populate(api, fleet, nodes, replicas, has_checkpoints)
            # At this rate the first statuses are soon written, and the passes after that are usual ones.
            usual = "--rightsizing-mode=active", "--write-rate=1000", f"--kubeconfig={api.kubeconfig}"
            running = run_controller(*usual, *flags, program=program, shows_log=False)
            try:
                yield api, await asyncio.to_thread(stack.enter_context, running)
            finally:
                await asyncio.to_thread(stack.close)


async def metric(controller, name, **labels):
    return (await asyncio.to_thread(controller.scrape)).value(f"cgpulse_rightsizing_{name}", **labels) or 0


async def next_pass(controller, since_cpu):
    number, pid = await metric(controller, "passes_total"), controller.process.pid
    async with asyncio.timeout(120):
        while await metric(controller, "passes_total") == number:  # noqa: ASYNC110
            await asyncio.sleep(0.5)
    return Pass(await metric(controller, "last_pass_seconds"), cpu_seconds(pid) - since_cpu, peak_resident_mib(pid))


async def passes(nodes, replicas):
    """A new leader's first, in which it reads the checkpoints and dials every agent, and a usual one."""
    interval = f"--rightsizing-interval={INTERVAL_SECONDS}s"
    async with controlled(nodes, replicas, interval, program="bench.hurried_controller") as (api, controller):
        first = await next_pass(controller, since_cpu=0)
        while not all(map(targets, api.objects[AUTOSCALERS].values())):
            await next_pass(controller, since_cpu=0)
        usual = await next_pass(controller, since_cpu=cpu_seconds(controller.process.pid))
        report("Agents that gave no answer", await metric(controller, "failing_agents"), at_most=nodes // 10)
        assert await metric(controller, "autoscalers", state="Estimated") == len(api.objects[AUTOSCALERS])
    return first, usual


async def is_reading(controller):
    has_begun = await metric(controller, "passes_total")
    return not has_begun or await metric(controller, "autoscalers", state="ReadingHistory")


async def back_fill(nodes):
    async with controlled(nodes, 3, "--rightsizing-interval=5s", has_checkpoints=False) as (_, controller):
        started, pid = time.monotonic(), controller.process.pid
        while await is_reading(controller):  # noqa: ASYNC110
            await asyncio.sleep(1)
        return Pass(time.monotonic() - started, cpu_seconds(pid), peak_resident_mib(pid))


async def main(is_quick):
    usual = {}
    for nodes, replicas in [(1000, 3)] if is_quick else [(100, 3), (1000, 3), (1000, 1)]:
        heading(f"{nodes:,} nodes, {nodes * CONTAINERS_PER_NODE:,} containers, {replicas} in each workload")
        first, usual[nodes, replicas] = await passes(nodes, replicas)
        report(
            "A new leader's first pass", first.seconds, "s", note=f"{first.cpu_seconds:.1f} s of CPU since its start"
        )
        report("A pass", usual[nodes, replicas].seconds, "s", at_most=10)
        report("CPU from one pass to the next", usual[nodes, replicas].cpu_seconds, "s")
        report("Most resident", usual[nodes, replicas].peak_mib, "MiB", at_most=500)
    if not is_quick:
        heading("Ten times the size")
        for name, large, small in zip(("Time", "CPU", "Memory"), usual[1000, 3], usual[100, 3], strict=True):
            report(name, large / small, "times", at_most=12)
        heading("Reading 15 days of 1,000 containers on 100 nodes")
        filled = await back_fill(100)
        report("Until every workload has its estimate", filled.seconds, "s", note=f"{filled.cpu_seconds:.1f} s of CPU")
        report("Most resident", filled.peak_mib, "MiB", at_most=500)


if __name__ == "__main__":
    asyncio.run(main("--quick" in sys.argv))
