"""The agent with few descriptors, or few rights."""

import os
import resource
import shlex
import sys
import tempfile
from pathlib import Path

from collector.client import Client
from tests.support.agent import eventually, run_agent

NOBODY = 65534


def test_a_low_descriptor_limit_loses_no_cgroup_and_is_reported(sandbox):
    made = [sandbox.child(f"pod{number}") for number in range(100)]
    with run_agent(*sandbox.arguments, prefix=["prlimit", "--nofile=128"]) as agent, Client(agent.grpc) as client:
        made.append(sandbox.child("late"))
        made[-1].run("true")
        eventually(lambda: agent.scrape().value("container_cpu_usage_seconds_total", id="/late"), interval=0.5)
        eventually(lambda: any("ulimit -Hn" in problem for problem in client.status().problems))
        scrape, log = agent.scrape(), agent.log

    for family in ("cpu_usage_seconds_total", "memory_working_set_bytes", "spec_cpu_period", "threads", "processes"):
        assert {each.labels["id"] for each in scrape.find(f"container_{family}")} >= {each.path for each in made}
    assert "Too many open files" not in log


def test_a_limit_that_is_lowered_under_a_running_agent_is_followed(sandbox):
    for number in range(20):
        sandbox.child(f"pod{number}")
    with run_agent(*sandbox.arguments) as agent, Client(agent.grpc) as client:
        client.status()
        resource.prlimit(agent.process.pid, resource.RLIMIT_NOFILE, (96, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        assert agent.get("/healthz")
        sandbox.child("late").run("true")
        eventually(lambda: any("ulimit -Hn" in problem for problem in client.status().problems))
        eventually(lambda: agent.scrape().value("container_cpu_usage_seconds_total", id="/late"), interval=0.5)


def as_nobody():
    """A command prefix. Python or the checkout may be in a private home, so it mounts them, alone, in a public one."""
    needed = sorted({Path(sys.base_prefix), Path(sys.prefix), Path(__file__).parents[4]})
    private = sorted({parent for path in needed for parent in path.parents if not parent.stat().st_mode & 0o001})
    quoted = {number: shlex.quote(str(path)) for number, path in enumerate(needed, 3)}
    script = [
        *(f"exec {number}<{path}" for number, path in quoted.items()),
        *(f"mkdir -p {path} && mount -t tmpfs tmpfs {path}" for path in map(shlex.quote, map(str, private))),
        *(f"mkdir -p {path} && mount -c --bind /proc/self/fd/{number} {path}" for number, path in quoted.items()),
        f'exec setpriv --reuid={NOBODY} --regid={NOBODY} --clear-groups "$@"',
    ]
    return ["unshare", "--mount", "sh", "-ec", "\n".join(script), "sh"]


def test_an_ordinary_user_gets_all_but_the_descriptors_of_others(sandbox):
    web = sandbox.child("web")
    web.start("sleep", "600")
    eventually(lambda: web.number("pids.current"))
    with tempfile.TemporaryDirectory() as state:
        os.chown(state, NOBODY, NOBODY)
        with run_agent(*sandbox.arguments, f"--state-dir={state}", prefix=as_nobody(), cwd="/") as agent:
            assert Path(f"/proc/{agent.process.pid}").stat().st_uid == NOBODY
            scrape = agent.scrape()
            eventually(lambda: "CAP_SYS_PTRACE" in agent.log)

    assert scrape.value("container_cpu_usage_seconds_total", id="/web") > 0
    assert scrape.value("container_memory_working_set_bytes", id="/web") > 0
    assert scrape.value("container_processes", id="/web") == 1
    assert scrape.value("container_file_descriptors", id="/web") is None


def test_from_another_pid_namespace_a_neighbours_processes_are_never_zero(sandbox):
    web = sandbox.child("web")
    web.start("sleep", "600")
    eventually(lambda: web.number("pids.current"))
    with run_agent(*sandbox.arguments, prefix=["unshare", "--pid", "--mount-proc", "--kill-child"]) as agent:
        scrape = agent.scrape()
        agent.process.kill()  # unshare passes no SIGTERM on.

    is_v2 = scrape.value("cgpulse_agent_info", source="v2")
    assert scrape.value("container_threads", id="/web") == 1
    assert scrape.value("container_processes", id="/web") == (1 if is_v2 else None)
    assert scrape.value("container_file_descriptors", id="/web") is None
