from dataclasses import replace
from fractions import Fraction

import pytest

from collector.policy.enforcement import (
    FRESH,
    UNLIMITED,
    Cgroup,
    Limits,
    after_write,
    kubelet_limits,
    reconcile,
    running_containers,
)
from collector.policy.resources import CRANE_PROFILE
from tests.support.objects import MI, container, pod

UNTOUCHED = Cgroup(quota=UNLIMITED, memory_limit=UNLIMITED, working_set=0)
FASTER = Fraction("1.3")


class Managed:
    """One container, with a cgroup that takes writes as the kernel's does."""

    def __init__(self, spec, profile=None, **cgroup):
        self.pod = pod("job", spec, **({"profile": profile} if profile else {}))
        self.cgroup, self.state = replace(UNTOUCHED, **cgroup), FRESH

    def change(self, **values):
        self.cgroup = replace(self.cgroup, **values)

    def run(self, now=0, succeeds=True, **inputs):
        correction = reconcile(self.pod, self.pod.containers[0], self.cgroup, self.state, now, **inputs)
        self.state = after_write(correction, succeeds, now) if correction.write else correction.state
        self.notices = [notice.reason for notice in correction.notices]
        if succeeds and correction.write.quota:
            self.change(quota=correction.write.quota)
        if succeeds and correction.write.memory:
            self.change(memory_limit=correction.write.memory // 4096 * 4096)
        return correction.write


@pytest.mark.parametrize(
    ("managed", "inputs", "quota"),
    [
        pytest.param(Managed(container(lent_cpu=1500)), {}, 150000, id="E1"),
        pytest.param(Managed(container(limits={"gocrane.io/cpu": "2"}), CRANE_PROFILE), {}, 200000, id="E2"),
        pytest.param(Managed(container(lent_cpu=5)), {}, 1000, id="E3"),
        pytest.param(Managed(container(lent_cpu=250), period=50000), {}, 12500, id="E4"),
        pytest.param(Managed(container(lent_cpu=500, limits={"cpu": "300m"})), {}, 30000, id="E5"),
        pytest.param(Managed(container(limits={"cpu": "2"})), {"normalization": FASTER}, 153847, id="E6"),
        pytest.param(Managed(container(lent_cpu=1000)), {"normalization": FASTER}, 100000, id="E7"),
        pytest.param(Managed(container(lent_cpu=3000)), {"throttle": Fraction("0.35")}, 105000, id="E8"),
        pytest.param(Managed(container(lent_cpu=3000)), {"throttle": Fraction(0)}, 1000, id="no-room"),
        pytest.param(Managed(container(limits={"cpu": "2"})), {"throttle": Fraction(0)}, None, id="online"),
        pytest.param(Managed(container(lent_cpu=500), has_exclusive_cpus=True), {}, None, id="exclusive"),
        pytest.param(Managed(container(lent_cpu=500), quota=None), {}, 50000, id="unreadable"),
    ],
)
def test_the_quota_is_written_once(managed, inputs, quota):
    assert managed.run(**inputs) == Limits(quota)
    assert not managed.run(**inputs)


def test_e9_a_memory_limit_is_compared_in_whole_pages():
    assert not Managed(container(lent_memory="1G"), memory_limit=999997440).run()


def test_e10_a_memory_limit_under_the_working_set_is_held_back():
    managed = Managed(container(lent_cpu=1000, lent_memory="256Mi"), working_set=300 * MI)
    assert (managed.run(), managed.notices) == (Limits(quota=100000), ["LentMemoryExceeded"])
    assert (managed.run(), managed.notices) == (Limits(), [])
    managed.change(working_set=None)
    assert not managed.run()
    managed.change(working_set=200 * MI)
    assert managed.run() == Limits(memory=256 * MI)


def test_e11_a_waiting_container_does_not_hold_up_the_next():
    job = pod("job", container("first", lent_cpu=100), container("second", lent_cpu=400), waiting=["first"])
    done = pod("done", container(lent_cpu=100), status={"phase": "Succeeded"})
    assert [reconcile(*pair, UNTOUCHED, FRESH, 0).write.quota for pair in running_containers([job, done])] == [40000]


def test_failed_writes_back_off_from_a_second_to_a_minute():
    managed = Managed(container(lent_cpu=1000))
    tried = [second for second in range(200) if managed.run(second, succeeds=False)]
    assert tried == [0, 1, 3, 7, 15, 31, 63, 123, 183]


@pytest.mark.parametrize(("every", "notices"), [(30, ["QuotaConflict"]), (31, [])])
def test_a_quota_that_is_changed_back_three_times_in_a_minute_is_left_alone(every, notices):
    managed = Managed(container(lent_cpu=1000))
    for turn in range(4):
        managed.change(quota=UNLIMITED)
        write = managed.run(turn * every)
    assert (managed.notices, bool(write)) == (notices, not notices)
    if notices:
        assert not managed.run(90 + 299)
        assert managed.run(90 + 300) == Limits(quota=100000)


def test_our_own_changes_are_no_conflict():
    managed = Managed(container(lent_cpu=1000))
    assert all(managed.run(step, throttle=Fraction(step, 20)) for step in range(1, 21))


def test_the_kubelets_quota_is_put_back_once():
    managed = Managed(container(limits={"cpu": "2"}), quota=200000)
    managed.run(normalization=FASTER)
    assert managed.run(1, succeeds=False) == managed.run(2) == Limits(quota=200000)
    managed.change(quota=50000)
    assert not managed.run(3)
    assert kubelet_limits(pod("job", container(lent_cpu=500)).containers[0]) == Limits(UNLIMITED, UNLIMITED)


def test_our_quota_does_not_compound_through_the_status_of_a_pending_resize():
    managed = Managed(container(limits={"cpu": "2"}))
    managed.run(normalization=FASTER)
    echo = [{"name": "main", "resources": {"limits": {"cpu": "1538m"}}}]
    managed.pod = pod("job", container(limits={"cpu": "64"}), status={"resize": "Deferred", "containerStatuses": echo})
    assert not managed.run(normalization=FASTER)


def test_the_kubelets_writes_for_resizes_are_no_conflict():
    managed = Managed(container(limits={"cpu": "2"}))
    for cores in range(2, 8):
        managed.pod = pod("job", container(limits={"cpu": str(cores)}))
        managed.change(quota=cores * 100000)
        assert (managed.run(cores, normalization=Fraction(2)), managed.notices) == (Limits(cores * 50000), [])


def test_a_resize_that_the_cgroup_shows_before_the_status_is_not_undone():
    managed = Managed(container(limits={"cpu": "2"}))
    managed.run(normalization=Fraction(2))
    managed.pod = pod("job", container(limits={"cpu": "1"}), status={"resize": "Proposed"})
    assert not managed.run(normalization=Fraction(2))  # Ours happens to be what the kubelet would write.
    managed.pod = pod("job", container(limits={"cpu": "500m"}), status={"resize": "Proposed"})
    managed.change(quota=50000)
    assert managed.run(normalization=Fraction(2)) == Limits(25000)


def test_limits_never_pass_the_spec_and_a_second_pass_writes_nothing(rng):
    for _ in range(20):
        cpu, memory, lent = rng.randint(10, 4000), rng.randint(1, 10**9), rng.choice([None, rng.randint(1, 4000)])
        spec = container(lent_cpu=lent, lent_memory=lent and lent * MI, limits={"cpu": f"{cpu}m", "memory": memory})
        managed = Managed(spec, working_set=rng.randint(0, 10**9))
        inputs = {"throttle": Fraction(rng.randint(0, 20), 20), "normalization": rng.choice([Fraction(1), FASTER])}
        write = managed.run(**inputs)

        assert write.quota is None or 1000 <= write.quota <= cpu * 100
        assert write.memory is None or managed.cgroup.working_set <= write.memory <= memory
        assert lent or inputs["normalization"] > 1 or not write
        assert not managed.run(**inputs)
