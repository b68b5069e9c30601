"""The webhooks' latency in a large cluster, over TLS, while pods change and a loop of the leader never rests.

python -m bench.webhook [--quick]
"""

import asyncio
import http.client
import json
import multiprocessing
import random
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from aiohttp import web

from bench.measure import cpu_seconds, resident_mib
from bench.report import heading, report
from collector.cli import main as cgpulse
from collector.controller.feature import FEATURES
from collector.controller.mirrors import synced
from collector.loops.breathing import breathe
from tests.support.access import trusting
from tests.support.controller import run_controller
from tests.support.fake_cluster import FakeCluster, review
from tests.support.webhook import call, configuration, registered

PODS_PER_NODE = 50  # Of two containers each.
CHANGES_PER_SECOND = 100
REVIEWS_PER_SECOND = 100
FLAGS = (
    "--sharing-mode=active",
    "--sharing-namespace=probes",
    "--sharing-labels=app=probe",
    "--rightsizing-mode=active",
    "--amplification-mode=active",
)


def set_up(frame):
    """In right-sizing's place: a pass over every pod that starts again at once."""
    pods = frame.mirrors.pods()

    async def work():
        await synced(pods)
        while True:
            for namespace in pods.by_namespace.keys():  # noqa: SIM118
                for pod in pods.by_namespace[namespace]:
                    repr(pod)
                    await breathe()

    frame.while_leading(work)


def pod(number, nodes, restarts=0):
    app = f"app-{number // 10}"
    resources = {"requests": {"cpu": "250m", "memory": "256Mi"}, "limits": {"memory": "1Gi"}}
    env = [{"name": f"SETTING_{each}", "value": "x" * 40} for each in range(20)]
    names = ("app", "proxy")
    return {
        "metadata": {
            "name": f"{app}-6d4cf56db6-{number:05}",
            "namespace": f"team-{number // 500}",
            "uid": f"{number:036}",
            "labels": {"app": app, "pod-template-hash": "6d4cf56db6", "tier": "web", "version": "v1"},
            "ownerReferences": [{"kind": "ReplicaSet", "name": f"{app}-6d4cf56db6", "controller": True}],
        },
        "spec": {
            "nodeName": f"node-{number % nodes}",
            "containers": [{"name": name, "image": "app:1", "resources": resources, "env": env} for name in names],
        },
        "status": {
            "phase": "Running",
            "qosClass": "Burstable",
            "startTime": "2026-01-01T00:00:00Z",
            "containerStatuses": [
                {
                    "name": name,
                    "containerID": f"cri://{name}{number:060}",
                    "state": {"running": {}},
                    "restartCount": restarts,
                }
                for name in names
            ],
        },
    }


def node(number):
    name = f"node-{number}"
    metadata = {"name": name, "uid": name, "labels": {"kubernetes.io/hostname": name}}
    return {"metadata": metadata, "status": {"allocatable": {"cpu": "32", "memory": "128Gi"}}}


class LargeCluster(FakeCluster):
    """Its pods are made as they are asked for."""

    def __init__(self, folder, nodes):
        super().__init__(folder)
        self.nodes = nodes
        self.is_listed = False
        self.delete("nodes", "uid-node")
        for number in range(nodes):
            self.put("nodes", node(number), silently=True)
        self.put("mutatingwebhookconfigurations", configuration())

    async def churn(self):
        while True:
            changed = pod(random.randrange(self.nodes * PODS_PER_NODE), self.nodes, random.randrange(100))
            changed["metadata"]["resourceVersion"] = str(self.version)
            self.send("pods", {"type": "MODIFIED", "object": changed})
            await asyncio.sleep(1 / CHANGES_PER_SECOND)

    async def _handle(self, request):
        if request.path != "/api/v1/pods" or "watch" in request.query:
            return await super()._handle(request)
        start, count = int(request.query.get("continue", 0)), self.nodes * PODS_PER_NODE
        end = min(start + int(request.query["limit"]), count)
        self.is_listed = end == count
        position = {"resourceVersion": str(self.version), "continue": str(end) if end < count else ""}
        return web.json_response({"metadata": position, "items": [pod(each, self.nodes) for each in range(start, end)]})


def new_member(number, nodes):
    """Every other one names its node."""
    new = pod(number, nodes)
    new["metadata"] |= {"namespace": "probes", "labels": {"app": "probe"}}
    del new["status"]
    if number % 2:
        del new["spec"]["nodeName"]
    return review("Pod", new)


def node_update(number, nodes):
    update = node(number % nodes)
    update["metadata"]["annotations"] = {"node.koordinator.sh/resource-amplification-ratio": '{"cpu":1.50}'}
    update["status"]["images"] = [
        {"names": [f"app@sha256:{each:064}", f"app:{each}"], "sizeBytes": 10**8} for each in range(50)
    ]
    return review("Node", update, update)


def latencies(address, authority, path, nodes, seconds):
    """Of both webhooks in turn. Each counts from when its review was due."""
    connection = http.client.HTTPSConnection(address, context=trusting(authority))
    connection.connect()
    started, taken = time.monotonic(), []
    for number in range(int(seconds * REVIEWS_PER_SECOND)):
        feature, make = (("sharing", new_member), ("amplification", node_update))[number % 2]
        body, due = make(number // 2, nodes), started + (number + 1) / REVIEWS_PER_SECOND
        if (early := due - time.monotonic()) > 0:
            time.sleep(early)
            due = time.monotonic()
        answer = call(connection, path.replace("sharing", feature), body)
        taken.append(1000 * (time.monotonic() - due))
        assert "patch" in json.loads(answer.text)["response"]
    return taken


async def measure(folder, nodes, seconds):
    async with LargeCluster(folder, nodes).serving() as api:
        stack, churn = ExitStack(), asyncio.create_task(api.churn())
        try:
            started = run_controller(
                "--as-controller", f"--kubeconfig={api.kubeconfig}", *FLAGS, program="bench.webhook", shows_log=False
            )
            replica = await asyncio.to_thread(stack.enter_context, started)
            pid = replica.process.pid

            async def report_latency(when, seconds):
                arguments = (replica.webhook, *registered(api), nodes, seconds)
                taken = await asyncio.get_running_loop().run_in_executor(client, latencies, *arguments)
                note = f"median {np.median(taken):.1f}, worst {max(taken):.0f}"
                report(f"A review at p99, {when}", np.quantile(taken, 0.99), "ms", at_most=10, note=note)

            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as client:
                while not registered(api):  # noqa: ASYNC110
                    await asyncio.sleep(0.1)
                await report_latency("during the first list of pods", 1 + nodes / 500)
                while not api.is_listed:  # noqa: ASYNC110
                    await asyncio.sleep(0.1)
                report("CPU time from the start until every pod is known", cpu_seconds(pid), "s")
                await report_latency("while the leader works", seconds)
            report("Resident memory", resident_mib(pid), "MiB")
        finally:
            churn.cancel()
            await asyncio.to_thread(stack.close)


def main(nodes, seconds):
    heading(f"The pod and node webhooks, with {nodes:,} nodes and {2 * nodes * PODS_PER_NODE:,} containers")
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(measure(Path(folder), nodes, seconds))


if __name__ == "__main__":
    if "--as-controller" in sys.argv:
        FEATURES["rightsizing"] = __name__
        cgpulse(["controller", *(each for each in sys.argv[1:] if each != "--as-controller")])
    main(*((100, 5) if "--quick" in sys.argv else (1000, 30)))
