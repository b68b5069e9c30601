"""The agent under a real memory limit, on a node with far more cgroups than fit in it."""

from collector.client import Client
from tests.support import cgroups
from tests.support.agent import eventually, run_agent

LEAKED = 8000  # All of them, with their files open, would take well over the limit.


def test_it_stays_within_its_memory_limit_says_why_and_still_measures_new_pods():
    with cgroups.sandbox() as node, cgroups.sandbox() as own:
        leak = node.child("leak")
        for number in range(LEAKED):
            leak.child(str(number))
        own.limit_memory(256 << 20)
        join = ("sh", "-c", f'echo 0 >{own.file("memory.stat").parent}/cgroup.procs; exec "$@"', "sh")
        with run_agent(*node.arguments, "--memory-limit=256Mi", prefix=join) as agent, Client(agent.grpc) as client:
            pod = node.child("kubepods").child("besteffort")
            pod.run("true")
            eventually(
                lambda: agent.scrape("/metrics?groups=cpu").value("container_cpu_usage_seconds_total", id=pod.path)
            )
            eventually(lambda: any("too little memory" in problem for problem in client.status().problems))
            assert any("leaks cgroups" in problem for problem in client.status().problems)
            assert 1000 < agent.scrape("/metrics?groups=agent").value("cgpulse_cgroups") < 2000
