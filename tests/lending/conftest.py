"""A whole agent in the test's loop, on a node of 8 CPUs and 16Gi that is plain files, with a fake API and runtime."""

import asyncio
import contextlib
from fractions import Fraction

import pytest

from collector import agent
from collector.client import AsyncClient
from collector.config import Address, Colocation, Settings
from collector.kube import reflector
from collector.managers import advertisement, evictor, lender, withdrawal
from collector.policy.resources import DEFAULT_PROFILE
from collector.runtime import tracker
from tests.support import objects
from tests.support.agent import until
from tests.support.fake_api import FakeApi
from tests.support.fake_cri import FakeCri
from tests.support.objects import GI
from tests.support.trees import write_files

QUICK = {"forecast": "none", "reserve": Fraction(0), "usage_window": 0.2, "increase_interval": 0, "memory_grace": 0.3}


class Host:
    def __init__(self, tree, api, cri, state_dir):
        self.tree, self.api, self.cri, self.state_dir = tree, api, cri, state_dir
        self.session = self.client = self.grpc = None
        write_files(tree.proc, {"stat": "cpu  0 0 0 0 0 0 0"})
        self.use_memory(2 * GI)
        self.leave_available(14 * GI)
        self.change_node(allocatable={"cpu": "8", "memory": "16Gi"})

    def use_memory(self, size):
        self.tree.write("/", {"memory.stat": f"anon {size}\nfile 0\ninactive_file 0"})

    def leave_available(self, size):
        write_files(self.tree.proc, {"meminfo": f"MemTotal: {16 << 20} kB\nMemAvailable: {size >> 10:8} kB"})

    def change_node(self, annotations=None, **parts):
        node = self.api.objects["nodes"]["uid-node"]
        status = node.get("status", {})
        status = status | {part: status.get(part, {}) | values for part, values in parts.items()}
        self.api.put("nodes", {"metadata": node["metadata"] | {"annotations": annotations}, "status": status})

    def add_pod(self, name, memory=0, cpuset="", status=None, metadata=None, **resources):
        """With one container, whose cgroup holds that much memory."""
        key = self.cri.add_container(self.cri.add_sandbox(name, f"uid-{name}", "batch"), "main")
        self.cri.statuses[key].resources.linux.cpuset_cpus = cpuset
        for path in ("/kubepods", f"/kubepods/poduid-{name}"):
            self.tree.add(path)
        files = {"memory_stat": "inactive_file 0", "cpu_max": "max 100000", "memory_max": "max"}
        self.tree.add(f"{path}/{key}", usage_usec=1, memory=memory, **files)
        pod = objects.pod_json(name, objects.container(**resources), status=status, metadata=metadata)
        pod["status"]["containerStatuses"][0]["containerID"] = f"cri://{key}"
        self.api.put("pods", pod)
        return key

    @property
    def lent(self):
        """Millicores and bytes."""
        lent = DEFAULT_PROFILE.read(self.api.objects["nodes"]["uid-node"]["status"]["allocatable"])
        return lent.cpu, lent.memory

    @property
    def problems(self):
        return " ".join(self.session.problems.messages())

    def written(self, what):
        return [body for kind, body in self.api.writes if kind == what]

    def evicted(self):
        return [body["metadata"]["name"] for body in self.written("eviction")]

    async def lends(self, cpu, memory):
        with contextlib.suppress(TimeoutError):
            await until(lambda: self.lent == (cpu, memory))
        assert self.lent == (cpu, memory)

    async def idle(self, sweeps=50):
        """Lets the managers make several passes."""
        await self.session.wait_for_sweep(self.session.sampler.sequence() + sweeps)

    async def reasons(self, kind):
        return [event.reason for event in await self.client.events(kinds=kind)]

    @contextlib.contextmanager
    def watches_broken(self):
        self.api.refusal = lambda kind, query: 503
        self.api.send("pods", None)
        yield
        self.api.refusal = lambda kind, query: None

    @contextlib.asynccontextmanager
    async def running(self, mode="active", **colocation):
        settings = Settings(
            http=Address("127.0.0.1", 0),
            grpc=Address("127.0.0.1", 0),
            interval=0.02,
            detail_interval=0.05,
            cgroup_root=self.tree.cgroups,
            proc_root=self.tree.proc,
            sys_root=self.tree.folder / "sys",
            cri_socket=str(self.cri.socket),
            state_dir=self.state_dir,
            node_name="node-1",
            kubeconfig=self.api.kubeconfig,
            colocation=Colocation(mode=mode, **QUICK | colocation),
        )
        async with agent.running(settings) as running, AsyncClient(str(running.grpc)) as self.client:
            self.session, self.grpc = running.session, str(running.grpc)
            yield


@pytest.fixture
async def host(tree, tmp_path, monkeypatch):
    for module, name, seconds in [
        (lender, "START_SECONDS", 0.1),
        (lender, "QUIET_SECONDS", 0),
        (evictor, "PASS_SECONDS", 0.1),
        (withdrawal, "LOOK_SECONDS", 0.05),
        (advertisement, "CATCH_UP_SECONDS", 0.3),
        (advertisement, "FIRST_RETRY_SECONDS", 0.05),
        (advertisement, "LONGEST_RETRY_SECONDS", 0.2),
        (reflector, "LONGEST_PAUSE", 0.5),
        (tracker, "RELIST_SECONDS", 0.2),
        (tracker, "RETRY_SECONDS", 0.2),
    ]:
        monkeypatch.setattr(module, name, seconds)
    cri = FakeCri(tmp_path / "cri.sock").start()
    async with FakeApi(tmp_path).serving() as api:
        yield Host(tree, api, cri, tmp_path / "state")
    await asyncio.to_thread(cri.stop)
