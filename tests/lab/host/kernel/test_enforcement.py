"""Lent limits and the throttle, on real cgroups. The node has one core to allocate, so one busy pod fills it."""

import sys
from dataclasses import replace

import pytest

from collector.actuator.actuator import Vanished
from collector.actuator.limit_files import LimitFiles, ManagedLimit, NotManaged
from collector.sampling.mounts import find_hierarchies
from tests.support import objects
from tests.support.agent import eventually
from tests.support.cgroups import SPIN
from tests.support.colocated import memory_limit_of, quota_of
from tests.support.objects import MI, container
from tests.support.one_core import BATCH, QUOTA, one_core_node, reasons, surge, wait_for_throttle


@pytest.fixture
def node(tmp_path):
    with one_core_node(tmp_path) as made:
        yield made


@pytest.fixture(scope="module")
def active_flag():
    return "--colocation-throttle-hold=500ms"


def test_a_borrower_gets_its_limits_in_its_own_period_and_nothing_else_is_written(active):
    node, agent = active

    def halve_period(batch, sidecar):
        batch.write(*(("cpu.max", "max 50000") if batch.is_v2 else ("cpu.cfs_period_us", 50000)))

    (web,) = node.add_pod("online", container(limits={"cpu": "1", "memory": "1Gi"}), qos="burstable")
    batch, sidecar = node.add_pod(
        "plain", container(lent_cpu=250, lent_memory="1G"), container("log"), prepare=halve_period
    )
    eventually(lambda: (quota_of(batch), memory_limit_of(batch)) == (12_500, 999_997_440))
    assert [(quota_of(each), memory_limit_of(each)) for each in (web, sidecar)] == [(None, None)] * 2
    eventually(lambda: "Container main: setting its CPU quota to 250m (250m lent)" in reasons(agent, "limit"))
    assert agent.scrape().value("cgpulse_enforcement_delay_seconds_count", resource="cpu") >= 1


def test_a_reset_value_is_restored_and_a_fight_over_memory_is_given_up_but_not_the_throttle(active):
    node, agent = active
    (batch,) = node.add_pod("contested", BATCH)
    eventually(lambda: quota_of(batch) == QUOTA)
    batch.limit_cpu(2)
    eventually(lambda: quota_of(batch) == QUOTA, timeout=20)  # Sooner than the periodic pass.
    for _ in range(3):
        eventually(lambda: memory_limit_of(batch) == 32 * MI, timeout=20)
        batch.limit_memory(64 * MI)
    assert "3 times in 60 s" in eventually(lambda: reasons(agent, "limit_conflict"))[0]
    surge(node)
    wait_for_throttle(batch)
    assert memory_limit_of(batch) == 64 * MI


def test_a_memory_limit_under_the_present_use_is_held_back_and_kills_nothing(active):
    node, agent = active
    hogs = []

    def fill(batch):
        hogs.append(batch.start(sys.executable, "-c", "import time; held = b'x' * (64 << 20); time.sleep(600)"))
        eventually(lambda: batch.memory_bytes() > 64 * MI)

    (batch,) = node.add_pod("hog", BATCH, prepare=fill)
    assert "32Mi is held back" in eventually(lambda: reasons(agent, "limit_held"))[0]
    eventually(lambda: quota_of(batch) == QUOTA)
    assert (memory_limit_of(batch), hogs[0].poll()) == (None, None)
    batch.stop()
    eventually(lambda: memory_limit_of(batch) == 32 * MI)


def test_an_online_surge_throttles_a_busy_borrower_until_it_is_over_even_with_the_api_down(active):
    node, agent = active
    (batch,) = node.add_pod("busy", BATCH)
    eventually(lambda: quota_of(batch) == QUOTA)
    batch.start(*SPIN)
    (web,) = node.add_pod("surging", container(), qos="burstable")
    with node.api_down():
        web.start(*SPIN)
        wait_for_throttle(batch)
        eventually(lambda: agent.scrape().value("cgpulse_throttle_ratio") < 1)
        web.stop()
        eventually(lambda: quota_of(batch) == QUOTA)  # Its own use is not taken for online use.
    assert quota_of(web) is None
    assert any("online pods left" in reason for reason in reasons(agent, "throttle"))


def test_a_container_that_outlives_its_pod_is_not_left_throttled(active):
    node, _ = active
    (batch,) = node.add_pod("orphan", BATCH)
    surge(node, "busy-web")
    wait_for_throttle(batch)
    node.unlist("orphan")
    eventually(lambda: quota_of(batch) == QUOTA)


def test_a_terminating_borrower_keeps_enough_cpu_to_exit(active):
    node, _ = active
    (staying,) = node.add_pod("staying", container(lent_cpu=100_000))
    deleted = {"deletionTimestamp": "2027-01-01T00:00:00Z"}
    (leaving,) = node.add_pod("leaving", BATCH, metadata=deleted)
    eventually(lambda: (quota_of(staying), quota_of(leaving)) == (1000, QUOTA // 4))


def test_only_the_very_cgroup_of_a_borrowing_container_can_be_written(node):
    batch, sidecar = node.add_pod("job", BATCH, container("log"))
    files = LimitFiles(find_hierarchies(node.sandbox.root))
    pod_path, _, container_id = batch.path.rpartition("/")
    borrower = replace(objects.pod("job", BATCH).containers[0], id=container_id)
    limit = ManagedLimit("cpu", "uid-job", borrower, batch.path, batch.file("cpu.stat").parent.stat().st_ino)
    online = replace(objects.pod("job", container()).containers[0], id=container_id)
    for wrong in ({"path": pod_path}, {"path": sidecar.path}, {"pod_uid": "uid-web"}, {"container": online}):
        with pytest.raises(NotManaged):
            replace(limit, **wrong)

    files.write(limit, 20_000, 100_000)
    assert quota_of(batch) == 20_000
    for folder in batch.distinct_folders:
        folder.rmdir()
        folder.mkdir()
    with pytest.raises(Vanished):
        files.write(limit, 20_000, 100_000)
    assert quota_of(batch) is None
