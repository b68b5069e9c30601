"""The controller from the chart: its rights are enough, and no more."""

import json

import pytest

from tests.support.agent import eventually
from tests.support.cluster import kubectl
from tests.support.controller import NAME


def as_controller(release):
    return f"--as=system:serviceaccount:{release.namespace.name}:{NAME}"


def test_one_of_two_replicas_leads_and_neither_has_a_problem(release):
    def gauges(name):
        return sorted(release.controller.scrape(pod).value(f"cgpulse_controller_{name}") for pod in pods)

    pods = release.controller.pods()
    eventually(lambda: gauges("leader") == [0, 1])
    eventually(lambda: gauges("problems") == [0, 0])
    assert "Traceback" not in release.controller.logs()


def test_the_metrics_need_a_token_that_sees_every_node(release, namespace):
    assert release.controller.get("/metrics").status == 401
    namespace.kubectl("create", "role", "viewer", "--verb=list", "--resource=pods")
    namespace.kubectl("create", "rolebinding", "viewer", "--role=viewer", f"--serviceaccount={namespace.name}:default")
    assert release.controller.get("/metrics", namespace.kubectl("create", "token", "default").strip()).status == 403


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("rules/0/resources", ["secrets"]),
        ("failurePolicy", "Fail"),
        ("clientConfig/service/name", "other"),
        ("namespaceSelector", {}),
    ],
)
def test_the_controller_cannot_repurpose_its_webhooks(release, path, value):
    name = release.controller.configurations()[0]["metadata"]["name"]
    patch = json.dumps([{"op": "replace", "path": f"/webhooks/0/{path}", "value": value}])
    flags = ("--type=json", f"--patch={patch}", "--dry-run=server", as_controller(release))
    with pytest.raises(AssertionError, match="may change only the caBundle"):
        kubectl("patch", "mutatingwebhookconfiguration", name, *flags)


def test_the_controller_can_read_no_other_secret(release):
    with pytest.raises(AssertionError, match="forbidden"):
        release.namespace.kubectl("get", "secrets", as_controller(release))


def test_an_upgrade_that_changes_nothing_keeps_the_certificates(release):
    def credentials():
        clients = [each["webhooks"][0]["clientConfig"] for each in release.controller.configurations()]
        return release.namespace.get(f"secret/{NAME}")["data"], clients

    before = credentials()
    release.apply("--no-hooks")
    assert credentials() == before
