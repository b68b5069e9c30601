"""What the chart renders, with no cluster."""

import json
import re
import tomllib

import pytest
import yaml

from collector.cleanup.job import SWITCHES
from collector.config import SETTINGS, load_settings
from collector.policy.resources import PROFILES
from tests.support.helm import CHART, DEPLOY, PROJECT, HelmError, helm, objects, only, render

EVERYTHING = {
    "image": {"digest": "sha256:" + "0" * 64, "pullSecrets": ["registry"]},
    "settings": {"interval": "250ms", "pod_labels": ["app", "team"], "host_network_series": False},
    "access": {"tokenSecret": "token"},
    "tls": {"secret": "certificate"},
    "host": {"criSocket": "/var/run/crio/crio.sock"},
    "serviceMonitor": {"replaceCadvisor": True, "serverName": "cgpulse.example"},
    "nodeSelector": {"pool": "batch"},
    "podLabels": {"note": "true"},
    "podAnnotations": {"note": 'a: "b"\n{{ c }}'},
    "maxUnavailable": 2,
}
PREDICTING = {"forecast": "prediction", "serve_predictions": "cgpulse.io/node={node}"}
LENDING = {"colocation": {"mode": "active", **PREDICTING}}


def pod_of(rendered):
    return only("DaemonSet", rendered)["spec"]["template"]


def settings_of(rendered, tmp_path):
    (tmp_path / "config.yaml").write_text(only("ConfigMap", rendered)["data"]["config.yaml"])
    return load_settings({}, {}, tmp_path / "config.yaml")


@pytest.mark.parametrize("values", [{}, EVERYTHING, EVERYTHING | LENDING], ids=["defaults", "everything", "lending"])
def test_helm_finds_no_fault(values):
    assert "0 chart(s) failed" in helm("lint", "--strict", CHART, values=values)


def test_the_plain_manifests_are_fresh():
    assert objects((DEPLOY / "manifests/cgpulse.yaml").read_text()) == render(), "Run `make manifests`."


def test_the_chart_has_the_projects_version():
    version = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]["version"]
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == version


def test_the_chart_renders_the_same_every_time():
    assert render(**EVERYTHING) == render(**EVERYTHING)
    for template in (CHART / "templates").iterdir():
        unstable = re.findall(r"\{\{[^}]*\b(lookup|now|rand\w+|uuidv4|gen[A-Z]\w+)\b", template.read_text())
        assert not unstable
    only_hooks = helm("template", CHART, "--show-only=templates/cleanup.yaml", values=LENDING)
    assert {each["metadata"]["annotations"]["helm.sh/hook"] for each in objects(only_hooks)} == {"pre-delete"}


def test_the_agent_is_not_privileged_and_can_write_only_its_state():
    [agent] = pod_of(render(**EVERYTHING))["spec"]["containers"]
    context = agent["securityContext"]
    assert not context["privileged"]
    assert not context["allowPrivilegeEscalation"]
    assert context["readOnlyRootFilesystem"]
    assert context["capabilities"] == {"drop": ["ALL"], "add": ["SYS_PTRACE", "DAC_READ_SEARCH"]}
    assert [mount["name"] for mount in agent["volumeMounts"] if not mount.get("readOnly")] == ["state"]


def test_the_agent_may_only_ask_for_reviews_and_watch_nodes_and_pods():
    rules = only("ClusterRole", [each for each in render() if each["metadata"]["name"].endswith(":agent")])["rules"]
    assert [(rule["verbs"], rule["resources"]) for rule in rules] == [
        (["create"], ["tokenreviews"]),
        (["create"], ["subjectaccessreviews"]),
        (["list", "watch"], ["nodes", "pods"]),
    ]


def test_with_a_shared_token_and_no_watch_the_agent_has_no_access_to_the_api_and_still_serves_tls(tmp_path):
    rendered = render(access={"tokenSecret": "token"}, settings={"watch_pods": False})
    assert not [each for each in rendered if each["kind"].endswith("RoleBinding")]
    assert not pod_of(rendered)["spec"]["automountServiceAccountToken"]
    assert settings_of(rendered, tmp_path).tls_self_signed


@pytest.mark.parametrize(
    ("mode", "given", "cpu"), [("dry-run", {}, "25m"), ("active", {}, "100m"), ("active", {"cpu": "40m"}, "40m")]
)
def test_an_agent_that_lends_requests_more_cpu_unless_told_otherwise(mode, given, cpu):
    (agent,) = pod_of(render(colocation={"mode": mode}, resources={"requests": given}))["spec"]["containers"]
    assert agent["resources"]["requests"] == {"cpu": cpu, "memory": "160Mi"}


def test_values_reach_the_agent_as_given(tmp_path):
    rendered = render(**EVERYTHING)
    settings = settings_of(rendered, tmp_path)
    assert (settings.interval, settings.pod_labels, settings.host_network_series) == (0.25, ("app", "team"), False)
    assert settings.cri_socket == "/proc/1/root/run/crio/crio.sock"
    assert pod_of(rendered)["metadata"]["annotations"]["note"] == EVERYTHING["podAnnotations"]["note"]
    assert pod_of(rendered)["metadata"]["labels"]["note"] == "true"


def test_the_schema_offers_only_settings_that_the_agent_has():
    schema = json.loads((CHART / "values.schema.json").read_text())
    assert set(schema["properties"]["settings"]["properties"]) <= set(SETTINGS)


@pytest.mark.parametrize(("resources", "is_told"), [({}, True), ({"limits": None}, False), (None, False)])
def test_the_agent_is_told_its_memory_limit_only_if_it_has_one(resources, is_told):
    (agent,) = pod_of(render(resources=resources))["spec"]["containers"]
    assert ("limits" in agent["resources"]) == is_told
    assert any(each["name"] == "CGPULSE_MEMORY_LIMIT" for each in agent["env"]) == is_told


def test_a_changed_setting_restarts_the_agents():
    assert pod_of(render()) != pod_of(render(settings={"interval": "1s"}))


@pytest.mark.parametrize("other", [("batch", "cgpulse"), ("cgpulse", "elsewhere")], ids=["name", "namespace"])
def test_two_releases_share_no_object(other):
    def names(release, namespace):
        values = {"serviceMonitor": {"enabled": True}, "access": {"readers": [{"namespace": "a", "name": "b"}]}}
        rendered = render(release, namespace, **values, **LENDING)
        return {(each["kind"], each["metadata"].get("namespace"), each["metadata"]["name"]) for each in rendered}

    assert not names("cgpulse", "cgpulse") & names(*other)


@pytest.mark.parametrize("release", ["v1.2", "cgpulse.prod", "a" * 43 + "." + "b" * 9])
def test_any_release_name_gives_valid_names_of_services(release):
    rendered = render(release, amplification={"mode": "active"})
    agents, controller = sorted(each["metadata"]["name"] for each in rendered if each["kind"] == "Service")
    for name in agents, controller:
        assert re.fullmatch("[a-z]([a-z0-9-]{0,61}[a-z0-9])?", name)
    (webhook,) = only("MutatingWebhookConfiguration", rendered)["webhooks"]
    assert webhook["clientConfig"]["service"]["name"] in (agents, controller)


def test_a_release_selects_only_its_own_pods():
    selector = only("DaemonSet", render("web"))["spec"]["selector"]["matchLabels"]
    assert selector.items() <= pod_of(render("web"))["metadata"]["labels"].items()
    assert not selector.items() <= pod_of(render("batch"))["metadata"]["labels"].items()


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"serviceMonitr": {"enabled": True}}, "serviceMonitr"),
        ({"settings": {"interval": 100}}, "interval"),
        ({"settings": {"allow_anonymous": True}}, "allow_anonymous"),
        ({"colocation": {"mode": True}}, "mode"),
        ({"colocation": {"reserve": 0.1}}, "reserve"),
        ({"colocation": {"mode": "active"}, "settings": {"source": "cadvisor"}}, "settings.source"),
        ({"colocation": {"mode": "dry-run"}, "settings": {"watch_pods": False}}, "settings.watch_pods"),
        ({"maxUnavailable": 0}, "maxUnavailable"),
        ({"host": {"stateDir": "/"}}, "stateDir"),
        ({"serviceMonitor": {"enabled": True, "serverName": "a"}}, "tls.secret"),
        ({"access": {"tokenSecret": "a", "readers": [{"namespace": "a", "name": "b"}]}}, "access.readers"),
    ],
)
def test_a_bad_value_is_refused_by_name(values, named):
    with pytest.raises(HelmError, match=named):
        render(**values)


def test_from_cadvisor_the_agent_needs_nothing_of_the_host():
    spec = pod_of(render(settings={"source": "cadvisor"}))["spec"]
    assert "hostPID" not in spec
    assert not [volume for volume in spec["volumes"] if "hostPath" in volume]
    assert spec["containers"][0]["securityContext"]["capabilities"] == {"drop": ["ALL"]}


def agents_rights(rendered):
    roles = {each["metadata"]["name"]: each for each in rendered if each["kind"] == "ClusterRole"}
    return {
        f"{verb} {resource}"
        for binding in rendered
        if binding["kind"] == "ClusterRoleBinding" and binding["subjects"][0]["name"] == "cgpulse"
        for rule in roles[binding["roleRef"]["name"]]["rules"]
        for verb in rule["verbs"]
        for resource in rule["resources"]
    }


WRITES = {"patch nodes/status", "create pods/eviction", "create events"}
READS = {"list timeseriespredictions", "watch timeseriespredictions"}


@pytest.mark.parametrize(
    ("colocation", "rights", "writable"),
    [
        ({"mode": "disabled", **PREDICTING}, set(), ["state"]),
        ({"mode": "dry-run"}, set(), ["state"]),
        ({"mode": "dry-run", **PREDICTING}, READS, ["state"]),
        ({"mode": "active"}, WRITES, ["state", "cgroup"]),
        ({"mode": "active", "writer": "cri"}, WRITES, ["state"]),
        (LENDING["colocation"], WRITES | READS | {"patch timeseriespredictions/status"}, ["state", "cgroup"]),
    ],
)
def test_rights_and_a_writable_mount_come_only_with_what_is_switched_on(colocation, rights, writable):
    rendered = render(colocation=colocation)
    assert agents_rights(rendered) - agents_rights(render()) == rights
    mounts = pod_of(rendered)["spec"]["containers"][0]["volumeMounts"]
    assert [mount["name"] for mount in mounts if not mount.get("readOnly")] == writable

    policies = [each["spec"] for each in rendered if each["kind"] == "ValidatingAdmissionPolicy"]
    confined = {
        resource
        for policy in policies
        if ":cgpulse:cgpulse'" in str(policy.get("matchConditions"))
        for rule in policy["matchConstraints"]["resourceRules"]
        for resource in rule["resources"]
    }
    assert confined == {right.split()[1] for right in rights - READS}
    assert bool(policies) == any(each["kind"] == "Job" for each in rendered) == (colocation["mode"] == "active")


@pytest.mark.parametrize("mode", ["dry-run", "active"])
def test_amplification_writes_only_when_active_and_reads_only_its_config_map(mode, tmp_path):
    rendered, is_active = render(amplification={"mode": mode, "config_map": "koord/slo"}), mode == "active"
    assert agents_rights(rendered) - agents_rights(render()) == (
        {"patch nodes", "create events"} if is_active else set()
    )
    mounts = pod_of(rendered)["spec"]["containers"][0]["volumeMounts"]
    assert ("cgroup" in [mount["name"] for mount in mounts if not mount.get("readOnly")]) == is_active
    agents = [each for each in rendered if each["metadata"]["name"] == "cgpulse"]
    assert settings_of(agents, tmp_path).switches == {"amplification": mode}
    own = {each["kind"]: each for each in rendered if each["metadata"]["name"].endswith(":amplification")}
    assert any("patch" in rule["verbs"] for rule in own["ClusterRole"]["rules"]) == is_active
    assert (own["Role"]["metadata"]["namespace"], own["Role"]["rules"][0]["resourceNames"]) == ("koord", ["slo"])
    assert any(each["kind"] == "MutatingWebhookConfiguration" for each in rendered) == is_active


def test_the_chart_offers_each_colocation_setting_and_profile_that_the_agent_has(tmp_path):
    schema = json.loads((CHART / "values.schema.json").read_text())["properties"]["colocation"]["properties"]
    section = {each.name: each.default_text for each in SETTINGS.values() if each.section == "colocation"}
    assert (schema.keys(), schema["profile"]["enum"]) == (section.keys(), list(PROFILES))

    spelt_out = {name: int(text) if text.isdecimal() else text for name, text in section.items() if text}
    given = settings_of(render(colocation=spelt_out | {"mode": "active"}), tmp_path)
    assert given.colocation == load_settings({"colocation_mode": "active"}, {}).colocation


@pytest.mark.parametrize(("given", "secret"), [("", "cgpulse-scrape-token"), ("shared", "shared")])
def test_no_monitor_shows_prometheus_own_token(given, secret):
    rendered = render(serviceMonitor={"enabled": True}, rightsizing={"mode": "active"}, access={"tokenSecret": given})
    endpoints = [each["spec"]["endpoints"][0] for each in rendered if each["kind"] == "ServiceMonitor"]
    assert [each["authorization"] for each in endpoints] == [{"credentials": {"name": secret, "key": "token"}}] * 2
    assert not any("bearerTokenFile" in each for each in endpoints)
    made = [each["metadata"]["name"] for each in rendered if each.get("type") == "kubernetes.io/service-account-token"]
    assert made == ([] if given else [secret])


def test_the_hook_can_be_left_out():
    assert not [each for each in render(**LENDING, cleanup={"hooks": False}) if "cleanup" in each["metadata"]["name"]]


def test_the_crd_is_installed_only_on_request():
    assert "CustomResourceDefinition" not in helm("template", CHART, "--include-crds", values=LENDING)
    crd = only("CustomResourceDefinition", render(predictionCrd={"enabled": True}))
    assert crd["metadata"]["name"] == "timeseriespredictions.prediction.crane.io"


def test_the_hook_may_delete_just_what_exists_only_for_lending():
    rendered = render(**LENDING)
    [role] = (each for each in rendered if "rules" in each and ":cleanup" in each["metadata"]["name"])
    deletable = {name for rule in role["rules"] if "delete" in rule["verbs"] for name in rule["resourceNames"]}
    metadata = [each["metadata"] for each in rendered]
    assert deletable == {each["name"] for each in metadata if "cgpulse.io/namespace" in each["labels"]}


def test_an_upgrade_with_every_switch_off_adds_only_hooks_and_gives_them_no_rights():
    upgraded = objects(helm("template", "cgpulse", CHART, "--namespace=cgpulse", "--is-upgrade"))
    added = [each for each in upgraded if each not in render()]
    assert [(each["kind"], each["metadata"]["annotations"]["helm.sh/hook"]) for each in added] == [
        ("ServiceAccount", "pre-delete,pre-upgrade,pre-rollback"),
        ("Job", "pre-delete"),
        ("Job", "pre-upgrade,pre-rollback"),
        ("ValidatingAdmissionPolicy", "pre-delete,pre-upgrade,pre-rollback"),
        ("ValidatingAdmissionPolicyBinding", "pre-delete,pre-upgrade,pre-rollback"),
    ]


def test_the_hook_of_an_upgrade_spares_a_switch_that_stays_active():
    hooks = objects(helm("template", CHART, "--is-upgrade", "--show-only=templates/cleanup.yaml", values=LENDING))
    *_, job = (each for each in hooks if each["kind"] == "Job")
    arguments = job["spec"]["template"]["spec"]["containers"][0]["args"]
    assert {each.removeprefix("--only=") for each in arguments if "--only" in each} == {*SWITCHES} - {"colocation"}
