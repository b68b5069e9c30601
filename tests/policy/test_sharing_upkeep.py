from dataclasses import replace

import pytest

from collector.policy.limit_ranges import LimitRanges
from collector.policy.resize import Change, Support, changed
from collector.policy.resources import RESOURCES, Amounts
from collector.policy.sharing import PROVISIONAL_SLOT, assign, count_containers, node_slot
from collector.policy.sharing_upkeep import Tenure, deferral_notice, plan_upkeep
from tests.support.objects import MI, container
from tests.support.sharing import HALF, LEAVING, QUARTER, limit_range, member, shared_node

HALVES, QUARTERS = node_slot(shared_node(), 2), node_slot(shared_node(), 4)
CPU_DOWN, MEMORY_DOWN = Change("c0", "cpu", limit=100), Change("c0", "memory", limit=QUARTER.memory)
CPU_UP, MEMORY_UP = Change("c0", "cpu", limit=200), Change("c0", "memory", limit=HALF.memory)


def plan(slot, *members, using=MI, **options):
    """For a slot that has held for long."""
    used = {pod.uid: {each.name: using for each in pod.containers} for pod in members if using is not None}
    return plan_upkeep(slot, members, Tenure.after(None, slot.limits, 0), 1000, working_sets=used, **options)


def sent(resizes):
    return {resize.pod.name: list(resize.changes) for resize in resizes}


def test_limits_are_lowered_at_once_and_members_in_line_or_ending_are_left_alone():
    members = [
        member("a"),
        member("b", QUARTER),
        member("c", metadata=LEAVING),
        member("d", status={"phase": "Failed"}),
    ]
    upkeep = plan_upkeep(QUARTERS, members, None, now=0, working_sets={"uid-a": {"c0": MI}})
    assert sent(upkeep.decreases) == {"a": [CPU_DOWN, MEMORY_DOWN]}
    assert (upkeep.increases, upkeep.deferred, upkeep.not_applicable, upkeep.raise_at) == ((), (), (), None)


def test_limits_are_raised_only_after_the_larger_slot_has_held_for_30_s():
    members, tenure = [member("a", QUARTER)], None
    for now, slot in (0, QUARTERS), (100, HALVES), (120, QUARTERS), (125, HALVES), (154.9, HALVES):
        upkeep = plan_upkeep(slot, members, tenure, now)
        tenure = upkeep.tenure
        assert upkeep.increases == ()
    assert upkeep.raise_at == 155
    assert sent(plan_upkeep(HALVES, members, tenure, 155).increases) == {"a": [CPU_UP, MEMORY_UP]}


def test_a_provisional_slot_is_corrected_in_both_directions():
    upkeep = plan(HALVES, member("a", PROVISIONAL_SLOT))
    assert (sent(upkeep.decreases), sent(upkeep.increases)) == ({"a": [MEMORY_UP]}, {"a": [CPU_UP]})


@pytest.mark.parametrize(("request_before", "request_sent"), [("99m", None), ("100m", 0), ("150m", 0), (None, 0)])
def test_a_request_is_kept_only_if_it_is_below_the_new_limit(request_before, request_sent):
    requests = {"memory": "1Mi"} | ({"cpu": request_before} if request_before else {})
    upkeep = plan(QUARTERS, member("a", resources={"limits": {"memory": str(QUARTER.memory)}, "requests": requests}))
    assert sent(upkeep.decreases) == {"a": [Change("c0", "cpu", request_sent, 100)]}


RESTARTS = container("c0", resizePolicy=[{"resourceName": "memory", "restartPolicy": "RestartContainer"}])
RESTARTS["resources"] = {"limits": {"cpu": "200m", "memory": "1Gi"}, "requests": {"cpu": "0", "memory": "0"}}


@pytest.mark.parametrize(
    ("spec", "options", "said"),
    [
        pytest.param({}, {"using": 200 * MI}, "under 1.1 times its working set of 200Mi", id="S12"),
        ({}, {"using": None}, "working set is not known"),
        ({}, {"support": Support.NO_LOWER_MEMORY_LIMIT}, "only with a restart"),
        ({"containers": [RESTARTS]}, {}, "resizePolicy"),
    ],
)
def test_cpu_goes_alone_when_memory_cannot_be_lowered(spec, options, said):
    upkeep = plan(QUARTERS, member("a", spec=spec), **options)
    assert sent(upkeep.decreases) == {"a": [CPU_DOWN]}
    [(pod, held)] = upkeep.deferred
    assert deferral_notice(held).reason == "ShareDeferred"
    assert said in deferral_notice(held).message
    assert upkeep.pods_held_by_usage == [pod] * ("using" in options)


@pytest.mark.parametrize(
    ("slot", "raised"), [(HALVES, [CPU_UP]), (replace(HALVES, count=4), [CPU_UP, MEMORY_UP])], ids=["full", "roomy"]
)
def test_room_that_a_deferred_member_still_holds_is_not_given_to_another(slot, raised):
    upkeep = plan(slot, member("stuck", Amounts(200, 512 * MI)), member("small", QUARTER), using=None)
    assert sent(upkeep.increases) == {"small": raised}


@pytest.mark.parametrize(
    ("options", "support", "said"),
    [
        ({"resources": {}}, Support.FULL, "BestEffort"),
        ({"resources": {"limits": {"cpu": "100m", "memory": "1Gi"}}}, Support.FULL, "Guaranteed"),
        ({"spec": {"resources": {"limits": {"cpu": "1"}}}}, Support.FULL, "pod-level"),
        ({}, Support.NONE, "no in-place resize"),
    ],
)
def test_a_member_that_cannot_be_resized_is_only_warned_of(options, support, said):
    upkeep = plan(QUARTERS, member("a", **options), support=support, using=None)
    assert (upkeep.decreases, upkeep.increases, upkeep.deferred) == ((), (), ())
    [(_, notice)] = upkeep.not_applicable
    assert (notice.type, notice.reason, said in notice.message) == ("Warning", "ShareNotApplicable", True)


def test_sidecars_are_resized_and_init_containers_are_not():
    init = [container("setup", limits={"cpu": "1"}), container("proxy", restartPolicy="Always")]
    upkeep = plan(QUARTERS, member("a", QUARTER, init=init))
    assert {change.container for change in upkeep.decreases[0].changes} == {"proxy"}
    assert upkeep.not_applicable == ()


def test_a_resize_stays_within_the_limit_ranges():
    ranges = LimitRanges.from_api(limit_range(max={"cpu": "150m"}, maxLimitRequestRatio={"cpu": "4"}))
    resources = {"limits": {"cpu": "100m", "memory": str(HALF.memory)}, "requests": {"cpu": "26m", "memory": "0"}}
    upkeep = plan(HALVES, member("a", resources=resources), ranges=ranges)
    assert sent(upkeep.increases) == {"a": [Change("c0", "cpu", 38, 150)]}


def test_through_any_churn_no_working_set_is_squeezed_and_the_node_comes_to_rest_at_its_slot(rng):
    node, pods, tenure, now = shared_node(), {}, None, 0

    def check(working_sets):
        nonlocal tenure
        slot = node_slot(node, count_containers("node-1", pods.values()))
        upkeep = plan_upkeep(slot, pods.values(), tenure, now, working_sets=working_sets)
        tenure = upkeep.tenure
        for resize in upkeep.decreases:
            for change in resize.changes:
                assert change.resource == "cpu" or change.limit >= 1.1 * working_sets[resize.pod.uid][change.container]
        for resize in (*upkeep.decreases, *upkeep.increases):
            pod = pods[resize.pod.name]
            pods[pod.name] = replace(pod, containers=tuple(applied(each, resize.changes) for each in pod.containers))
        limits = [each.limits for pod in pods.values() for each in pod.containers]
        for resource in {"cpu"} | {change.resource for resize in upkeep.increases for change in resize.changes}:
            assert sum(each[resource] for each in limits) <= slot.limits[resource] * slot.count
        return upkeep, slot, limits

    def applied(container, changes):
        after = changed(container, changes)
        return replace(after, accepted_limits=after.limits)

    for step in range(60):
        now += rng.choice([0.1, 5, 40])
        if pods and rng.random() < 0.45:
            del pods[rng.choice(list(pods))]
        else:
            name, containers = f"p{step}", rng.randint(1, 2)
            slot = assign(member(name, containers=containers), [node], pods.values())
            pods[name] = member(name, rng.choice([slot, PROVISIONAL_SLOT]), containers=containers)
        known = [pod for pod in pods.values() if rng.random() < 0.8]
        check({pod.uid: {each.name: rng.randint(0, 200 * MI) for each in pod.containers} for pod in known})

    idle = {pod.uid: {"c0": MI, "c1": MI} for pod in pods.values()}
    now += 30
    check(idle)
    upkeep, slot, limits = check(idle)
    assert (upkeep.decreases, upkeep.increases, upkeep.deferred, upkeep.raise_at) == ((), (), (), None)
    assert all(each[resource] == slot.limits[resource] for each in limits for resource in RESOURCES)
