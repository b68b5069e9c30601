"""Frames, on a stepped clock: what a subscriber gets, and what it is told when that cannot be."""

import math

import pytest

from collector.client import cgpulse_pb2 as pb
from collector.errors import UserError
from collector.policy.labels import parse_label_selector
from collector.sampling.targets import Identity, Kind
from collector.serve import messages
from collector.serve.frames import Feeds, Subscription


@pytest.fixture
def subscribe(tree, node):
    tree.add("/web")
    node.sample(0)
    feeds = Feeds(node.session)

    def subscribe(scope=None, **request):
        request = {"selector": {"subtrees": ["/web"]}, "metrics": ["cpu_usage_seconds"], **request}
        return Subscription(feeds, pb.SubscribeRequest(**request), scope)

    return subscribe


def drain(node, subscription):
    frames = []
    while subscription.next_sequence <= node.sampler.sequence():
        frames.append(pb.Frame.FromString(subscription.next_frame()))
    return frames


def run_busy(node, until):
    node.run_until(until, lambda now: node.tree.add("/web", usage_usec=round(now * 10**6)))


def cpu(frames):
    return [frame.blocks[0].columns[0].values[0] for frame in frames]


def test_a_resumed_stream_goes_on_with_the_very_next_sample(node, subscribe):
    (first,) = drain(node, subscribe())
    run_busy(node, 80)
    frames = drain(node, subscribe(resume_after=first.cursor))
    assert cpu(frames) == pytest.approx([step / 10 for step in range(1, 801)])
    assert not any(frame.HasField("gap") for frame in frames)
    assert [len(frame.targets) for frame in frames[:2]] == [1, 0]


def test_one_that_fell_out_of_the_rings_is_told_exactly_what_it_missed(node, subscribe):
    subscription = subscribe()
    (first,) = drain(node, subscription)
    run_busy(node, 120)
    frames = drain(node, subscription)
    gap = frames[0].gap
    assert gap.reason == pb.Gap.REASON_EXPIRED
    seen = [*range(gap.first_sequence, gap.last_sequence + 1), *(frame.cursor.sequence for frame in frames)]
    assert seen == list(range(first.cursor.sequence + 1, node.sampler.sequence() + 1))
    assert cpu(frames) == pytest.approx([step / 10 for step in range(300, 1201)])


def test_the_frame_after_a_freeze_says_so_to_a_stream_that_stayed_and_to_one_that_resumes(node, subscribe):
    stayed, rare = subscribe(), subscribe(period={"seconds": 10})
    (first,) = drain(node, stayed)
    node.sample(90)
    node.run_until(111)
    for subscription in (stayed, subscribe(resume_after=first.cursor)):
        assert [frame.gap.reason for frame in drain(node, subscription)[:2]] == [pb.Gap.REASON_STALLED, 0]
    assert [frame.gap.reason for frame in drain(node, rare)] == [0, pb.Gap.REASON_STALLED, 0]


def test_a_cursor_of_another_instance_gets_a_gap_and_all_that_this_one_has(node, subscribe):
    frames = drain(node, subscribe(resume_after={"instance": "earlier", "sequence": 999}))
    assert frames[0].gap.reason == pb.Gap.REASON_RESTARTED
    assert frames[0].cursor.sequence == 1


@pytest.mark.parametrize(("resume_at", "is_freed"), [(20, False), (50, True)])
def test_a_target_that_lived_while_the_subscriber_was_away_is_replayed_or_named(
    tree, node, subscribe, resume_at, is_freed
):
    (first,) = drain(node, subscribe())
    tree.add("/web/job", usage_usec=3 * 10**6)
    node.run_until(1)
    job = node.targets.cgroups["/web/job"].id
    tree.remove("/web/job")
    node.run_until(resume_at)

    frames = drain(node, subscribe(resume_after=first.cursor))
    values = [frame.blocks[0].columns[0].values[1] for frame in frames if job in frame.blocks[0].target_ids]
    assert [target.path for frame in frames for target in frame.targets] == ["/web", "/web/job"]
    assert [id for frame in frames for id in frame.removed_target_ids] == [job]
    assert [id for frame in frames for id in frame.gap.target_ids] == [job] * is_freed
    assert len(values) == 10
    assert all(map(math.isnan, values)) if is_freed else set(values) == {3}


def test_a_period_thins_the_stream_and_details_come_once_a_second(node, subscribe):
    slow, detailed = subscribe(period={"nanos": 500_000_000}), subscribe(metrics=["cpu"])
    run_busy(node, 3)
    assert cpu(drain(node, slow)) == pytest.approx([0, 0.5, 1, 1.5, 2, 2.5, 3])
    assert [index for index, frame in enumerate(drain(node, detailed)) if len(frame.blocks) == 2] == [0, 1, 11, 21]


def test_subscribers_that_want_the_same_share_one_encoding(node, subscribe):
    both = subscribe(), subscribe()
    for subscription in both:
        drain(node, subscription)
    node.sample(0.1)
    drain(node, both[0]), drain(node, both[1])
    node.sample(0.2)
    assert both[0].next_frame() is both[1].next_frame()


def test_a_target_joins_when_it_is_named_and_leaves_when_the_right_to_see_it_goes(node, subscribe):
    subscription = subscribe(scope=frozenset({"shop"}), selector={"label_selector": "app=web"})
    assert not drain(node, subscription)[0].targets
    web = node.targets.cgroups["/web"]
    node.targets.identify(web, Kind.POD, Identity(namespace="shop", pod="web-1", pod_labels={"app": "web"}))
    node.sample(0.1)
    assert drain(node, subscription)[0].targets[0].pod == "web-1"

    subscription.limit_to(frozenset())
    node.sample(0.2)
    (frame,) = drain(node, subscription)
    assert (list(frame.removed_target_ids), list(frame.blocks)) == ([web.id], [])


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        ({"metrics": ["cpu_usage"]}, "nearest valid one is cpu_usage_seconds"),
        ({"period": {"nanos": 1000}}, "from 100ms to 1h"),
        ({"period": {"seconds": -1}}, "from 100ms to 1h"),
        ({"selector": {"label_selector": "app in web"}}, "Cannot read the label selector"),
        ({"selector": {"pods": ["p"] * 10_001}}, "10000 entries"),
        ({"resume_after": {"sequence": 1}}, "no such cursor"),
        ({"resume_after": {"instance": "earlier"}, "selector": {"ids": [2]}}, "ids now mean other targets"),
    ],
)
def test_a_bad_request_names_its_cause(subscribe, request_, cause):
    with pytest.raises(UserError, match=cause):
        subscribe(**request_)


def test_a_subtree_is_not_a_prefix(tree, node):
    for path in ("/web", "/web/a", "/web2"):
        tree.add(path)
    node.sample(0)
    chosen = messages.selector(pb.Selector(subtrees=["web/"]), None).filter(node.targets.live.values())
    assert [target.path for target in chosen] == ["/web", "/web/a"]


@pytest.mark.parametrize(
    ("text", "matches"),
    [
        ("", True),
        ("app=web, tier == front", True),
        ("app!=web", False),
        ("other!=web", True),
        ("tier in (back, front),app", True),
        ("tier notin (front)", False),
        ("other notin (front)", True),
        ("!app", False),
        ("!canary,example.com/empty=", True),
        ("app=", False),
    ],
)
def test_label_selectors_mean_what_they_do_to_kubectl(text, matches):
    labels = {"app": "web", "tier": "front", "example.com/empty": ""}
    assert all(requirement.matches(labels) for requirement in parse_label_selector(text)) == matches
