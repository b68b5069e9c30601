"""A surge of online memory under a real ceiling: the agent frees a borrower's memory in time, or the kernel kills.

The ceiling is a cgroup of the test's own, so the test plays the kubelet: it kills a pod when its grace period is over.
"""

import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support import cgroups
from tests.support.agent import eventually
from tests.support.colocated import colocated_node, weigh
from tests.support.objects import MI, container

pytestmark = pytest.mark.race

CEILING, BORROWED, SURGE = 3072, 1000, 2500  # MiB.
SURGE_PER_SECOND = 350  # It crosses the reserve in less than the grace period.
TAKE = """
import sys, time
total, per_second = map(int, sys.argv[1:])
held, started = [], time.monotonic()
for taken in range(0, total, 4):
    held.append(b"x" * (4 << 20))
    time.sleep(max(0, started + taken / per_second - time.monotonic()))
print("held", flush=True)
time.sleep(600)
"""


def take(cgroup, mebibytes, per_second=10**6):
    return cgroup.start(sys.executable, "-Sc", TAKE, mebibytes, per_second, stdout=subprocess.PIPE)


@pytest.mark.parametrize("mode", ["dry-run", "active"])
def test_a_surge_meets_the_oom_killer_unless_the_agent_evicts(mode, tmp_path):
    with cgroups.sandbox() as top, colocated_node(top, tmp_path, 2000, CEILING * MI) as node:
        top.limit_memory(CEILING * MI)
        weigh(node.classes["besteffort"], 2000)  # At its real weight, exiting can take seconds on a busy machine.
        (web,) = node.add_pod("web", container(requests={"memory": "1Mi"}), qos="burstable")
        (job,) = node.add_pod("job", container(lent_memory=f"{BORROWED + 16}Mi"))
        borrower = take(job, BORROWED)
        assert borrower.stdout.readline()
        Path(f"/proc/{borrower.pid}/oom_score_adj").write_text("1000")  # As the kubelet does for BestEffort.
        with node.run_agent(mode, "--colocation-forecast=none") as agent:
            eventually(lambda: agent.scrape().value("cgpulse_lending_memory_bytes", figure="borrowed") > 0)
            surge = take(web, SURGE, SURGE_PER_SECOND)
            if mode == "active":
                [eviction] = eventually(lambda: [body for what, body in node.api.writes if what == "eviction"])
                time.sleep(eviction["deleteOptions"]["gracePeriodSeconds"])
                job.stop()
            surge.stdout.readline()
            kills = [
                each.number("memory.events" if top.is_v2 else "memory.oom_control", "oom_kill") for each in (web, job)
            ]
    assert (sum(kills) > 0) == (mode == "dry-run")
