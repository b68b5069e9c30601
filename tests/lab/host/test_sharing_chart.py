"""What the chart renders for sharing, with no cluster."""

from fractions import Fraction

import pytest

from collector.config import ControllerSettings, load
from collector.policy.sharing import Group, SharingSettings
from tests.support.helm import CHART, HelmError, helm, objects, only, render

GROUP = {"mode": "active", "namespace": "probes", "labels": {"app": "probe"}}


@pytest.mark.parametrize(
    ("flags", "values"),
    [
        ((), {"resource.limit": 0.25, "resource.limit.annotation": "s", "resource.buffer.init": 3}),
        ((), {"resource_limit": 0.25, "resource_limit_annotation": "s", "resource_buffer_init": 3}),
        (
            ("--set=sharing.resource.limit=0.25,sharing.resource.buffer.init=3",),
            {"resource.limit.annotation": "s"},
        ),
    ],
)
def test_bitflows_keys_reach_the_controller(flags, values, tmp_path):
    rendered = objects(helm("template", "a", CHART, *flags, values={"sharing": GROUP | values}))
    [config] = (each for each in rendered if each["kind"] == "ConfigMap" and "controller" in each["metadata"]["name"])
    (tmp_path / "file").write_text(config["data"]["config.yaml"])
    sharing = load(ControllerSettings, {}, {}, tmp_path / "file").sharing
    assert sharing.group == Group("probes", {"app": "probe"})
    assert sharing.for_policy == SharingSettings(Fraction(1, 4), "s", 3)


@pytest.mark.parametrize(
    ("values", "said"),
    [
        ({"labels": {}}, "at least one label"),
        ({"namespace": ""}, "Set sharing.namespace"),
        ({"namespace": "cgpulse"}, "never see"),
        ({"resource.limit": "10%"}, "resource.limit"),
        ({"resource.buffer.init": 0}, "resource.buffer.init"),
        ({"resource": {"limt": 1}}, "limt"),
    ],
)
def test_a_mistake_fails_the_install(values, said):
    with pytest.raises(HelmError, match=said):
        render(sharing=GROUP | values)


def test_only_the_groups_new_pods_reach_the_webhook_and_only_its_namespace_can_be_resized():
    rendered = render(sharing=GROUP)
    [webhook] = only("MutatingWebhookConfiguration", rendered)["webhooks"]
    assert webhook["objectSelector"] == {"matchLabels": {"app": "probe"}}
    in_the_namespace = {"key": "kubernetes.io/metadata.name", "operator": "In", "values": ["probes"]}
    assert in_the_namespace in webhook["namespaceSelector"]["matchExpressions"]
    assert [(rule["operations"], rule["resources"]) for rule in webhook["rules"]] == [(["CREATE"], ["pods"])]

    rights_to_pods = {
        (role["metadata"].get("namespace"), resource, verb)
        for role in rendered
        if role["metadata"]["labels"].get("app.kubernetes.io/component") == "controller"
        for rule in role.get("rules", ())
        for resource in rule["resources"]
        for verb in rule["verbs"]
        if resource.startswith("pods")
    }
    reads = {(namespace, "pods", verb) for namespace in ("probes", "cgpulse") for verb in ("list", "watch")}
    assert rights_to_pods == reads | {("probes", "pods/resize", "patch")}
