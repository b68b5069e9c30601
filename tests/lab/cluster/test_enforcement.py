"""Limits on real pods, by both writers, while containers restart and the runtime and the API stall."""

import asyncio
import contextlib
import json
import os
import secrets
from pathlib import Path

import psutil
import pytest

from collector.client import Client
from collector.policy.nodes import NORMALIZATION_ANNOTATION
from collector.policy.normalization import CPU_INFO_ANNOTATION
from collector.policy.pods import Pod
from collector.runtime.cri import cri_for
from collector.sampling.mounts import find_hierarchies
from tests.support.agent import eventually
from tests.support.cgroups import CGROUP_ROOT, SPIN, Cgroup
from tests.support.cluster import PodCgroup, container, kubectl, nothing_advertised, pod, run_node_agent, stopped
from tests.support.colocated import memory_limit_of, quota_of

LENT = 600 * psutil.cpu_count()  # Out of reach in a surge that gets a third of the cores, and within it when quiet.
QUOTA, MEMORY = 100 * LENT, 48 << 20


class Job:
    def __init__(self, namespace):
        self.namespace = namespace
        limits = {"mixer.io/ext-cpu": str(LENT), "mixer.io/ext-memory": str(MEMORY)}
        main = container(script="until test -e /tmp/end; do sleep 0.2; done", resources={"limits": limits})
        namespace.run(pod("job", main, nodeName="lab"))

    @property
    def pod(self):
        return Pod.from_api(self.namespace.get("pod/job"))

    def cgroup(self):
        return PodCgroup(self.namespace, "job")

    def runtimes_record(self):
        async def ask():
            async with contextlib.AsyncExitStack() as stack:
                cri = cri_for(None, Path("/"))
                stack.push_async_callback(cri.close)
                return (await cri.container_status(self.pod.containers[0].id)).resources.linux

        record = asyncio.run(ask())
        return record.cpu_quota, record.memory_limit_in_bytes, record.cpu_shares


@pytest.fixture
def job(namespace):
    with nothing_advertised():
        yield Job(namespace)
        namespace.kubectl("delete", "pod/job")


def run_manager(mode, writer, state_dir, *arguments, **options):
    return run_node_agent(
        "--watch-pods",
        "--node-name=lab",
        f"--kubeconfig={os.environ['KUBECONFIG']}",
        f"--state-dir={state_dir}",
        f"--colocation-mode={mode}",
        f"--colocation-writer={writer}",
        "--colocation-throttle-hold=1s",
        *arguments,
        **options,
    )


@contextlib.contextmanager
def surge():
    """Not a pod, since it must start and end while the runtime hangs."""
    load = Cgroup(find_hierarchies(CGROUP_ROOT).folders).child(f"surge-{secrets.token_hex(4)}")
    try:
        for _ in range(psutil.cpu_count()):
            load.start(*SPIN)
        yield
    finally:
        load.remove()


def limits_of(cgroup):
    return quota_of(cgroup), memory_limit_of(cgroup)


@pytest.mark.parametrize("writer", ["cgroupfs", "cri"])
def test_a_borrower_is_limited_across_a_restart_and_throttled_through_outages(job, writer, tmp_path):
    first = job.cgroup()
    assert limits_of(first) == (None, None)
    with run_manager("active", writer, tmp_path) as agent, Client(agent.grpc) as client:
        eventually(lambda: limits_of(first) == (QUOTA, MEMORY))
        job.namespace.kubectl("exec", "job", "--", "touch", "/tmp/end")
        eventually(lambda: (main := job.pod.containers[0]).restarts and main.state == "running", 60, 0.3)
        cgroup = job.cgroup()
        eventually(lambda: limits_of(cgroup) == (QUOTA, MEMORY))
        delays = "cgpulse_enforcement_delay_seconds_count"
        eventually(lambda: {agent.scrape().value(delays, resource=each) for each in ("cpu", "memory")} == {1})
        eventually(lambda: job.runtimes_record() == ((QUOTA, MEMORY, 2) if writer == "cri" else (0, 0, 2)))

        with stopped("containerd"), stopped("kube-apiserver"):
            with surge():
                eventually(lambda: quota_of(cgroup) < QUOTA)
            eventually(lambda: quota_of(cgroup) == QUOTA)
        assert not [event for event in client.events() if event.kind == "limit_conflict"]

        with surge():
            eventually(lambda: quota_of(cgroup) < QUOTA)
            agent.process.terminate()
            assert agent.process.wait(30) == 0
    assert limits_of(cgroup) == (QUOTA, MEMORY)


def test_a_disabled_agent_with_read_only_cgroups_lifts_a_crashed_ones_throttle_through_the_runtime(job, tmp_path):
    cgroup = job.cgroup()
    with surge(), run_manager("active", "cgroupfs", tmp_path) as agent:
        eventually(lambda: (quota_of(cgroup) or QUOTA) < QUOTA)
        checkpoint, container_id = tmp_path / "borrowers.json", job.pod.containers[0].id
        eventually(lambda: checkpoint.exists() and container_id in checkpoint.read_text())
        agent.process.kill()
    assert quota_of(cgroup) < QUOTA
    remount = f'mount -o remount,bind,ro {cgroup.file("cpu.stat").parents[4]} && exec "$@"'
    with run_manager("disabled", "cgroupfs", tmp_path, prefix=("unshare", "--mount", "sh", "-c", remount, "sh")):
        eventually(lambda: quota_of(cgroup) == job.runtimes_record()[0] == QUOTA)


@pytest.mark.parametrize("writer", ["cgroupfs", "cri"])
def test_a_normalized_quota_follows_the_kubelets_resizes_and_a_refused_one_does_not_compound(
    namespace, writer, tmp_path
):
    def resize(limit, request="10m"):
        resources = {"limits": {"cpu": limit}, "requests": {"cpu": request}}
        patch = json.dumps({"spec": {"containers": [{"name": "app", "resources": resources}]}})
        namespace.kubectl("patch", "pod/web", "--subresource=resize", f"--patch={patch}")

    def web():
        return Pod.from_api(namespace.get("pod/web"))

    def agent():
        return run_manager("disabled", writer, tmp_path, "--amplification-mode=active")

    namespace.run(pod("web", container(resources={"limits": {"cpu": "2"}, "requests": {"cpu": "10m"}})))
    cgroup = PodCgroup(namespace, "web")
    try:
        kubectl("annotate", "node/lab", f"{NORMALIZATION_ANNOTATION}=2.00")
        with agent() as first:
            eventually(lambda: quota_of(cgroup) == 100_000)
            for limit in (400, 1600, 200):
                resize(f"{limit}m")
                eventually(lambda limit=limit: quota_of(cgroup) == 50 * limit and not web().resize_state, 60, 0.3)
            resize("1000", request="1000")
            eventually(lambda: web().resize_state in ("deferred", "infeasible"), 60, 0.3)
            assert first.scrape().value("cgpulse_decisions_total", kind="limit", outcome="failed") is None
            first.process.kill()
        with agent() as second, Client(second.grpc) as client:
            kubectl("annotate", "--overwrite", "node/lab", f"{NORMALIZATION_ANNOTATION}=4.00")
            eventually(lambda: quota_of(cgroup) == 5_000)
            kubectl("annotate", "node/lab", f"{NORMALIZATION_ANNOTATION}-")
            eventually(lambda: quota_of(cgroup) == 20_000)
            assert not [event for event in client.events() if event.kind == "limit_conflict"]
        assert web().containers[0].restarts == 0
    finally:
        kubectl("annotate", "node/lab", f"{NORMALIZATION_ANNOTATION}-", f"{CPU_INFO_ANNOTATION}-")
