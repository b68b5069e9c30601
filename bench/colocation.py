"""How fast borrowers give way, what online work notices of them, and what that costs. Needs root.

    python -m bench.colocation [--quick] [--set FLAG=VALUE]... [PART...]

`reaction` and `latency` use real cgroups in the kubelet's layout and with its weights, as a node of their own.
`cost` runs only when it is named, and inside `minicluster exec`.
"""

import argparse
import contextlib
import json
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from inotify_simple import INotify, flags

from bench import server
from bench.measure import percent_of_a_core, resident_mib
from bench.report import heading, report
from bench.standard_node import CRI, PODS, standard_pods
from collector.config import Colocation
from tests.support import cluster, objects
from tests.support.agent import Scrape, eventually, run_agent
from tests.support.cgroups import PERIOD_US, SPIN, sandbox
from tests.support.colocated import colocated_node, quota_of, weigh

CORES = os.cpu_count()
DEFAULTS = Colocation()
LENT = 800  # To each of as many borrowers as there are cores: all that the quiet server leaves.
AGENT_REQUEST = 100  # The chart's while it lends, which gives the agent its weight.
BORROWERS = 10


@contextlib.contextmanager
def own_node():
    with (
        tempfile.TemporaryDirectory() as folder,
        sandbox() as top,
        colocated_node(top, Path(folder), 1000 * CORES) as node,
    ):
        yield node


def add_online(node, name, millicores):
    (cgroup,) = node.add_pod(name, objects.container(), qos="burstable" if millicores else "besteffort")
    weigh(node.pods[name], millicores)
    return cgroup


def add_batch(node):
    batch = []
    for index in range(CORES):
        batch += node.add_pod(f"batch-{index}", objects.container(lent_cpu=LENT))
        weigh(node.pods[f"batch-{index}"], 0)
        batch[-1].start(*SPIN)
    return batch


def manage(node, *arguments):
    """The agent is an online pod of the node, and competes for its CPU as one."""
    pod = add_online(node, "agent", AGENT_REQUEST)
    joins = "".join(f"echo 0 >{folder}/cgroup.procs; " for folder in pod.distinct_folders)
    return node.run_agent("active", *arguments, prefix=("sh", "-c", f'{joins}exec "$@"', "sh"))


class Bench:
    def __init__(self, quick, arguments):
        self.quick = quick
        self.arguments = arguments

    def reaction(self):
        heading("From the start of an online surge until the quota is within a step of its final value")
        cases = (
            ("half of the cores", 1000 * CORES, CORES // 2, 0.8, 40, 250),
            ("all cores", 1000 * CORES, CORES, 0.8, 20, 250),
            ("all cores, by a BestEffort pod", 0, CORES, 2, 8, None),
        )
        for what, request, spinners, seconds, count, target in cases:
            with own_node() as node, manage(node, *self.arguments, "--colocation-throttle-hold=300ms"):
                batch, web = add_batch(node)[-1], add_online(node, "web", request)
                load = [web.start(*SPIN) for _ in range(spinners)]
                time.sleep(0.2)
                took = 1000 * np.array([surge(load, batch, seconds) for _ in range(count // (4 if self.quick else 1))])
            note = f"median {np.median(took):.0f}, most {took.max():.0f}, of {len(took)}"
            report(f"A surge on {what}, p95", np.percentile(took, 95), "ms", at_most=target, note=note)

    def latency(self):
        seconds = server.CYCLE_SECONDS * (1 if self.quick else 3)
        heading(f"A server with bursts of load, beside batch work, for {seconds:g} s each")
        alone = self._serve("Alone", seconds, has_batch=False)
        self._serve("Unmanaged batch", seconds, alone=alone)
        for interval in ("10s", "1s"):
            self._serve(f"Managed every {interval}", seconds, f"--interval={interval}", alone=alone)
        self._serve("Managed every 100ms", seconds, "--interval=100ms", alone=alone, has_targets=True)

    def _serve(self, what, seconds, *interval, alone=None, has_batch=True, has_targets=False):
        with own_node() as node, manage(node, *self.arguments, *interval) if interval else contextlib.nullcontext():
            batch, web = add_batch(node) if has_batch else [], add_online(node, "web", 1000 * CORES)
            start = time.monotonic() + 3  # Starting the workers is a surge too.
            command = (sys.executable, "-m", "bench.server")
            workers = [web.start(*command, seed, start, seconds, stdout=subprocess.PIPE) for seed in range(CORES)]
            time.sleep(start - time.monotonic())
            before = np.array([each.cpu_seconds() for each in (node.sandbox, *batch)])
            times = psutil.cpu_times_percent(seconds)
            used, *borrowed = (np.array([each.cpu_seconds() for each in (node.sandbox, *batch)]) - before) / seconds
            latencies = 1000 * np.concatenate([json.loads(worker.communicate()[0]) for worker in workers])
        p50, p99 = np.percentile(latencies, [50, 99])
        note = f"median {p50:.1f} ms" + (f", p99 {p99 / alone - 1:+.0%} on alone" if alone else "")
        report(f"{what}: the server's p99", p99, "ms", at_most=1.1 * alone if has_targets else None, note=note)
        if batch:
            share = 100 * sum(borrowed) / (CORES * float(1 - DEFAULTS.reserve) - (used - sum(borrowed)))
            note = f"{sum(borrowed):.2f} cores"
            report("  batch work done", share, "% lendable", at_least=70 if has_targets else None, note=note)
        elsewhere = max(0, 100 - times.idle - times.iowait - 100 * used / CORES)  # More than a few spoil the run.
        report("  the node's utilisation", 100 * used / CORES, "%", note=f"{elsewhere:.0f}% more went elsewhere")
        return p99

    def cost(self):
        assert socket.gethostname() == "lab", "Run this part through `tests/lab/bin/minicluster exec`."
        heading(f"What colocation adds on the standard node: {PODS} pods, and {BORROWERS} borrowers")
        watch = (CRI, "--watch-pods", "--node-name=lab", f"--kubeconfig={os.environ['KUBECONFIG']}")
        lent = {"limits": {"mixer.io/ext-cpu": "50", "mixer.io/ext-memory": "32Mi"}}
        job = cluster.container(script="mkfifo /tmp/f; while :; do read -t 0.5 x <>/tmp/f; done", resources=lent)
        with standard_pods(), cluster.temporary_namespace() as namespace, cluster.nothing_advertised():
            cluster.kubectl("label", "namespace", namespace.name, "cgpulse.io/borrow=true")
            namespace.run(*(cluster.pod(f"job-{index}", job, nodeName="lab") for index in range(BORROWERS)))
            with run_agent(*watch) as off, run_agent(*watch, "--colocation-mode=active", *self.arguments) as on:
                time.sleep(5 if self.quick else 25)  # Until the pods' start has left the usage window.
                pids, seconds = {"off": off.process.pid, "on": on.process.pid}, 20 if self.quick else 60
                writes = api_writes()
                used = percent_of_a_core(pids, seconds)
                writes = api_writes() - writes
                note = f"{used['off']:.2f} without, {used['on']:.2f} with"
                report("CPU added", used["on"] - used["off"], "% of a core", at_most=0.5, note=note)
                without, with_it = map(resident_mib, pids.values())
                note = f"{without:.0f} without, {with_it:.0f} with"
                report("Resident memory added", with_it - without, "MiB", at_most=25, note=note)
                report("API writes", writes * 60 / seconds, "a minute", at_most=3)


def surge(load, batch, seconds):
    """Seconds. A quota's time is when this process hears of it, which errs late."""
    full = LENT * PERIOD_US // 1000
    for process in load:
        process.send_signal(signal.SIGSTOP)
    eventually(lambda: quota_of(batch) == full)
    time.sleep(random.uniform(0.1, 0.2))  # Any phase of the sweeps and of the quota's period.
    with INotify() as inotify:
        inotify.add_watch(batch.file("cpu.max" if batch.is_v2 else "cpu.cfs_quota_us"), flags.MODIFY)
        quotas, start = [(0, quota_of(batch))], time.monotonic()
        for process in load:
            process.send_signal(signal.SIGCONT)
        while (left := start + seconds - time.monotonic()) > 0:
            if inotify.read(timeout=round(1000 * left)):
                quotas.append((time.monotonic() - start, quota_of(batch)))
    final = min(quota for _, quota in quotas)
    if final == full:
        return seconds
    return next(at for at, quota in quotas if quota - final <= full / DEFAULTS.throttle_steps)


def api_writes():
    """As the API server counts them, so with the kubelet's own patch of its status, once in five minutes."""
    requests = Scrape(cluster.kubectl("get", "--raw", "/metrics")).find("apiserver_request_total")
    return sum(
        each.value
        for each in requests
        if each.labels["verb"] in ("POST", "PUT", "PATCH", "APPLY")
        and (each.labels["resource"] in ("nodes", "events") or each.labels["subresource"] == "eviction")
    )


PARTS = ("reaction", "latency", "cost")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="short runs, for tuning")
    parser.add_argument("--set", action="append", default=[], metavar="FLAG=VALUE", help="for the agent")
    parser.add_argument("parts", nargs="*", default=PARTS[:2], metavar="PART", help=", ".join(PARTS))
    arguments = parser.parse_args()
    bench = Bench(arguments.quick, [f"--{each}" for each in arguments.set])
    for part in arguments.parts:
        getattr(bench, part)()


if __name__ == "__main__":
    main()
