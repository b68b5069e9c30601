"""Real kills and real throttling, with no container runtime to ask."""

import re
import signal

import pytest

from collector.client import Selector
from tests.support.agent import eventually
from tests.support.cgroups import SPIN
from tests.support.desk import cgpulse

MIB = 1 << 20
HOG = ("dd", "if=/dev/zero", "of=/dev/null", "bs=64M", "count=1")


def kills_below(agent, pod):
    found = agent.scrape("/metrics?groups=totals").find("cgpulse_oom_kills_total")
    return {each.labels["id"]: each.value for each in found if each.value and each.labels["id"].startswith(pod.path)}


@pytest.mark.race  # On v1 its witness is the machine's count of kills, which other tests would raise.
def test_each_kill_counts_once_whether_its_cgroup_goes_at_once_or_stays(agent, client, pod):
    def kill_in(name):
        victim = pod.child(name)
        victim.limit_memory(32 * MIB)
        if victim.is_v2:
            victim.write("memory.oom.group", 1)  # As the kubelet sets it.
        eventually(lambda: agent.scrape().value("container_spec_memory_limit_bytes", id=victim.path) == 32 * MIB)
        assert victim.run(*HOG) == -signal.SIGKILL
        return victim

    kill_in("gone").remove()
    eventually(lambda: kills_below(agent, pod))
    kill_in("stays")
    eventually(lambda: len(kills_below(agent, pod)) == 2)
    kill_in("last")  # By when the recorder has had every chance to count the first two again.
    eventually(lambda: len(kills_below(agent, pod)) == 3)

    paths = [f"{pod.path}/{name}" for name in ("gone", "stays", "last")]
    assert kills_below(agent, pod) == dict.fromkeys(paths, 1)
    assert [event.subject.path for event in client.events(Selector(subtrees=pod.path), "oom_kill")] == paths


def test_real_throttling_is_recorded_and_explained(agent, client, pod):
    pod.limit_cpu(0.05)
    pod.start(*SPIN)
    eventually(lambda: client.events(Selector(paths=pod.path), "throttling"), timeout=90, interval=0.5)
    assert agent.scrape().value("cgpulse_cpu_longest_throttling_seconds", id=pod.path) >= 0.2

    told = cgpulse("explain", "--grpc", agent.grpc, "--path", pod.path, "-e", "throttling", "-o", "html").stdout
    assert "held at its limit of 0.05 cores" in told
    # On a crowded machine it also waits for a CPU, which no limit would cure.
    assert 0.1 <= float(re.search(r"A limit of about ([\d.]+) core", told)[1]) <= 2
