"""kubectl and pod manifests, for tests that run inside `minicluster exec`."""

import contextlib
import json
import os
import signal
import subprocess
import uuid
from pathlib import Path

import psutil

from collector.policy.pods import Pod
from collector.sampling.mounts import find_hierarchies
from tests.support.agent import Scrape, eventually, open_url, run_agent
from tests.support.cgroups import CGROUP_ROOT, Cgroup

KUBELET = "http://127.0.0.1:10255"
IMAGE = "lab/busybox:1"
_PROBES = {
    "kube-apiserver": ("kubectl", "get", "--raw=/readyz"),
    "containerd": ("ctr", "version"),
    "kubelet": ("curl", "--fail", "--noproxy", "*", f"{KUBELET}/healthz"),
}


def kubectl(*arguments, stdin=None):
    done = subprocess.run(["kubectl", *arguments], input=stdin, capture_output=True, text=True)
    assert done.returncode == 0, f"kubectl {' '.join(arguments)}: {done.stderr}"
    return done.stdout


def fetch(url):
    with open_url(url) as response:
        return response.read().decode()


def scrape_kubelet(path="/metrics/cadvisor"):
    return Scrape(fetch(KUBELET + path))


def _pid_file(name):
    file = Path(os.environ["KUBECONFIG"]).with_name(f"{name}.pid")
    assert file.exists(), f"This cluster does not say which process is {name}. Start it with tests/lab/bin/minicluster."
    return file


@contextlib.contextmanager
def stopped(name):
    """The node's kube-apiserver, containerd or kubelet hangs meanwhile."""
    process = psutil.Process(int(_pid_file(name).read_text()))
    process.suspend()
    try:
        yield
    finally:
        process.resume()


@contextlib.contextmanager
def killed(name):
    """The node's kube-apiserver, containerd or kubelet is dead meanwhile, and answers again afterwards."""
    pid_file = _pid_file(name)
    hold = pid_file.with_suffix(".hold")
    hold.touch()
    try:
        os.kill(int(pid_file.read_text()), signal.SIGKILL)
        eventually(lambda: not pid_file.exists())
        yield
    finally:
        hold.unlink()
        eventually(lambda: subprocess.run(_PROBES[name], capture_output=True).returncode == 0, 120, 0.5)


def run_node_agent(*arguments, **options):
    """An agent that has to find the node's runtime by itself."""
    return run_agent(*arguments, finds_runtime=True, **options)


def container(name="app", script="exec sleep 86400", **fields):
    return {"name": name, "image": IMAGE, "imagePullPolicy": "Never", "command": ["sh", "-c", script], **fields}


def pod(name, *containers, labels=None, **spec):
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "labels": labels or {}},
        "spec": {
            "terminationGracePeriodSeconds": 1,
            "automountServiceAccountToken": False,
            "containers": list(containers) or [container()],
            **spec,
        },
    }


class Namespace:
    def __init__(self, name):
        self.name = name

    def kubectl(self, *arguments, stdin=None):
        return kubectl("--namespace", self.name, *arguments, stdin=stdin)

    def apply(self, *objects):
        self.kubectl("apply", "-f-", stdin=json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}))

    def run(self, *pods):
        """Creates the pods and waits until they are ready."""
        self.apply(*pods)
        self.wait("condition=Ready", *(f"pod/{each['metadata']['name']}" for each in pods))

    def wait(self, condition, *objects):
        self.kubectl("wait", f"--for={condition}", "--timeout=240s", *objects)

    def get(self, name):
        return json.loads(self.kubectl("get", name, "--output=json"))


class PodCgroup(Cgroup):
    """A pod's first container, on cgroup v1 as the lab's cluster has it."""

    def __init__(self, namespace, name):
        found = Pod.from_api(namespace.get(f"pod/{name}"))
        path = f"kubepods/{found.qos_class.lower().replace('guaranteed', '')}/pod{found.uid}/{found.containers[0].id}"
        super().__init__({key: folder / path for key, folder in find_hierarchies(CGROUP_ROOT).folders.items()})

    def read(self, file):
        return self.file(file).read_text()

    def quota(self):
        return int(self.read("cpu.cfs_quota_us"))

    def limits(self):
        return self.quota(), int(self.read("memory.limit_in_bytes"))


@contextlib.contextmanager
def temporary_namespace():
    namespace = Namespace(f"test-{uuid.uuid4().hex[:8]}")
    kubectl("create", "namespace", namespace.name)
    try:
        namespace.wait("create", "serviceaccount/default")
        yield namespace
    finally:
        kubectl("delete", "namespace", namespace.name, "--wait=false", "--ignore-not-found")


@contextlib.contextmanager
def nothing_advertised():
    """Before and after. The kubelet admits a pod that is bound to it whatever it asks of a resource that it lacks."""
    absent = dict.fromkeys(["mixer.io/ext-cpu", "mixer.io/ext-memory"])
    patch = json.dumps({"status": {"capacity": absent, "allocatable": absent}})
    withdraw = ("patch", "node/lab", "--subresource=status", "--type=merge", f"--patch={patch}")
    kubectl(*withdraw)
    try:
        yield
    finally:
        kubectl(*withdraw)
