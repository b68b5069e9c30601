"""Normalized quotas on real cgroups, with the test in the kubelet's place."""

import pytest

from tests.support.agent import eventually
from tests.support.cgroups import SPIN
from tests.support.colocated import quota_of
from tests.support.objects import container
from tests.support.one_core import BATCH, limited, normalize, reasons, surge, wait_for_throttle


@pytest.fixture(scope="module")
def active_flag():
    return "--amplification-mode=active"


def test_only_cpu_limits_are_divided_and_they_come_back_when_the_ratio_goes(active):
    node, agent = active
    normalize(node, "1.30")
    (unlimited,) = node.add_pod("unlimited", container(requests={"cpu": "1"}), qos="burstable")
    (unenforced,) = node.add_pod("unenforced", container(limits={"cpu": "1"}), qos="burstable")
    exclusive = {"annotations": {"qos.gocrane.io/cpu-manager": "exclusive"}}
    (pinned,) = node.add_pod(
        "pinned", container(limits={"cpu": "1"}), metadata=exclusive, prepare=lambda main: main.limit_cpu(1)
    )
    (batch,) = node.add_pod("job", BATCH)
    web = limited(node, "limited", 2)
    eventually(lambda: quota_of(web) == 153_847)
    assert quota_of(node.pods["limited"]) == 200_000

    web.start(*SPIN)
    surge(node)
    wait_for_throttle(batch)
    assert [quota_of(each) for each in (web, unlimited, unenforced, pinned)] == [153_847, None, None, 100_000]
    assert agent.scrape().value("cgpulse_cpu_normalization_ratio") == 1.3
    web.stop()

    normalize(node, None)
    eventually(lambda: quota_of(web) == 200_000)
    said = "Putting back the kubelet's CPU quota, as it is no longer normalized"
    eventually(lambda: reasons(agent, "limit").count(said) == 1)


def test_resizes_are_followed_and_leave_the_kubelet_room_to_lower_the_pods_quota(active):
    node, agent = active
    normalize(node, "2.00")
    web, pod = limited(node, "resized", 4), node.pods["resized"]
    eventually(lambda: quota_of(web) == 200_000)
    for cores in (1, 0.4, 0.1):
        node.change_pod("resized", container(limits={"cpu": str(cores)}), status={"resize": "Proposed"})
        web.limit_cpu(cores)
        eventually(lambda cores=cores: quota_of(web) == round(50_000 * cores))
        pod.limit_cpu(cores)  # On v1 this fails if the container's is larger.
    pod.limit_cpu(3)
    web.limit_cpu(3)
    node.change_pod("resized", container(limits={"cpu": "3"}))
    eventually(lambda: quota_of(web) == 150_000)
    assert not reasons(agent, "limit_conflict")


def test_a_fight_over_a_quota_is_told_on_the_node_with_the_pods_name(active):
    """The admission policy lets an agent record no Event about a pod in a namespace that does not borrow."""
    node, _ = active
    normalize(node, "2.00")
    web = limited(node, "contested", 2)
    for _ in range(3):
        eventually(lambda: quota_of(web) == 100_000)
        web.limit_cpu(2)
    (event,) = eventually(lambda: [body for _, body in node.api.writes if body.get("reason") == "QuotaConflict"])
    assert event["involvedObject"]["kind"] == "Node"
    assert "/contested: Something else changed" in event["message"]
