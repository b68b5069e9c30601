import copy
from fractions import Fraction

import pytest

from collector.errors import UserError
from collector.policy.limit_ranges import LimitRanges
from collector.policy.nodes import RAW_ALLOCATABLE_ANNOTATION, Node
from collector.policy.pods import Pod
from collector.policy.resources import RESOURCES, Amounts
from collector.policy.sharing import (
    PROVISIONAL_SLOT,
    Group,
    Respawning,
    SharingSettings,
    assign,
    count_containers,
    find_node,
    node_fraction,
    node_slot,
    node_warnings,
    slot_count,
    with_limits,
)
from tests.support.objects import GI, MI, container, pod, pod_json
from tests.support.sharing import HALF, LEAVING, QUARTER, limit_range, member, required, shared_node

HOSTNAME = "kubernetes.io/hostname"


def test_members_are_the_namespaces_pods_with_all_the_labels_and_never_borrowers():
    group = Group("batch", {"app": "probe", "tier": "low"})
    labels = {"app": "probe", "tier": "low", "more": "yes"}
    assert pod("a", container(), metadata={"labels": labels}) in group
    assert pod("a", container(), metadata={"labels": {"app": "probe"}}) not in group
    assert pod("a", container(), metadata={"labels": labels | {"tier": "high"}}) not in group
    assert pod("a", container(), metadata={"labels": labels, "namespace": "web"}) not in group
    assert pod("a", container(lent_cpu=100), metadata={"labels": labels}) not in group


def test_no_labels_and_no_slots_are_refused():
    with pytest.raises(UserError, match="at least one"):
        Group("batch", {})
    with pytest.raises(UserError, match="1 or more"):
        SharingSettings(initial_slots=0)


@pytest.mark.parametrize(
    ("needed", "settings", "annotation", "slots", "limits"),
    [
        pytest.param(0 + 1, {}, None, 2, (200, 429496729), id="S1 new"),
        pytest.param(2 + 0, {}, None, 2, (200, 429496729), id="S1 running"),
        pytest.param(2 + 1, {}, None, 4, (100, 214748364), id="S2 new"),
        pytest.param(4 + 0, {}, None, 4, (100, 214748364), id="S2 running"),
        pytest.param(4 + 1, {}, None, 8, (50, 107374182), id="S3"),
        pytest.param(6, {"factor": Fraction("1.5")}, None, 8, (50, 107374182), id="S4"),
        pytest.param(3, {"initial_slots": 1, "factor": Fraction("1.2")}, None, 3, (133, 286331153), id="S5"),
        pytest.param(2 + 1, {"factor": Fraction("0.5")}, None, 4, (100, 214748364), id="S6"),
        pytest.param(1, {}, "0.5", 2, (1000, 2147483648), id="S7"),
        pytest.param(1, {}, "half", 2, (200, 429496729), id="S8"),
        pytest.param(40, {}, None, 64, (10, 16 * MI), id="S10"),
    ],
)
def test_the_slot(needed, settings, annotation, slots, limits):
    slot = node_slot(shared_node(annotation), needed, SharingSettings(**settings))
    assert (slot.count, slot.limits) == (slots, Amounts(*limits))


def test_s4_the_count_moves_in_steps_rounded_half_up():
    assert [slot_count(needed, SharingSettings(factor=1.5)) for needed in range(9)] == [2, 2, 2, 3, 5, 5, 8, 8, 8]


@pytest.mark.parametrize("annotation", ["0", "-1", "1.1"])
def test_s9_a_fraction_out_of_range_means_no_limit(annotation):
    node, new = shared_node(annotation), pod_json("new", container())
    assert node_slot(node, 1) is None
    assert with_limits(new, assign(Pod.from_api(new), [node], [])) == new


@pytest.mark.parametrize(
    ("annotation", "fraction", "is_warned_of"),
    [
        *((text, "0.25", False) for text in ("0.25", " .25\n", "25e-2", "2.5E-1")),
        *((text, "0.1", True) for text in ("half", "NaN", "Inf", "1e999", "25%", "0,25", "250m", "1/4", "1e", "1e.5")),
        ("", "0.1", False),
        ("1", "1", False),
    ],
)
def test_s8_an_annotation_that_is_no_finite_number_is_ignored(annotation, fraction, is_warned_of):
    node = shared_node(annotation)
    assert node_fraction(node) == Fraction(fraction)
    assert [notice.reason for notice in node_warnings(node, None)] == ["ShareAnnotationIgnored"] * is_warned_of


def test_s10_a_slot_that_was_raised_to_the_minimum_is_warned_of():
    node = shared_node()
    assert node_slot(node, 40).exact == Amounts(6, 13421772)
    [warning] = node_warnings(node, node_slot(node, 40))
    assert (warning.type, warning.reason) == ("Warning", "ShareTooSmall")
    assert "10m and 16Mi" in warning.message
    assert node_warnings(node, node_slot(node, 32)) == []


def test_the_slice_is_cut_from_allocatable_before_amplification():
    amplified = shared_node(cpu="8", memory="16Gi", more={RAW_ALLOCATABLE_ANNOTATION: '{"cpu":"4","memory":"8Gi"}'})
    assert node_slot(amplified, 1).limits == HALF
    unreadable = shared_node(more={RAW_ALLOCATABLE_ANNOTATION: "{"})
    assert node_slot(unreadable, 1) is None
    assert assign(member("new"), [unreadable], []) == PROVISIONAL_SLOT


def test_s11_counting():
    members = [member("p1", containers=2), member("p2", metadata=LEAVING), member("p3", metadata=LEAVING)]
    respawning = [Respawning("p3", "node-1", 1, since=0), Respawning("p4", "node-1", 1, since=0)]
    assert count_containers("node-1", members, respawning, now=1) == 4
    assert count_containers("node-1", members, respawning, now=1, placing="p3") == 3
    assert assign(member("p3"), [shared_node()], members, respawning, now=1) == QUARTER
    assert assign(member("p5"), [shared_node()], members, respawning, now=1).cpu == 50
    assert count_containers("node-1", members, respawning, now=120) == 2


def test_sidecars_take_slots_and_init_containers_and_finished_pods_do_not():
    init = [container("setup"), container("proxy", restartPolicy="Always")]
    members = [
        member("starting", init=init, status={"phase": "Pending"}),
        member("done", status={"phase": "Succeeded"}),
        member("failed", status={"phase": "Failed"}),
        member("elsewhere", spec={"nodeName": "node-2"}),
        member("unbound", spec={"nodeName": None}),
    ]
    assert count_containers("node-1", members) == 2


@pytest.mark.parametrize(
    ("namesake", "count"),
    [
        ({}, 1),
        ({"spec": {"nodeName": "node-2"}}, 0),
        ({"spec": {"nodeName": None}}, 3),
        ({"metadata": LEAVING, "status": {"phase": "Failed"}}, 1),
    ],
)
def test_a_respawning_entry_gives_way_to_the_pod_of_its_name(namesake, count):
    entries = [Respawning("db-0", "node-1", 3, since=0)] * 2 + [Respawning("db-1", "node-2", 5, since=0)]
    assert count_containers("node-1", [member("db-0", **namesake)], entries) == count


def one(key, *values, operator="In"):
    return [{"key": key, "operator": operator, "values": list(values)}]


@pytest.mark.parametrize(
    ("spec", "found"),
    [
        ({"nodeName": "b", "nodeSelector": {HOSTNAME: "host-a"}}, "b"),
        ({"nodeName": "gone", "nodeSelector": {HOSTNAME: "host-a"}}, None),
        ({"nodeSelector": {HOSTNAME: "host-a"}, **required({"matchFields": one("metadata.name", "b")})}, "a"),
        ({"nodeSelector": {HOSTNAME: "a"}}, None),
        ({"nodeSelector": {HOSTNAME: "twin"}}, None),
        (required({"matchExpressions": one("disk", "ssd") + one(HOSTNAME, "host-b")}), "b"),
        (required({"matchFields": one("metadata.name", "b")}), "b"),
        (required({"matchExpressions": one(HOSTNAME, "host-a", "host-b")}), None),
        (required({"matchExpressions": one(HOSTNAME, "host-a", operator="NotIn")}), None),
        (required({"matchExpressions": one(HOSTNAME, "host-a")}, {"matchExpressions": one("disk", "ssd")}), None),
        pytest.param(required({"matchExpressions": one("topology.kubernetes.io/zone", "a")}), None, id="S13"),
        ({}, None),
    ],
)
def test_finding_the_node(spec, found):
    hostnames = {"a": "host-a", "b": "host-b", "c": "twin", "d": "twin"}
    nodes = [Node(name, labels={HOSTNAME: hostname}) for name, hostname in hostnames.items()]
    node = find_node(member("new", spec={"nodeName": None, **spec}), nodes)
    assert (node and node.name) == found


def test_a_pod_with_an_unknown_node_gets_provisional_limits_if_any_node_has_a_slice():
    new, unlimited = member("new", spec={"nodeName": None}), SharingSettings(fraction=Fraction(0))
    assert assign(new, [shared_node()], []) == Amounts(100, 512 * MI)
    assert assign(new, [shared_node("0.2")], [], settings=unlimited) == Amounts(100, 512 * MI)
    assert assign(new, [shared_node()], [], settings=unlimited) is None


def test_every_container_gets_the_slot_and_zero_requests_and_keeps_its_other_resources():
    main = container(limits={"cpu": "4", "nvidia.com/gpu": "1"}, requests={"cpu": "2", "ephemeral-storage": "1Gi"})
    main["resources"]["claims"] = [{"name": "fpga"}]
    new = pod_json("new", main, init=[{"name": "setup"}])
    before = copy.deepcopy(new)
    spec = with_limits(new, HALF)["spec"]
    limits, requests = {"cpu": "200m", "memory": "429496729"}, {"cpu": "0", "memory": "0"}
    assert spec["initContainers"] == [{"name": "setup", "resources": {"limits": limits, "requests": requests}}]
    assert spec["containers"][0]["resources"] == {
        "limits": limits | {"nvidia.com/gpu": "1"},
        "requests": requests | {"ephemeral-storage": "1Gi"},
        "claims": [{"name": "fpga"}],
    }
    assert new == before


@pytest.mark.parametrize(
    ("kind", "rule", "request_and_limit"),
    [
        ("Container", {"min": {"cpu": "50m"}}, (50, 200)),
        ("Container", {"min": {"cpu": "300m"}}, (300, 301)),
        ("Container", {"max": {"cpu": "150m"}}, (0, 150)),
        ("Container", {"maxLimitRequestRatio": {"cpu": "3"}}, (67, 200)),
        ("Container", {"maxLimitRequestRatio": {"cpu": "1"}}, (200, 200)),
        ("Pod", {"min": {"cpu": "51m"}, "max": {"cpu": "301m"}}, (26, 150)),
        ("Pod", {"min": {"cpu": "301m"}, "max": {"cpu": "301m"}}, (None, None)),
        ("PersistentVolumeClaim", {"min": {"storage": "1Gi"}}, (0, 200)),
    ],
)
def test_a_limit_range_comes_before_the_slot(kind, rule, request_and_limit):
    ranges = LimitRanges.from_api(limit_range(kind, **rule))
    first = Pod.from_api(with_limits(pod_json("new", container("a"), container("b")), HALF, ranges)).containers[0]
    assert (first.requests.cpu, first.limits.cpu) == request_and_limit
    assert (first.requests.memory, first.limits.memory) == (0, HALF.memory)


def test_a_containers_limit_never_passes_the_pods_own():
    new = pod_json("new", container(), spec={"resources": {"limits": {"cpu": "1", "memory": "100Mi"}}})
    limited = with_limits(new, HALF)
    assert limited["spec"]["containers"][0]["resources"]["limits"] == {"cpu": "200m", "memory": "100Mi"}
    assert limited["spec"]["resources"] == new["spec"]["resources"]


def test_slots_fit_the_slice_hold_everyone_and_never_grow_with_the_crowd(rng):
    settings = SharingSettings(
        fraction=Fraction(rng.randint(1, 1000), 1000),
        initial_slots=rng.randint(1, 5),
        factor=Fraction(rng.randint(0, 400), 100),
    )
    node = shared_node(cpu=f"{rng.randint(500, 128_000)}m", memory=str(rng.randint(GI, 512 * GI)))
    slots = [node_slot(node, needed, settings) for needed in range(120)]
    for needed, slot in enumerate(slots):
        assert slot.count >= max(needed, settings.initial_slots)
        for resource in RESOURCES:
            spare = node.raw_allocatable[resource] * settings.fraction - slot.exact[resource] * slot.count
            assert 0 <= spare < slot.count
            assert slot.limits[resource] <= slots[max(needed - 1, 0)].limits[resource]


def test_a_new_pod_gets_what_it_should_have_once_it_runs_and_admitting_it_twice_changes_nothing(rng):
    node, members = shared_node(), []
    for index in range(12):
        new = pod_json(f"p{index}", *(container(f"c{n}") for n in range(rng.randint(1, 3))))
        limits = assign(Pod.from_api(new), [node], members)
        admitted = with_limits(new, limits)
        members.append(Pod.from_api(admitted))
        assert limits == node_slot(node, count_containers("node-1", members)).limits
        assert with_limits(admitted, assign(members[-1], [node], members)) == admitted
