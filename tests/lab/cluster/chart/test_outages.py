"""The agent, the API server or containerd is killed in the middle of a throttle, with the chart as it is installed."""

import ssl
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.access import get
from tests.support.agent import Scrape, eventually
from tests.support.cluster import PodCgroup, container, killed, pod, temporary_namespace
from tests.support.colocation_chart import (
    ACTIVE,
    CPU,
    MEMORY,
    MI,
    borrowing_namespace,
    node_comes_first,
    online_shop,
    release_that_may_lend,
)
from tests.support.lending import lent, traces

TOKEN = "open-sesame"
LENT_QUOTA = 120_000
HELD = {CPU: 1200, MEMORY: 64 * MI}
# It needs neither the API server nor the runtime to end it.
SURGE = (
    """touch /heap/on; for _ in 1 2; do timeout 120 sh -c 'while [ -e /heap/on ]; do :; done' >/dev/null 2>&1 & done"""
)


@pytest.fixture(scope="module")
def node(image, tmp_path_factory):
    with (
        release_that_may_lend(image, tmp_path_factory.mktemp("state")) as release,
        temporary_namespace() as namespace,
        online_shop(namespace) as shop,
        borrowing_namespace() as batch,
    ):
        # A token that takes no API server to check.
        release.namespace.kubectl("create", "secret", "generic", "token", f"--from-literal=token={TOKEN}")
        release.apply(colocation=ACTIVE, access={"tokenSecret": "token"})
        batch.run(pod("job", container(resources=lent("1200"))))
        heap = f"/var/lib/kubelet/pods/{shop.get('pod/web')['metadata']['uid']}/volumes/kubernetes.io~empty-dir/heap"
        yield SimpleNamespace(release=release, shop=shop, job=PodCgroup(batch, "job"), switch=Path(heap, "on"))


@pytest.fixture
def throttled(node):
    """By a surge, which lasts until the test removes `switch`. In the end the node must be as it was."""
    node.shop.kubectl("exec", "web", "--", "sh", "-c", SURGE)
    with node_comes_first():
        eventually(lambda: 0 < node.job.quota() < LENT_QUOTA, 60)
        yield node
    node.switch.unlink(missing_ok=True)
    eventually(lambda: node.job.quota() == LENT_QUOTA, 90)
    eventually(lambda: traces()[CPU] > HELD[CPU] and traces()[MEMORY] > HELD[MEMORY], 90, 0.5)


def test_the_agent_that_follows_a_killed_one_lifts_its_throttle(throttled):
    throttled.release.kill_agent()
    throttled.switch.unlink()
    assert throttled.job.quota() < LENT_QUOTA


def test_with_the_api_server_dead_the_throttle_still_lifts_and_no_offer_is_made(throttled):
    address = f"{throttled.release.pods()[0]['status']['podIP']}:9810"

    def scrape():
        return Scrape(get(address, "/metrics", TOKEN, ssl._create_unverified_context()).text)

    def offers():
        decisions = scrape().find("cgpulse_decisions_total")
        assert decisions
        return sum(each.value for each in decisions if each.labels["kind"] == "lending")

    with killed("kube-apiserver"):
        eventually(lambda: scrape().value("cgpulse_problems"), 60, 0.3)
        before = offers()
        throttled.switch.unlink()
        eventually(lambda: throttled.job.quota() == LENT_QUOTA, 60)
        eventually(lambda: scrape().value("cgpulse_lending_cpu_cores", figure="used") < 0.8, 60, 0.3)
        assert offers() == before


def test_with_containerd_dead_the_throttle_still_lifts_and_only_what_is_placed_is_on_offer(throttled):
    with killed("containerd"):
        throttled.switch.unlink()
        eventually(lambda: throttled.job.quota() == LENT_QUOTA, 60)
        eventually(lambda: traces() == HELD, 60, 0.5)
