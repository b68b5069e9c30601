"""What really happened, from the kernel's own files and from the API. Nothing here asks cgpulse."""

import contextlib
import os
import re
import select
import time
from collections import Counter, deque
from pathlib import Path

from collector.policy.quantity import parse_bytes
from tests.lab.soak.crew import every
from tests.lab.soak.record import Books, Kill, Online
from tests.lab.soak.stage import HELD_BYTES, RESIZED_SHARES
from tests.support.colocation_chart import CPU, MEMORY
from tests.support.lending import described

_ASKING_SECONDS = 3
_POD_LOGS = Path("/var/log/pods")
_KILL = re.compile(r"oom-kill:.*,task_memcg=\S*/kubepods/\S*pod([0-9a-f-]{36})/([0-9a-f]{64}),")


def witnesses(stage, record):
    record.acted = Counter()
    return (
        every(0.05, lambda: _read_cpu(record)),
        every(0.1, lambda: _read_limits(stage, record)),
        every(2, lambda: _read_books(stage, record)),
        lambda stop: _follow_kills(record, stop),
    )


def _read_cpu(record):
    nanos = int(Path("/sys/fs/cgroup/cpuacct/kubepods/cpuacct.usage").read_text())
    record.kernel_cpu.append((time.monotonic(), nanos / 1e9))


def _read_limits(stage, record):
    quotas = {}
    for name, cgroup in stage.online.items():
        try:
            quotas[name] = cgroup.quota()
            record.online.append(Online(name, quotas[name], int(cgroup.read("cpu.stat").split()[3])))
        except FileNotFoundError:
            record.online.append(Online(name, None, None))
    quota, lent = stage.borrower.quota(), stage.lent_millicores * 100
    record.borrowed_quotas.append((quota, lent))
    record.acted["colocation"] += quota > 0
    record.acted["sharing"] += quotas.get("member", -1) > 0
    record.acted["rightsizing"] += int(stage.online["sized"].read("cpu.shares")) == RESIZED_SHARES


def _read_books(stage, record):
    allocatable, real = described()["status"]["allocatable"], stage.real.allocatable
    record.acted["amplification"] += parse_bytes(allocatable["memory"]) > real.memory
    limits = [
        container["resources"].get("limits", {})
        for pod in stage.batch.get("pods")["items"]
        if pod["spec"].get("nodeName") and pod["status"]["phase"] in ("Pending", "Running")
        for container in pod["spec"]["containers"]
    ]
    for name, total, online in ((CPU, real.cpu, 0), (MEMORY, real.memory, HELD_BYTES)):
        placed = sum(parse_bytes(each.get(name, "0")) for each in limits)
        record.books.append(Books(name, total, online, parse_bytes(allocatable.get(name, "0")), placed))


def _follow_kills(record, stop):
    """From the kernel's log, since a killed container's counter goes with it."""
    recent = deque()
    with Path("/dev/kmsg").open("rb", buffering=0) as log:
        log.seek(0, os.SEEK_END)
        while not stop.is_set():
            line = log.read(8192).decode(errors="replace") if select.select([log], [], [], 0.2)[0] else ""
            record.machine_kills += "Killed process" in line
            if found := _KILL.search(line):
                for folder in _POD_LOGS.glob(f"*_{found[1]}"):
                    record.kills.append(Kill(time.monotonic(), folder.name.split("_")[1], found[2]))
                    recent.append(record.kills[-1])
            while recent and recent[0].at < time.monotonic() - _ASKING_SECONDS:
                if not runtime_knows((kill := recent.popleft()).container_id):
                    record.forgotten.add(kill)


def runtime_knows(container_id):
    return Path("/var/lib/containerd/io.containerd.grpc.v1.cri/containers", container_id).exists()


def log_keeper(namespace, folder, record):
    """A job. It holds the logs of the release's pods open, since the kubelet deletes them with each pod."""

    def job(stop):
        with contextlib.ExitStack() as stack:
            files = {}
            while not stop.wait(0.5):
                with contextlib.suppress(FileNotFoundError):
                    for path in set(_POD_LOGS.glob(f"{namespace.name}_*/*/*.log")) - files.keys():
                        files[path] = stack.enter_context(path.open(errors="replace"))
            for path, file in files.items():
                name, text = f"{path.parts[-3].split('_')[1]}-{path.name}", file.read()
                (folder / name).write_text(text)
                record.log_lines += text.count("\n")
                record.tracebacks += [f"in {name}"] * ("Traceback" in text)

    return job
