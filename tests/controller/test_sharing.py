"""Sharing in the controller, on a fake API: for orders of events, replicas and faults that the lab cannot give."""

import asyncio
import contextlib
import logging

import pytest
from aiohttp import web

from collector.controller.mirrors import synced
from collector.controller.sharing import keeper, webhook
from collector.policy.pods import Pod
from collector.policy.resources import Amounts
from collector.policy.sharing import PROVISIONAL_SLOT
from tests.support.agent import until
from tests.support.fake_cluster import controlling
from tests.support.objects import MI
from tests.support.sharing import HALF, LEAVING, QUARTER, limit_range, member_json, required
from tests.support.simulated_agents import TOKEN_PREFIX, Series, SimulatedAgents, agent_pod, token_reply

EIGHTH = Amounts(50, 107374182)
OF_A_STATEFUL_SET = {"ownerReferences": [{"kind": "StatefulSet", "name": "db", "controller": True}]}
PINNED = {"nodeName": None, "nodeSelector": {"kubernetes.io/hostname": "host-1"}}


class Cluster:
    def __init__(self, api, agents):
        self.api, self.agents = api, agents
        self.resize_refusal = lambda write: None
        api.write_refusal = self._answer
        api.put("pods", agent_pod("node-1", agents.port))
        self.set_node()

    def set_node(self, annotation=None, cpu="4"):
        metadata = {"name": "node-1", "uid": "uid-node", "labels": {"kubernetes.io/hostname": "host-1"}}
        metadata["annotations"] = {"example.com/share": annotation} if annotation else {}
        self.api.put("nodes", {"metadata": metadata, "status": {"allocatable": {"cpu": cpu, "memory": "8Gi"}}})

    def add(self, name, slot=HALF, using=MI, **options):
        self.api.put("pods", described := member_json(name, slot, **options))
        self.agents.series["node-1"].append(series := Series(described, "c0", working_set=using))
        return series

    def limits(self, name):
        return Pod.from_api(self.api.find("pods", name)).containers[0].limits.or_zero()

    def resized(self):
        return [write.path.split("/")[-2] for write in self.api.writes if write.path.endswith("/resize")]

    def events(self, reason):
        return [each["involvedObject"]["name"] for each in self.api.written("/events") if each["reason"] == reason]

    @contextlib.asynccontextmanager
    async def replica(self, leads=True, token_file=None, write_rate=1000, **settings):
        defaults = {"mode": "active", "namespace": "batch", "labels": "app=probe", "hold": "0s", "check_interval": "1h"}
        settings = defaults | {"resource_limit_annotation": "example.com/share"} | settings
        flags = {f"sharing_{key}": value for key, value in settings.items()}
        flags |= {"token_file": token_file} if token_file else {}
        async with controlling(self.api, leads=leads, write_rate=write_rate, **flags) as controller:
            controller.needs = controller.frames["sharing"].webhooks["Pod"].needs
            await until(lambda: all(mirror.is_synced or mirror.failure for mirror in controller.needs))
            yield controller

    def _answer(self, write):
        if write.path.endswith("/token"):
            return web.json_response(token_reply(write.body))
        return self.resize_refusal(write) if write.path.endswith("/resize") else None


@pytest.fixture
async def cluster(api):
    async with SimulatedAgents().serving() as agents:
        yield Cluster(api, agents)


def admit(controller, name="", dry_run=False, metadata=None, **options):
    new = member_json(name, resources={}, metadata={"generateName": "probe-", **(metadata or {})}, **options)
    return slot_of(controller.admit("sharing", "Pod", new, dry_run=dry_run))


def slot_of(pod):
    return Pod.from_api(pod).containers[0].limits.or_zero() or None


def gauge(controller, name):
    return controller.metric(f"cgpulse_sharing_{name}", node="node-1")


async def seen(controller, name):
    await until(lambda: any(pod.name == name for pod in controller.needs[0].items.values()))


async def a_few_checks():
    await asyncio.sleep(0.35)


async def test_a_third_container_halves_the_slots_and_they_grow_again_after_the_hold(cluster):
    cluster.add("a"), cluster.add("b")
    async with cluster.replica(hold="200ms") as controller:
        assert admit(controller, "c") == QUARTER
        cluster.add("c", QUARTER)
        await until(lambda: sorted(cluster.events("ShareResized")) == ["a", "b"])
        assert cluster.limits("a") == cluster.limits("b") == QUARTER
        names = "slots", "taken_slots", "slot_cpu_cores", "slot_memory_bytes", "deferred_pods", "unresizable_pods"
        assert [gauge(controller, name) for name in names] == [4, 3, 0.1, QUARTER.memory, 0, 0]

        left_at = asyncio.get_running_loop().time()
        cluster.api.delete("pods", "uid-c")
        await until(lambda: cluster.limits("a") == cluster.limits("b") == HALF)
        assert asyncio.get_running_loop().time() - left_at >= 0.2
        assert sorted(cluster.resized()) == ["a", "a", "b", "b"]

        cluster.api.delete("pods", "uid-a"), cluster.api.delete("pods", "uid-b")
        await until(lambda: gauge(controller, "slots") is None)
    assert {write.method for write in cluster.api.writes if "/pods/" in write.path} == {"PATCH"}


async def test_a_steady_cluster_is_neither_written_to_nor_are_its_agents_asked(cluster):
    cluster.add("a"), cluster.add("stranger", EIGHTH, metadata={"labels": {}})
    cluster.add("abroad", EIGHTH, metadata={"namespace": "web"})
    cluster.add("borrower", resources={"limits": {"mixer.io/ext-cpu": "100"}})
    cluster.add("unschedulable", spec=PINNED, containers=3)
    async with cluster.replica(check_interval="100ms") as controller:
        await until(lambda: gauge(controller, "taken_slots") == 1)
        await a_few_checks()
    assert (cluster.api.writes, cluster.agents.calls) == ([], [])


async def test_the_slot_follows_the_nodes_annotation_and_allocatable_and_stays_when_the_limit_goes(cluster):
    cluster.add("a")
    async with cluster.replica() as controller:
        cluster.set_node("0.5")
        await until(lambda: cluster.limits("a") == Amounts(1000, 2048 * MI))
        cluster.set_node("0.5", cpu="2")
        await until(lambda: cluster.limits("a") == Amounts(500, 2048 * MI))
        cluster.set_node("0")
        await until(lambda: gauge(controller, "slots") is None)
        assert (admit(controller, "b"), cluster.resized()) == (None, ["a", "a"])


async def test_s12_memory_waits_with_one_warning_until_the_working_set_is_known_and_fits(cluster):
    large, unknown = cluster.add("a", using=200 * MI), cluster.add("b", using=None)
    cluster.add("c", QUARTER)
    async with cluster.replica(check_interval="100ms") as controller:
        await until(lambda: sorted(cluster.events("ShareDeferred")) == ["a", "b"])
        await a_few_checks()
        assert cluster.limits("a") == cluster.limits("b") == Amounts(100, HALF.memory)
        assert gauge(controller, "deferred_pods") == 2
        assert controller.metric("cgpulse_decisions_total", kind="share_deferred", outcome="done") == 2
        large.working_set = unknown.working_set = 100 * MI
        await until(lambda: cluster.limits("a") == cluster.limits("b") == QUARTER)


async def test_agents_that_take_only_a_shared_token_are_shown_that(cluster, tmp_path):
    (tmp_path / "shared").write_text(f"{TOKEN_PREFIX}cgpulse/node-1\n")
    cluster.add("a", Amounts(200, 512 * MI))
    async with cluster.replica(token_file=tmp_path / "shared"):
        await until(lambda: cluster.limits("a") == HALF)
    assert cluster.api.written("/token") == []


async def test_what_cannot_be_put_right_is_warned_of_once(cluster):
    cluster.add("best-effort", resources={})
    cluster.set_node("half", cpu="100m")
    async with cluster.replica(check_interval="100ms") as controller:
        await until(lambda: len(cluster.api.written("/events")) == 3)
        await a_few_checks()
        assert controller.metric("cgpulse_decisions_total", kind="share_not_applicable", outcome="done") == 1
    assert cluster.events("ShareNotApplicable") == ["best-effort"]
    assert cluster.events("ShareTooSmall") == cluster.events("ShareAnnotationIgnored") == ["node-1"]
    assert cluster.resized() == []


async def test_a_cluster_without_resize_is_sent_none(cluster):
    cluster.api.git_version = "v1.32.4"
    cluster.add("a", QUARTER)
    async with cluster.replica():
        await until(lambda: cluster.events("ShareNotApplicable") == ["a"])
    assert cluster.resized() == []


async def test_nothing_is_raised_until_a_refused_decrease_has_gone_through(cluster):
    cluster.add("small", QUARTER), cluster.add("large", Amounts(400, HALF.memory))
    cluster.resize_refusal = lambda write: web.json_response({"message": "no"}, status=403)
    async with cluster.replica(check_interval="100ms"):
        await until(lambda: len(cluster.resized()) >= 2 and cluster.events("ShareResizeFailed") == ["large"])
        assert set(cluster.resized()) == {"large"}
        cluster.resize_refusal = lambda write: None
        await until(lambda: cluster.limits("small") == HALF)
    assert cluster.resized()[-2:] == ["large", "small"]


@pytest.mark.parametrize("theirs", [QUARTER, Amounts(400, HALF.memory)], ids=["lower", "higher"])
async def test_limits_that_another_writer_keeps_undoing_are_sent_ever_more_rarely(cluster, theirs, monkeypatch):
    monkeypatch.setattr(keeper, "FIRST_RETRY_SECONDS", 0.05)
    cluster.add("a", theirs)
    started = asyncio.get_running_loop().time()
    async with cluster.replica():
        for _ in range(5):
            await until(lambda: cluster.limits("a") == HALF)
            await asyncio.sleep(0.02)
            cluster.add("a", theirs)
        await until(lambda: cluster.events("ShareConflict") == ["a"])
    assert asyncio.get_running_loop().time() - started >= 0.05 + 0.1 + 0.2 + 0.4


async def test_a_slot_that_changes_back_and_forth_is_no_conflict(cluster, monkeypatch):
    monkeypatch.setattr(keeper, "FIRST_RETRY_SECONDS", 3600)
    cluster.add("a")
    async with cluster.replica():
        for annotation, slot in [("0.05", QUARTER), (None, HALF)] * 4:
            cluster.set_node(annotation)
            await until(lambda: cluster.limits("a") == slot)  # noqa: B023
    assert not cluster.events("ShareConflict")


async def test_a_node_that_waits_behind_others_is_resized_by_what_holds_when_its_turn_comes(cluster, monkeypatch):
    monkeypatch.setattr(keeper, "NODES_AT_ONCE", 1)
    names = [f"node-{number}" for number in range(2, 12)]

    def share(fraction):
        for name in names:
            metadata = {"name": name, "annotations": {"example.com/share": fraction}}
            cluster.api.put("nodes", {"metadata": metadata, "status": {"allocatable": {"cpu": "4", "memory": "8Gi"}}})

    share("0.2")
    for name in names:
        cluster.add(name, spec={"nodeName": name})
    async with cluster.replica(write_rate=2) as controller:
        await until(lambda: len(cluster.resized()) >= 3)
        share("0.1")
        await until(lambda: all(controller.metric("cgpulse_sharing_slot_cpu_cores", node=n) == 0.2 for n in names))
    assert len(set(cluster.resized())) < len(names)


async def test_a_stateful_sets_pod_keeps_its_slot_while_it_respawns_even_across_a_change_of_leader(cluster):
    cluster.add("a", QUARTER), cluster.add("b", QUARTER), cluster.add("db-0", QUARTER, metadata=OF_A_STATEFUL_SET)
    async with cluster.replica(leads=False) as follower:
        cluster.add("db-0", QUARTER, metadata=OF_A_STATEFUL_SET | LEAVING)
        cluster.api.delete("pods", "uid-db-0")
        await until(lambda: len(follower.needs[0].items) == 2)
        follower.is_leader = True
        leading = asyncio.create_task(follower.lead())
        await until(lambda: gauge(follower, "taken_slots"))
        assert gauge(follower, "taken_slots") == 3
        cluster.add("db-0", QUARTER, metadata={"uid": "again"}, spec={"nodeName": "node-2"})
        await until(lambda: cluster.limits("a") == HALF)
        leading.cancel()
        await asyncio.wait([leading])
        assert gauge(follower, "slots") is None


async def test_an_admitted_pod_that_never_comes_gives_its_slot_back(cluster):
    cluster.add("a"), cluster.add("b")
    async with cluster.replica(respawn_window="1h") as controller:
        admit(controller, "refused-later")
        await until(lambda: cluster.limits("a") == cluster.limits("b") == QUARTER)
    async with cluster.replica(respawn_window="200ms") as controller:
        admit(controller, "refused-later")
        await until(lambda: cluster.limits("a") == HALF)


async def test_the_leader_makes_room_for_a_pinned_pod_that_the_other_replica_admitted(cluster):
    cluster.add("a"), cluster.add("b")
    to_node_1 = required({"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["node-1"]}]})
    async with cluster.replica(), cluster.replica(leads=False) as follower:
        assert admit(follower, spec={"nodeName": None, **to_node_1}) == QUARTER
        cluster.add("probe-x7k2p", QUARTER, spec={"nodeName": None, **to_node_1})
        await until(lambda: cluster.limits("a") == cluster.limits("b") == QUARTER)


@pytest.mark.parametrize("names", ["abcde", [""] * 5], ids=["named", "generateName"])
async def test_a_burst_is_counted_before_the_watch_shows_it(cluster, names):
    async with cluster.replica(leads=False) as controller:
        assert [admit(controller, name, spec=PINNED) for name in names] == [HALF, HALF, QUARTER, QUARTER, EIGHTH]


async def test_a_pod_is_counted_once_however_often_it_is_admitted_and_whatever_it_is_then_called(cluster):
    async with cluster.replica(leads=False) as controller:
        once = controller.admit("sharing", "Pod", member_json("", resources={}, metadata={"generateName": "probe-"}))
        assert admit(controller, "a") == admit(controller, "a") == HALF
        assert controller.admit("sharing", "Pod", once) == once
        cluster.add("probe-x7k2p")
        await seen(controller, "probe-x7k2p")
        assert admit(controller, "a") == HALF


async def test_unnamed_pods_that_never_come_shrink_nobody_and_are_soon_forgotten(cluster, monkeypatch):
    cluster.add("a")
    async with cluster.replica(check_interval="100ms") as controller:
        assert [admit(controller) for _ in range(3)] == [HALF, QUARTER, QUARTER]
        await a_few_checks()
        monkeypatch.setattr(webhook, "UNNAMED_SECONDS", 0.1)
        assert (admit(controller), cluster.resized()) == (HALF, [])


async def test_a_dry_run_request_gets_its_limits_and_holds_no_slot(cluster):
    async with cluster.replica(leads=False) as controller:
        assert {admit(controller, name, dry_run=True) for name in ("a", "b", "c", "", "", "")} == {HALF}


async def test_only_members_are_changed_and_within_the_limit_ranges(cluster):
    bounds = limit_range(max={"cpu": "150m"})
    cluster.api.put("limitranges", bounds | {"metadata": {"name": "bounds", "namespace": "batch"}})
    async with cluster.replica(leads=False) as controller:
        assert admit(controller, "a") == Amounts(150, HALF.memory)
        assert admit(controller, "a", spec={"nodeName": None}) == PROVISIONAL_SLOT
        assert admit(controller, "a", metadata={"labels": {"app": "other"}}) is None
        assert admit(controller, "a", metadata={"namespace": "web"}) is None
        assert admit(controller, "a", metadata={"annotations": {"kubernetes.io/config.mirror": "1"}}) is None
        borrower = member_json("a", resources={"limits": {"mixer.io/ext-cpu": "100"}})
        assert controller.admit("sharing", "Pod", borrower) == borrower


async def test_while_pods_cannot_be_listed_nothing_is_resized_and_new_ones_get_provisional_limits(cluster):
    cluster.add("a")
    async with cluster.replica(check_interval="100ms") as controller:
        cluster.api.refusal = lambda kind, query: 500 if kind == "pods" else None
        cluster.api.send("pods", None)
        await until(lambda: not controller.needs[0].is_synced)
        cluster.set_node("0.5")
        await a_few_checks()
        assert (admit(controller, "b"), cluster.resized()) == (PROVISIONAL_SLOT, [])
        cluster.api.refusal = lambda kind, query: None
        await synced(*controller.needs)
        await until(lambda: cluster.limits("a").cpu == 1000)


async def test_with_no_sight_of_the_limit_ranges_a_pod_passes_unchanged(cluster):
    cluster.api.refusal = lambda kind, query: 403 if kind == "limitranges" else None
    async with cluster.replica() as controller:
        assert admit(controller, "a") is None


async def test_a_dry_run_says_each_decision_once_and_writes_nothing(cluster, caplog):
    caplog.set_level(logging.INFO)
    cluster.add("a"), cluster.add("b", EIGHTH), cluster.add("c", resources={})
    async with cluster.replica(mode="dry-run", check_interval="100ms", resource_buffer_factor="1") as controller:
        assert admit(controller, "d") is None
        await until(lambda: controller.metric("cgpulse_decisions_total", kind="share_resize", outcome="dry_run") == 2)
        await a_few_checks()
        assert gauge(controller, "slots") == 4
    assert [write.path for write in cluster.api.writes if not write.path.endswith("/token")] == []
    assert caplog.text.count("Dry run: Resized to one of 4 slots") == 2
    assert "Pod batch/d: Dry run: Admitted with a slot of 100m and 205Mi" in caplog.text
    assert "factor must be above 1, so 2 is used" in caplog.text
