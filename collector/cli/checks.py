"""The doctor's examination of a host."""

import asyncio
import os
import resource
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from inotify_simple import INotify

from collector.cli.text import counted
from collector.client import Client, ClientError, Unreachable
from collector.config import Settings
from collector.errors import UserError
from collector.runtime.cri import Cri, CriError, NoRuntimeError, cri_for
from collector.runtime.machine import host_root
from collector.sampling.budget import descriptors_needed
from collector.sampling.files import UNIFIED
from collector.sampling.metrics import BY_NAME, METRICS
from collector.sampling.plan import HOST_PID_NAMESPACE, Layout, Plan
from collector.sampling.session import plan_for

Verdict = Literal["ok", "note", "warning", "error"]
Result = tuple[Verdict, str]

_LIMIT_FILES_WATCHED = 2


class Finding(NamedTuple):
    check: str
    verdict: Verdict
    message: str


def examine(settings: Settings, client: Client) -> Iterator[Finding]:
    try:
        plan = plan_for(settings.cgroup_root, settings.proc_root)
    except UserError as error:
        yield Finding("cgroups", "error" if settings.source == "cgroupfs" else "note", str(error))
    else:
        roots = set(plan.hierarchies.folders.values())
        count = len({Path(folder).relative_to(root) for root in roots for folder, _, _ in os.walk(root)})
        yield Finding("cgroups", *_cgroups(plan, settings.cgroup_root, count))
        yield Finding("controllers", *_controllers(plan))
        yield Finding("pressure", *_pressure(plan))
        yield Finding("block I/O", *_block_io(plan))
        yield Finding("descriptors", *_descriptors(count))
        yield Finding("inotify", *_inotify(settings.proc_root, count * (len(roots) + _LIMIT_FILES_WATCHED)))
        yield Finding("processes", *_processes(settings.proc_root))
    yield Finding("runtime", *_runtime(settings))
    yield Finding("agent", *_agent(client))


def _cgroups(plan: Plan, root: Path, count: int) -> Result:
    hierarchies = plan.hierarchies
    found = f"{count} cgroups ({hierarchies.version}) in {root}"
    if not hierarchies.is_live:
        return "note", f"{found}, which is a copy and not the kernel's own files."
    # The true root lacks this file.
    if UNIFIED in hierarchies.folders and (hierarchies.folders[UNIFIED] / "cgroup.events").exists():
        return "note", f"{found}, which is part of the host's tree. For all of it, mount the host's /sys/fs/cgroup."
    return "ok", f"{found}."


def _controllers(plan: Plan) -> Result:
    if missing := plan.missing_controllers():
        return "warning", " ".join(missing.values())
    return "ok", f"cpu, memory, io and pids. This host provides {sum(map(plan.provides, METRICS))} metrics."


def _read_at_root(plan: Plan, layout: Layout, metric: str) -> bytes | None:
    read = layout.get(BY_NAME[metric])
    try:
        return (plan.folder(read.files[0]) / read.files[0].name).read_bytes() if read else None
    except OSError:
        return None


def _pressure(plan: Plan) -> Result:
    metric = "pressure_cpu_waiting_seconds"
    if not _read_at_root(plan, plan.root, metric):
        return "warning", "The kernel reports no pressure (PSI). Boot a kernel that has CONFIG_PSI with psi=1."
    if BY_NAME[metric] not in plan.ordinary:
        return "warning", "For the node only: the pressure of each cgroup needs cgroup v2, alone or beside v1."
    return "ok", "The kernel reports pressure (PSI) for the node and for cgroups in the v2 tree."


def _block_io(plan: Plan) -> Result:
    content = _read_at_root(plan, plan.ordinary, "disk_read_bytes")
    if content is None:
        return "warning", (
            "Block I/O is not accounted to cgroups. It needs the io controller (on v1, blkio), and on v1 a kernel "
            "with CONFIG_BLK_DEV_THROTTLING."
        )
    if disks := {line.split()[0] for line in content.splitlines() if line[:1].isdigit()}:
        return "ok", f"Accounted for {counted(len(disks), 'block device')}."
    if "blkio" not in plan.hierarchies.folders:
        return "note", "No disk has been used yet."
    return "warning", (
        "No disk is accounted. On cgroup v1, recent kernels start to count a disk once any cgroup has had a limit "
        "on it: write 'MAJOR:MINOR 0', which limits nothing, to a cgroup's blkio.throttle.read_bps_device."
    )


def _descriptors(cgroups: int) -> Result:
    _, limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = descriptors_needed(cgroups)
    if limit < needed:
        return "warning", (
            f"The hard limit on open files is {limit}, so sampling may reopen files and cost more CPU. "
            f"Raise it (ulimit -Hn, or LimitNOFILE in a systemd unit) to {needed} or more."
        )
    return "ok", f"The hard limit on open files is {limit}; up to {needed} are needed."


def _inotify(proc_root: Path, needed: int) -> Result:
    late = "so new cgroups would be found seconds late"
    try:
        INotify().close()
    except OSError:
        return "warning", f"This user has no inotify instance left, {late}. Raise fs.inotify.max_user_instances."
    try:
        limit = int((proc_root / "sys/fs/inotify/max_user_watches").read_text())
    except (OSError, ValueError):
        return "note", f"Up to {needed} watches are needed. The limit cannot be read from {proc_root}."
    if limit < needed:
        return "warning", f"A user may have {limit} watches, {late}. Raise fs.inotify.max_user_watches over {needed}."
    return "ok", f"A user's programs may have {limit} watches in all; up to {needed} are needed."


def _processes(proc_root: Path) -> Result:
    try:
        is_hosts = (proc_root / "1/ns/pid").readlink().name == HOST_PID_NAMESPACE
        next((proc_root / "1/fd").iterdir(), None)
    except OSError as error:
        return "warning", (
            f"Cannot look into {proc_root}/1 ({error.strerror}), so other users' descriptors and sockets may not "
            "be counted. Run as root with CAP_SYS_PTRACE and CAP_DAC_READ_SEARCH."
        )
    if not is_hosts:
        return "note", (
            f"{proc_root} shows one PID namespace, so other pods' processes and network are not measured. "
            "For those, run in the host's (hostPID: true)."
        )
    return "ok", "Every process's descriptors, sockets and network can be read."


async def _count_pods(cri: Cri) -> int:
    try:
        return len(await cri.sandboxes())
    finally:
        await cri.close()


def _runtime(settings: Settings) -> Result:
    unnamed = "so cgroups have no pod or container names"
    cri = cri_for(settings.cri_socket, host_root(settings.proc_root))
    if cri is None:
        return "note", f"Switched off, {unnamed}."
    try:
        pods = asyncio.run(_count_pods(cri))
    except CriError as error:
        verdict: Verdict = "note" if isinstance(error, NoRuntimeError) and not settings.cri_socket else "warning"
        return verdict, (
            f"No container runtime answers ({error}), {unnamed}. On a Kubernetes node, run as root and point "
            "--cri-socket at the kubelet's runtime endpoint."
        )
    return "ok", f"{cri.runtime_name} {cri.runtime_version} answers, with {counted(pods, 'pod')}."


def _agent(client: Client) -> Result:
    try:
        status = client.status()
    except ClientError as error:
        return "note" if isinstance(error, Unreachable) else "warning", str(error)
    answer = f"cgpulse {status.version} answers at {client.address}"
    if status.problems:
        return "warning", f"{answer}, and reports: {' '.join(status.problems)}"
    return "ok", f"{answer}."
