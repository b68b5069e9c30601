from dataclasses import replace
from fractions import Fraction

import pytest

from collector.policy.enforcement import Cgroup, desired_limits
from collector.policy.eviction import NodeMemory, Pressure, ReclaimState, plan_evictions, pods_to_hurry
from collector.policy.eviction_api import Reply, after_reply, eviction_body
from collector.policy.ledger import Ledger
from collector.policy.lending import LendingState, LiveUsage, plan_lending
from collector.policy.ordering import by_priority, by_start_time, by_usage, ordered_by
from collector.policy.resources import Amounts, Stated
from collector.policy.throttle import UNTHROTTLED, next_throttle, running_lent_cpu
from tests.support.objects import GI, MI, container, node, pod

LEDGER = Ledger(Amounts(2000, 4 * GI))
ACCEPTED = Reply(201)
BUDGET = Reply(429, {"details": {"causes": [{"reason": "DisruptionBudget"}]}})


def borrower(name, memory="1Gi", priority=0, hour=0, cpu=None, **metadata):
    status = {"startTime": f"2026-01-01T{hour:02}:00:00Z"}
    spec = container(lent_cpu=cpu, lent_memory=memory)
    return pod(name, spec, spec={"priority": priority}, status=status, metadata=metadata)


FOUR = [borrower("a", "2Gi", 0, 10), borrower("b", "2Gi", 0, 9), borrower("c", "1Gi", -10, 8), borrower("d", hour=11)]
USED = {"a-main": GI, "b-main": 1536 * MI, "c-main": 100 * MI, "d-main": GI}


class Reclaim:
    def __init__(self, pods, room, used=USED, memory=None):
        self.pods, self.state = pods, ReclaimState()
        self.pressure = Pressure(room, memory_by_container=used, memory=memory)

    def run(self, *times, **options):
        """The names picked by the last pass."""
        for self.now in times:
            self.plan = plan_evictions(self.pods, self.pressure, self.state, self.now, **options)
            self.state = self.plan.state
        return "".join(eviction.pod.name for eviction in self.plan.evictions)

    def answer(self, *replies):
        for eviction, reply in zip(self.plan.evictions, replies, strict=True):
            outcome = after_reply(self.state, eviction, reply, self.now)
            self.state = outcome.state
        return outcome

    def advertised(self):
        """On a node whose lendable memory is 3Gi."""
        amounts = {"placed": Ledger.of(self.pods).total, "leaving": self.plan.leaving}
        return plan_lending(node(memory="10Gi"), LiveUsage(0, 0, 6 * GI), LendingState(0), 0, **amounts).memory.target


@pytest.mark.parametrize(
    ("limits", "more", "less"),
    [
        pytest.param({"cpu": 2000, "memory": 8 * GI}, None, False, id="C4"),
        pytest.param({"cpu": 1000, "memory": GI}, "memory", False, id="C5"),
        pytest.param({"cpu": 2001}, None, True, id="C6"),
        pytest.param({}, None, True, id="no-limits"),
    ],
)
def test_the_ledger_compares_strictly(limits, more, less):
    assert (LEDGER.more(limits), LEDGER.less(limits)) == (more, less)


def test_c7_the_ledger_stops_at_zero():
    assert LEDGER.reduce({"cpu": 2500, "gpu": 1}).total == Amounts(0, 4 * GI)


def test_the_ledger_counts_each_unfinished_pod_once():
    first, done = borrower("first", deletionTimestamp="now"), replace(borrower("done"), phase="Failed")
    assert Ledger.of([first, first, done]).add(first).add(done).add(borrower("next")).total == Amounts(0, 2 * GI)


def test_c8_borrowers_share_the_room_in_proportion():
    job = pod("job", container("a", lent_cpu=3000), container("b", lent_cpu=1000))
    throttle = next_throttle(UNTHROTTLED, 1500, running_lent_cpu([job]), now=0)
    assert throttle.factor == Fraction("0.35")
    assert [desired_limits(entry, Cgroup(), throttle.factor).quota for entry in job.containers] == [105000, 35000]
    assert "35%" in throttle.reason


def test_the_throttle_stays_while_blind_and_needs_no_borrowers():
    throttle = next_throttle(UNTHROTTLED, 0, 1000, now=0)
    assert next_throttle(throttle, None, 1000, now=500).factor == 0
    assert next_throttle(throttle, 0, 0, now=500).factor == 1


def test_the_throttle_is_the_lowest_factor_of_the_last_second(rng):
    throttle, factors = UNTHROTTLED, []
    for tick in range(300):
        room = rng.choice([5000, 5000, rng.randint(0, 5000)])
        factors.append(min(Fraction(room * 20 // 4000, 20), 1))
        throttle = next_throttle(throttle, room, 4000, now=tick / 8)
        assert throttle.factor == min(factors[-8:])


def test_c9_priority_then_usage_then_start_time():
    usage = {entry.key: USED[f"{entry.name}-main"] for entry in FOUR}
    assert [entry.name for entry in ordered_by(FOUR, by_priority, by_usage(usage), by_start_time)] == list("cbda")


def test_a_missing_figure_goes_first_and_keys_break_ties():
    a, b, z = borrower("a"), borrower("b"), replace(borrower("z"), start_time=None)
    assert ordered_by([b, a, z], by_start_time) == ordered_by([b, a, z], by_usage({a.key: 1, b.key: 1})) == [z, a, b]


def test_c10_memory_is_taken_back_after_ten_seconds():
    reclaim = Reclaim(FOUR, Stated(memory=3 * GI))
    assert (reclaim.run(0, 9), reclaim.advertised()) == ("", 6 * GI)
    assert (reclaim.run(10), reclaim.advertised()) == ("cb", 3 * GI)
    assert [(e.delay, e.grace_seconds, e.needs_patch) for e in reclaim.plan.evictions] == [(1, 30, False)] * 2


def test_c11_a_refusal_moves_on_to_other_pods():
    reclaim = Reclaim(FOUR, Stated(memory=3 * GI))
    reclaim.run(0, 10)
    picks = reclaim.plan
    assert reclaim.run(10.5) == ""
    reclaim.plan = picks
    reclaim.answer(ACCEPTED, BUDGET)
    assert (reclaim.run(11), reclaim.plan.leaving.memory, reclaim.advertised()) == ("da", 4 * GI, 3 * GI)


@pytest.mark.parametrize("room", [Stated(memory=6 * GI), Stated()], ids=["enough room", "blind"])
def test_a_break_restarts_the_wait(room):
    reclaim = Reclaim(FOUR, Stated(memory=3 * GI))
    reclaim.run(0)
    short, reclaim.pressure = reclaim.pressure, Pressure(room)
    assert reclaim.run(10) == ""
    reclaim.pressure = short
    assert (reclaim.run(11, 20), reclaim.run(21)) == ("", "cb")


def test_cpu_waits_five_minutes_and_takes_only_pods_that_hold_cpu():
    reclaim = Reclaim([borrower("a", priority=-1), borrower("b", cpu=1000)], Stated(500, 8 * GI), {})
    assert (reclaim.run(0, 299), reclaim.run(300)) == ("", "b")
    assert reclaim.plan.evictions[0].needs_patch


def test_a_pod_over_its_own_limit_goes_even_with_room_to_spare():
    reclaim = Reclaim(FOUR, Stated(memory=64 * GI), {**USED, "d-main": GI + 1})
    assert (reclaim.run(0, 29), reclaim.run(30)) == ("", "d")


def test_five_pods_go_in_a_minute():
    reclaim = Reclaim([borrower(name) for name in "abcdefgh"], Stated(memory=0), {})
    assert reclaim.run(0, 10) == "abcde"
    reclaim.answer(*[ACCEPTED] * 4, Reply(500))
    assert (reclaim.run(11), reclaim.run(69), reclaim.run(70)) == ("f", "", "gh")


@pytest.mark.parametrize("memory", [NodeMemory(100 * GI, 4 * GI), NodeMemory(100 * GI, 50 * GI, 5 * GI)])
def test_urgent_memory_waits_for_nothing(memory):
    reclaim = Reclaim([borrower(name) for name in "abcdefgh"], Stated(memory=GI), {}, memory)
    assert reclaim.run(0) == "abcdefg"
    assert {(eviction.delay, eviction.grace_seconds) for eviction in reclaim.plan.evictions} == {(0, 2)}
    assert NodeMemory(100 * GI, 50 * GI, 4 * GI).urgency() is None


def test_protected_pods_stay_and_the_shortfall_is_reported_once():
    pods = [
        borrower("m", annotations={"kubernetes.io/config.mirror": "abc"}),
        borrower("d", ownerReferences=[{"kind": "DaemonSet", "name": "d", "controller": True}]),
        borrower("c", priority=2_000_000_000),
        borrower("t", deletionTimestamp="now"),
        borrower("x"),
    ]
    reclaim = Reclaim(pods, Stated(memory=0), {})
    assert reclaim.run(0, 10) == "x"
    assert [(n.reason, "3072Mi" in n.message) for n in reclaim.plan.notices] == [("ReclaimBlocked", True)]
    assert (reclaim.run(11), reclaim.plan.notices) == ("", ())


def test_a_dry_run_names_the_pods_but_nothing_is_leaving():
    reclaim = Reclaim(FOUR, Stated(memory=3 * GI))
    assert (reclaim.run(0, 10, 11, dry_run=True), reclaim.advertised()) == ("cb", 6 * GI)


@pytest.mark.parametrize(
    ("reply", "result", "notices", "tried"),
    [
        (Reply(200), "evicted", ["Reclaimed"], [10]),
        (Reply(404), "gone", [], [10]),
        (Reply(409), "gone", [], [10]),
        (BUDGET, "budget", [], [10, 20, 40, 80, 160, 320, 480]),
        (Reply(429, retry_after=100), "overloaded", [], [10, 110, 210, 310, 410]),
        (Reply(429), "overloaded", [], list(range(10, 500, 10))),
        (Reply(500), "rejected", ["EvictionFailed"], [10, 170, 330, 490]),
        (Reply(403), "error", [], [10, 20, 40, 80, 160, 320, 480]),
        (Reply(), "error", [], [10, 20, 40, 80, 160, 320, 480]),
    ],
)
def test_each_reply_of_the_eviction_api(reply, result, notices, tried):
    reclaim = Reclaim([borrower("a")], Stated(memory=0))
    outcomes = {second: reclaim.answer(reply) for second in range(500) if reclaim.run(second)}
    assert list(outcomes) == tried
    assert (outcomes[10].result, [notice.reason for notice in outcomes[10].notices]) == (result, notices)
    assert reclaim.state.leaving(reclaim.pods).memory == (GI if len(tried) == 1 else 0)


def test_an_eviction_names_the_pods_uid():
    options = eviction_body(borrower("a"), 2)["deleteOptions"]
    assert options == {"preconditions": {"uid": "uid-a"}, "gracePeriodSeconds": 2}


def test_online_pods_are_never_picked_and_no_pod_twice(rng):
    online = [pod(f"online{n}", container(limits={"cpu": "1"}), spec={"priority": -100}) for n in range(3)]
    borrowers = [borrower(f"b{n}", rng.randint(1, 4) * GI, rng.randint(-2, 2), cpu=500) for n in range(15)]
    reclaim, accepted = Reclaim(online + borrowers, Stated()), {}
    for second in range(0, 600, 3):
        room = Stated() if rng.random() < 0.05 else Stated(rng.randint(0, 4000), rng.randint(0, 8) * GI)
        reclaim.pressure = Pressure(room)
        reclaim.run(second)
        assert room != Stated() or not reclaim.plan.evictions
        assert reclaim.plan.leaving.memory <= Ledger.of(reclaim.pods).total.memory
        for eviction in reclaim.plan.evictions:
            assert eviction.pod in borrowers
            assert eviction.pod.uid not in accepted
            reply = rng.choice([ACCEPTED, BUDGET, Reply(429), Reply()])
            reclaim.state = after_reply(reclaim.state, eviction, reply, second).state
            if reply is ACCEPTED:
                accepted[eviction.pod.uid] = second
        assert sum(second - time < 60 for time in accepted.values()) <= 5
    assert accepted

    reclaim.pods = online
    reclaim.run(1000)
    assert replace(reclaim.state, paused_until=0) == ReclaimState(paused_until=0)


@pytest.mark.parametrize(
    ("falling", "online_rising", "room"),
    [(GI, GI, 6 * GI), (GI, 0, 10 * GI), (0, GI, 10 * GI), (-GI, -GI, 10 * GI), (9 * GI, 9 * GI, 0)],
    ids=["a surge", "a borrower grows", "a borrower ends", "a lull", "a flood"],
)
def test_only_an_online_surge_takes_room_ahead_of_time(falling, online_rising, room):
    assert NodeMemory(16 * GI, 5 * GI, falling, online_rising).room_ahead(6 * GI) == room


def test_a_terminating_borrower_is_hurried_after_two_seconds_unless_it_is_critical():
    pods = [borrower("young"), borrower("old"), borrower("critical", priority=2_000_000_000), borrower("staying")]
    since = {"uid-young": 8.5, "uid-old": 8, "uid-critical": 0}
    emergency = Pressure(Stated(memory=0), memory=NodeMemory(16 * GI, 0))
    assert list(pods_to_hurry(pods, emergency, since, 10)) == ["uid-old"]
    assert not pods_to_hurry(pods, replace(emergency, room=Stated(memory=4 * GI)), since, 10)
    assert not pods_to_hurry(pods, replace(emergency, memory=NodeMemory(16 * GI, GI)), since, 10)
