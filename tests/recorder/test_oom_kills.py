"""Each kill counts once, whichever of the witnesses see it."""

import os
import random
import time
from collections import Counter
from functools import partial

import pytest

from collector.recorder import oom
from collector.sampling import targets
from tests.support.recorded import MIB, RecordedNode
from tests.support.trees import write_files


@pytest.mark.parametrize("as_v1", [False, True])
@pytest.mark.parametrize("runtime_knows", [False, True])
@pytest.mark.parametrize("lingers", [0, 0.5, 3])
async def test_a_fatal_kill_counts_once(node, as_v1, runtime_knows, lingers):
    node.as_v1 = as_v1
    bystander = node.add_container("bystander", memory_limit=64 * MIB)
    await node.run(1.2)
    web = node.add_container("web", memory_limit=64 * MIB, kills_together=int(not as_v1))
    web.hold(60)
    await node.run(1)
    node.kill(web, 1 if as_v1 else 2)  # A group kill counts its one process twice.
    await node.run(lingers)
    node.end(web, 137, runtime_knows)
    node.end(bystander, 137)
    await node.run(40)
    assert node.kills() == {"web": 1}
    [event] = node.recorded()
    assert (event.kind, event.subject.container) == ("oom_kill", "app")
    assert "60 MiB of its 64 MiB limit" in event.reason


async def test_kills_of_children_count_each_and_the_runtimes_stale_reason_adds_none(node):
    web = node.add_container("web")
    await node.run(1)
    node.kill(web, 2)
    await node.run(10)
    node.end(web, 0, is_oom=True)
    await node.run(5)
    assert node.kills() == {"web": 2}


@pytest.mark.parametrize("as_v1", [False, True])
async def test_an_unseen_fatal_kill_counts_after_an_earlier_one_of_a_child(node, as_v1):
    node.as_v1 = as_v1
    web = node.add_container("web")
    await node.run(1)
    node.kill(web)
    await node.run(10)
    node.kill(web)
    node.end(web, 137, is_oom=True)
    await node.run(5)
    assert node.kills() == {"web": 2}


@pytest.mark.parametrize("both_killed", [False, True])
async def test_a_stale_reason_does_not_claim_the_kill_of_a_container_that_went_at_the_same_time(node, both_killed):
    node.as_v1 = True
    web, other = node.add_container("web"), node.add_container("other")
    await node.run(1)
    node.kill(web)
    await node.run(10)
    for each in (other, web)[: 1 + both_killed]:
        node.kill(each)
    node.end(web, 137, is_oom=True)
    node.end(other, 137, is_oom=True)
    await node.run(5)
    assert node.kills() == {"web": 1 + both_killed, "other": 1}


@pytest.mark.parametrize("delay", [0, 1, 2])
@pytest.mark.parametrize("other_lingers", [0, 3])
@pytest.mark.parametrize("as_v1", [False, True])
async def test_a_kill_in_a_deleted_pod_is_not_lost_beside_another_kill(node, as_v1, delay, other_lingers):
    node.as_v1, limits = as_v1, {"memory_limit": 64 * MIB, "kills_together": int(not as_v1)}
    node.add("/pods")
    deleted, other = (node.add_container(pod, parent="/pods", **limits) for pod in ("deleted", "other"))
    await node.run(2)
    node.kill(deleted)
    node.delete(deleted)
    await node.run(delay)
    node.kill(other)
    await node.run(other_lingers)
    node.end(other, 137, is_oom=True)
    await node.run(10)
    assert node.kills() in ({"other": 1, "deleted": 1}, {"other": 1, "/": 1})


@pytest.mark.parametrize("seed", range(20))
async def test_a_stale_reason_claims_no_kill_when_the_nodes_counter_is_read_after_a_containers(node, seed):
    node.as_v1 = True
    dice, truth, steps = random.Random(seed), Counter(), []

    def lose_child(pod, cgroup, now):
        truth[pod] += 1
        cgroup.kills += 1
        cgroup.save()
        steps.append((now + dice.choice([0, 1]), lambda _: node.kill(None)))

    def die(pod, cgroup, _):
        truth[pod] += 1
        node.kill(cgroup)
        node.end(cgroup, 137, is_oom=True)

    def churn(now):
        if now < 30 and dice.random() < 0.05:
            web = node.add_container(pod := f"pod{now}", memory_limit=64 * MIB)
            if dice.random() < 0.3:
                steps.append((now + 1.5, partial(die, pod, web)))
            else:
                steps.append((now + 1.5, partial(lose_child, pod, web)))
                steps.append((now + dice.uniform(5, 8), lambda _: node.end(web, 137, is_oom=True)))
        for step in [step for step in steps if step[0] <= now]:
            steps.remove(step)
            step[1](now)

    await node.run(50, churn)
    assert truth.total() > 5
    assert node.kills() == truth


async def test_a_second_process_of_a_victim_is_not_blamed_on_a_pod_that_was_deleted_then(node):
    node.as_v1 = True
    deleted, web = (node.add_container(pod, memory_limit=64 * MIB) for pod in ("deleted", "web"))
    await node.run(2)
    node.kill(web, 2)
    node.end(web, 137, is_oom=True)
    node.delete(deleted)
    await node.run(10)
    assert node.kills() == {"web": 1, "/": 1}


@pytest.mark.parametrize("as_v1", [False, True])
async def test_a_container_that_is_killed_before_its_cgroup_is_found_counts_once(node, as_v1):
    node.as_v1 = as_v1
    node.add_container("web", "pause", container="")
    await node.run(2)
    for name in "12":
        (node.tree.cgroups / "web" / name).mkdir()  # As the kernel tells of it. The tree would move it into place.
    node.kill(web := node.add_container("web", kills_together=int(not as_v1)), 1 if as_v1 else 2)
    node.end(web, 137, is_oom=True)
    node.end(node.add_container("web", "2", container="init"), 0)
    await node.run(5)
    assert node.kills() == {"web": 1}
    assert [event.subject.container for event in node.recorded("oom_kill")] == ["app"]


async def test_kills_from_before_the_agent_started_are_not_counted_again(node):
    web = node.add_container("web")
    node.kill(web)
    await node.run(3)
    node.end(web, 0, is_oom=True)
    await node.run(5)
    assert node.kills() == {}


async def test_a_kill_that_only_the_runtime_sees_counts(node):
    sandboxed = node.add_container("web")
    await node.run(1)
    node.end(sandboxed, 137, is_oom=True)
    await node.run(5)
    assert node.kills() == {"web": 1}


async def test_the_runtime_is_still_asked_about_a_container_that_went_just_before_a_freeze(node):
    web = node.add_container("web")
    await node.run(1)
    node.end(web, 137, is_oom=True)
    node.sample(1.1)
    node.sample(91)
    await node.run(5)
    assert node.kills() == {"web": 1}


@pytest.mark.parametrize("jump", [-3600, 3600])
async def test_a_new_containers_first_kill_counts_after_the_clock_was_set(node, monkeypatch, jump):
    node.as_v1 = True
    await node.run(1)
    true_time = time.time
    monkeypatch.setattr(time, "time", lambda: true_time() + jump)
    node.kill(node.add_container("web"))
    await node.run(5)
    assert node.kills() == {"web": 1}


async def test_a_storm_of_other_cgroups_takes_neither_a_containers_kill_nor_its_rings(tree, tmp_path, monkeypatch):
    for module in (oom, targets):
        monkeypatch.setattr(module, "MAX_ENDED_RINGS", 3)
    monkeypatch.setattr(targets, "MAX_ENDED", 3)
    node = RecordedNode(tree, tmp_path / "events")
    web, others = node.add_container("web"), [node.add(f"/job{number}") for number in range(5)]
    web.hold(60)
    await node.run(1)
    node.end(web, 137, is_oom=True)
    for each in others:
        node.end(each)
    await node.run(5)
    assert node.kills() == {"web": 1}
    assert "60 MiB" in node.recorded()[0].reason
    node.close()


@pytest.mark.parametrize("gets_name", [True, False])
async def test_a_kill_that_is_found_before_its_container_has_a_name_waits_a_while_for_it(node, gets_name):
    web = node.add_container("web")
    await node.run(1)
    target = node.targets.cgroups[web.path]
    names = target.identity
    node.targets.identify(target, target.kind, targets.Identity(pod_uid=names.pod_uid))
    node.kill(web)
    await node.run(4)
    if gets_name:
        node.targets.identify(target, target.kind, names)
    await node.run(20)
    assert node.kills() == {"web" if gets_name else web.path: 1}


async def test_a_kill_below_a_container_is_the_containers(node):
    node.add_container("web")
    inner = node.add("/web/1/inner")
    await node.run(1)
    node.kill(inner)
    await node.run(5)
    assert [event.subject.container for event in node.recorded()] == ["app"]
    assert node.kills() == {"web": 1}


async def test_a_kill_in_a_cgroup_that_was_never_seen_is_its_parents(node):
    node.add("/jobs")
    await node.run(1)
    node.kill(job := node.add("/jobs/quick"))
    node.end(job)
    await node.run(5)
    assert node.kills() == {"/jobs": 1}


async def test_a_kill_elsewhere_is_not_blamed_on_a_pod_that_was_being_deleted(node):
    web = node.add_container("web", memory_limit=64 * MIB)
    await node.run(1)
    node.kill(None)
    node.end(web, 137)
    await node.run(5)
    assert node.kills() == {}


async def test_a_crash_loop_is_counted_in_full_and_recorded_less_and_less(node):
    await node.run(1)
    for attempt in range(40):
        web = node.add_container("web", str(attempt))
        await node.run(1)
        node.kill(web)
        node.end(web, 137, is_oom=True)
        await node.run(4)
    assert node.kills() == {"web": 40}
    assert [event.repeats for event in node.recorded()] == [0, 11, 23]
    assert node.scrape("agent").value("cgpulse_events_suppressed_total") == 37


async def test_a_kill_that_only_the_containers_subtree_counter_caught_counts_once(node):
    web = node.add_container("web")
    await node.run(1)
    for cgroup in (web, node.cgroups["/web"]):
        cgroup.kills_below += 1
        cgroup.save()
    await node.run(1)
    node.end(web, 137, is_oom=True)
    await node.run(5)
    assert node.kills() == {"web": 1}


async def test_a_kill_that_an_ancestor_shows_a_sweep_before_the_pod_counts_once(node):
    top = node.add("/pods")
    web = node.add_container("web", parent="/pods", kills_together=1)
    await node.run(1)
    node.end(web, 137, is_oom=True)
    for cgroup in (top, node.cgroups["/pods/web"]):
        cgroup.kills_below += 2
        cgroup.save()
        await node.run(1)
    await node.run(5)
    assert node.kills() == {"web": 1}


async def test_on_v2_a_container_that_is_killed_before_its_settings_are_read_counts_once(node):
    await node.run(1)
    web, sibling = node.add_container("web"), node.add_container("web", "2", container="sibling")
    await node.run(1)
    node.kill(web, 3)
    node.end(web, 137, is_oom=True)
    node.end(sibling, 0)
    await node.run(5)
    assert node.kills() == {"web": 1}


@pytest.mark.parametrize("as_v1", [False, True])
async def test_a_pod_that_was_deleted_since_the_last_look_but_well_before_a_kill_is_no_suspect(node, as_v1):
    node.as_v1 = as_v1
    node.add("/pods")
    earlier, web = (node.add_container(pod, parent="/pods", memory_limit=64 * MIB) for pod in ("earlier", "web"))
    await node.run(2)
    node.delete(earlier)
    node.run_until(6)
    node.kill(web)
    node.delete(web)
    await node.run(5)
    assert node.kills() == {"web": 1}


async def test_kills_that_wait_for_a_slow_runtime_are_not_also_counted_for_an_ancestor(node):
    node.add("/pods")
    other, first, second = (
        node.add_container(pod, name, container=name, parent="/pods", kills_together=1)
        for pod, name in (("other", "app"), ("web", "first"), ("web", "second"))
    )
    await node.run(2)
    node.runtime_answers = False
    for container in (first, second):
        node.kill(container)
        node.end(container, 137, is_oom=True)
        await node.run(1)
    node.kill(other)
    await node.run(5)
    node.runtime_answers = True
    await node.run(10)
    assert node.kills() == {"web": 2, "other": 1}


async def test_on_v2_without_group_kills_a_fatal_kill_after_a_childs_counts_beside_a_siblings(node):
    web, sibling = node.add_container("web"), node.add_container("web", "2", container="sibling")
    await node.run(2)
    node.kill(web)
    await node.run(10)
    for container in (sibling, web):
        node.kill(container)
        node.end(container, 137, is_oom=True)
    await node.run(5)
    assert node.kills() == {"web": 3}


async def test_with_memory_localevents_a_kill_that_only_the_node_counted_has_its_container(tree, tmp_path):
    device = tree.cgroups.stat().st_dev
    mount = f"1 0 {os.major(device)}:{os.minor(device)} / /sys/fs/cgroup rw - cgroup2 cgroup2 rw,memory_localevents"
    write_files(tree.proc, {"self/mountinfo": mount})
    node = RecordedNode(tree, tmp_path / "events")
    web = node.add_container("web", memory_limit=64 * MIB)
    web.hold(60)
    await node.run(2)
    node.kill(None)  # The pod's counter leaves it out, and the container's goes unread.
    node.end(web, 137)
    await node.run(5)
    assert node.kills() == {"web": 1}
    node.close()


async def test_a_sidecar_on_v2_does_not_take_the_hosts_kills_for_its_own(tree, tmp_path):
    tree.write("/", {"memory.events": "oom_kill 0"})
    node = RecordedNode(tree, tmp_path / "events")
    job = node.add("/job", memory_limit=64 * MIB)
    await node.run(1)
    node.kill(None)
    node.end(job)
    await node.run(5)
    assert node.kills() == {}
    node.close()


@pytest.mark.parametrize("as_v1", [False, True])
@pytest.mark.parametrize("seed", range(5))
async def test_under_churn_every_pod_has_exactly_its_kills(node, seed, as_v1):
    node.as_v1 = as_v1
    dice, truth = random.Random(seed), Counter()
    running, dying = {}, {}

    def churn(now):
        for pod in [pod for pod, (at, _) in dying.items() if at <= now]:
            node.end(dying.pop(pod)[1], 137, is_oom=True)
        pod = f"pod{dice.randrange(6)}"
        if now > 40 or pod in dying or dice.random() < 0.6:
            return
        if pod not in running:
            running[pod] = node.add_container(pod, str(now), memory_limit=64 * MIB, kills_together=int(not as_v1))
        elif dice.random() < 0.5:
            node.end(running.pop(pod), dice.choice([0, 137]))
        else:
            truth[pod] += 1
            node.kill(running[pod], 1 if as_v1 else dice.randint(2, 5))
            dying[pod] = now + dice.choice([0, 0.3, 2]), running.pop(pod)

    await node.run(80, churn)
    assert truth.total() > 10
    assert node.kills() == truth


@pytest.mark.parametrize("seed", range(5))
async def test_on_v1_pods_that_lost_a_child_and_are_deleted_amid_fatal_kills_have_exactly_their_kills(node, seed):
    node.as_v1 = True
    dice, truth, deletions = random.Random(seed), Counter(), {}

    def churn(now):
        for cgroup in [cgroup for cgroup, at in deletions.items() if at <= now]:
            del deletions[cgroup]
            node.end(cgroup, 137, is_oom=True)
        if now < 30 and dice.random() < 0.2:
            truth[pod := f"pod{now}"] += 1
            started[node.add_container(pod, memory_limit=64 * MIB)] = now
        for cgroup in [cgroup for cgroup, at in started.items() if at <= now - 1]:
            del started[cgroup]
            node.kill(cgroup)
            deletions[cgroup] = now + dice.choice([0, dice.uniform(3, 8)])

    started = {}
    await node.run(60, churn)
    assert truth.total() > 30
    assert node.kills() == truth


@pytest.mark.parametrize("as_v1", [False, True])
@pytest.mark.parametrize("seed", range(5))
async def test_amid_deletions_no_kill_is_lost_and_no_pod_is_given_anothers(node, seed, as_v1):
    node.as_v1 = as_v1
    dice, truth, reported, steps = random.Random(seed), Counter(), set(), []
    node.add("/pods")

    def start(pod, now):
        web = node.add_container(pod, parent="/pods", memory_limit=64 * MIB, kills_together=int(not as_v1))
        killed_at, is_deleted = now + dice.uniform(1.2, 3), dice.random() < 0.5
        lingers = dice.choice([0, 0.3, 3])
        if not is_deleted or dice.random() < 0.5:
            truth[pod] += 1
            steps.append((killed_at, lambda: node.kill(web, 1 if as_v1 else 2)))
        if is_deleted:
            steps.append((killed_at + lingers, lambda: node.delete(web)))
        else:
            reported.add(pod)
            steps.append((killed_at + lingers, lambda: node.end(web, 137, is_oom=True)))

    def churn(now):
        if now < 40 and dice.random() < 0.1:
            start(f"pod{now}", now)
        for step in [step for step in steps if step[0] <= now]:
            steps.remove(step)
            step[1]()

    await node.run(60, churn)
    counted = Counter(node.kills())
    assert truth.total() > 10
    # Group kills take any number of processes, so no counter tells two from one.
    assert (truth.total() if as_v1 else len(reported) + 1) <= counted.total() <= truth.total()
    assert (counted - truth).keys() <= {"/", "/pods"}
    assert reported <= counted.keys()
