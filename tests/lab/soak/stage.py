"""The release with all four switches active, and the pods that stay throughout."""

import contextlib
import json
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from collector.policy.nodes import NORMALIZATION_ANNOTATION, Node
from collector.policy.normalization import CPU_INFO_ANNOTATION, CpuInfo
from tests.lab.soak.agent import Agent, patiently
from tests.support.amplification import NORMALIZATION, ratios
from tests.support.autoscalers import autoscaler, proportional, workload
from tests.support.cluster import Namespace, PodCgroup, container, kubectl, pod, temporary_namespace
from tests.support.colocation_chart import ACTIVE, MI, SPIN, borrowing_namespace, release_that_may_lend
from tests.support.controller import ControllerRelease
from tests.support.lending import allow_borrowing, described, lent
from tests.support.release import Release

MEMBER = {"shared": "slice"}
HELD_BYTES = 256 * MI
RESIZED_SHARES = 150 * 1024 // 1000  # Half of its request.
_FRACTION = "bitflow-resource-limit"
_WORK = "while :; do i=0; while [ $i -lt 30000 ]; do i=$((i+1)); done; sleep 0.2; done"
_SURGE = f"timeout 3 sh -c '{SPIN}' & timeout 3 sh -c '{SPIN}'"
_SURGES = f"dd if=/dev/zero of=/heap/held bs={HELD_BYTES} count=1; while :; do sleep 8; {_SURGE}; done"
_FAKE_CLOCK = {
    "LD_PRELOAD": "/var/lib/cgpulse/libfaketime.so",
    "FAKETIME_TIMESTAMP_FILE": "/var/lib/cgpulse/clock",
    "FAKETIME_CACHE_DURATION": 1,
    "FAKETIME_DONT_FAKE_MONOTONIC": 1,
    "FAKETIME_FORCE_MONOTONIC_FIX": 0,
}


@dataclass
class Stage:
    release: Release
    controller: ControllerRelease
    agent: Agent
    disk: Path
    shop: Namespace  # Online pods. Agents have the right to evict there, so that only their judgement spares them.
    batch: Namespace  # Borrowers, the sharing group, and all that comes and goes.
    real: Node  # As it was before amplification.
    online: dict[str, PodCgroup]
    borrower: PodCgroup
    lent_millicores: int

    def has_no_stray_cgroups(self):
        """The kubelet removes a deleted pod's cgroup a moment later."""
        uids = kubectl("get", "pods", "-A", "--field-selector=status.phase=Running", "-ojsonpath={..metadata.uid}")
        return all(each.name[3:] in uids for each in Path("/sys/fs/cgroup/memory/kubepods").glob("**/pod*"))


def set_clock(disk, offset_seconds):
    """In place, since the disk may be full and the agent may be reading."""
    with (disk / "clock").open("r+") as file:
        file.write(f"{offset_seconds:+09}\n")


@contextlib.contextmanager
def _small_disk():
    with tempfile.TemporaryDirectory(prefix="soak-state-") as name:
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64M", "soak", name], check=True)
        try:
            disk = Path(name)
            library = next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None)
            assert library, "The agent's clock needs libfaketime. Install Debian's package of that name."
            shutil.copy(library, disk / "libfaketime.so")
            (disk / "clock").touch()
            set_clock(disk, 0)
            yield disk
        finally:
            subprocess.run(["umount", "--lazy", name], check=True)


def _node():
    return Node.from_api(described())


@contextlib.contextmanager
def staged(image, record):
    real = _node()
    with contextlib.ExitStack() as stack:
        disk = stack.enter_context(_small_disk())
        annotations = _FRACTION, CPU_INFO_ANNOTATION, NORMALIZATION_ANNOTATION
        stack.callback(kubectl, "annotate", "node/lab", *(f"{key}-" for key in annotations))
        release = stack.enter_context(release_that_may_lend(image, disk))
        shop, batch = stack.enter_context(temporary_namespace()), stack.enter_context(borrowing_namespace())
        stack.callback(shop.kubectl, "delete", "deployments,pods", "--all", "--now", "--wait=false")
        allow_borrowing(shop)
        kubectl("annotate", "node/lab", f"{_FRACTION}=0.2")
        release.values |= {
            "colocation": ACTIVE | {"reserve": "10%"},
            "sharing": {"mode": "active", "namespace": batch.name, "labels": MEMBER, "hold": "2s"},
            "rightsizing": {"mode": "active", "interval": "2s", "checkpoint_interval": "20s"},
            "amplification": {"mode": "active"},
            "controller": {"settings": {"lease_duration": "6s"}, "resources": {"requests": {"cpu": "10m"}}},
        }
        release.apply()
        release.namespace.kubectl("set", "env", "daemonset/cgpulse", *(f"{k}={v}" for k, v in _FAKE_CLOCK.items()))
        agent, controller = Agent(release, record), ControllerRelease(release.namespace)
        agent.wait_for_next()
        controller.wait_until_ready()
        stack.callback(patiently, lambda: _node().allocatable == real.allocatable)
        stack.enter_context(ratios(release, patiently(lambda: CpuInfo.of(_node())).cpu_model))

        millicores = real.allocatable.cpu * 9 // 10 - 600  # So a surge past 600m must throttle it.
        online = _start_pods(shop, batch, real, millicores)
        record.own_quotas = {"web": round(2 * real.allocatable.cpu * 100 / NORMALIZATION), "plain": -1}
        patiently(lambda: online["web"].quota() == record.own_quotas["web"])
        patiently(lambda: int(online["web"].read("memory.usage_in_bytes")) >= HELD_BYTES)
        borrower = PodCgroup(batch, "borrower")
        patiently(lambda: borrower.quota() > 0)
        yield Stage(release, controller, agent, disk, shop, batch, real, online, borrower, millicores)


def _start_pods(shop, batch, real, millicores):
    small = {"requests": {"cpu": "10m"}}
    heap = {"name": "heap", "emptyDir": {"medium": "Memory"}}
    resources = {"requests": {"cpu": "500m"}, "limits": {"cpu": f"{2 * real.allocatable.cpu}m"}}
    web = container(script=_SURGES, resources=resources, volumeMounts=[{"name": "heap", "mountPath": "/heap"}])
    oversized = {"requests": {"cpu": "300m", "memory": "512Mi"}, "limits": {"cpu": "600m", "memory": "1Gi"}}
    batch.apply(
        pod("borrower", container(script=SPIN, resources=lent(str(millicores)))),
        # It would fit if what amplification makes up were lent.
        pod("too-big", container(resources=lent(str(real.allocatable.cpu + 1)))),
        pod("member", labels=MEMBER),
    )
    shop.apply(
        pod("web", web, volumes=[heap]),
        pod("plain", container(script=_WORK, resources=small)),
        workload("sized", container(resources=oversized), terminationGracePeriodSeconds=1),
    )
    batch.wait("condition=Ready", "pod/borrower", "pod/member")
    shop.wait("condition=Available", "deployment/sized")
    shop.wait("condition=Ready", "pod/web", "pod/plain")
    shop.apply(autoscaler("sized", "Auto", proportional(), controlledResources=["cpu"]))
    (sized,) = json.loads(shop.kubectl("get", "pods", "--selector=app=sized", "-ojson"))["items"]
    return {
        "web": PodCgroup(shop, "web"),
        "plain": PodCgroup(shop, "plain"),
        "sized": PodCgroup(shop, sized["metadata"]["name"]),
        "member": PodCgroup(batch, "member"),
    }
