"""Cgroups that come, change and go."""

import os
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from collector.client import Selector
from tests.support.agent import eventually, run_agent

MIB = 2**20
USAGE = "container_cpu_usage_seconds_total"


def held_by(pid):
    """Descriptors of cgroup files and inotify watches, as the kernel lists them."""
    descriptors = watches = 0
    for link in Path(f"/proc/{pid}/fd").iterdir():
        try:
            descriptors += "cgpulse-test-" in str(link.readlink())
            watches += (link.parents[1] / "fdinfo" / link.name).read_text().count("inotify wd:")
        except FileNotFoundError:
            continue
    return descriptors, watches


def test_a_cgroup_removed_under_open_files_leaves_no_partial_sample_and_no_error(sandbox, stepped):
    web, node = sandbox.child("web"), stepped(skip=False)
    web.run("true")
    node.sample(0)
    before, used = node.sampler.stats(), node.value("/web", "cpu_usage_seconds")

    web.remove()
    node.session.discovery.handle_events, tell_discovery = lambda: None, node.session.discovery.handle_events
    node.run_until(12)

    assert node.value("/web", "cpu_usage_seconds") == used > 0
    assert node.value("/web", "memory_usage_bytes") is not None
    assert node.sampler.stats().failures == before.failures
    tell_discovery()
    node.sample(13)
    assert "/web" not in node.targets.cgroups
    assert node.sampler.stats().descriptors < before.descriptors


def test_removals_that_race_with_the_sampling_threads_are_no_errors(sandbox):
    sandbox.child("stays")
    with run_agent(*sandbox.arguments, "--interval=10ms", "--detail-interval=100ms") as agent:
        errors, held, log = agent.scrape().find("cgpulse_read_errors_total"), held_by(agent.process.pid), agent.log
        for batch in range(30):
            made = [sandbox.child(f"{batch}-{number}") for number in range(10)]
            time.sleep(batch * 0.002)  # Each batch goes at another stage of its discovery.
            for cgroup in made:
                cgroup.remove()

        eventually(lambda: agent.scrape().value("cgpulse_cgroups") == 2 and held_by(agent.process.pid) == held)
        after = agent.scrape().find("cgpulse_read_errors_total")
        assert [error for error in after if error.labels not in [known.labels for known in errors]] == []
        assert "Cannot" not in agent.log.removeprefix(log)


def test_a_crash_loop_of_5000_cgroups_leaves_nothing_behind(sandbox, stepped):
    sandbox.child("stays")
    node, process = stepped(skip=True), psutil.Process()
    node.sample(0)
    held = held_by(process.pid)

    def crash_loop(count):
        for _ in range(count // 100):
            made = [sandbox.child(str(number)) for number in range(100)]
            node.sample(node.seconds + 10)
            assert node.value("/99", "memory_usage_bytes") is not None
            for cgroup in made:
                cgroup.remove()
            node.sample(node.seconds + 10)
        node.sample(node.seconds + 100)
        return process.memory_info().rss

    # A leak shows in every round. The allocator and the kernel's huge pages make single steps.
    assert np.median(np.diff([crash_loop(1000) for _ in range(5)])) < MIB / 2
    assert held_by(process.pid) == held
    assert not node.targets.ended
    # Nothing ran in them, so only the sampler could keep them dying.
    eventually(lambda: sandbox.number("cgroup.stat", "nr_dying_descendants") == 0, timeout=120)


def test_a_recreated_cgroup_is_a_new_target_whose_counters_start_afresh(agent, client, pod):
    old = pod.child("web")
    old.run("true")
    eventually(lambda: agent.scrape().value(USAGE, id=old.path))
    (first,) = client.targets(Selector(paths=old.path, kinds="cgroup"))

    old.remove()
    new = pod.child("web")

    eventually(lambda: agent.scrape().value(USAGE, id=new.path) == 0)
    (second,) = client.targets(Selector(paths=new.path, kinds="cgroup"))
    assert second.id > first.id
    (samples,) = eventually(lambda: list(client.query(Selector(ids=[second.id]), "cpu_usage_seconds")))
    assert set(samples.series["cpu_usage_seconds"].values) == {0}


def test_start_times_do_not_move_when_the_agent_restarts(sandbox):
    def start_times():
        with run_agent(*sandbox.arguments) as agent:
            return {each.labels["id"]: each.value for each in agent.scrape().find("container_start_time_seconds")}

    made_at, pod = time.time(), sandbox.child("pod")
    first = start_times()
    time.sleep(1.1)
    pod.limit_cpu(1)
    pod.child("later")
    second = start_times()

    assert made_at - 2 < first["/pod"] == second["/pod"] < second["/pod/later"]
    assert first["/"] == second["/"]


@pytest.mark.parametrize("controllers", ["cpu io memory pids", "memory pids"], ids=["all", "systemd_default"])
def test_a_changed_limit_is_read_at_once(sandbox, stepped, controllers):
    web, node = sandbox.child("pod").child("web", controllers), stepped(skip=True)
    node.sample(0)

    web.limit_memory(64 * MIB)
    node.sample(0.1)
    assert node.value(web.path, "memory_limit_bytes") == 64 * MIB

    if "cpu" in controllers:
        web.limit_cpu(0.5)
        node.sample(0.2)
        assert node.value(web.path, "cpu_quota_microseconds") == 50_000


def test_odd_names_come_through_as_text(agent, client, pod):
    plain = ['a "quoted" name', "back\\slash", "x\\x2dy.slice", "{a=b},c", "tab\there", "naïve-日本", "%s%n", "n" * 255]
    shown = {name: name for name in plain} | {os.fsdecode(b"bad\xff"): "bad\\xff"}
    for name in shown:
        pod.child(name).run("true")
    paths = {f"{pod.path}/{name}" for name in shown.values()}

    eventually(lambda: paths <= {each.labels["id"] for each in agent.scrape().find(USAGE) if each.value > 0})
    assert {target.path for target in client.targets(Selector(subtrees=pod.path))} == {pod.path, *paths}
