"""Switching off on fleets larger, and less well behaved, than the lab's cluster."""

import copy
import itertools
import json
import re

import httpx2
import pytest
from click.testing import CliRunner

from collector.cleanup import job
from collector.cleanup.job import Job, Scope
from collector.cleanup.steps import clean, clean_as_hook
from collector.cli import main
from collector.errors import UserError, first_user_error
from collector.kube import admin
from collector.kube.admin import AdminApi
from collector.kube.fleet import Release
from collector.kube.parts import FINALIZER
from collector.policy.amplified_status import AMPLIFIED_ANNOTATION, RATIO_ANNOTATION
from collector.policy.nodes import LENDING_ANNOTATION, NORMALIZATION_ANNOTATION, RAW_ALLOCATABLE_ANNOTATION
from collector.policy.resources import CRANE_PROFILE, DEFAULT_PROFILE
from tests.support.fake_api import api_pod

CPU, MEMORY = DEFAULT_PROFILE.cpu_name, DEFAULT_PROFILE.memory_name
LENT, STOPPED = {CPU: "4k", MEMORY: "8Gi"}, {LENDING_ANNOTATION: "stopped"}
AGENT = {"app.kubernetes.io/name": "cgpulse", "app.kubernetes.io/component": "agent"}


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    monkeypatch.setattr(job, "SETTLE_SECONDS", 0)
    monkeypatch.setattr(admin, "RETRY_SECONDS", (0, 0))


def merge(target, patch):
    for key, value in patch.items():
        if isinstance(value, dict):
            merge(target.setdefault(key, {}), value)
        elif value is None:
            target.pop(key, None)
        else:
            target[key] = value


class Fleet:
    def __init__(self):
        self.nodes, self.pods, self.clusterrolebindings = {}, {}, {}
        self.validatingadmissionpolicybindings, self.validatingadmissionpolicies, self.clusterroles = {}, {}, {}
        self.mutatingwebhookconfigurations, self.rolebindings, self.roles = {}, {}, {}
        self.deployments, self.secrets = {}, {}
        self.writes, self.said = [], []
        self.before_request = lambda request: None  # May act, or give the response.

    def add_node(self, name, resources=LENT, writer="cgpulse", agent=None, **labels):
        owned = {"f:status": {"f:capacity": {f"f:{key}": {} for key in resources}}}
        metadata = {"name": name, "labels": labels, "managedFields": [{"manager": writer, "fieldsV1": owned}]}
        self.nodes[name] = {"metadata": metadata}
        self.advertise(name, resources)
        if agent:
            labels = AGENT | {"app.kubernetes.io/instance": agent}
            self.add_pod(f"agent-{name}", name, {}, namespace="cgpulse", labels=labels)
            self.add_part(self.clusterrolebindings, f"{agent}:lender")
            self.add_part(self.validatingadmissionpolicies, f"{agent}:policy")

    def add_part(self, objects, name, switch="colocation", component="agent", **metadata):
        labels = AGENT | {
            "app.kubernetes.io/instance": name.partition(":")[0],
            "app.kubernetes.io/component": component,
            "cgpulse.io/namespace": "cgpulse",
            "cgpulse.io/switch": switch,
            "cgpulse.io/profile": "default",
        }
        objects[name] = {"metadata": {"name": name, "uid": f"uid-{name}", "labels": labels, **metadata}}

    def add_pod(self, name, node, limits, **metadata):
        self.pods[name] = api_pod(name, resources={"limits": limits}, **metadata)
        self.pods[name]["spec"]["nodeName"] = node

    def advertise(self, name, values):
        merge(self.nodes[name], {"status": {"capacity": values, "allocatable": values}})

    def traces(self, name):
        node = self.nodes[name]
        assert node["status"]["capacity"] == node["status"]["allocatable"]
        return node["status"]["capacity"] | node["metadata"].get("annotations", {})

    async def clean(self, wait=0, is_dry_run=False, steps=clean, **scope):
        async with httpx2.AsyncClient(transport=httpx2.MockTransport(self._answer), base_url="http://api") as client:
            with first_user_error():
                holding = await steps(Job(AdminApi(client), Scope(**scope), self.said.append, is_dry_run), wait)
                return [each.pod.name for each in holding]

    def _answer(self, request):
        if response := self.before_request(request):
            return response
        kind, _, rest = re.sub(r".*?/v1\w*/(namespaces/[^/]+/)?", "", request.url.path, count=1).partition("/")
        if not hasattr(self, kind):
            return httpx2.Response(404)
        objects, name, query = getattr(self, kind), rest.removesuffix("/status"), request.url.params
        if request.method == "GET":
            wanted = [term.partition("=") for term in query["labelSelector"].split(",") if term]
            items = [
                each
                for each in objects.values()
                for labels in [each["metadata"].get("labels", {})]
                if all(key in labels and value in ("", labels[key]) for key, _, value in wanted)
            ]
            start = int(query.get("continue", 0))
            end = start + int(query["limit"])
            position = {"resourceVersion": "1", "continue": str(end) if end < len(items) else ""}
            return httpx2.Response(200, json={"metadata": position, "items": items[start:end]})
        if name not in objects:
            return httpx2.Response(404)
        self.writes.append((request.method, rest))
        if request.method == "DELETE":
            del objects[name]
        else:
            merge(objects[name], json.loads(request.content))
        return httpx2.Response(200, json={})


@pytest.fixture
def fleet():
    return Fleet()


async def test_a_fleet_of_several_pages_is_left_as_if_it_had_never_lent(fleet):
    for number in range(admin.PAGE_SIZE + 1):
        fleet.add_node(f"node-{number}", agent="all" if number % 2 else None)
    assert await fleet.clean() == []
    assert not any(map(fleet.traces, fleet.nodes))
    assert not fleet.clusterrolebindings
    assert max(map(len, fleet.said)) < 200

    fleet.writes.clear()
    assert (await fleet.clean(), fleet.writes) == ([], [])
    assert fleet.said[-1].startswith("Found nothing to undo on 501 nodes")


async def test_the_rights_go_after_the_capacity_and_before_the_policies_and_the_stop(fleet):
    fleet.add_node("a", agent="all")
    await fleet.clean()
    assert fleet.writes == [
        ("PATCH", "a"),
        ("PATCH", "a/status"),
        ("DELETE", "all:lender"),
        ("DELETE", "all:policy"),
        ("PATCH", "a"),
    ]


async def test_the_guard_goes_only_after_the_capacity_and_the_hooks_own_rights_go_last(fleet):
    fleet.add_node("a", agent="all")
    fleet.add_part(fleet.validatingadmissionpolicies, "all:guard", component="guard", finalizers=[FINALIZER])
    for objects in (fleet.clusterroles, fleet.clusterrolebindings):
        fleet.add_part(objects, "all:hook", component="cleanup")
    await fleet.clean(steps=clean_as_hook, release=Release("cgpulse", "all"))
    assert [f"{method} {name}" for method, name in fleet.writes[1:]] == [
        *("PATCH a/status", "PATCH all:guard", "DELETE all:guard", "DELETE all:lender", "DELETE all:policy"),
        *("PATCH a", "PATCH all:hook", "DELETE all:hook"),
    ]
    assert fleet.clusterrolebindings["all:hook"]["metadata"]["ownerReferences"][0]["uid"] == "uid-all:hook"


async def test_the_hooks_role_in_its_namespace_goes_after_the_controller_and_while_it_may_still_delete_that(fleet):
    def note(request):
        if request.method == "DELETE":
            deleted.append(request.url.path.split("/")[-2])

    deleted = []
    add_controller(fleet, "sharing")
    for objects in (fleet.clusterroles, fleet.clusterrolebindings):
        fleet.add_part(objects, "all:hook", "sharing", "cleanup")
    for objects in (fleet.roles, fleet.rolebindings):
        fleet.add_part(objects, "all:hook", "sharing", "cleanup", namespace="cgpulse")
    fleet.before_request = note
    await fleet.clean(steps=clean_as_hook, release=Release("cgpulse", "all"))
    assert deleted[1:] == ["deployments", "secrets", "clusterrolebindings", "rolebindings", "roles", "clusterroles"]


async def test_the_hook_does_nothing_about_a_switch_that_gave_it_no_rights_or_stays_on(fleet):
    release = Release("cgpulse", "all")
    fleet.add_node("a", agent="all")
    fleet.add_part(fleet.clusterrolebindings, "other:hook", component="cleanup")
    await fleet.clean(steps=clean_as_hook, release=release)
    fleet.add_part(fleet.clusterrolebindings, "all:hook", component="cleanup")
    await fleet.clean(steps=clean_as_hook, release=release, switches=["sharing"])
    fleet.before_request = lambda request: httpx2.Response(403)
    await fleet.clean(steps=clean_as_hook, release=release)
    assert (fleet.writes, fleet.said) == ([], ["There is nothing to switch off."] * 3)


async def test_borrowers_that_end_one_after_another_are_not_taken_for_a_rival_writer(fleet):
    fleet.add_node("a")
    for number in range(10):
        fleet.add_pod(f"job-{number}", "a", {CPU: "100"})

    def end_one(request):
        if request.url.path.endswith("/status") and fleet.pods:
            fleet.pods.popitem()

    fleet.before_request = end_one
    assert (await fleet.clean(wait=3600), fleet.traces("a")) == ([], {})


async def test_another_programs_changing_figures_are_not_taken_for_an_agent(fleet):
    figures = itertools.count()
    fleet.add_node("a")
    fleet.before_request = lambda request: fleet.advertise("a", {CRANE_PROFILE.cpu_name: str(next(figures))})
    assert (await fleet.clean(), list(fleet.traces("a"))) == ([], [CRANE_PROFILE.cpu_name])


async def test_while_a_borrower_remains_its_node_keeps_just_what_it_holds_and_the_agents_their_rights(fleet):
    fleet.add_node("busy", agent="all")
    fleet.add_node("idle", agent="all")
    for number in range(admin.PAGE_SIZE):
        fleet.add_pod(f"web-{number}", "idle", {"cpu": "1"})
    fleet.add_pod("job", "busy", {CPU: "500", MEMORY: "1Ki"})
    fleet.add_pod("unplaced", None, {CPU: "500"})
    assert await fleet.clean() == ["job"]
    assert (fleet.traces("busy"), fleet.traces("idle")) == ({CPU: "500", MEMORY: "1024"} | STOPPED, STOPPED)
    assert fleet.clusterrolebindings
    assert "1 borrower with no node will stay Pending" in fleet.said[-1]

    del fleet.pods["job"]
    assert (await fleet.clean(), fleet.traces("busy"), fleet.traces("idle")) == ([], {}, {})


async def test_it_waits_for_borrowers_if_asked_to(fleet):
    fleet.add_node("a")
    fleet.add_pod("job", "a", {CPU: "500"})

    def end_the_job(request):
        if "Waiting for 1 borrower to end." in fleet.said:
            fleet.pods.clear()

    fleet.before_request = end_the_job
    assert (await fleet.clean(wait=3600), fleet.traces("a")) == ([], {})


async def test_a_pod_that_is_placed_while_the_capacity_goes_is_not_missed(fleet):
    fleet.add_node("a", agent="all")
    fleet.before_request = lambda request: request.url.path.endswith("/status") and fleet.add_pod("late", "a", LENT)
    assert await fleet.clean() == ["late"]
    assert fleet.clusterrolebindings


async def test_capacity_that_an_evicting_agent_has_lowered_is_not_raised(fleet):
    fleet.add_node("a", {CPU: "100"}, agent="all")
    fleet.add_pod("leaving", "a", {CPU: "500"})
    await fleet.clean()
    assert fleet.traces("a") == {CPU: "100"} | STOPPED


async def test_nor_is_it_raised_when_the_other_resource_is_cut(fleet):
    fleet.add_node("a", {CPU: "4k", MEMORY: "100"}, agent="all")
    fleet.add_pod("leaving", "a", {CPU: "500", MEMORY: "1Ki"})
    await fleet.clean()
    assert fleet.traces("a") == {CPU: "500", MEMORY: "100"} | STOPPED


async def test_a_dry_run_says_each_step_and_writes_nothing(fleet):
    fleet.add_node("a", agent="all")
    before = copy.deepcopy(fleet.nodes)
    await fleet.clean(wait=3600, is_dry_run=True)
    assert (fleet.nodes, fleet.writes) == (before, [])
    assert fleet.said == [
        "Would stop new lending on 1 node (a).",
        f"Would remove {CPU} and {MEMORY} from 1 node (a).",
        "Would take the rights of colocation from the release cgpulse/all.",
        "Would remove the roles and admission policies of colocation from the release cgpulse/all.",
        f"Would remove the annotation {LENDING_ANNOTATION} from 1 node (a).",
    ]


async def test_cranes_own_resources_and_borrowers_are_left_alone_unless_its_profile_is_named(fleet):
    cranes = {CRANE_PROFILE.cpu_name: "2"}
    fleet.add_node("a", cranes, writer="crane-agent")
    fleet.add_pod("job", "a", cranes)
    assert (await fleet.clean(), fleet.writes) == ([], [])
    assert "see --profile" in fleet.said[0]
    assert await fleet.clean(adopted=CRANE_PROFILE) == ["job"]
    fleet.pods.clear()
    assert (await fleet.clean(adopted=CRANE_PROFILE), fleet.traces("a")) == ([], {})


async def test_a_release_takes_nodes_without_agents_along_only_if_they_can_be_no_others(fleet):
    fleet.add_node("blue-1", agent="blue")
    fleet.add_node("green-1", agent="green")
    fleet.add_node("orphan")
    fleet.add_pod("job", "green-1", LENT)
    assert await fleet.clean(release=Release("cgpulse", "blue")) == []
    assert list(map(fleet.traces, fleet.nodes)) == [{}, LENT, LENT]
    assert [*fleet.clusterrolebindings, *fleet.validatingadmissionpolicies] == ["green:lender", "green:policy"]
    del fleet.pods["job"]
    await fleet.clean(release=Release("cgpulse", "green"))
    assert list(map(fleet.traces, fleet.nodes)) == [{}, {}, {}]


def add_watcher(fleet, node):
    """An agent of the release `watch`, which does not lend."""
    fleet.add_pod("watcher", node, {}, namespace="cgpulse", labels=AGENT | {"app.kubernetes.io/instance": "watch"})


async def test_a_release_that_does_not_lend_leaves_anothers_lending_on_its_nodes(fleet):
    fleet.add_node("a", agent="blue")
    add_watcher(fleet, "a")
    await fleet.clean(release=Release("cgpulse", "watch"))
    assert not fleet.writes


async def test_the_only_lender_takes_a_node_along_that_has_moved_to_a_pool_that_does_not_lend(fleet):
    fleet.add_node("a", agent="blue")
    fleet.add_node("moved")
    add_watcher(fleet, "moved")
    await fleet.clean(release=Release("cgpulse", "blue"))
    assert fleet.traces("moved") == {}


async def test_a_cleanup_that_failed_after_taking_the_rights_leaves_no_stop_when_it_is_run_again(fleet):
    fleet.add_node("a", agent="blue")
    fleet.add_node("orphan")
    fleet.before_request = lambda request: not fleet.clusterrolebindings and httpx2.Response(401)
    with pytest.raises(UserError):
        await fleet.clean(release=Release("cgpulse", "blue"))
    fleet.before_request = lambda request: None
    await fleet.clean(release=Release("cgpulse", "bleu"))
    assert list(map(fleet.traces, fleet.nodes)) == [STOPPED, STOPPED]
    await fleet.clean(release=Release("cgpulse", "blue"))
    assert list(map(fleet.traces, fleet.nodes)) == [{}, {}]


async def test_a_misspelt_release_or_selector_changes_nothing(fleet):
    fleet.add_node("a", agent="blue")
    await fleet.clean(release=Release("cgpulse", "bleu"))
    assert "has no agents. There are: cgpulse/blue." in fleet.said[0]
    with pytest.raises(UserError, match="No node matches pool=bleu"):
        await fleet.clean(selector="pool=bleu")
    assert not fleet.writes


async def test_with_a_selector_the_release_lends_on_and_the_chosen_nodes_stay_stopped(fleet):
    fleet.add_node("a", agent="all", pool="old")
    fleet.add_node("b", agent="all")
    await fleet.clean(selector="pool=old")
    assert (fleet.traces("a"), fleet.traces("b"), len(fleet.clusterrolebindings)) == (STOPPED, LENT, 1)


async def test_the_stop_stays_while_an_agent_outside_the_chart_could_lend_again(fleet):
    def agent(request):
        fleet.advertise("a", dict.fromkeys(LENT) if LENDING_ANNOTATION in fleet.traces("a") else LENT)

    fleet.add_node("a")
    fleet.before_request = agent
    for writes in ([("PATCH", "a")], None):  # The second time, only lifting the stop shows that the agent is there.
        with pytest.raises(UserError, match=r"stays on 1 node \(a\). Stop them"):
            await fleet.clean()
        assert fleet.traces("a") == STOPPED
        assert writes in (None, fleet.writes)
    fleet.before_request = lambda request: None
    assert (await fleet.clean(), fleet.traces("a")) == ([], {})


async def test_it_gives_up_on_a_writer_that_ignores_the_stop(fleet):
    fleet.add_node("a")
    fleet.before_request = lambda request: fleet.advertise("a", LENT)
    with pytest.raises(UserError, match=r"keeps advertising lent capacity on 1 node \(a\)"):
        await fleet.clean(wait=3600)


async def test_a_busy_server_and_a_node_that_goes_away_are_no_failures(fleet):
    fleet.add_node("a")
    fleet.add_node("gone")
    refusals = [429, 503]

    def falter(request):
        if request.method == "PATCH":
            fleet.nodes.pop("gone", None)
            return httpx2.Response(refusals.pop()) if refusals else None
        return None

    fleet.before_request = falter
    assert (await fleet.clean(), fleet.traces("a")) == ([], {})


RAW, AMPLIFIED = {"cpu": "4", "memory": "8Gi"}, {"cpu": "6", "memory": "8Gi"}


def add_amplified(fleet, name, writer="cgpulse", is_our_webhook=True):
    written = {RATIO_ANNOTATION: '{"cpu":1.50}', NORMALIZATION_ANNOTATION: "1.50"}
    records = {RAW_ALLOCATABLE_ANNOTATION: json.dumps(RAW)}
    records |= {AMPLIFIED_ANNOTATION: json.dumps(AMPLIFIED)} if is_our_webhook else {}
    owned = {"manager": writer, "fieldsV1": {"f:metadata": {"f:annotations": {f"f:{key}": {} for key in written}}}}
    metadata = {"name": name, "annotations": written | records, "managedFields": [owned]}
    fleet.nodes[name] = {"metadata": metadata, "status": {"allocatable": dict(AMPLIFIED)}}


def add_controller(fleet, *switches):
    fleet.deployments["boss"], fleet.secrets["boss"] = {}, {}
    for switch in ("controller", *switches):
        fleet.add_part(fleet.clusterrolebindings, f"all:{switch}", switch, "controller")
    fleet.clusterrolebindings["all:controller"]["metadata"]["labels"]["cgpulse.io/controller"] = "boss"


async def test_nodes_go_back_to_raw_once_the_controller_cannot_write_and_only_our_annotations_go(fleet):
    add_controller(fleet, "amplification")
    add_amplified(fleet, "ours")
    add_amplified(fleet, "by-hand", writer="kubectl-annotate")
    add_amplified(fleet, "koordinators", writer="koord-manager", is_our_webhook=False)
    fleet.add_pod("web", "ours", {})
    fleet.pods["web"]["spec"]["containers"][0]["resources"] = {"requests": {"cpu": "5"}}
    untouched = copy.deepcopy(fleet.nodes["koordinators"])
    await fleet.clean()
    found = {
        name: (each["status"]["allocatable"], {*each["metadata"]["annotations"]}) for name, each in fleet.nodes.items()
    }
    assert (found["ours"], found["by-hand"]) == ((RAW, set()), (RAW, {RATIO_ANNOTATION, NORMALIZATION_ANNOTATION}))
    assert fleet.nodes["koordinators"] == untouched
    assert fleet.writes[0] == ("DELETE", "all:amplification")
    assert f"Leaving {RATIO_ANNOTATION} on 1 node (by-hand). Another program wrote it." in fleet.said
    assert "Pods request more than the raw allocatable on 1 node (ours)" in " ".join(fleet.said)


@pytest.mark.parametrize(
    "scope",
    [{"release": Release("cgpulse", "other")}, {"selector": "pool"}, {"switches": ["sharing"]}, {"is_dry_run": True}],
)
async def test_amplification_that_is_to_go_on_is_left_alone(fleet, scope):
    add_controller(fleet, "amplification")
    add_amplified(fleet, "a")
    fleet.nodes["a"]["metadata"]["labels"] = {"pool": "old"}
    await fleet.clean(**scope)
    assert not fleet.writes


async def test_a_controller_outside_the_chart_that_amplifies_again_is_named(fleet):
    fleet.before_request = lambda request: add_amplified(fleet, "a")
    with pytest.raises(UserError, match=r"still amplifies 1 node \(a\). Set amplification's mode"):
        await fleet.clean()


async def test_the_controller_and_its_secret_go_with_its_last_switch(fleet):
    add_controller(fleet, "sharing", "rightsizing")
    await fleet.clean(switches=["sharing"])
    assert ([*fleet.clusterrolebindings], [*fleet.secrets]) == (["all:controller", "all:rightsizing"], ["boss"])
    await fleet.clean(switches=["rightsizing"])
    assert fleet.clusterrolebindings == fleet.deployments == fleet.secrets == {}


async def test_resized_pods_and_users_objects_are_named_and_left_as_they_are(fleet):
    add_controller(fleet, "sharing", "rightsizing")
    fleet.add_part(fleet.mutatingwebhookconfigurations, "all:webhook", "sharing")
    fleet.add_part(fleet.rolebindings, "all:sharing", "sharing", namespace="shop")
    fleet.add_part(fleet.rolebindings, "all:a-tenants-own", "sharing", namespace="shop")
    selectors = {
        "objectSelector": {"matchLabels": {"app": "probe"}},
        "namespaceSelector": {"matchExpressions": [{"operator": "In", "values": ["shop"]}]},
    }
    fleet.mutatingwebhookconfigurations["all:webhook"]["webhooks"] = [selectors]
    fleet.add_pod("probe", "a", {}, labels={"app": "probe"})
    fleet.add_pod("web", "a", {})
    fleet.effectiveverticalpodautoscalers = {
        name: {
            "metadata": {"namespace": "shop"},
            "spec": {"targetRef": {"kind": "Deployment", "name": name}, "updatePolicy": {"updateMode": mode}},
        }
        for name, mode in (("web", "Auto"), ("db", "Off"))
    }
    await fleet.clean()
    assert "sharing gave to 1 pod (shop/probe) stay" in fleet.said[0]
    assert "the pods of 1 workload (shop/Deployment/web) stay" in fleet.said[1]
    assert (len(fleet.pods), len(fleet.effectiveverticalpodautoscalers)) == (2, 2)
    assert ([*fleet.rolebindings], fleet.mutatingwebhookconfigurations) == (["all:a-tenants-own"], {})


@pytest.mark.parametrize(
    ("method", "response", "message"),
    [
        ("PATCH", httpx2.Response(403, json={"message": "ann cannot patch"}), "ann cannot patch. Run it as a user"),
        ("GET", httpx2.Response(401), "Log in again"),
        ("GET", httpx2.Response(410), "Run it again"),
        ("GET", httpx2.Response(502, text="<html>"), "HTTP 502 Bad Gateway. Check that"),
        ("GET", httpx2.Response(200, text="<html>"), "is no list"),
    ],
)
async def test_a_refusal_names_its_cause_and_cure(fleet, method, response, message):
    fleet.add_node("a")
    fleet.before_request = lambda request: request.method == method and response
    with pytest.raises(UserError, match=message):
        await fleet.clean()


@pytest.mark.parametrize(
    "option", ["--release=blue", "--release=a/", "--release=", "--selector= ", "--context=", "--only=all"]
)
def test_a_doubtful_option_is_refused_before_any_cluster_is_asked(option, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert CliRunner().invoke(main, ["cleanup", option]).exit_code == 2


def test_outside_a_pod_it_asks_for_kubectl(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    monkeypatch.setattr("collector.cli.cleanup.unwind_on_signals", lambda: None)
    done = CliRunner().invoke(main, ["cleanup"])
    assert (done.exit_code, "takes kubectl" in done.output) == (1, True)
