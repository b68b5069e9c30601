"""From the real sampler's rings to minutes, on a clock that the test moves."""

import math
from collections import defaultdict

import numpy as np
import pytest

from collector.history.minutes import Minutes
from collector.history.roster import Roster
from collector.history.rows import INDEX, merge
from collector.kube.cluster import Cluster
from collector.loops.problems import Problems
from collector.policy.nodes import Node
from collector.policy.pods import Pod
from collector.recorder.oom import Kill
from collector.sampling.layout import SECOND
from collector.sampling.targets import Identity, Kind
from collector.series.subjects import Subjects
from tests.support.fake_api import api_pod
from tests.support.history import MIDNIGHT
from tests.support.node import SteppedNode, at
from tests.support.trees import Tree

MIB = 1 << 20
LENT = {"limits": {"mixer.io/ext-cpu": "2000", "mixer.io/ext-memory": "1Gi"}}


class Scene:
    """A node whose second 0 is midnight. Each container is its pod's "app", and uses what its functions say."""

    def __init__(self, folder):
        self.tree = Tree.v2(folder)
        self.cluster = Cluster("node-1", None, Problems())
        self.offset_ns = MIDNIGHT * SECOND - at(0)
        self.pinned, self.running, self.rows, self.subjects = {}, {}, defaultdict(list), {}
        self.node_usec = 0
        self._write_node(0)
        self.node = SteppedNode(self.tree)
        self.node.targets.on_added.append(self._name)
        self.roster = Roster(self.cluster, lambda target: self.pinned.get(target.identity.pod, 0))
        self.minutes = None

    def know(self, *pods):
        self.cluster.nodes.replace({"uid": Node("node-1")})
        self.cluster.pods.replace({pod["metadata"]["uid"]: Pod.from_api(pod) for pod in pods})

    def start(self, pod, cores=lambda now: 0.5, memory=lambda now: MIB, usec=0, **files):
        self.running[pod] = {"cores": cores, "memory": memory, "usec": usec, "periods": 0}
        self.tree.add(pod, usec, 0, memory_stat="inactive_file 0", **{"cpu_max": "max 100000"} | files)

    def stop(self, pod):
        del self.running[pod]
        self.tree.remove(pod)

    def run_until(self, seconds):
        """The history is woken every ten seconds, two seconds behind the samples."""
        if not self.minutes:
            self.node.sample(-2)
            self.node.run_until(0, self._work)
            subjects = Subjects(self.node.targets)
            subjects.cgroups()
            self.minutes = Minutes(subjects, self.roster, at(0), self.offset_ns)
        while self.node.seconds < seconds:
            self.node.run_until(self.node.seconds + 1, self._work)
            if self.node.seconds % 10 == 2:
                self.keep(self.minutes.advance(at(self.node.seconds - 2), self.offset_ns))

    def keep(self, minutes):
        for minute in minutes:
            for subject, row in zip(minute.subjects, minute.rows.T, strict=True):
                name = subject.key.pod or subject.key.kind
                self.subjects[name] = subject
                self.rows[name].append(((minute.start - MIDNIGHT) // 60, row))

    def column(self, name, column):
        """By the number of the minute; None where absent."""
        numbers, rows = zip(*self.rows[name], strict=True)
        numbers, rows = merge(np.array(numbers, float), np.transpose(rows))
        values = (None if math.isnan(value) else round(value, 3) for value in rows[INDEX[column]].tolist())
        return dict(zip(numbers.tolist(), values, strict=True))

    def _name(self, target):
        if pod := target.path[1:]:
            names = Identity("shop", pod, f"uid-{pod}", "app", f"id-{target.id}", pod_labels={"from": "runtime"})
            self.node.targets.identify(target, Kind.CONTAINER, names)

    def _work(self, now):
        for pod, state in self.running.items():
            usec = round(state["cores"](now) * 10**5)
            state["usec"] += usec
            state["periods"] += 1
            self.node_usec += usec
            throttled = state["periods"] // 4
            stat = f"usage_usec {state['usec']}\nnr_periods {state['periods']}\nnr_throttled {throttled}"
            self.tree.write(pod, {"cpu.stat": f"{stat}\nthrottled_usec {throttled * 10**4}"})
            self.tree.write(pod, {"memory.current": state["memory"](now)})
        self._write_node(sum(state["memory"](now) for state in self.running.values()))

    def _write_node(self, memory):
        self.tree.write("/", {"cpu.stat": f"usage_usec {self.node_usec}"})
        self.tree.write("/", {"memory.stat": f"anon {memory}\nfile 0\ninactive_file 0"})


@pytest.fixture
def scene(tmp_path):
    made = Scene(tmp_path)
    yield made
    made.node.close()


def test_a_minute_has_the_mean_the_bursts_and_the_throttling(scene):
    bursts = lambda now: 2 if 30 < now <= 30.1 else 1 if 10 < now <= 16 else 0.1  # noqa: E731
    spike = lambda now: 9 * MIB if 20 < now <= 21 else MIB  # noqa: E731
    scene.start("web", bursts, spike, usec=10**9, cpu_max="250000 100000", memory_max=64 * MIB)
    scene.run_until(62)
    assert {name: scene.column("web", name)[0] for name in INDEX} == {
        "covered_seconds": 60,
        "cpu_mean_cores": round((2 * 0.1 + 6 + 0.1 * 53.9) / 60, 3),
        "cpu_p95_cores": 1,
        "cpu_peak_cores": 2,
        "memory_peak_bytes": 9 * MIB,
        "cpu_periods": 600,
        "cpu_throttled_periods": 150,
        "cpu_throttled_seconds": 1.5,
        "oom_kills": None,
        "cpu_request_cores": None,
        "cpu_limit_cores": 2.5,
        "memory_request_bytes": None,
        "memory_limit_bytes": 64 * MIB,
    }
    assert scene.column("node", "cpu_peak_cores") == {0: 2}
    assert (scene.subjects["web"].workload, scene.subjects["web"].pod_labels) == ("", {"from": "runtime"})
    assert "online" not in scene.rows  # Without the API nobody knows who borrows.


def test_a_container_that_died_early_in_the_minute_counts_with_what_the_api_said_of_its_deleted_pod(scene):
    owner = {"kind": "Job", "name": "report", "controller": True}
    scene.know(api_pod("job", resources={"requests": {"cpu": "250m"}}, ownerReferences=[owner], labels={"a": "b"}))
    scene.run_until(3)
    scene.start("job", lambda now: 1, lambda now: 5 * MIB)
    scene.run_until(6)
    scene.minutes.count_kill(Kill(scene.node.targets.cgroups["/job"], at(6), 1, "runtime"))
    scene.stop("job")
    scene.know()
    scene.run_until(122)
    for column, value in {"cpu_mean_cores": 1, "memory_peak_bytes": 5 * MIB, "cpu_request_cores": 0.25}.items():
        assert scene.column("job", column) == {0: value}
    assert scene.column("job", "oom_kills") == {0: 1}
    assert (scene.subjects["job"].workload, scene.subjects["job"].pod_labels) == ("report", {"a": "b"})


def test_a_restarted_container_goes_on_in_its_series(scene):
    scene.start("web", lambda now: 1, lambda now: 8 * MIB)
    scene.run_until(20)
    scene.stop("web")
    scene.run_until(40)
    scene.start("web", lambda now: 0.2)
    scene.run_until(62)
    assert scene.column("web", "covered_seconds") == {0: 39.9}
    assert scene.column("web", "cpu_mean_cores")[0] == pytest.approx(0.6, abs=0.002)
    assert scene.column("web", "memory_peak_bytes") == {0: 8 * MIB}
    assert scene.column("web", "cpu_periods") == {0: 400}


def test_last_samples_that_are_absent_cost_a_dying_container_nothing(scene):
    scene.run_until(1)
    scene.start("web")
    scene.run_until(8)
    del scene.running["web"]
    (scene.tree.cgroups / "web/cpu.stat").unlink()
    scene.run_until(9)
    scene.tree.remove("web")
    scene.run_until(62)
    assert (scene.column("web", "cpu_periods"), scene.column("web", "cpu_mean_cores")) == ({0: 70}, {0: 0.5})


def test_a_kill_belongs_to_its_own_minute_or_if_found_too_late_to_the_next(scene):
    scene.start("web", **{"memory_events.local": "oom_kill 3"})
    scene.run_until(61)
    web = scene.node.targets.cgroups["/web"]
    scene.minutes.count_kill(Kill(web, at(60.5), 2, "counter"))
    scene.run_until(125)
    scene.minutes.count_kill(Kill(web, at(119), 1, "runtime"))
    scene.run_until(182)
    assert scene.column("web", "oom_kills") == {0: 0, 1: 2, 2: 1}
    assert scene.column("web", "cpu_mean_cores") == {0: 0.5, 1: 0.5, 2: 0.5}


@pytest.mark.parametrize("jump", [-3600, -45, 0.2, 20, 10**8])
def test_each_second_is_in_one_minute_when_the_clock_jumps(scene, jump):
    scene.start("web")
    scene.run_until(65)
    scene.offset_ns += round(jump * SECOND)
    scene.run_until(130)
    scene.keep(scene.minutes.advance(at(130), scene.offset_ns) + scene.minutes.close(at(130)))
    assert sum(scene.column("web", "covered_seconds").values()) == pytest.approx(130)
    assert sum(scene.column("web", "cpu_periods").values()) == 1300
    assert (130 + jump) // 60 in scene.column("web", "cpu_mean_cores")


def test_a_clock_that_returns_a_hair_behind_moves_no_seconds_into_the_minute_before(scene):
    scene.start("web")
    scene.start("job")
    scene.run_until(65)
    scene.stop("job")  # So that part of the open minute is taken early.
    scene.run_until(75)
    for jump_ns in (3 * 3600 * SECOND + 17 * SECOND, -(3 * 3600 * SECOND + 17 * SECOND) - 1000):
        scene.offset_ns += jump_ns
        scene.keep(scene.minutes.advance(at(73), scene.offset_ns))
    scene.run_until(135)
    assert scene.column("web", "covered_seconds") == pytest.approx({0: 60, 1: 60}, abs=0.1)


@pytest.mark.parametrize(("fails_at", "covered"), [(22, {0: 60, 1: 60}), (62, {1: 60})])
def test_an_error_costs_at_most_its_minute_and_counts_nothing_twice(scene, monkeypatch, fails_at, covered):
    scene.know(api_pod("web"), api_pod("job"))
    scene.start("web")
    scene.start("job")
    scene.run_until(15)
    scene.stop("job")
    scene.run_until(fails_at - 1)
    with monkeypatch.context() as patch:
        patch.setattr(scene.roster, "subject", lambda target: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            scene.run_until(fails_at)
    scene.run_until(122)
    assert scene.column("online", "covered_seconds") == scene.column("web", "covered_seconds") == covered


def test_minutes_in_which_the_agent_was_stopped_are_missing(scene):
    scene.start("web")
    scene.run_until(5)
    scene.node.sample(3600)
    scene.run_until(3662)
    assert all(number == 0 or number >= 58 for number in scene.column("web", "cpu_mean_cores"))
    assert scene.column("web", "cpu_mean_cores")[60] == 0.5


@pytest.mark.parametrize("stopped_at", [5, 45, 61])
def test_a_freeze_as_long_as_the_rings_loses_no_minute_and_no_cpu_time(scene, stopped_at):
    scene.start("web")
    scene.run_until(stopped_at)
    scene.running["web"]["usec"] += 45 * 10**6
    scene._work(stopped_at + 90)
    scene.node.sample(stopped_at + 90)
    scene.run_until(182)
    assert scene.column("web", "covered_seconds") == {0: 60, 1: 60, 2: 60}
    assert scene.column("web", "cpu_mean_cores") == pytest.approx({0: 0.5, 1: 0.5, 2: 0.5}, abs=0.002)


def test_a_long_stop_keeps_what_was_measured_before_it(scene):
    scene.start("web", lambda now: 2 if now < 3 else 0)
    scene.run_until(5)
    scene.node.sample(3600)
    scene.run_until(3602)
    assert scene.column("web", "cpu_peak_cores")[0] == 2


def test_online_usage_subtracts_borrowers_sample_by_sample_before_the_peak(scene):
    scene.know(api_pod("web"), api_pod("batch", resources=LENT))
    scene.start("web", lambda now: 1.5 if 40 < now <= 41 else 0.5, lambda now: (30 if 40 < now <= 42 else 10) * MIB)
    # It peaks at another time than the online pod, and its rings are gone by the end of the minute.
    scene.start("batch", lambda now: 2 if now <= 9 else 0, lambda now: (100 if now % 2 < 1 and now < 9 else 0) * MIB)
    scene.run_until(11)
    scene.stop("batch")
    scene.run_until(62)
    assert scene.column("node", "cpu_peak_cores") == {0: 2.5}
    assert scene.column("node", "memory_peak_bytes") == {0: 110 * MIB}
    for column in ("covered_seconds", "cpu_mean_cores", "cpu_p95_cores", "cpu_peak_cores", "memory_peak_bytes"):
        assert scene.column("online", column) == scene.column("web", column)


def test_a_borrower_that_has_ended_is_no_longer_subtracted(scene):
    scene.know(api_pod("web"), api_pod("batch", resources=LENT))
    scene.start("web", memory=lambda now: (50 if 7 < now <= 9 else 10) * MIB)
    scene.start("batch", memory=lambda now: 100 * MIB)
    scene.run_until(5)
    scene.stop("batch")
    scene.run_until(62)
    assert scene.column("online", "memory_peak_bytes") == {0: 50 * MIB}


def test_who_borrows_only_cpu_has_online_memory_and_exclusive_cpus_count_as_used(scene):
    pinned = api_pod("db", resources={"requests": {"cpu": "2"}}) | {"status": {"qosClass": "Guaranteed"}}
    scene.know(pinned, api_pod("batch", resources={"limits": {"mixer.io/ext-cpu": "500"}}))
    scene.pinned["db"] = 2
    scene.start("db")
    scene.start("batch")
    scene.run_until(62)
    assert scene.column("online", "cpu_mean_cores") == {0: 2}
    assert scene.column("online", "memory_peak_bytes") == {0: 2 * MIB}
