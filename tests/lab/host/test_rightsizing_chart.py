"""What the chart renders for right-sizing, with no cluster."""

from collector.config import ControllerSettings, load
from tests.support.helm import render
from tests.support.release import RIGHTSIZING_CRDS


def crds(**values):
    return [each["metadata"] for each in render(**values) if each["kind"] == "CustomResourceDefinition"]


def test_the_crds_come_with_the_switch_and_never_take_users_objects_away():
    assert not crds()
    found = crds(rightsizing={"mode": "dry-run"})
    assert {each["name"] for each in found} == {*RIGHTSIZING_CRDS}
    assert all(each["annotations"]["helm.sh/resource-policy"] == "keep" for each in found)
    assert len(crds(rightsizing={"mode": "active"}, autoscalerCrd={"enabled": False})) == 1


def test_it_can_change_no_workload_spec_or_pod_but_by_resize_and_eviction():
    (role,) = (
        each
        for each in render(rightsizing={"mode": "active"})
        if each["kind"] == "ClusterRole" and each["metadata"]["name"].endswith(":rightsizing")
    )
    written = {name for rule in role["rules"] if {*rule["verbs"]} - {"list", "watch"} for name in rule["resources"]}
    assert written == {"effectiveverticalpodautoscalers/status", "usagecheckpoints", "pods/resize", "pods/eviction"}


def settings_in(rendered, tmp_path):
    (config,) = (
        each for each in rendered if (each["kind"], each["metadata"]["name"]) == ("ConfigMap", "cgpulse-controller")
    )
    (tmp_path / "file").write_text(config["data"]["config.yaml"])
    return load(ControllerSettings, {}, {}, tmp_path / "file")


def test_plugins_reach_the_controllers_settings(tmp_path):
    rendered = render(rightsizing={"mode": "active", "plugins": {"PerTenant": "sizer.tools:9820"}})
    assert settings_in(rendered, tmp_path).rightsizing.plugins == (("PerTenant", "sizer.tools:9820"),)


def test_agents_that_take_only_a_shared_token_are_shown_that_one(tmp_path):
    rendered = render(rightsizing={"mode": "active"}, access={"tokenSecret": "shared"})
    settings = settings_in(rendered, tmp_path)
    (pod,) = (each["spec"]["template"]["spec"] for each in rendered if each["kind"] == "Deployment")
    (volume,) = (each["name"] for each in pod["volumes"] if each.get("secret", {}).get("secretName") == "shared")
    (mount,) = (each["mountPath"] for each in pod["containers"][0]["volumeMounts"] if each["name"] == volume)
    assert (settings.kubernetes_auth, str(settings.token_file)) == (False, f"{mount}/token")
    assert "serviceaccounts/token" not in str(rendered)
