import zlib

import numpy as np
import pytest

from collector.errors import UserError
from collector.policy.resources import RESOURCES
from collector.policy.rightsizing.checkpoint import BadCheckpoint, NewerCheckpoint, from_bytes, to_bytes
from collector.policy.rightsizing.estimators.calibrated import calibrated
from collector.policy.rightsizing.sampled import Sampling
from collector.policy.rightsizing.summary import DAY, HOUR, CpuBursts, Hourly, UsageSummary, step_of
from tests.support.sizing import GI, MI, NOW, summary, times_before_now

LONG_SAMPLINGS = (Sampling("cpu", 2 * HOUR), Sampling("memory", DAY))


def told(usage):
    """All that a summary tells, as numbers."""
    bursts = usage.cpu_bursts or CpuBursts(0, 0, 0, 0)
    return [
        *(figure for resource in RESOURCES for figure in (usage.covered_seconds(resource), *usage.window(resource))),
        *(usage.memory_peak, usage.highest(Hourly.OOM_BASE), bursts.peak, bursts.unthrottled_limit),
        *(figure for estimate in calibrated(usage).values() for figure in (estimate.amount, estimate.confidence)),
        *(histogram.percentile(share) for histogram in usage.sampled.values() for share in (0.33, 0.91, 1)),
    ]


def random_replica(seed, days, step):
    random = np.random.default_rng(seed)
    times = times_before_now(days, step) - random.integers(DAY)
    times = times[random.random(len(times)) < 0.9]
    cpu, memory = (scale * random.lognormal(0, 0.5, len(times)) for scale in (0.3, GI))
    memory[random.random(len(times)) < 0.05] = np.nan
    columns = {
        "cpu_peak_cores": 3 * cpu,
        "cpu_limit_cores": np.ones(len(times)),
        "cpu_throttled_periods": random.integers(0, 9, len(times)),
        "cpu_throttled_seconds": random.random(len(times)),
        "oom_kills": random.random(len(times)) < 0.01,
    }
    return times, cpu, memory, columns


def feed(usage, name, replica, step, rows=slice(None)):
    times, cpu, memory, columns = replica
    some = {column: values[rows] for column, values in columns.items()}
    usage.add(times[rows], cpu[rows], memory[rows], step=step, columns=some, replica=name)


def test_batches_their_order_across_replicas_and_checkpoints_between_them_change_nothing(rng):
    step, days = rng.choice((60, 300, 420, 3600)), rng.choice((2, 9, 20))
    replicas = {name: random_replica(rng.getrandbits(32), days, step) for name in "abc"}
    at_once, in_pieces = UsageSummary(), UsageSummary()
    for name, replica in replicas.items():
        feed(at_once, name, replica, step)
    pieces = [
        (name, rows)
        for name, (times, *_) in replicas.items()
        for rows in np.split(np.arange(len(times)), sorted(rng.choices(range(len(times)), k=10)))
    ]
    for name, rows in rng.sample(pieces, len(pieces)):
        feed(in_pieces, name, replicas[name], step, rng.sample(list(rows), len(rows)))
        in_pieces = from_bytes(to_bytes(in_pieces))
    assert told(in_pieces) == pytest.approx(told(at_once), rel=1e-12)


def test_row_by_row_gives_what_all_at_once_does_with_long_samples_too():
    replicas = {name: random_replica(seed, 3, 600) for seed, name in enumerate("ab")}
    at_once, row_by_row = UsageSummary(), UsageSummary()
    for usage in (at_once, row_by_row):
        usage.keep(LONG_SAMPLINGS)
    for name, replica in replicas.items():
        feed(at_once, name, replica, 600)
    rows = sorted((time, name, row) for name, (times, *_) in replicas.items() for row, time in enumerate(times))
    for _, name, row in rows:
        feed(row_by_row, name, replicas[name], 600, [row])
    assert told(from_bytes(to_bytes(row_by_row))) == pytest.approx(told(at_once), rel=1e-12)


def test_replicas_that_come_and_go_do_not_grow_a_summary():
    usage = UsageSummary(LONG_SAMPLINGS)
    for hour in range(200):
        usage.add([NOW + hour * HOUR], [1], [GI], replica=f"job-{hour}")
    assert max(len(histogram.open) for histogram in usage.sampled.values()) <= 48


def test_covered_time_counts_a_minute_once_and_leaves_out_gaps():
    usage = UsageSummary()
    usage.add([NOW, NOW + 60, NOW + HOUR], [1, 1, 1], [GI, np.nan, np.nan], replica="a")
    usage.add([NOW + 60], [1], step=300, replica="b")
    assert [usage.covered_seconds(resource) for resource in ("cpu", "memory", None)] == [420, 60, 420]
    assert (usage.window(), usage.span_seconds("memory")) == ((NOW, NOW + HOUR + 60), 60)


def test_an_empty_summary_knows_nothing():
    usage = from_bytes(to_bytes(UsageSummary()))
    usage.add([], [], [])
    assert (usage.covered_seconds(), usage.window(), usage.memory_peak, usage.cpu_bursts) == (0, None, None, None)


def test_only_the_last_fifteen_days_are_told():
    usage = summary(memory=lambda ago: np.where(ago > 15, 9 * GI, GI), days=40, step=300)
    assert (usage.covered_seconds(), usage.span_seconds(), usage.memory_peak) == (15 * DAY, 15 * DAY, GI)


def test_nonsense_values_are_gaps_and_rows_from_the_future_are_dropped():
    usage = summary()
    before = told(usage)
    usage.add([NOW - 60] * 3, [-1, np.inf, np.nan], [-1, 1e30, np.nan])
    usage.add([np.nan, -5, NOW * 1000.0, NOW + 400 * DAY], [9] * 4, [9 * GI] * 4, now=NOW)
    assert told(usage) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"cpu_cores": [1, 2]}, "1 times and 2 values"), ({"step": 0}, "0 s apart"), ({"step": 7200}, "every hour")],
)
def test_rows_that_make_no_sense_are_refused(arguments, message):
    with pytest.raises(UserError, match=message):
        UsageSummary().add([NOW], **arguments)


@pytest.mark.parametrize(
    ("times", "step"), [([600, 0, 300, 300, 9000], 300), ([5], 60), ([0, DAY], HOUR), ([0, 15, 30], 15)]
)
def test_the_step_is_the_usual_distance_between_rows(times, step):
    assert step_of(times) == step


def bursts_of(**columns):
    usage = UsageSummary()
    usage.add([NOW], [0.1], columns={f"cpu_{name}": [value] for name, value in columns.items()})
    return usage.cpu_bursts


def test_bursts_that_nothing_held_back_are_the_limit_that_is_needed():
    bursts = bursts_of(peak_cores=1.5, p95_cores=0.7, limit_cores=np.inf, periods=0, throttled_periods=0)
    assert bursts == CpuBursts(1500, 700, 1500, 0)
    assert summary().cpu_bursts is None


@pytest.mark.parametrize("threads", [1, 4])
def test_under_a_limit_the_threads_that_waited_tell_the_limit_that_would_end_throttling(threads):
    waited = 30 * (threads * 0.1 - 0.02)  # In each of 30 periods, they share a quota of 20 ms.
    bursts = bursts_of(peak_cores=0.35, limit_cores=0.2, periods=120, throttled_periods=30, throttled_seconds=waited)
    assert bursts == CpuBursts(200, None, threads * 1000, 0.25)


def test_a_kill_is_remembered_at_the_larger_of_the_request_and_the_peak_then():
    usage = UsageSummary()
    columns = {"oom_kills": [1, 0, 2], "memory_request_bytes": [300 * MI, GI, 100 * MI]}
    usage.add([NOW - 2 * DAY, NOW - DAY, NOW], None, [50 * MI, 2 * GI, 200 * MI], columns=columns)
    assert (usage.highest(Hourly.OOM_BASE), usage.highest(Hourly.OOM_BASE, NOW - DAY)) == (300 * MI, 200 * MI)


def test_a_checkpoint_of_fifteen_noisy_days_is_a_few_kib():
    usage = UsageSummary()
    feed(usage, "a", random_replica(0, 15, 60), 60)
    assert len(to_bytes(usage)) < 12 * 1024


def test_a_checkpoint_that_is_cut_or_changed_anywhere_is_refused(rng):
    good = to_bytes(summary(days=1))
    at = rng.randrange(len(good))
    flipped = good[:at] + bytes([good[at] ^ 0xFF]) + good[at + 1 :]
    zipped = [
        good[:5] + zlib.compress(body) for body in (rng.randbytes(9), zlib.decompress(good[5:])[:at], bytes(2**22))
    ]
    for bad in (b"", good[:at], flipped, good + b"x", *zipped):
        with pytest.raises(BadCheckpoint, match=r"[Dd]elete"):
            from_bytes(bad)


def test_a_checkpoint_of_a_later_format_says_so():
    with pytest.raises(NewerCheckpoint, match=r"format 2.*Upgrade"):
        from_bytes(b"cgpU\x02anything")
