"""A usage summary as bytes: `cgpU`, a version byte, and a zlib stream of MessagePack, whose checksum finds damage."""

import zlib
from typing import Annotated

import msgspec
import numpy as np
from numpy.typing import NDArray

from collector.errors import UserError
from collector.policy.resources import RESOURCES, Resource
from collector.policy.rightsizing.histogram import Histogram
from collector.policy.rightsizing.sampled import OpenSample, Sampling
from collector.policy.rightsizing.summary import UsageSummary

_MAGIC, _VERSION = b"cgpU", 1
_MAX_UNZIPPED = 2**21


class BadCheckpoint(UserError):
    """Bytes that are no summary."""


class NewerCheckpoint(BadCheckpoint):
    """Written by a later version, so not to be overwritten."""


class _Numbers(msgspec.Struct, array_like=True):
    """A histogram's epoch and weights, or the last slot and the values of peaks."""

    time: Annotated[int, msgspec.Meta(ge=0, lt=2**35)]
    packed: bytes


class _Sampled(msgspec.Struct, array_like=True):
    sampling: Sampling
    closed: _Numbers
    open: dict[str, OpenSample]
    start: float
    end: float


class _Summary(msgspec.Struct, array_like=True):
    peaks: list[_Numbers]
    minutes: dict[Resource, bytes]
    cpu_histograms: list[_Numbers]
    sampled: list[_Sampled]


def to_bytes(usage: UsageSummary) -> bytes:
    stored = _Summary(
        [_Numbers(peaks.last, _pack(peaks.values)) for peaks in (usage.hourly, usage.bursts)],
        {resource: bits.to_bytes((bits.bit_length() + 7) // 8) for resource, bits in usage.minutes.items()},
        [_store(histogram) for histogram in usage.cpu_histograms],
        [_Sampled(s.sampling, _store(s.closed), s.open, s.start, s.end) for s in usage.sampled.values()],
    )
    return _MAGIC + bytes([_VERSION]) + zlib.compress(msgspec.msgpack.encode(stored), 1)


def from_bytes(data: bytes) -> UsageSummary:
    magic, version, body = data[:4], int.from_bytes(data[4:5]), data[5:]
    if magic == _MAGIC and version > _VERSION:
        raise NewerCheckpoint(
            f"The checkpoint has format {version}, and this cgpulse reads format {_VERSION}. "
            "Upgrade cgpulse, or delete the checkpoint to start its history again."
        )
    try:
        stream = zlib.decompressobj()
        unzipped = stream.decompress(body, _MAX_UNZIPPED)
        if (magic, version) != (_MAGIC, _VERSION) or not stream.eof or stream.unused_data:
            raise ValueError("not a whole summary")
        return _restore(msgspec.msgpack.decode(unzipped, type=_Summary))
    except (zlib.error, msgspec.DecodeError, ValueError, KeyError) as error:
        raise BadCheckpoint("The checkpoint is damaged. Delete it to start its history again.") from error


def _restore(stored: _Summary) -> UsageSummary:
    usage = UsageSummary(entry.sampling for entry in stored.sampled)
    for peaks, numbers in zip((usage.hourly, usage.bursts), stored.peaks, strict=True):
        peaks.last, peaks.values[:] = numbers.time, _unpack(numbers.packed).reshape(peaks.values.shape)
    usage.minutes = {resource: int.from_bytes(stored.minutes[resource]) for resource in RESOURCES}
    for histogram, weights in zip(usage.cpu_histograms, stored.cpu_histograms, strict=True):
        _load(histogram, weights)
    for sampled, entry in zip(usage.sampled.values(), stored.sampled, strict=True):
        _load(sampled.closed, entry.closed)
        sampled.open, sampled.start, sampled.end = entry.open, entry.start, entry.end
    return usage


def _store(histogram: Histogram) -> _Numbers:
    return _Numbers(histogram.epoch, _pack(histogram.weights))


def _load(histogram: Histogram, stored: _Numbers) -> None:
    histogram.epoch, histogram.weights = stored.time, _unpack(stored.packed).astype(np.float64)
    if not 0 < len(histogram.weights) <= histogram.buckets.count:
        raise ValueError("not this histogram's weights")


def _pack(numbers: NDArray[np.floating]) -> bytes:
    """32-bit floats, with every first byte first, then every second, which compresses better."""
    return numbers.astype("<f4").view(np.uint8).reshape(-1, 4).T.tobytes()


def _unpack(data: bytes) -> NDArray[np.float32]:
    return np.frombuffer(np.frombuffer(data, np.uint8).reshape(4, -1).T.tobytes(), "<f4")
