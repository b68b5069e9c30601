"""Pods as real cgroups in the kubelet's layout and with its weights. Only the API that lists them is a fake."""

import asyncio
import contextlib
import threading

from tests.support import objects
from tests.support.agent import run_agent
from tests.support.fake_api import FakeApi
from tests.support.fake_cri import runtime_id


def quota_of(cgroup):
    """In microseconds; None if there is none."""
    word = cgroup.file("cpu.max" if cgroup.is_v2 else "cpu.cfs_quota_us").read_text().split()[0]
    return None if word in ("max", "-1") else int(word)


def memory_limit_of(cgroup):
    word = cgroup.file("memory.max" if cgroup.is_v2 else "memory.limit_in_bytes").read_text().strip()
    return None if word == "max" or int(word) > 2**62 else int(word)


def weigh(cgroup, millicores):
    shares = max(2, millicores * 1024 // 1000)
    cgroup.write(*(("cpu.weight", 1 + (shares - 2) * 9999 // 262142) if cgroup.is_v2 else ("cpu.shares", shares)))


class ColocatedNode:
    def __init__(self, sandbox, api, loop, state_dir, millicores, memory):
        self.sandbox = sandbox
        self.api = api
        self.state_dir = state_dir
        self._loop = loop
        self.pods = {}
        kubepods = sandbox.child("kubepods")
        self.classes = {name: kubepods.child(name) for name in ("burstable", "besteffort")}
        weigh(self.classes["burstable"], millicores)
        weigh(self.classes["besteffort"], 0)
        status = {"allocatable": {"cpu": f"{millicores}m", "memory": str(memory)}}
        self._put("nodes", {"metadata": {"name": "node-1", "uid": "uid-node"}, "status": status})

    def add_pod(self, name, *containers, qos="besteffort", prepare=lambda *cgroups: None, **fields):
        """Gives a cgroup for each container. The API lists the pod once `prepare` has had them."""
        pod = objects.pod_json(name, *containers, **fields)
        self.pods[name] = top = self.classes[qos].child(f"poduid-{name}")
        cgroups = []
        for status in pod["status"]["containerStatuses"]:
            cgroups.append(top.child(runtime_id(name, status["name"])))
            status["containerID"] = f"cri://{runtime_id(name, status['name'])}"
        prepare(*cgroups)
        self._put("pods", pod)
        return cgroups

    def change_pod(self, name, *containers, **fields):
        """In the API only."""
        pod = objects.pod_json(name, *containers, **fields)
        for status in pod["status"]["containerStatuses"]:
            status["containerID"] = f"cri://{runtime_id(name, status['name'])}"
        self._put("pods", pod)

    def annotate(self, annotations):
        """Replaces the Node's."""

        def put():
            node = self.api.objects["nodes"]["uid-node"]
            self.api.put("nodes", node | {"metadata": node["metadata"] | {"annotations": annotations}})

        self._loop.call_soon_threadsafe(put)

    def unlist(self, name):
        """As a forced deletion does: its containers run on."""
        self._loop.call_soon_threadsafe(self.api.delete, "pods", f"uid-{name}")

    def clear(self):
        while self.pods:
            name, top = self.pods.popitem()
            top.remove()
            if f"uid-{name}" in self.api.objects["pods"]:
                self.unlist(name)

    @contextlib.contextmanager
    def api_down(self):
        self.api.refusal = lambda kind, query: 503
        for kind in ("pods", "nodes"):
            self._loop.call_soon_threadsafe(self.api.send, kind, None)
        try:
            yield
        finally:
            self.api.refusal = lambda kind, query: None

    def run_agent(self, mode, *arguments, **options):
        return run_agent(
            *self.sandbox.arguments,
            "--watch-pods",
            "--node-name=node-1",
            f"--kubeconfig={self.api.kubeconfig}",
            f"--state-dir={self.state_dir}",
            f"--colocation-mode={mode}",
            *arguments,
            **options,
        )

    def _put(self, kind, item):
        self._loop.call_soon_threadsafe(self.api.put, kind, item)


@contextlib.contextmanager
def colocated_node(sandbox, folder, millicores, memory="64Gi"):
    loop, api = asyncio.new_event_loop(), FakeApi(folder)
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    serving = api.serving()
    asyncio.run_coroutine_threadsafe(serving.__aenter__(), loop).result()
    try:
        yield ColocatedNode(sandbox, api, loop, folder / "state", millicores, memory)
    finally:
        asyncio.run_coroutine_threadsafe(serving.__aexit__(None, None, None), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
