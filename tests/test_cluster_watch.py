"""The watch of this node and its pods under faults. The lab's cluster test runs it against a real API server."""

import asyncio
import contextlib
import itertools
import subprocess
import sys
import types

import pytest

from collector.config import Settings
from collector.kube import reflector
from collector.kube.cluster import Cluster
from collector.loops.problems import Problems
from tests.support.agent import until
from tests.support.fake_api import FakeApi, api_pod

EXPIRED = {"type": "ERROR", "object": {"kind": "Status", "code": 410}}


@pytest.fixture
def pauses(monkeypatch):
    """Those that the reflectors ask for. They take almost no time."""
    asked = []

    async def sleep(seconds):
        asked.append(seconds)
        await asyncio.sleep(0.002)

    monkeypatch.setattr(reflector, "asyncio", types.SimpleNamespace(sleep=sleep))
    return asked


@pytest.fixture
async def api(tmp_path, pauses):
    async with FakeApi(tmp_path).serving() as api:
        api.put("pods", api_pod("web"))
        yield api


@contextlib.asynccontextmanager
async def watching(api, node_name="node-1", *, synced=True):
    problems = Problems()
    cluster = Cluster.for_settings(Settings(kubeconfig=api.kubeconfig, node_name=node_name), problems)
    cluster.problems, cluster.changes = problems.messages, []
    cluster.names = lambda: {pod.name for pod in cluster.pods.items.values()}
    cluster.pods.on_changed.append(lambda *pods: cluster.changes.append(tuple(pod and pod.name for pod in pods)))
    async with asyncio.TaskGroup() as tasks:
        task = tasks.create_task(cluster.run())
        await until(lambda: cluster.is_synced or not synced)
        yield cluster
        task.cancel()


async def test_it_asks_for_this_node_and_its_pods_only_a_page_at_a_time(api):
    for name in "abcd":
        api.put("pods", api_pod(name))
    async with watching(api) as cluster:
        assert cluster.names() == {"web", *"abcd"}
        assert cluster.node.name == "node-1"
    assert {(kind, query["fieldSelector"]) for kind, query in api.requests} == {
        ("pods", "spec.nodeName=node-1"),
        ("nodes", "metadata.name=node-1"),
    }
    pages = [(query.get("resourceVersion"), query.get("continue")) for query in api.queries("pods", watch=False)]
    assert pages == [("0", None), (None, "2"), (None, "4")]


async def test_listeners_hear_only_of_changes_to_what_is_kept(api):
    async with watching(api) as cluster:
        api.put("pods", api_pod("web", annotations={"note": "not kept"}))
        api.put("pods", api_pod("web", labels={"app": "web"}))
        api.delete("pods", "uid-web")
        await until(lambda: not cluster.names())
        assert cluster.changes == [(None, "web"), ("web", "web"), ("web", None)]
        assert cluster.pod("uid-web") is None


async def test_a_static_pod_is_found_by_the_uid_in_its_cgroup(api):
    api.put("pods", api_pod("etcd", annotations={"kubernetes.io/config.mirror": "abc123"}))
    async with watching(api) as cluster:
        assert cluster.pod("abc123").name == "etcd"


async def test_a_watch_that_ends_goes_on_from_its_last_bookmark_without_a_list(api):
    async with watching(api) as cluster:
        api.send("pods", {"type": "BOOKMARK", "object": {"metadata": {"resourceVersion": "77"}}})
        api.send("pods", None)
        await until(lambda: len(api.queries("pods", watch=True)) == 2)
        assert api.queries("pods", watch=True)[1]["resourceVersion"] == "77"
        assert len(api.queries("pods", watch=False)) == 1
        assert cluster.is_synced


async def test_after_a_410_a_new_list_finds_what_was_missed(api):
    async with watching(api) as cluster:
        seen = api.version
        api.delete("pods", "uid-web", silently=True)
        api.put("pods", api_pod("db"), silently=True)
        api.send("pods", EXPIRED)
        await until(lambda: cluster.names() == {"db"} and cluster.is_synced)
        assert cluster.changes[1:] == [("web", None), (None, "db")]
        # No older than what it has seen, so a lagging API server cannot turn it back.
        assert api.queries("pods", watch=False)[1]["resourceVersion"] == str(seen)
        assert cluster.problems() == []


@pytest.mark.parametrize("status", [410, 504])
async def test_a_list_whose_version_is_refused_is_made_again_from_the_newest(api, status):
    async with watching(api) as cluster:
        api.put("pods", api_pod("db"), silently=True)
        api.refusal = lambda kind, query: status if "watch" not in query and query.get("resourceVersion") else None
        api.send("pods", EXPIRED)
        await until(lambda: "db" in cluster.names())


async def test_half_a_list_changes_nothing(api):
    for name in "abcd":
        api.put("pods", api_pod(name))
    api.refusal = lambda kind, query: 410 if "continue" in query else None
    async with watching(api, synced=False) as cluster:
        await until(lambda: len(api.queries("pods", watch=False)) > 4)
        assert (cluster.names(), cluster.heard_at) == (set(), None)
        api.refusal = lambda kind, query: None
        await until(lambda: cluster.is_synced)
        assert len(cluster.names()) == 5


async def test_a_rotated_token_is_read_again(api):
    async with watching(api) as cluster:
        api.rotate_token("second")
        api.send("pods", None)
        api.put("pods", api_pod("db"))
        await until(lambda: "db" in cluster.names())


async def test_an_outage_keeps_what_was_known_backs_off_and_is_reported_until_it_ends(api, pauses):
    async with watching(api) as cluster:
        api.refusal = lambda kind, query: 503
        api.send("pods", None)
        await until(lambda: len(pauses) >= 10)
        heard_at = cluster.pods.heard_at
        assert (cluster.is_synced, cluster.names()) == (False, {"web"})
        assert "503" in cluster.problems()[0]
        assert pauses[0] <= 0.5
        assert all(later >= earlier for earlier, later in itertools.pairwise(pauses[:6]))
        assert all(15 <= pause <= 30 for pause in pauses[6:])

        api.put("pods", api_pod("db"))
        api.refusal = lambda kind, query: None
        await until(lambda: "db" in cluster.names())
        assert (cluster.is_synced, cluster.problems()) == (True, [])
        assert cluster.pods.heard_at > heard_at


async def test_the_410_that_follows_an_outage_ends_the_back_off_but_further_ones_do_not(api, pauses):
    def refusal(kind, query):
        return None if kind == "nodes" else 503 if len(pauses) < 8 else 410

    async with watching(api):
        api.refusal = refusal
        api.send("pods", None)
        await until(lambda: len(pauses) >= 16)
        assert pauses[8] <= 0.5
        assert min(pauses[7], pauses[15]) >= 15


async def test_a_silent_connection_is_replaced(api, monkeypatch):
    monkeypatch.setattr(reflector, "SILENCE_SECONDS", 0.1)
    async with watching(api):
        await until(lambda: len(api.queries("pods", watch=True)) > 1)
        assert len(api.queries("pods", watch=False)) == 1


@pytest.mark.parametrize("line", [b"<html>\n", b'{"type":"ADDED","object":{}}\n', b'{"type":"ADDED","obj'])
async def test_a_garbled_or_cut_stream_loses_no_event(api, line):
    async with watching(api) as cluster:
        api.send("pods", line)
        api.send("pods", None)
        api.put("pods", api_pod("db"))
        await until(lambda: "db" in cluster.names())


async def test_no_pod_can_blind_the_watch(api):
    async with watching(api) as cluster:
        api.put("pods", api_pod("lines", annotations={"note": "a\x85b\u2028c" * 30_000}))
        api.put("pods", api_pod("odd", resources={"requests": {"cpu": "lots"}}))
        api.put("pods", api_pod("db"))
        await until(lambda: "db" in cluster.names())
        assert cluster.names() == {"web", "lines", "db"}
        assert len(api.queries("pods", watch=True)) == 1


@pytest.mark.parametrize("error", [ValueError, ZeroDivisionError])
async def test_a_listener_that_fails_during_a_list_hides_no_pod(api, error):
    def fail(old, new):
        raise error

    for name in ("db", "cache"):
        api.put("pods", api_pod(name))
    async with watching(api, synced=False) as cluster:
        cluster.pods.on_changed.append(fail)
        await until(lambda: cluster.is_synced)
        assert cluster.names() == {"web", "db", "cache"}


async def test_without_rights_it_names_them_and_asks_seldom(api, pauses):
    api.refusal = lambda kind, query: 403
    async with watching(api, synced=False) as cluster:
        await until(lambda: pauses and max(pauses) > 150)
        assert "'list' and 'watch' on pods and nodes" in cluster.problems()[0]
        assert cluster.heard_at is None


async def test_a_wrong_node_name_is_not_taken_for_an_empty_node(api):
    async with watching(api, "elsewhere", synced=False) as cluster:
        await until(cluster.problems)
        assert "no node named 'elsewhere'" in cluster.problems()[0]
        assert (cluster.is_synced, cluster.heard_at) == (False, None)


def test_lightkube_is_not_loaded_outside_a_cluster():
    script = """
import asyncio, sys
import collector.agent
from collector.config import Settings
from collector.kube.cluster import Cluster
asyncio.run(Cluster.for_settings(Settings(), None).run())
print("lightkube" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], env={}, text=True, timeout=60) == "False\n"
