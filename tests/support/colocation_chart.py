"""Colocation from the chart: its values, an online pod that surges, and a namespace that borrows."""

import contextlib

from collector.policy.nodes import LENDING_ANNOTATION, RAW_ALLOCATABLE_ANNOTATION, RESERVE_ANNOTATIONS
from collector.policy.resources import DEFAULT_PROFILE
from tests.support.agent import eventually
from tests.support.cgroups import CGROUP_ROOT
from tests.support.cluster import PodCgroup, container, kubectl, pod, temporary_namespace
from tests.support.lending import LENT_NAMES, advertise, allow_borrowing, traces
from tests.support.release import temporary_release

MI = 2**20
CPU, MEMORY = DEFAULT_PROFILE.cpu_name, DEFAULT_PROFILE.memory_name
SPIN = "while :; do :; done"
ACTIVE = {
    "mode": "active",
    "forecast": "none",
    "reserve": "0%",
    "dead_band": "1%",
    "usage_window": "2s",
    "increase_interval": "1s",
    "throttle_hold": "1s",
    "memory_grace": "2s",
}


@contextlib.contextmanager
def borrowing_namespace():
    with temporary_namespace() as namespace:
        allow_borrowing(namespace)
        yield namespace
        namespace.kubectl("delete", "pods", "--all", "--now")


@contextlib.contextmanager
def release_that_may_lend(image, state_dir):
    with temporary_release(image, state_dir) as made:
        yield made
    eventually(lambda: not made.pods(), 150, 0.3)  # After an outage the kubelet backs off.
    keys = LENDING_ANNOTATION, RAW_ALLOCATABLE_ANNOTATION, *RESERVE_ANNOTATIONS.values()
    kubectl("annotate", "node/lab", *(f"{key}-" for key in keys))
    advertise(dict.fromkeys(LENT_NAMES))


@contextlib.contextmanager
def online_shop(namespace):
    """It runs the online pod `web`, in a namespace that may borrow. Nothing in a test may touch that pod."""
    allow_borrowing(namespace)
    resources = {"requests": {"cpu": "500m", "memory": "1Mi"}, "limits": {"cpu": "2", "memory": "2Gi"}}
    mount, volume = {"name": "heap", "mountPath": "/heap"}, {"name": "heap", "emptyDir": {"medium": "Memory"}}
    namespace.run(pod("web", container(resources=resources, volumeMounts=[mount]), volumes=[volume]))

    def described():
        """Not its conditions, which an outage can change."""
        found = namespace.get("pod/web")
        kept = [found["metadata"].get(key) for key in ("uid", "generation", "labels", "annotations")]
        return kept, found["status"]["containerStatuses"][0]["containerID"]

    before, cgroup = described(), PodCgroup(namespace, "web")
    yield namespace
    after = described(), cgroup.limits()
    namespace.kubectl("delete", "pod/web", "--now")
    assert after == (before, (200_000, 2048 * MI))


@contextlib.contextmanager
def node_comes_first():
    """Beside the other parts of the tests, the node may otherwise get too little CPU for a surge."""
    weight = CGROUP_ROOT / "cpu/cpu.shares"  # Of the cgroup that minicluster made.
    earlier = weight.read_text()
    weight.write_text("8192")
    try:
        yield
    finally:
        weight.write_text(earlier)


@contextlib.contextmanager
def surge(shop):
    start = f"for _ in 1 2; do timeout 120 sh -c '{SPIN}' >/dev/null 2>&1 & echo $!; done"
    spinners = shop.kubectl("exec", "web", "--", "sh", "-c", start).split()
    with node_comes_first():
        yield
    shop.kubectl("exec", "web", "--", "kill", *spinners)


def until_lending(name=CPU):
    eventually(lambda: traces().get(name), 90, 0.5)
