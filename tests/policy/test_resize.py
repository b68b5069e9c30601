from dataclasses import replace

import pytest

from collector.policy.pods import Container
from collector.policy.resize import qos_class
from collector.policy.resources import RESOURCES, UNSTATED, Stated
from collector.policy.rightsizing.manager import Target
from collector.policy.rightsizing.resize import Goal, LimitGuards, plan_resize
from collector.policy.rightsizing.spec import SCALE_DOWN, SCALE_UP, ContainerPolicy
from collector.policy.rightsizing.summary import DAY, UsageSummary
from tests.support.sizing import GI, MI, NOW, recommend, summary

REQUESTS_ONLY = ContainerPolicy(controlled_values="RequestsOnly")


def targets(**amounts):
    return {resource: Target(amount, amount, "Test", "why") for resource, amount in amounts.items()}


def resized(requests, limits=UNSTATED, *, is_new=False, **goal):
    plan = plan_resize([Container("app", requests=requests, limits=limits)], {"app": Goal(**goal)}, NOW, is_new=is_new)
    return plan.containers[0].requests, plan.containers[0].limits


@pytest.mark.parametrize(("target", "expected"), [(1100, 1000), (1101, 1101), (800, 1000), (799, 799)])
def test_a_request_moves_only_past_the_tolerance_and_the_threshold(target, expected):
    assert resized(Stated(cpu=1000), targets=targets(cpu=target))[0] == Stated(cpu=expected)


def test_a_limit_keeps_its_ratio_to_the_request():
    assert resized(Stated(cpu=500), Stated(cpu=1000), targets=targets(cpu=800)) == (Stated(cpu=800), Stated(cpu=1600))
    assert resized(Stated(cpu=300), Stated(cpu=1000), targets=targets(cpu=500))[1] == Stated(cpu=1667)


def test_an_oom_kill_skips_the_tolerance_and_the_window():
    usage = UsageSummary()
    usage.add_oom_kill(NOW - 5, 256 * MI)
    goal = {"targets": recommend(usage).targets, "changed_at": {"memory": NOW - 10}}
    assert resized(Stated(memory=256 * MI), **goal)[0] == Stated(memory=356 * MI)
    assert resized(Stated(memory=2 * GI), **goal)[0] == Stated(memory=2 * GI)
    never_up = ContainerPolicy(scale_up=replace(SCALE_UP, is_on=False))
    assert resized(Stated(memory=256 * MI), policy=never_up, **goal)[0] == Stated(memory=256 * MI)


def test_an_oom_kill_alone_lowers_no_request():
    def after_a_kill(usage):
        usage.add_oom_kill(NOW - 3600, 256 * MI)
        return resized(Stated(memory=2 * GI), targets=recommend(usage).targets)[0].memory

    assert after_a_kill(UsageSummary()) == 2 * GI
    assert after_a_kill(summary(memory=100 * MI)) == 356 * MI


def test_an_oom_kill_is_urgent_even_when_another_estimator_asks_for_more():
    usage = summary(memory=400 * MI)
    usage.add_oom_kill(NOW - 3 * DAY, 300 * MI, 100 * MI)
    target = recommend(usage).targets["memory"]
    assert target.estimator == "Calibrated"
    goal = {"targets": {"memory": target}, "changed_at": {"memory": NOW - 10}}
    assert resized(Stated(memory=399 * MI), **goal)[0] == Stated(memory=target.amount)


@pytest.mark.parametrize(("target", "window"), [(2000, 150), (500, 43200)])
def test_each_direction_waits_for_its_own_window_unless_the_pod_is_new(target, window):
    def after(seconds, is_new=False):
        goal = {"targets": targets(cpu=target), "changed_at": {"cpu": NOW - seconds}}
        return resized(Stated(cpu=1000), is_new=is_new, **goal)[0].cpu

    assert (after(window), after(window + 1), after(0, is_new=True)) == (1000, target, target)


def test_a_direction_that_is_off_stops_only_itself():
    policy = ContainerPolicy(scale_down=replace(SCALE_DOWN, is_on=False))
    both_ways = targets(cpu=200, memory=2 * GI)
    assert resized(Stated(1000, GI), targets=both_ways, policy=policy)[0] == Stated(1000, 2 * GI)


def test_a_missing_request_is_set_but_not_on_a_running_best_effort_pod():
    assert resized(Stated(memory=GI), targets=targets(cpu=100))[0] == Stated(100, GI)
    assert resized(UNSTATED, targets=targets(cpu=100))[0] == UNSTATED
    assert resized(UNSTATED, targets=targets(cpu=100), is_new=True)[0] == Stated(cpu=100)


def test_requests_only_stops_at_the_limit_and_short_of_guaranteed():
    goal = {"targets": targets(cpu=3000), "policy": REQUESTS_ONLY}
    assert resized(Stated(cpu=500), Stated(cpu=1000), **goal) == (Stated(cpu=1000), Stated(cpu=1000))
    assert resized(Stated(500, GI), Stated(1000, GI), **goal) == (Stated(999, GI), Stated(1000, GI))


@pytest.mark.parametrize(("days", "limit"), [(7, 1200 * MI), (6.9, 4000 * MI)])
def test_a_memory_limit_stays_over_the_highest_peak_and_goes_down_only_after_a_week(days, limit):
    goal = {"targets": targets(memory=500 * MI), "guards": LimitGuards.of(summary(memory=1000 * MI, days=days))}
    burstable = resized(Stated(memory=2000 * MI), Stated(memory=4000 * MI), **goal)
    assert burstable == (Stated(memory=500 * MI), Stated(memory=limit))
    assert resized(Stated(1000, 4000 * MI), Stated(1000, 4000 * MI), **goal) == (Stated(1000, limit),) * 2


def test_a_cpu_limit_stays_over_the_bursts_and_does_not_fall_if_they_are_unknown():
    usage = summary()

    def limit():
        return resized(Stated(cpu=2000), Stated(cpu=4000), targets=targets(cpu=500), guards=LimitGuards.of(usage))[
            1
        ].cpu

    assert limit() == 4000
    usage.add([NOW], columns={"cpu_peak_cores": [1.7]})
    assert limit() == 1700


def random_pod(rng):
    def amount(resource):
        return rng.choice((1, 2, 3, 5, 8, 20, 40)) * (50 if resource == "cpu" else 64 * MI) + rng.choice((0, 0, 0, 1))

    def container(name, kind):
        requests = {r: amount(r) for r in RESOURCES if kind == "equal" or (kind == "mixed" and rng.random() < 0.8)}
        factors = (1,) if kind == "equal" else (0, 1, 1, 1.001, 2)
        limits = {r: int(value * rng.choice(factors)) or None for r, value in requests.items()}
        return Container(name, requests=Stated(**requests), limits=Stated(**limits))

    def goal():
        wanted = {r: Target(a := amount(r), a, "Test", "why", None, rng.choice((0, 0, a))) for r in RESOURCES}
        guards = LimitGuards(*(rng.choice((None, amount(r), amount(r))) for r in RESOURCES), rng.random() < 0.7)
        return Goal(wanted, rng.choice((ContainerPolicy(), ContainerPolicy(), REQUESTS_ONLY)), guards)

    kind = rng.choice(("equal", "mixed", "mixed", "mixed", "none"))
    containers = [container(name, rng.choice((kind, kind, "equal"))) for name in "abc"[: rng.randint(1, 3)]]
    return containers, {container.name: goal() for container in containers if rng.random() < 0.9}


def test_any_resize_keeps_the_class_and_the_guards_and_a_second_one_changes_nothing(rng):
    changes = 0
    for _ in range(200):
        containers, goals = random_pod(rng)
        plan = plan_resize(containers, goals, NOW)
        changes += len(plan.changes)
        assert qos_class(plan.containers) == qos_class(containers)
        assert plan_resize(plan.containers, goals, NOW + 30 * DAY).changes == ()
        for before, after in zip(containers, plan.containers, strict=True):
            if before.name not in goals:
                assert after == before
                continue
            guards = goals[before.name].guards
            for resource in RESOURCES:
                old, new, guard = before.limits[resource], after.limits[resource], getattr(guards, resource)
                assert (old is None) == (new is None)
                assert new is None or after.requests[resource] <= new
                if new != old:
                    assert goals[before.name].policy != REQUESTS_ONLY
                    assert new >= (old if guard is None else guard)
                    assert new > old or resource == "cpu" or guards.may_lower_memory
    assert changes > 100
