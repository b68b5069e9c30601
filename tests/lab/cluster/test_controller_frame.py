"""The controller's frame against a real API server: leadership, certificates and webhooks."""

import json
import os
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from collector.actuator.actuator import Outcome
from collector.actuator.cluster import Change
from collector.kube.ref import Ref
from tests.support.agent import eventually
from tests.support.cluster import container, kubectl, pod, temporary_namespace
from tests.support.controller import NAME, NEW_PODS, NODE_STATUS, lab_controller
from tests.support.fake_cluster import controlling
from tests.support.labeller import FEATURES, GROUP

LIFETIME = 12


@pytest.fixture(scope="module")
def controller():
    flags = ("--lease-duration=6s", f"--certificate-lifetime={LIFETIME}s")
    with lab_controller(*flags, program="tests.support.labeller", expects_traceback=True) as made:
        made.second = made.start()
        made.register("sharing", made.second, NEW_PODS, NODE_STATUS)
        yield made


@pytest.fixture(scope="module")
def tenant():
    with temporary_namespace() as made:
        yield made


def stamp_on_pod(namespace, asked="me"):
    manifest = json.dumps(pod("new", labels={"stamp": asked}))
    return namespace.kubectl("create", "-f-", "--dry-run=server", "-ojsonpath={.metadata.labels.stamp}", stdin=manifest)


def stamp_on_node(asked="me"):
    patch = json.dumps({"metadata": {"labels": {"stamp": asked}}})
    flags = ("--subresource=status", "--dry-run=server", "-ojsonpath={.metadata.labels.stamp}")
    return kubectl("patch", "node/lab", f"--patch={patch}", *flags)


def signer(namespace, name):
    """The process that acts on a new pod."""
    namespace.apply(pod(name, labels={"sign": "me"}, schedulerName="none"))
    return int(eventually(lambda: namespace.get(f"pod/{name}")["metadata"]["labels"]["sign"].replace("me", "")))


def test_no_review_is_missed_while_certificates_are_renewed_and_expire(controller, tenant):
    def stored():
        return set(controller.namespace.get(f"secret/{NAME}")["data"])

    eventually(lambda: stamp_on_pod(tenant) == "done")
    first, deadline = stored(), time.monotonic() + 3 * LIFETIME
    while first & stored():
        assert time.monotonic() < deadline
        assert stamp_on_pod(tenant) == "done"
        time.sleep(0.1)
    assert stamp_on_pod(tenant) == stamp_on_node() == "done"


def test_a_wiped_registration_is_restored(controller, tenant):
    client = {"url": f"https://{controller.second.webhook}"}
    wipe = [{"op": "replace", "path": "/webhooks/0/clientConfig", "value": client}]
    kubectl("patch", controller.configuration("sharing"), "--type=json", f"--patch={json.dumps(wipe)}")
    eventually(lambda: "caBundle" in kubectl("get", controller.configuration("sharing"), "-ojson"))
    eventually(lambda: stamp_on_pod(tenant) == "done")


def test_emptying_the_secret_replaces_the_keys(controller, tenant):
    old = controller.namespace.get(f"secret/{NAME}")["data"]
    controller.namespace.kubectl("patch", "secret", NAME, "--type=merge", '--patch={"data": null}')
    new = eventually(lambda: controller.namespace.get(f"secret/{NAME}").get("data"))
    assert not {*old.values()} & {*new.values()}
    eventually(lambda: all(stamp_on_pod(tenant) == "done" for _ in range(3)))


async def test_a_write_misses_a_newer_object_of_the_same_name(tenant):
    tenant.apply(pod("web", container(resources={"requests": {"cpu": "1m"}}), schedulerName="none"))
    web = Ref.of("v1", "Pod", tenant.get("pod/web"))
    spec = {"containers": [{"name": "app", "resources": {"requests": {"cpu": "2m"}}}]}
    lab = SimpleNamespace(kubeconfig=Path(os.environ["KUBECONFIG"]))
    async with controlling(lab, features=FEATURES, sharing_mode="active", **GROUP) as made:
        actuator = made.frames["sharing"].actuator
        older, gone = (Change("test", ref, "Why not") for ref in (web._replace(uid="older"), web._replace(name="gone")))
        assert (await actuator.resize(older, spec)).outcome == Outcome.FAILED
        assert (await actuator.patch(older, {"metadata": {"labels": {"a": "b"}}})).outcome == Outcome.FAILED
        assert (await actuator.delete(older)).outcome == Outcome.FAILED
        assert (await actuator.resize(gone, spec)).outcome == Outcome.VANISHED
        assert (await actuator.patch(Change("test", web, "Why not"), {}, "merge", "absent")).outcome == Outcome.FAILED
        assert (await actuator.resize(Change("test", web, "Why not"), spec)).outcome == Outcome.DONE


def test_a_webhook_that_fails_blocks_no_pod_or_node(controller, tenant):
    assert stamp_on_pod(tenant, "fail") == stamp_on_node("fail") == "fail"
    assert controller.second.scrape().value("cgpulse_webhook_reviews_total", outcome="failed") == 2


def test_another_replica_leads_when_the_leader_hangs_or_is_stopped(controller, tenant):
    first, second = controller.replica, controller.second
    assert (signer(tenant, "one"), second.is_leader) == (first.process.pid, False)
    eventually(lambda: "It asked" in tenant.kubectl("events", "--for=pod/one"))

    writes = first.scrape().value("cgpulse_decisions_total", kind="sign", outcome="done")
    first.process.send_signal(signal.SIGSTOP)
    assert signer(tenant, "two") == second.process.pid
    first.process.send_signal(signal.SIGCONT)
    eventually(lambda: "No longer leading" in first.log)
    assert first.scrape().value("cgpulse_decisions_total", kind="sign", outcome="done") == writes

    second.process.terminate()
    assert second.process.wait(30) == 0
    lease = controller.namespace.get(f"lease/{NAME}")
    assert f"Leading, as {lease['spec']['holderIdentity']}." not in second.log
    assert lease["metadata"]["ownerReferences"][0]["kind"] == "Secret"
    assert signer(tenant, "three") == first.process.pid


def test_a_webhook_that_is_down_blocks_no_pod_or_node(controller, tenant):
    controller.second.process.terminate()
    controller.second.process.wait(30)
    assert stamp_on_pod(tenant) == stamp_on_node() == "me"
