"""What a feature gets: mirrors, an actuator and webhooks."""

import asyncio
import json
import time

import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from collector.actuator.actuator import Outcome
from collector.actuator.cluster import Change, ClusterActuator
from collector.controller.admission import json_patch
from collector.controller.mirrors import synced
from collector.errors import UserError
from collector.kube.ref import Ref
from collector.policy.notice import Notice
from tests.support.agent import until
from tests.support.fake_api import api_pod
from tests.support.fake_cluster import controlling, patched, review
from tests.support.labeller import FEATURES, GROUP

WEB = Ref("v1", "Pod", "shop", "web", "uid-web")
ASKING = api_pod("new", labels={"stamp": "me"})


def labelling(api, mode="active", **options):
    return controlling(api, features=FEATURES, sharing_mode=mode, **GROUP, **options)


async def test_a_feature_that_is_off_is_not_imported(api):
    async with controlling(
        api, features=FEATURES | {"amplification": "absent"}, sharing_mode="active", **GROUP
    ) as controller:
        assert list(controller.frames) == ["sharing"]
    with pytest.RaisesGroup(pytest.RaisesExc(UserError, match="--sharing-mode")):
        async with controlling(api):
            pass


async def test_a_collection_is_listed_once_in_pages_and_only_on_demand(api):
    for number in range(5):
        api.put("pods", api_pod(f"web-{number}"))
    async with labelling(api) as controller:
        await synced(pods := controller.mirrors.pods())
        assert len(pods.by_node["node-1"]) == len(pods.by_namespace["shop"]) == 5
        assert [query.get("resourceVersion") for query in api.queries("pods", watch=False)] == ["", None, None]
        assert not api.queries("nodes", watch=False)

        await synced(nodes := controller.mirrors.nodes())
        assert nodes.named("node-1").uid == "uid-node"
        api.put("pods", api_pod("web-0", labels={"a": "b"}))
        for number in range(1, 5):
            api.delete("pods", f"uid-web-{number}")
        await until(lambda: [pod.labels for pod in pods.by_node["node-1"]] == [{"a": "b"}])


async def test_a_write_is_counted_and_becomes_an_event(api):
    api.put("pods", api_pod("web", labels={"sign": "me"}))
    async with labelling(api) as controller:
        await until(lambda: api.written("/events"))
        assert controller.metric("cgpulse_decisions_total", kind="sign", outcome="done") >= 1
    [event] = api.written("/events")
    assert (event["reason"], event["involvedObject"]["uid"]) == ("Signed", "uid-web")
    assert api.written("/pods/web")[0]["metadata"]["uid"] == "uid-web"


async def test_a_dry_run_decides_and_changes_nothing(api, caplog):
    caplog.set_level("INFO")
    api.put("pods", api_pod("web", labels={"sign": "me"}))
    async with labelling(api, "dry-run") as controller:
        controller.frames["sharing"].actuator.announce(WEB, Notice("Warning", "Odd", "It is odd"))
        await until(lambda: (controller.metric("cgpulse_decisions_total", kind="sign", outcome="dry_run") or 0) > 1)
        assert controller.admit("sharing", "Pod", ASKING) == ASKING
        assert controller.metric("cgpulse_webhook_reviews_total", feature="sharing", outcome="dry_run") == 1
    assert not api.writes
    assert "Pod shop/web: Dry run: It asked" in caplog.text
    assert "/metadata/labels/stamp" in caplog.text


async def test_a_replica_that_does_not_lead_cannot_write_but_admits(api):
    async with labelling(api, leads=False) as controller:
        await synced(controller.mirrors.pods())
        written = await controller.frames["sharing"].actuator.delete(Change("test", WEB, "Why not"))
        assert (written.outcome, api.writes) == (Outcome.FAILED, [])
        assert controller.admit("sharing", "Pod", ASKING)["metadata"]["labels"] == {"stamp": "done"}


async def test_each_kind_of_write_is_sent_as_the_api_wants_it(api):
    api.put("pods", api_pod("web"))
    change = Change("test", WEB, "Why not")
    async with labelling(api) as controller:
        actuator = controller.frames["sharing"].actuator
        await synced(pods := controller.mirrors.pods())
        await actuator.resize(change, {"containers": [{"name": "app", "resources": {"limits": {"cpu": "1"}}}]})
        await actuator.patch(change, [{"op": "add", "path": "/status", "value": {}}], "json", "status")
        await actuator.evict(change, pods.items["uid-web"])
        await actuator.delete(change)
        assert (await actuator.delete(change)).outcome == Outcome.VANISHED
        assert (await actuator.create(change, api_pod("web"))).outcome == Outcome.DONE
    assert [(w.method, w.path.removeprefix("/api/v1/namespaces/shop/"), w.content_type[12:]) for w in api.writes] == [
        ("PATCH", "pods/web/resize", "strategic-merge-patch+json"),
        ("PATCH", "pods/web/status", "json-patch+json"),
        ("POST", "pods/web/eviction", "json"),
        *[("DELETE", "pods/web", "json")] * 2,
        ("POST", "pods", "json"),
    ]


@pytest.mark.parametrize(("status", "told"), [(403, "Let the controller patch pods/resize"), (404, "replied 404")])
async def test_a_refusal_is_logged_with_its_cure(api, caplog, status, told):
    api.write_refusal = lambda write: web.json_response({"details": {}}, status=status)
    async with labelling(api) as controller:
        written = await controller.frames["sharing"].actuator.resize(Change("test", WEB, "One\nline", "Resized"), {})
    assert (written.outcome, written.reply.status) == (Outcome.FAILED, status)
    assert told in caplog.text
    assert "One line" in caplog.text


@pytest.mark.parametrize(
    "message",
    [
        "ValidatingAdmissionPolicy 'sizes' with binding 'sizes' denied request: too big",
        'admission webhook "sizes.example.com" denied the request: too big',
        'pods "web" is forbidden: exceeded quota: team',
    ],
)
async def test_a_refusal_by_admission_does_not_ask_for_more_rights(api, caplog, message):
    api.write_refusal = lambda write: web.json_response({"message": message}, status=403)
    async with labelling(api) as controller:
        await controller.frames["sharing"].actuator.resize(Change("test", WEB, "Grown", "Resized"), {})
    assert message in caplog.text
    assert "Let the controller" not in caplog.text


async def test_writes_past_the_rate_wait(api):
    async with labelling(api, write_rate=50) as controller:
        started = time.monotonic()
        await asyncio.gather(
            *(controller.frames["sharing"].actuator.delete(Change("test", WEB, "")) for _ in range(75))
        )
        assert time.monotonic() - started >= 0.49
    assert len(api.writes) == 75


async def test_a_feature_with_many_writes_waiting_does_not_hold_up_another(api):
    async with labelling(api, write_rate=5) as controller:
        busy, other = controller.frames["sharing"].actuator, ClusterActuator(controller.outlet, is_dry_run=False)
        backlog = asyncio.gather(*(busy.delete(Change("test", WEB, "")) for _ in range(20)), return_exceptions=True)
        await until(lambda: api.writes)
        asked_at = len(api.writes)
        await other.patch(Change("test", WEB, ""), {})
        backlog.cancel()
    assert [write.method for write in api.writes].index("PATCH") <= max(asked_at, 5) + 3


async def test_a_webhook_changes_nothing_while_its_mirror_is_out_of_sync(api):
    api.refusal = lambda kind, query: 403
    async with labelling(api) as controller:
        await until(lambda: "Grant the controller" in str(controller.problems.messages()))
        assert controller.admit("sharing", "Pod", ASKING) == ASKING
        assert controller.admit("sharing", "Node", ASKING) != ASKING


NONSENSE = {
    "empty": b"",
    "binary": b"\xff\xfe",
    "list": b"[]",
    "no request": b"{}",
    "deep": b'{"request": {"uid": "u", "object": ' + b"[" * 100_000,
    "bad text": b'{"request": {"uid": "\xff"}}',
    "no object": b'{"request": {"uid": "u", "kind": {"kind": "Node"}}}',
    "other kind": review("Secret", ASKING),
    "no metadata": review("Node", {}),
    "handler's fault": review("Node", api_pod("new", labels={"stamp": "fail"})),
}


@pytest.mark.parametrize("case", NONSENSE)
async def test_nonsense_is_allowed_unchanged(api, case):
    async with labelling(api) as controller:
        response = json.loads(controller.admissions.answer(controller.frames["sharing"], NONSENSE[case]))["response"]
    assert response == {"uid": response["uid"], "allowed": True}


JSON = st.recursive(
    st.none() | st.text("ab", max_size=1),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text("a/~01", max_size=2), inner, max_size=3),
)


@given(JSON, JSON)
def test_a_patch_turns_the_old_object_into_the_new(old, new):
    assert patched(old, list(json_patch(old, new))) == new
