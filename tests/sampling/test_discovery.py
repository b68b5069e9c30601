import asyncio
import contextlib
import errno
import os
import time

import psutil
import pytest
from inotify_simple import INotify

from collector.sampling import budget, targets
from collector.sampling import session as session_module
from collector.sampling.session import Session, plan_for
from tests.support.agent import run_agent, until
from tests.support.trees import Tree


@pytest.fixture
def v1_tree(tmp_path):
    tree = Tree(tmp_path)
    tree.write("/cpuacct", {"cpuacct.usage": 0})
    tree.write("/memory", {"memory.usage_in_bytes": 0})
    return tree


def test_cgroups_made_below_a_new_one_are_found_with_their_parents(tree, node):
    node.sample(0)
    for path in ("a", "a/b", "a/b/c"):
        (tree.cgroups / path).mkdir()
    node.sample(0.01)
    cgroups = node.targets.cgroups
    assert cgroups["/a/b/c"].parent is cgroups["/a/b"]
    assert cgroups["/a"].parent is node.targets.node


def test_a_new_cgroup_is_read_without_waiting_for_a_sweep(tree, node):
    node.sample(0)
    tree.add("/web", memory=4096, memory_max=8192)
    node.sample(0.01)
    assert (node.value("/web", "memory_usage_bytes"), node.value("/web", "memory_limit_bytes")) == (4096, 8192)


def test_a_changed_limit_is_read_without_waiting_for_the_inventory(tree, node):
    tree.add("/web", cpu_max="20000 100000")
    node.sample(0)
    tree.write("/web", {"cpu.max": "50000 100000"})
    node.sample(0.01)
    assert node.value("/web", "cpu_quota_microseconds") == 50000


def test_a_renamed_cgroup_moves_with_its_children(tree, node):
    tree.add("/old", memory=1)
    tree.add("/old/child", memory=2)
    node.sample(0)
    (tree.cgroups / "old").rename(tree.cgroups / "new")
    node.sample(0.1)
    tree.add("/new/child/late", memory=3)
    node.sample(0.2)
    assert set(node.targets.cgroups) == {"/", "/new", "/new/child", "/new/child/late"}
    assert node.value("/new/child", "memory_usage_bytes") == 2


def test_a_removed_cgroup_frees_descriptors_and_watches_at_once_and_its_rings_after_30_seconds(tree, make_node):
    node = make_node(tree, descriptors=1000)
    node.sample(0)
    before = node.sampler.stats().descriptors, node.session.discovery.watch_count
    tree.add("/web", memory=4096, cpu_max="max 100000", memory_max="max")
    node.sample(0.1)
    web = node.targets.cgroups["/web"]
    assert node.sampler.stats().descriptors > before[0]

    tree.remove("/web")
    node.sample(0.2)
    assert (node.sampler.stats().descriptors, node.session.discovery.watch_count) == before
    assert 'id="/web"' not in node.scrape().text
    node.sample(29)
    assert web.handle
    node.sample(31)
    assert not web.handle
    node.sample(91)
    assert not node.targets.ended


def test_what_is_kept_for_the_dead_is_bounded(tree, node, monkeypatch):
    monkeypatch.setattr(targets, "MAX_ENDED_RINGS", 5)
    monkeypatch.setattr(targets, "MAX_ENDED", 10)
    node.sample(0)
    for turn in range(1, 40):
        tree.add("/crash")
        node.sample(turn / 10)
        tree.remove("/crash")
    assert len(node.targets.ended) == 10
    assert sum(bool(target.handle) for target in node.targets.ended) == 5


def test_the_memory_of_a_storm_of_targets_goes_back_and_their_places_serve_again(tree, node):
    tree.add("/web", memory=4096)
    node.sample(0)
    handles = [node.sampler.add_pushed() for _ in range(5000)]
    for handle in handles:
        node.sampler.release(handle)
    before = psutil.Process().memory_info().rss
    node.session.upkeep()
    assert before - psutil.Process().memory_info().rss > 10 << 20

    for number in range(40):
        tree.add(f"/job{number}", memory=number)
    node.sample(0.1)
    assert [node.value(f"/job{number}", "memory_usage_bytes") for number in range(40)] == list(range(40))
    assert node.value("/web", "memory_usage_bytes") == 4096


def test_a_v1_cgroup_that_reaches_its_hierarchies_one_by_one_is_one_target(v1_tree, make_node):
    node = make_node(v1_tree)
    v1_tree.write("/memory/web", {"memory.usage_in_bytes": 4096})
    node.sample(0)
    web = node.targets.cgroups["/web"]
    v1_tree.write("/cpuacct/web", {"cpuacct.usage": 10**9})
    node.sample(0.1)
    assert node.targets.cgroups["/web"] is web
    assert (node.value("/web", "cpu_usage_seconds"), node.value("/web", "memory_usage_bytes")) == (1, 4096)


@pytest.mark.parametrize("is_seen", [False, True])
def test_a_v1_container_that_went_before_a_look_is_one_ended_target(v1_tree, make_node, is_seen):
    hierarchies = [v1_tree.cgroups / name for name in ("memory", "cpuacct")]
    for hierarchy in hierarchies:
        (hierarchy / "pod").mkdir(parents=True)
    node = make_node(v1_tree)
    node.sample(0)
    node.targets.identify(node.targets.cgroups["/pod"], targets.Kind.POD, targets.Identity())
    for seconds, hierarchy in enumerate(hierarchies, 1):
        for path in ("pod/app", "other"):
            (hierarchy / path).mkdir()
            if is_seen and (seconds, path) == (1, "pod/app"):
                node.sample(0.5)
            (hierarchy / path).rmdir()
        node.sample(seconds)
    assert [target.path for target in node.targets.ended] == ["/pod/app"]
    assert node.targets.cgroups.keys() == {"/", "/pod"}


def test_a_v1_cgroup_remade_in_one_hierarchy_is_a_new_target(v1_tree, make_node):
    node = make_node(v1_tree)
    v1_tree.write("/memory/web", {"memory.usage_in_bytes": 4096})
    v1_tree.write("/cpuacct/web", {"cpuacct.usage": 10**9})
    node.sample(0)
    v1_tree.remove("/cpuacct/web")
    node.sample(0.1)
    assert (node.value("/web", "cpu_usage_seconds"), node.value("/web", "memory_usage_bytes")) == (None, 4096)

    v1_tree.write("/cpuacct/web", {"cpuacct.usage": 7 * 10**9})
    node.sample(0.2)
    assert node.cpu_cores("/web") is None
    assert (node.value("/web", "cpu_usage_seconds"), node.value("/web", "memory_usage_bytes")) == (7, 4096)


def test_with_too_few_descriptors_every_cgroup_is_still_read(tree, make_node):
    node = make_node(tree, descriptors=20)
    for number in range(50):
        tree.add(f"/c{number}", memory=number)
    node.sample(0)
    node.run_until(2)
    assert [node.value(f"/c{number}", "memory_usage_bytes") for number in range(50)] == list(range(50))
    assert 0 < node.sampler.stats().descriptors <= 20


def test_a_lowered_limit_on_open_files_closes_even_those_that_are_not_due(tree, make_node, monkeypatch):
    node = make_node(tree, descriptors=1000, skip=True)
    for number in range(20):
        tree.add(f"/c{number}", memory=number, cpu_max="max 100000", memory_max="max")
    node.sample(0)
    assert node.sampler.stats().descriptors > 50

    monkeypatch.setattr(budget, "descriptors_by_limit", lambda: 10)
    node.session.upkeep()
    node.sample(0.1)
    assert node.sampler.stats().descriptors <= 10
    assert node.value("/c7", "memory_usage_bytes") == 7


async def test_out_of_watches_it_finds_every_cgroup_by_walking_and_names_the_limit(tree, monkeypatch, caplog):
    add_watch = INotify.add_watch

    def add_up_to_100(self, path, mask):
        if session.discovery.watch_count >= 100:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return add_watch(self, path, mask)

    monkeypatch.setattr(INotify, "add_watch", add_up_to_100)
    for number in range(150):
        tree.add(f"/c{number}")
    session = Session.for_plan(plan_for(tree.cgroups, tree.proc), 0.1, 1, tree.folder / "sys")
    running = asyncio.create_task(session.run())
    await session.wait_until_complete()
    assert len(session.targets.cgroups) == 151
    assert "fs.inotify.max_user_watches" in caplog.text

    for number in range(150):
        tree.add(f"/c{number}/child")
    await until(lambda: len(session.targets.cgroups) == 301)

    for number in range(10, 150):
        tree.remove(f"/c{number}")
    await until(lambda: len(session.targets.cgroups) == 21 and not session.problems.messages())
    assert session.discovery.watch_count == 21
    running.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await running


def test_the_start_time_does_not_follow_the_agent(tree):
    tree.add("/web")
    made_at = int(time.time()) - 5
    os.utime(tree.cgroups / "web", (made_at, made_at))
    for _ in range(2):
        with run_agent(*tree.arguments) as agent:
            assert agent.scrape().value("container_start_time_seconds", id="/web") == made_at


def test_two_names_that_are_spelled_alike_stay_two_cgroups(tree, node):
    tree.add("/bad\\xff", memory=1)
    tree.add(os.fsdecode(b"/bad\xff"), memory=2)
    node.sample(0)
    assert [node.value(path, "memory_usage_bytes") for path in ("/bad\\xff", "/bad\\xff~")] == [1, 2]


def test_cgroups_past_the_limit_are_left_out_until_there_is_room(tree, node, monkeypatch):
    monkeypatch.setattr("collector.sampling.targets.MAX_TARGETS", 3)
    for name in "abc":
        tree.add(name)
    node.sample(0)
    assert list(node.targets.cgroups) == ["/", "/a", "/b"]
    assert "leaks cgroups" in "".join(node.session.problems.messages())

    tree.remove("a")
    node.session.discovery.walk()
    assert (list(node.targets.cgroups), node.session.problems.messages()) == (["/", "/b", "/c"], [])


@pytest.mark.parametrize("top", ["/kubepods", "/kubelet/kubepods", "/kubelet.slice/kubelet-kubepods.slice"])
def test_a_leak_of_other_cgroups_leaves_room_for_pods_and_takes_no_watches(tree, make_node, top):
    node = make_node(tree, memory_limit=64 << 20)
    for number in range(800):
        tree.add(f"/leak{number}")
    node.sample(0)
    assert len(node.targets.cgroups) == node.session.discovery.watch_count == 750
    assert "leaks cgroups" in "".join(node.session.problems.messages())

    for number in range(300):
        tree.add(f"{top}/pod{number}")
    node.sample(1)
    assert len(node.targets.cgroups) == node.session.discovery.watch_count == 1000


def test_folders_are_still_watched_while_none_can_be_listed(tree, node, monkeypatch):
    def refuse(path):
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    node.sample(0)
    tree.add("/first/inner")
    monkeypatch.setattr(os, "scandir", refuse)
    node.session.discovery.walk()
    for second, path in enumerate(("/pod", "/pod/container"), 1):
        (tree.cgroups / path[1:]).mkdir()
        node.sample(second)
    assert node.session.discovery.is_blind
    assert "/pod/container" in node.targets.cgroups


def test_a_problem_of_discovery_ends_with_the_first_walk_after_its_cause(tree, node):
    (tree.cgroups / "deep" / "/".join(["x" * 250] * 14)).mkdir(parents=True)
    node.sample(0)
    node.session.discovery.walk()
    assert "Nest them less deeply" in "".join(node.session.problems.messages())

    tree.remove("/deep")
    node.session.discovery.walk()
    assert not node.session.problems.messages()


def test_with_no_descriptor_to_list_a_folder_nothing_is_forgotten_and_the_next_walk_catches_up(tree, node, monkeypatch):
    def refuse(path):
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    tree.add("/web")
    node.sample(0)
    discovery, web = node.session.discovery, node.targets.cgroups["/web"]
    tree.add("/new/inner")
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", refuse)
        patch.setattr(os, "stat", lambda path, stat=os.stat: os.stat_result((0, stat(path).st_ino, *[3] * 8)))
        discovery.handle_events()
        assert discovery.is_blind
        discovery.walk()
    assert "Too many open files" in node.session.problems.messages()[0]
    discovery.walk()
    assert (node.targets.cgroups["/web"], "/new/inner" in node.targets.cgroups) == (web, True)
    assert (discovery.is_blind, node.session.problems.messages()) == (False, [])


async def test_what_ended_just_before_a_freeze_keeps_its_rings_until_the_agent_has_caught_up(tree, monkeypatch):
    monkeypatch.setattr(session_module, "_UPKEEP_INTERVAL", 0.02)
    monkeypatch.setattr(session_module, "_CATCHING_UP_SECONDS", 2)
    tree.add("/web")
    session = Session.for_plan(plan_for(tree.cgroups, tree.proc), 0.1, 1, tree.folder / "sys")
    running = asyncio.create_task(session.run())
    await session.wait_for_sweep(1)
    session.targets.remove(web := session.targets.cgroups["/web"])
    now = session.sampler.now
    monkeypatch.setattr(session.sampler, "now", lambda: now() + 90 * 10**9)
    session.targets.expire()  # As discovery does, for the first new cgroup.
    await asyncio.sleep(0.1)
    assert web.handle
    await until(lambda: not web.handle)
    running.cancel()
