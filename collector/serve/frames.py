"""Subscriptions. A subscriber has no queue, only a position: the rings hold what it has yet to get.

Subscribers that want the same thing share a feed, which encodes each frame once.
"""

import functools
import math
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from collector.client import cgpulse_pb2 as pb
from collector.errors import UserError
from collector.sampling.layout import SECOND
from collector.sampling.metrics import Cadence, Metric, Table
from collector.sampling.native import Sampler
from collector.sampling.session import Session
from collector.sampling.targets import Identity, Kind, Target, Targets
from collector.series.selector import Scope, Selector
from collector.series.windows import by_table, logged_sweeps, select
from collector.serve import messages
from collector.serve.messages import field_prefix

_STALL_NS = 5 * SECOND


@functools.lru_cache(1024)
def _column_prefix(name: str, size: int) -> bytes:
    start = pb.Column(metric=name).SerializeToString() + field_prefix(pb.Column.VALUES_FIELD_NUMBER, size)
    return field_prefix(pb.Block.COLUMNS_FIELD_NUMBER, len(start) + size) + start


class _Block:
    """All of a block but its numbers is the same in every frame."""

    def __init__(self, metrics: list[Metric], targets: list[Target]) -> None:
        self.is_fast = metrics[0].table is Table.FAST
        self._selection = select(metrics, targets)
        ids = np.array([target.id for target in targets], np.uint64)
        start = messages.packed(pb.Block.TARGET_IDS_FIELD_NUMBER, ids)
        start += field_prefix(pb.Block.READ_NANOS_FIELD_NUMBER, ids.nbytes)
        self._column_prefixes = [_column_prefix(metric.name, ids.nbytes) for metric in metrics]
        size = len(start) + sum(map(len, self._column_prefixes)) + (1 + len(metrics)) * ids.nbytes
        self._prefix = field_prefix(pb.Frame.BLOCKS_FIELD_NUMBER, size) + start

    def encode(self, sampler: Sampler, instant_ns: int, parts: list[bytes | memoryview]) -> None:
        read_ns, values = sampler.read_at(self._selection, instant_ns)
        parts += self._prefix, read_ns.data
        for prefix, column in zip(self._column_prefixes, values, strict=True):
            parts += prefix, column.data


class _View:
    """The targets that a selector matched at one instant, and for as long after as nothing changed."""

    def __init__(self, targets: Targets, selector: Selector, metrics: tuple[Metric, ...], instant_ns: int) -> None:
        tables = by_table(metrics)
        wanted = [t for t in selector.filter(targets.since(instant_ns)) if not tables.keys().isdisjoint(t.tables)]
        changes = (ns for target in wanted for ns in (target.added_ns, target.ended_ns or 0) if ns > instant_ns)
        self._valid = targets.version, instant_ns, min(changes, default=math.inf)
        self.members = sorted((target for target in wanted if target.alive_at(instant_ns)), key=lambda t: t.id)
        self.blocks = [
            _Block(of_table, rows)
            for table, of_table in tables.items()
            if (rows := [target for target in self.members if table in target.tables])
        ]

    def holds(self, targets: Targets, instant_ns: int) -> bool:
        version, from_ns, until_ns = self._valid
        return version == targets.version and from_ns <= instant_ns < until_ns


class _Encoded(NamedTuple):
    sequence: int
    with_details: bool
    view: _View
    frame: bytes


class _Feed:
    def __init__(self, session: Session, selector: Selector, metrics: tuple[Metric, ...]) -> None:
        self._session = session
        self._selector = selector
        self._metrics = metrics
        self._newest: _Encoded | None = None

    def encode(self, sequence: int, end_ns: int, with_details: bool) -> _Encoded:
        newest, session = self._newest, self._session
        if newest and newest.view.holds(session.targets, end_ns):
            if (newest.sequence, newest.with_details) == (sequence, with_details):
                return newest
            view = newest.view
        else:
            view = _View(session.targets, self._selector, self._metrics, end_ns)
        cursor = pb.Cursor(instance=session.instance, sequence=sequence)
        parts: list[bytes | memoryview] = [
            pb.Frame(cursor=cursor, clock=messages.clock(session.sampler, end_ns)).SerializeToString()
        ]
        for block in view.blocks:
            if with_details or block.is_fast:
                block.encode(session.sampler, end_ns, parts)
        encoded = _Encoded(sequence, with_details, view, b"".join(parts))
        if not newest or sequence >= newest.sequence:  # One that lags must not cost the others their shared frame.
            self._newest = encoded
        return encoded


class Feeds:
    def __init__(self, session: Session) -> None:
        self.session = session
        self._feeds: WeakValueDictionary[tuple[Selector, tuple[Metric, ...]], _Feed] = WeakValueDictionary()

    def get(self, selector: Selector, metrics: tuple[Metric, ...]) -> _Feed:
        return self._feeds.setdefault((selector, metrics), _Feed(self.session, selector, metrics))


class Subscription:
    def __init__(self, feeds: Feeds, request: pb.SubscribeRequest, scope: Scope) -> None:
        self._feeds = feeds
        self._session = session = feeds.session
        self._selector = messages.selector(request.selector, scope)
        self._metrics = messages.metrics(session.sampler, request.metrics)
        self._stride = messages.stride(session.sampler, request.period)
        self._feed = feeds.get(self._selector, self._metrics)
        self._view: _View | None = None
        self._announced: dict[int, tuple[Kind, Identity]] = {}
        self._freed: set[int] = set()
        self._detail_round: int | None = None

        cursor, newest = request.resume_after, session.sampler.sequence()
        self._has_restarted = cursor.instance not in ("", session.instance)
        if not self._has_restarted and cursor.sequence > (newest if cursor.instance else 0):
            raise UserError("This agent has sent no such cursor. Resume after the cursor of a frame, or leave it out.")
        if self._has_restarted and self._selector.ids:
            raise UserError("The agent restarted, so the selected ids now mean other targets. List them again.")
        self.next_sequence = max(1, newest)
        self._last_end_ns = 0  # Of the sweep that the subscriber got last, if that is known.
        if cursor.instance == session.instance:
            self._last_end_ns = int(session.sampler.sweep_ends(range(cursor.sequence, cursor.sequence + 1))[0])
        if cursor.instance:
            self.next_sequence = 1 if self._has_restarted else cursor.sequence + self._stride

    def limit_to(self, scope: Scope) -> None:
        if scope != self._selector.scope:
            self._selector = replace(self._selector, scope=scope)
            self._feed = self._feeds.get(self._selector, self._metrics)

    def next_frame(self) -> bytes:
        """Call it once the sweep `next_sequence` is complete."""
        sampler, sequence = self._session.sampler, self.next_sequence
        news = None  # What is this subscriber's alone. Encoded messages merge when they are joined.
        end_ns = int(sampler.sweep_ends(range(sequence, sequence + 1))[0])
        if end_ns <= self._session.targets.forgotten_until_ns:
            sequence, end_ns = self._oldest_sweep()
            gap = pb.Gap(reason=pb.Gap.REASON_EXPIRED, first_sequence=self.next_sequence, last_sequence=sequence - 1)
            news = pb.Frame(gap=gap) if sequence > self.next_sequence else None
        if self._has_restarted:
            news, self._has_restarted = news or pb.Frame(), False
            news.gap.reason = pb.Gap.REASON_RESTARTED
        intervals = sampler.intervals_ns
        if not news and 0 < self._last_end_ns < end_ns - self._stride * intervals[Cadence.FAST] - _STALL_NS:
            news = pb.Frame(gap=pb.Gap(reason=pb.Gap.REASON_STALLED))
        self._last_end_ns = end_ns

        # The detail lane runs just after the first fast sweep of each of its rounds, so the second is the one.
        detail_round = (end_ns - sampler.started_ns - intervals[Cadence.FAST] * 9 // 10) // intervals[Cadence.DETAIL]
        encoded = self._feed.encode(sequence, end_ns, detail_round != self._detail_round)
        if encoded.view is not self._view:
            news = news or pb.Frame()
            self._announce(encoded.view, news)
        self.next_sequence, self._detail_round, self._view = sequence + self._stride, detail_round, encoded.view
        return news.SerializeToString() + encoded.frame if news else encoded.frame

    def _oldest_sweep(self) -> tuple[int, int]:
        """The oldest from which every target is still known."""
        sequences, ends = logged_sweeps(self._session.sampler)
        index = min(int(np.searchsorted(ends, self._session.targets.forgotten_until_ns, "right")), len(ends) - 1)
        return sequences[index], int(ends[index])

    def _announce(self, view: _View, news: pb.Frame) -> None:
        members = {target.id: (target.kind, target.identity) for target in view.members}
        news.targets.extend(messages.target(t) for t in view.members if self._announced.get(t.id) != members[t.id])
        news.removed_target_ids.extend(sorted(self._announced.keys() - members.keys()))
        freed = {target.id for target in view.members if not target.handle}
        if freed - self._freed:
            news.gap.reason = news.gap.reason or pb.Gap.REASON_TARGETS_FREED
            news.gap.target_ids.extend(sorted(freed - self._freed))
        self._announced, self._freed = members, freed
