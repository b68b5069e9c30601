"""The throttle against the real sampler, on a clock and counters that the test moves."""

import asyncio
from fractions import Fraction
from types import SimpleNamespace

import pytest
from prometheus_client import CollectorRegistry

from collector.actuator.actuator import Actuator
from collector.managers.throttler import EVENT_BURST, Throttler
from collector.managers.view import Borrower
from collector.policy.lending import Ceiling
from collector.policy.resources import Stated
from collector.policy.throttle import ThrottleSettings
from collector.series.events import EventLog
from tests.support import objects


class Rig:
    """4 cores are under the ceiling, and all 4 are lent to one borrower."""

    def __init__(self, node, folder, surge_margin=0):
        self.node = node
        self.used = {"/batch": 0, "/pinned": 0, "/": 0}
        self._write()
        node.sample(0)
        cgroups, session = node.targets.cgroups, node.session
        self.view = SimpleNamespace(
            session=session, root=cgroups["/"], pinned={}, ceiling=Ceiling(Stated(4000)), now=lambda: node.seconds
        )
        self.events = EventLog(folder, node.sampler, "node-1", session.problems)
        actuator = Actuator(self.events, CollectorRegistry(), is_dry_run=False)
        settings = ThrottleSettings(hold=1, surge_margin=surge_margin)
        self.throttler = Throttler(self.view, actuator, settings, lambda: None)
        pod = objects.pod("job", objects.container(lent_cpu=4000))
        self.borrowers = [Borrower(cgroups["/batch"], pod, pod.containers[0])]

    def run(self, sweeps=1, *, online=0, batch=0, pinned=0):
        """Gives the factor after so many sweeps, with these cores in use."""
        for _ in range(sweeps):
            for path, cores in (("/batch", batch), ("/pinned", pinned), ("/", online + batch + pinned)):
                self.used[path] += round(cores * 100_000)
            self._write()
            self.node.sample(round(self.node.seconds + 0.1, 3))
            self.throttler.follow(self.borrowers)
        return self.throttler.throttle.factor

    def _write(self):
        for path, microseconds in self.used.items():
            self.node.tree.add(path, microseconds)


@pytest.fixture
def rig(node, tmp_path):
    return Rig(node, tmp_path / "events")


def test_one_sweep_of_online_use_throttles_and_the_borrowers_own_use_does_not(rig):
    assert rig.run(3, batch=4) == 1
    assert rig.run(online=2.5, batch=1.5) == Fraction(7, 20)
    assert rig.run(9, batch=1.4) == Fraction(7, 20)
    assert rig.run(2, batch=1.4) == 1


def test_a_surge_gets_a_margin_that_fades_as_it_becomes_usual(node, tmp_path):
    rig = Rig(node, tmp_path / "events", surge_margin=ThrottleSettings().surge_margin)
    assert rig.run(3, online=0.9) == Fraction(3, 4)
    assert rig.run(online=1.9) == Fraction(2, 5)
    assert rig.run(400, online=1.9) == Fraction(1, 2)


def test_exclusive_cpus_count_as_used_however_idle(rig):
    rig.view.pinned = {rig.node.targets.cgroups["/pinned"]: 2}
    assert rig.run(2, pinned=0.5) == Fraction(1, 2)


def test_without_the_nodes_counter_the_throttle_stays(rig):
    assert rig.run(online=3) == Fraction(1, 4)
    rig.used.pop("/")
    rig.node.tree.write("/", {"cpu.stat": "garbled"})
    rig.node.run_until(5, lambda now: rig.throttler.follow(rig.borrowers))
    assert rig.throttler.throttle.factor == Fraction(1, 4)


def test_a_restless_load_cannot_flood_the_log_whose_last_word_is_the_lift(rig):
    for _ in range(EVENT_BURST):
        assert (rig.run(online=3), rig.run(11)) == (Fraction(1, 4), 1)
    reasons = [entry.event.reason for entry in rig.events.entries.values()]
    assert EVENT_BURST <= len(reasons) <= EVENT_BURST + 2
    assert "online pods left 1000m of the 4000m" in reasons[0]
    assert reasons[-1] == "Borrowers have all their lent CPU"


async def test_it_asks_for_sweeps_only_while_there_are_borrowers(rig, monkeypatch):
    asked = []
    monkeypatch.setattr(rig.node.sampler, "notify_at", asked.append)
    task = asyncio.create_task(rig.throttler.run())
    rig.throttler.follow([])
    await asyncio.sleep(0)
    assert asked == []
    rig.run()
    await asyncio.sleep(0)
    assert asked == [rig.node.sampler.sequence() + 1]
    task.cancel()
