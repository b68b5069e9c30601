"""The history of the standard node: its size, a query, an export and its steady cost. Under a minute; needs no root.

python -m bench.history
"""

import asyncio
import contextlib
import os
import pty
import statistics
import subprocess
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil

from bench.measure import MIB, cpu_seconds, resident_mib
from bench.report import heading, report
from collector.client import Client, Selector
from collector.history.archive import Archive
from collector.history.minutes import Minutes
from collector.history.roster import Roster
from collector.kube.cluster import Cluster
from collector.loops.problems import Problems
from collector.policy.nodes import Node
from collector.policy.pods import Pod
from collector.sampling.layout import SECOND
from collector.sampling.targets import Identity, Kind
from collector.series.subjects import Subjects
from tests.support.agent import CGPULSE, run_agent
from tests.support.fake_api import api_pod
from tests.support.history import MIDNIGHT, NODE, ONLINE, minute, subject, write_history
from tests.support.node import SteppedNode, at
from tests.support.trees import Tree

CONTAINERS = 110
DAYS = 15
LONG_LIVED = 55  # The others are replaced once a day.
LABELS = {f"app.kubernetes.io/label-{number}": "a-value-of-usual-length" for number in range(8)}


def noisy_minutes(count, random):
    """Harder to compress than a real node: no container is ever idle, and each is throttled."""
    cores, memory = random.lognormal(-3, 1.5, CONTAINERS + 3), random.lognormal(19, 1, CONTAINERS + 3)
    for number in range(count):
        if number % 1440 == 0:
            names = (f"pod-{n}" if n < LONG_LIVED else f"pod-{n}-{number}" for n in range(CONTAINERS))
            pods = [subject(name, f"team-{n % 10}", f"workload-{n}", **LABELS) for n, name in enumerate(names)]
        jobs = [subject(f"job-{number}", "jobs", f"job-{number}", **LABELS)] if number % 5 == 0 else []
        subjects = [NODE, ONLINE, *pods, *jobs]
        noise, size = random.lognormal(0, 0.3, (4, len(subjects))), len(subjects)
        mean, throttled = cores[:size] * noise[0], random.integers(0, 100, size)
        yield minute(
            number,
            subjects,
            cpu_mean_cores=mean,
            cpu_p95_cores=mean * (1 + noise[1]),
            cpu_peak_cores=mean * (1 + noise[1] + noise[2]),
            memory_peak_bytes=memory[:size] * noise[3] // 4096 * 4096,
            cpu_periods=random.integers(100, 600, size),
            cpu_throttled_periods=throttled,
            cpu_throttled_seconds=throttled * noise[1] / 20,
            oom_kills=0,
            cpu_request_cores=cores[:size],
            cpu_limit_cores=10 * cores[:size],
            memory_request_bytes=memory[:size],
            memory_limit_bytes=3 * memory[:size],
        )


def query(agent):
    seconds = []
    with Client(agent.grpc) as client:
        client.status()
        for number in range(30):
            started = time.perf_counter()
            [history] = client.history(Selector(namespaces=f"team-{number % 10}", pods=f"pod-{number}"))
            seconds.append(time.perf_counter() - started)
            assert len(history.times) == DAYS * 1440
    note = f"slowest of 30: {1000 * max(seconds):.0f}"
    report(
        "15 days of one container, all columns, median", 1000 * statistics.median(seconds), "ms", at_most=50, note=note
    )


def export(agent, file):
    """With a terminal for its progress bar, and from the command's start to its exit."""
    near, far = pty.openpty()

    def drain():
        with os.fdopen(near, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
            while terminal.read(4096):
                pass

    threading.Thread(target=drain, daemon=True).start()
    pid, started = agent.process.pid, time.perf_counter()
    cpu_before, resident_before = cpu_seconds(pid), resident_mib(pid)
    with file.open("wb") as out:
        subprocess.run([CGPULSE, "history", f"--grpc={agent.grpc}"], stdout=out, stderr=far, check=True, timeout=300)
    seconds = time.perf_counter() - started
    os.close(far)
    rows = file.read_bytes().count(b"\n") - 1
    assert rows >= DAYS * 1440 * CONTAINERS
    report("Export of the node as CSV", rows / seconds, "rows/s", at_least=500_000, note=f"{rows:,} rows")
    report("  the agent's CPU time for it", cpu_seconds(pid) - cpu_before, "s")
    report("  what it left resident in the agent", resident_mib(pid) - resident_before, "MiB")


def busy_node(folder, random):
    """Real rings, with a minute in which every container's CPU counter moved at every sweep."""
    tree = Tree.v2(folder)
    names = [f"pod-{number}" for number in range(CONTAINERS)]
    for name in names:
        tree.add(name, memory=1 << 20, memory_stat="inactive_file 0", cpu_max="50000 100000", memory_max=1 << 30)
    node, usage = SteppedNode(tree), np.zeros(CONTAINERS + 1, int)
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context((tree.cgroups / name / "cpu.stat").open("wb", 0)) for name in (*names, "")]

        def work(now):
            usage[:-1] += random.integers(1, 10_000, CONTAINERS)
            usage[-1] = usage[:-1].sum()
            for file, usec in zip(files, usage.tolist(), strict=True):
                text = f"usage_usec {usec}\nnr_periods {usec >> 12}\nnr_throttled 0\nthrottled_usec 0\n"
                os.pwrite(file.fileno(), f"{text}user_usec {usec}\nsystem_usec 0\n".encode(), 0)

        work(0)
        node.sample(-1)
        node.run_until(67, work)

    cluster, lent = Cluster("node-1", None, Problems()), {"limits": {"mixer.io/ext-cpu": "1"}}
    pods = [api_pod(name, labels=LABELS, resources=lent if n < 10 else None) for n, name in enumerate(names)]
    cluster.nodes.replace({"uid": Node("node-1")})
    cluster.pods.replace({pod["metadata"]["uid"]: Pod.from_api(pod) for pod in pods})
    for name in names:
        node.targets.identify(
            node.targets.cgroups[f"/{name}"], Kind.CONTAINER, Identity("shop", name, f"uid-{name}", "app")
        )
    return node, Roster(cluster, lambda target: 0)


async def steady_cost(folder, state_dir, random):
    """An hour's worth of minutes and its regrouping, on the full file. A pause before each lets the caches cool."""
    node, roster = busy_node(folder, random)
    subjects, process = Subjects(node.targets), psutil.Process()
    archive = Archive(state_dir / "history", 256 << 20, problems := Problems())
    await archive.open()
    spent, written = 0, process.io_counters().write_chars
    for number in range(DAYS * 1440 + 1, DAYS * 1440 + 61):
        await asyncio.sleep(0.1)
        started, offset_ns = time.process_time(), (MIDNIGHT + 60 * number) * SECOND - at(0)
        [closed] = Minutes(subjects, roster, at(0), offset_ns).advance(at(60), offset_ns)
        await archive.append(closed)
        spent += time.process_time() - started
    assert len(closed.subjects) == CONTAINERS + 2
    assert not problems.messages()
    report("Steady cost, 110 busy containers, 10 of them borrowers", 100 * spent / 3600, "% of a core", at_most=0.02)
    report("  written to the disk", (process.io_counters().write_chars - written) / MIB, "MiB/hour")
    await archive.close([], 30)
    node.close()


def main():
    heading("History")
    random = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        path = write_history(folder / "state", noisy_minutes(DAYS * 1440, random))
        report("15 days of 110 containers, with rollouts and jobs", path.stat().st_size / 1e6, "MB", at_most=150)
        with run_agent(*Tree.v2(folder / "empty").arguments, f"--state-dir={folder}/state") as agent:
            query(agent)
            export(agent, folder / "export.csv")
        asyncio.run(steady_cost(folder / "busy", folder / "state", random))


if __name__ == "__main__":
    main()
