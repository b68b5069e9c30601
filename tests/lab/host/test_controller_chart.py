"""What the chart renders for the controller, with no cluster."""

import json
import re

import pytest

from collector.config import CONTROLLER_SETTINGS, ControllerSettings, load
from collector.controller.feature import FEATURES
from tests.support.helm import CHART, helm, only, render

# What a feature cannot be on without.
REQUIRED = {"sharing": {"namespace": "probes", "labels": {"app": "probe"}}}


def switches(mode, names=FEATURES):
    return {name: {"mode": mode, **REQUIRED.get(name, {})} for name in names}


def controllers(rendered):
    return [
        each
        for each in rendered
        if each["metadata"].get("labels", {}).get("app.kubernetes.io/component") == "controller"
    ]


def pod_of(rendered):
    return only("Deployment", rendered)["spec"]["template"]


def test_helm_finds_no_fault():
    extras = {"serviceMonitor": {"enabled": True}, "controller": {"hostNetwork": True}, "tls": {"secret": "a"}}
    assert "0 chart(s) failed" in helm("lint", "--strict", CHART, values=switches("active") | extras)


@pytest.mark.parametrize("feature", FEATURES)
def test_any_one_switch_brings_the_controller_with_its_settings(feature, tmp_path):
    rendered = render("blue", "tools", **switches("dry-run", [feature]), controller={"settings": {"write_rate": 7}})
    (tmp_path / "file").write_text(only("ConfigMap", controllers(rendered))["data"]["config.yaml"])
    settings = load(ControllerSettings, {}, {}, tmp_path / "file")
    assert [name for name in FEATURES if getattr(settings, name).mode != "disabled"] == [feature]
    assert (settings.write_rate, settings.kubernetes_auth) == (7, True)
    for kind in ("Secret", "Service"):
        metadata = only(kind, controllers(rendered))["metadata"]
        assert (metadata["namespace"], metadata["name"]) == (settings.namespace, settings.name)
    webhooks = {each["metadata"]["name"] for each in rendered if each["kind"] == "MutatingWebhookConfiguration"}
    assert webhooks <= {f"{feature}.{settings.name}.tools"}


def test_with_no_switch_there_is_no_controller():
    assert not controllers(render(colocation={"mode": "active"}))


def test_a_dry_run_may_write_only_what_keeps_the_controller_running():
    rules = [rule for each in controllers(render(**switches("dry-run"))) for rule in each.get("rules", ())]
    written = {name for rule in rules if {*rule["verbs"]} - {"get", "list", "watch"} for name in rule["resources"]}
    unstored = {"tokenreviews", "subjectaccessreviews", "serviceaccounts/token"}
    assert written == {"secrets", "leases", "mutatingwebhookconfigurations"} | unstored
    assert all(
        rule["resourceNames"] for rule in rules if {"secrets", "mutatingwebhookconfigurations"} & {*rule["resources"]}
    )


def test_no_webhook_can_block_or_sees_the_systems_own_pods():
    for webhook in (webhook for each in render(**switches("active")) for webhook in each.get("webhooks", ())):
        assert (webhook["failurePolicy"], webhook["timeoutSeconds"]) == ("Ignore", 3)
        spared = {"key": "kubernetes.io/metadata.name", "operator": "NotIn", "values": ["kube-system", "cgpulse"]}
        assert spared in webhook["namespaceSelector"]["matchExpressions"]


@pytest.mark.parametrize("feature", FEATURES)
def test_a_policy_confines_each_write_to_pods_nodes_events_and_webhooks_whichever_feature_is_alone(feature):
    rendered = controllers(render(**switches("active", [feature])))
    rules = [rule for each in rendered for rule in each.get("rules", ())]
    written = {name for rule in rules if {*rule["verbs"]} - {"get", "list", "watch"} for name in rule["resources"]}
    confined = {
        name
        for each in rendered
        if each["kind"] == "ValidatingAdmissionPolicy"
        for rule in each["spec"]["matchConstraints"]["resourceRules"]
        for name in rule["resources"]
    }
    own = {"secrets", "leases", "usagecheckpoints", "effectiveverticalpodautoscalers/status"}
    assert written - confined <= own | {"tokenreviews", "subjectaccessreviews", "serviceaccounts/token"}


def test_a_changed_setting_restarts_the_controller():
    assert pod_of(render(**switches("active"))) != pod_of(render(**switches("dry-run")))


def test_the_agents_service_and_the_controllers_select_only_their_own():
    rendered = render(**switches("active"))
    labels = [only(kind, rendered)["spec"]["template"]["metadata"]["labels"] for kind in ("DaemonSet", "Deployment")]
    for service in (each for each in rendered if each["kind"] == "Service"):
        assert sum(service["spec"]["selector"].items() <= each.items() for each in labels) == 1


def test_two_releases_share_no_object_of_the_controller():
    def names(*release):
        rendered = controllers(render(*release, **switches("active")))
        return {(each["kind"], each["metadata"].get("namespace"), each["metadata"]["name"]) for each in rendered}

    assert not names("cgpulse", "cgpulse") & (names("other", "cgpulse") | names("cgpulse", "other"))


@pytest.mark.parametrize("section", FEATURES)
def test_the_schema_offers_only_settings_that_the_controller_has(section):
    schema = json.loads((CHART / "values.schema.json").read_text())["properties"]
    assert {f"{section}_{name}" for name in schema[section]["properties"]} <= CONTROLLER_SETTINGS.keys()
    assert schema["controller"]["properties"]["settings"]["properties"].keys() <= CONTROLLER_SETTINGS.keys()


@pytest.mark.parametrize("feature", FEATURES)
def test_the_hook_may_remove_every_part_of_an_active_feature(feature):
    rendered = render(**switches("active", [feature]))
    role = only("ClusterRole", [each for each in rendered if ":cleanup" in each["metadata"]["name"]])
    rules = [rule for rule in role["rules"] if "delete" in rule["verbs"]]
    deletable = {(kind, name) for rule in rules for kind in rule["resources"] for name in rule["resourceNames"]}
    parts = [each for each in rendered if "cgpulse.io/switch" in each["metadata"].get("labels", {})]
    assert {(re.sub("ys$", "ies", each["kind"].lower() + "s"), each["metadata"]["name"]) for each in parts} <= deletable
    # Cleanup knows a namespaced part by a cluster-wide one of the same name.
    assert {each["metadata"]["name"] for each in parts} == {
        each["metadata"]["name"] for each in parts if "namespace" not in each["metadata"]
    }
