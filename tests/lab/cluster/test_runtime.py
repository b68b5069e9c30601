"""The agent against the node's real containerd, as containers come and go and the runtime stalls."""

import contextlib
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

from collector.client import Client, Selector
from tests.support.agent import eventually
from tests.support.cluster import container, pod, run_node_agent, stopped

MEMORY = "container_memory_usage_bytes"
SECRET = "hunter2-do-not-leak"


def test_a_new_pod_is_named_selectable_and_measured_and_its_secret_goes_nowhere(namespace, tmp_path):
    app = container(
        script="dd if=/dev/zero of=/tmp/layer bs=1M count=8; exec sleep 86400",
        env=[{"name": "PASSWORD", "value": SECRET}],
        resources={"requests": {"cpu": "10m"}},
    )
    arguments = ("--pod-labels=app", "--log-level=debug", f"--state-dir={tmp_path}")
    with run_node_agent(*arguments) as agent, Client(agent.grpc) as client:
        namespace.run(pod("web", app, labels={"app": "shop", "tier": "front"}), pod("other"))
        selector = Selector(namespaces=namespace.name, label_selector="tier in (front)", kinds="container")
        (target,) = eventually(lambda: client.targets(selector))
        assert (target.pod, target.container, target.qos_class) == ("web", "app", "burstable")
        assert (target.image, target.pod_labels) == ("docker.io/lab/busybox:1", {"app": "shop", "tier": "front"})
        assert {qos.qos_class for qos in client.targets(Selector(kinds="qos"))} == {"burstable", "besteffort"}

        def layer(family):
            return agent.scrape().value(family, id=target.path, label_app="shop") or 0

        eventually(lambda: 8 << 20 <= layer("container_fs_usage_bytes") < 9 << 20, timeout=90, interval=1)
        assert 1 <= layer("container_fs_inodes_total") < 100
        saved = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
        assert SECRET not in agent.log + agent.get("/metrics") + saved.decode(errors="replace")


def test_a_restart_leaves_one_instance_and_the_pods_network_goes_on(namespace):
    namespace.run(pod("web", container(script="until test -e /tmp/end; do sleep 0.1; done")))
    with run_node_agent() as agent:

        def ids(family, **labels):
            return [s.labels["id"] for s in agent.scrape().find(family, namespace=namespace.name, **labels)]

        (old,) = eventually(lambda: ids(MEMORY, container="app"))
        network = eventually(lambda: ids("container_network_receive_bytes_total"))
        namespace.kubectl("exec", "web", "--", "sh", "-c", "(sleep 0.5; touch /tmp/end) >/dev/null 2>&1 &")
        eventually(lambda: set(ids(MEMORY, container="app")) - {old}, timeout=90)
        assert len(ids(MEMORY, container="app")) == len(network) == 1
        assert ids("container_network_receive_bytes_total") == network


def test_a_container_that_starts_and_is_killed_while_the_agent_is_held_up_has_its_kill(namespace):
    gate = container("gate", "until test -e /tmp/go; do sleep 0.1; done")
    hog = container("hog", "exec tail /dev/zero", resources={"limits": {"memory": "32Mi"}})
    namespace.apply(pod("web", hog, container(), initContainers=[gate], restartPolicy="Never"))
    namespace.wait("jsonpath={.status.initContainerStatuses[0].started}=true", "pod/web")
    with run_node_agent() as agent:
        agent.process.send_signal(signal.SIGSTOP)
        try:
            namespace.kubectl("exec", "web", "-cgate", "--", "sh", "-c", "(sleep 0.5; touch /tmp/go) >/dev/null 2>&1 &")
            namespace.wait('jsonpath={.status.containerStatuses[?(@.name=="hog")].state.terminated}', "pod/web")
        finally:
            agent.process.send_signal(signal.SIGCONT)
        hog = {"namespace": namespace.name, "container": "hog"}
        assert eventually(lambda: agent.scrape().value("cgpulse_oom_kills_total", **hog)) == 1


def test_with_containerd_stopped_for_30_s_sampling_goes_on_and_names_stay_or_fill_in_later(namespace):
    namespace.run(pod("busy", container(script="while :; do sleep 0.1; done")))
    busy = {"namespace": namespace.name, "pod": "busy", "container": "app", "image": "docker.io/lab/busybox:1"}

    def cpu(agent, **labels):
        return agent.scrape().value("container_cpu_usage_seconds_total", **labels)

    with run_node_agent() as agent, contextlib.ExitStack() as later:
        eventually(lambda: cpu(agent, **busy))
        path = agent.scrape().find(MEMORY, **busy)[0].labels["id"]
        with stopped("containerd"):
            resume_at = time.monotonic() + 30
            late = later.enter_context(run_node_agent())
            assert cpu(late, id=path, pod="") > 0
            while time.monotonic() < resume_at:
                before = cpu(agent, **busy)
                eventually(lambda before=before: cpu(agent, **busy) > before)
                time.sleep(1)
            assert "Cannot ask the container runtime" in late.log
        eventually(lambda: cpu(late, **busy))


@pytest.fixture
def dead_mount(tmp_path):
    """A FUSE filesystem whose server never answers: the kernel blocks statfs on it, as on a lost NFS server."""
    point = tmp_path / "proc/1/root/nfs"
    point.mkdir(parents=True)
    server = os.open("/dev/fuse", os.O_RDWR)
    options = f"fd={server},rootmode=40000,user_id=0,group_id=0"
    subprocess.run(["mount", "-i", "-t", "fuse", "-o", options, "dead", point], pass_fds=[server], check=True)
    yield point
    os.close(server)
    subprocess.run(["umount", "--lazy", "--no-canonicalize", point], check=True)


def test_a_dead_network_mount_costs_only_its_own_series_and_one_thread(dead_mount, tmp_path):
    proc = tmp_path / "proc"
    (proc / "1/mountinfo").write_text(
        "1 0 0:90 / /nfs rw - nfs4 server:/export rw\n2 0 8:1 / / rw - ext4 /dev/sda1 rw\n"
    )
    (proc / "self").symlink_to("/proc/self")
    with run_node_agent(f"--proc-root={proc}") as agent:
        eventually(lambda: "No answer from the filesystems ['server:/export']" in agent.log)
        time.sleep(12)  # Into the next round.
        assert [sample.labels["device"] for sample in agent.scrape().find("container_fs_limit_bytes")] == ["/dev/sda1"]
        tasks = Path(f"/proc/{agent.process.pid}/task")
        assert sum("fuse" in wchan.read_text() for wchan in tasks.glob("*/wchan")) == 1
    assert agent.process.returncode == 0
