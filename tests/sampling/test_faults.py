"""A file that is missing, unreadable, garbled or slow costs only its own metrics."""

import contextlib
import fcntl
import signal
import time

import pytest

from collector.client import Client, Selector
from collector.sampling.metrics import Table
from collector.sampling.native import Notice, NoticeKind
from tests.support.agent import eventually, run_agent
from tests.support.node import at
from tests.support.trees import Tree

GARBAGE = [b"", b"\n", b"12x\n", b"-5\n", b"1e9\n", b"\xff\xfe\x00", b"99999999999999999999999\n", b"max\n"]


@pytest.mark.parametrize("garbage", GARBAGE)
def test_a_garbled_file_is_absent_and_counted_until_it_heals(tree, node, garbage):
    tree.add("/web", usage_usec=10**6, memory=4096)
    node.sample(0)
    tree.write("/web", {"memory.current": garbage})
    node.sample(0.1)
    scrape = node.scrape()
    assert scrape.value("container_memory_usage_bytes", id="/web") is None
    assert scrape.value("container_cpu_usage_seconds_total", id="/web") == 1
    assert scrape.value("cgpulse_read_errors_total", file="memory.current", reason="garbled") == 1

    tree.write("/web", {"memory.current": 8192})
    node.sample(0.2)
    assert node.value("/web", "memory_usage_bytes") == 8192
    node.session.upkeep()
    assert "Cannot parse memory.current of '/web'" in node.session.problems.messages()[0]
    node.sample(70)
    node.session.upkeep()
    assert not node.session.problems.messages()


def test_a_missing_file_is_counted_once_and_found_when_it_appears(tree, node):
    tree.add("/web", memory=4096)
    node.sample(0)
    node.run_until(30)
    assert node.value("/web", "threads") is None
    assert node.scrape().value("cgpulse_read_errors_total", file="pids.current", reason="missing") == 1

    tree.write("/web", {"pids.current": 3})
    node.run_until(41)
    assert node.value("/web", "threads") == 3


def test_an_unreadable_file_is_logged_once_and_not_tried_at_each_sweep(tree, node, caplog):
    tree.add("/web", memory=4096, io_pressure="some avg10=0.00 total=2000000\nfull avg10=0.00 total=0")
    (tree.cgroups / "web/cpu.pressure").symlink_to(tree.proc)  # Opens, and then every read fails.
    node.sample(0)
    node.run_until(60)
    scrape = node.scrape()
    assert scrape.value("container_pressure_cpu_waiting_seconds_total", id="/web") is None
    assert scrape.value("container_pressure_io_waiting_seconds_total", id="/web") == 2
    assert 1 <= scrape.value("cgpulse_read_errors_total", file="cpu.pressure", reason="unreadable") <= 10
    assert caplog.text.count("cpu.pressure") == 1


def test_a_missing_controller_is_named_and_gives_no_zeros(tmp_path, make_node, caplog):
    tree = Tree.v2(tmp_path, controllers="cpu io pids")
    tree.write("/web", {"cpu.stat": "usage_usec 1000000"})
    node = make_node(tree)
    node.sample(0)
    scrape = node.scrape()
    assert scrape.value("container_cpu_usage_seconds_total", id="/web") == 1
    assert "container_memory" not in scrape.text
    assert "The memory cgroup controller is missing" in caplog.text
    assert "memory cgroup controller" in node.session.problems.messages()[0]


def test_a_cgroup_removed_between_two_reads_leaves_no_partial_sample_and_no_error(tree, node, caplog):
    tree.add("/web", usage_usec=10**6, memory=4096)
    node.sample(0)
    failures = node.sampler.stats().failures
    tree.write("/web", {"cpu.stat": "usage_usec 2000000"})
    (tree.cgroups / "web/memory.current").unlink()  # rmdir takes the files first.
    node.sample(0.1)
    assert (node.value("/web", "cpu_usage_seconds"), node.value("/web", "memory_usage_bytes")) == (1, 4096)

    tree.remove("/web")
    node.sample(0.2)
    assert "/web" not in node.targets.cgroups
    assert node.sampler.stats().failures == failures
    assert caplog.text == ""


@contextlib.contextmanager
def stalled(path):
    """Whoever opens the file waits for as long as this process holds a lease on it."""
    before = signal.signal(signal.SIGIO, signal.SIG_IGN)
    with path.open("r+") as file:

        def lease():
            with contextlib.suppress(BlockingIOError):
                return fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK) == 0

        eventually(lease, interval=0.001)
        eventually(lambda: fcntl.fcntl(file, fcntl.F_GETLEASE) != fcntl.F_WRLCK)  # A reader is waiting.
        yield
    signal.signal(signal.SIGIO, before)


def test_a_stalled_memory_stat_at_the_root_delays_nothing_else_and_is_then_read_less_often(tree):
    tree.write("/", {"memory.stat": "anon 1\nfile 2\ninactive_file 0"})
    tree.add("/web", memory_stat="anon 10")
    with run_agent(*tree.arguments) as agent, Client(agent.grpc) as client:
        with stalled(tree.cgroups / "memory.stat"):
            tree.add("/web", usage_usec=5 * 10**6, memory_stat="anon 20")
            eventually(lambda: agent.scrape().value("container_memory_rss", id="/web") == 20)
            assert agent.scrape().value("container_cpu_usage_seconds_total", id="/web") == 5
            time.sleep(1)
            released_at = time.time()
        eventually(lambda: agent.scrape().value("cgpulse_slow_reads") >= 1)

        time.sleep(2)  # It rests for ten times what it took.
        (root,) = client.query(selector=Selector(paths="/"), metrics=["memory_rss_bytes"])
        assert released_at - 0.01 <= root.series["memory_rss_bytes"].times[-1] < time.time() - 2


def test_a_slow_memory_stat_is_over_though_another_table_still_rests(tree, node, monkeypatch):
    tree.add("/web")
    node.sample(0)
    stats = node.sampler.stats()._replace(slow_tables=1)
    notices = [Notice(NoticeKind.TURNED_SLOW, node.targets.cgroups["/web"].handle, Table.MEMORY, b"", None, "", 0)]
    monkeypatch.setattr(node.sampler, "stats", lambda: stats)
    monkeypatch.setattr(node.sampler, "notices", lambda: [notices.pop()] if notices else [])
    for seconds, is_shown in ((1, True), (50, True), (70, False)):
        node.sample(seconds)
        node.session.upkeep()
        assert node.session.problems.has("slow reads") == is_shown


def test_the_agent_is_unhealthy_after_a_minute_without_a_sweep(node, monkeypatch):
    node.sample(0)
    assert not node.health.is_stuck()
    monkeypatch.setattr(node.sampler, "now", lambda: at(61))
    assert node.health.is_stuck()
