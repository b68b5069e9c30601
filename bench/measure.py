"""What a process costs: user and system time of all its threads, to the nanosecond."""

import contextlib
import re
import statistics
import subprocess
import time
from pathlib import Path

import psutil

MIB = 2**20


def cpu_seconds(pid):
    return time.clock_gettime(~pid << 3 | 2)  # What clock_getcpuclockid(3) gives.


def resident_mib(pid):
    return psutil.Process(pid).memory_info().rss / MIB


def peak_resident_mib(pid):
    return int(re.search(r"VmHWM:\s*([0-9]+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def percent_of_a_core(pids, seconds, runs=1):
    """For each name, the median over several runs. All are measured over the same stretches of time."""
    shares = {name: [] for name in pids}
    for _ in range(runs):
        started, before = time.monotonic(), {name: cpu_seconds(pid) for name, pid in pids.items()}
        time.sleep(seconds)
        for name, pid in pids.items():
            shares[name].append(100 * (cpu_seconds(pid) - before[name]) / (time.monotonic() - started))
    return {name: statistics.median(values) for name, values in shares.items()}


@contextlib.contextmanager
def background(*argv, **popen):
    with subprocess.Popen(list(map(str, argv)), **popen) as process:
        try:
            yield process
        finally:
            process.kill()
