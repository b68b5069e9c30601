"""Between the API's messages and the agent's own types. Requests are checked here."""

import time
from collections.abc import Iterable, Sequence, Sized
from typing import Any

from google.protobuf.duration_pb2 import Duration
from google.protobuf.message import DecodeError, Message
from google.protobuf.timestamp_pb2 import Timestamp
from numpy.typing import NDArray

from collector.client import cgpulse_pb2 as pb
from collector.errors import UserError
from collector.policy.labels import parse_label_selector
from collector.sampling.layout import SECOND
from collector.sampling.metrics import Cadence, Metric, choose
from collector.sampling.native import Sampler
from collector.series.protos import clock as clock
from collector.series.protos import duration as duration
from collector.series.protos import target as target
from collector.series.protos import timestamp as timestamp
from collector.series.selector import Scope, Selector

MAX_SELECTOR_ENTRIES = 10_000
MAX_SUBTREES = 100
SHORTEST_PERIOD_NS = SECOND // 10
LONGEST_PERIOD_NS = 3600 * SECOND
BACKWARD_WINDOW = "The window ends before it starts. Give a positive length, or a start before the end."


def _varint(number: int) -> bytes:
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)


def field_prefix(number: int, size: int) -> bytes:
    """What comes before a nested message or a packed array of this size.

    protobuf fills a repeated field one Python number at a time. A packed array of fixed-width numbers is, on the
    wire, just their little-endian bytes, so arrays go out as they are and protobuf encodes the rest.
    """
    return _varint(number << 3 | 2) + _varint(size)


def nested(number: int, *parts: bytes) -> bytes:
    body = b"".join(parts)
    return field_prefix(number, len(body)) + body


def packed(number: int, array: NDArray[Any]) -> bytes:
    return nested(number, array.tobytes())


def parse_request(request_type: type[Message], data: bytes) -> Message:
    try:
        request = request_type.FromString(data)
    except DecodeError:
        raise UserError(f"That is not a {request_type.__name__}. Check the method, and that text is UTF-8.") from None
    _check_times(request)
    return request


def _check_times(message: Message) -> None:
    for field, value in message.ListFields():
        if isinstance(value, Timestamp):
            try:
                value.ToNanoseconds()
            except ValueError:
                raise UserError(f"`{field.name}` is out of range. Give Unix seconds, not a smaller unit.") from None
        elif isinstance(value, Message):
            _check_times(value)


def _paths(paths: Iterable[str]) -> set[str]:
    return {"/" + path.strip("/") for path in paths}


def selector(message: pb.Selector, scope: Scope) -> Selector:
    lists: tuple[Sized, ...] = (
        message.ids,
        message.kinds,
        message.paths,
        message.namespaces,
        message.pods,
        message.containers,
    )
    if sum(map(len, lists)) > MAX_SELECTOR_ENTRIES or len(message.subtrees) > MAX_SUBTREES:
        raise UserError(
            f"A selector may have {MAX_SELECTOR_ENTRIES} entries and {MAX_SUBTREES} subtrees. "
            "Select by a common subtree, namespace or label instead."
        )
    return Selector(
        frozenset(message.ids),
        frozenset(message.kinds),
        frozenset(_paths(message.paths)),
        tuple(sorted(path.rstrip("/") + "/" for path in _paths(message.subtrees))),
        frozenset(message.namespaces),
        frozenset(message.pods),
        frozenset(message.containers),
        parse_label_selector(message.label_selector),
        scope,
    )


def metrics(sampler: Sampler, names: Sequence[str]) -> tuple[Metric, ...]:
    """A metric that this node lacks is left out, unless it was asked for by name: then it is absent."""
    named = set(names)
    return tuple(metric for metric in choose(named) if metric.name in named or sampler.plan.provides(metric))


def stride(sampler: Sampler, period: Duration) -> int:
    """A period as a number of sweeps."""
    period_ns, interval_ns = period.ToNanoseconds(), sampler.intervals_ns[Cadence.FAST]
    if period_ns and not min(SHORTEST_PERIOD_NS, interval_ns) <= period_ns <= LONGEST_PERIOD_NS:
        raise UserError(f"A period of {period_ns / SECOND:g}s is out of range. Choose from 100ms to 1h.")
    return max(1, round(period_ns / interval_ns))


def window(sampler: Sampler, message: pb.Window) -> tuple[int, int]:
    """Its two ends on the monotonic clock."""
    now_ns = sampler.now()
    offset_ns = time.time_ns() - now_ns
    to_ns = message.end.ToNanoseconds() - offset_ns if message.HasField("end") else now_ns
    if message.HasField("start"):
        from_ns = message.start.ToNanoseconds() - offset_ns
    else:
        from_ns = to_ns - message.last.ToNanoseconds() if message.HasField("last") else min(0, to_ns)
    if from_ns > to_ns:
        raise UserError(BACKWARD_WINDOW)
    return min(max(from_ns, 0), now_ns), min(max(to_ns, 0), now_ns)
