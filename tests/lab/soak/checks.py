"""The invariants. Each takes a record, and gives its figure and what is wrong. One that saw no data fails."""

import math
from collections import Counter
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tests.lab.soak.record import Footprint

CLOCK_JUMP = "clock jump"
FAULTS = (
    *("killed agent", "killed controller", "killed containerd", "killed kubelet", "killed kube-apiserver"),
    *("upgrade", "rollback", "freeze", "full disk", "few descriptors", CLOCK_JUMP),
)
SWITCHES = ("colocation", "sharing", "rightsizing", "amplification")
CPU_TOLERANCE = 0.005
MEMORY_TOLERANCE = 0.10
STALL_SECONDS = 5  # A longer wait between two frames must be reported.
COUNTING_SECONDS = 10  # For a kill to be counted.
CLOSING_SECONDS = 5  # For a minute to be saved.
_TICKS = 0.02  # The kernel books CPU time at scheduler ticks, so each read can be one behind on each CPU.
_DISCOVERY_SECONDS = 3
_MINUTE_SLACK = 1.5


class Verdict(NamedTuple):
    figure: str
    wrongs: list[str]


def _verdict(has_data, figure, wrongs):
    return Verdict(figure, [*wrongs] if has_data else ["there was nothing to check"])


def every_fault_met_every_switch(record):
    counts = Counter(fault.name for fault in record.faults)
    wrongs = [f"no {name}" for name in FAULTS if not counts[name]]
    wrongs += [f"{name} was never seen at work" for name in SWITCHES if not record.acted.get(name)]
    return Verdict(f"{len(record.faults)} faults of {len(counts)} kinds", wrongs)


def nothing_crashes(record):
    instances = {each.instance for deliveries in record.deliveries.values() for each in deliveries}
    wrongs = [f"a traceback: {text}" for text in record.tracebacks]
    if len(instances) != len(record.lives):
        wrongs.append(f"{len(instances)} agents ran, and {len(record.lives)} were meant to")
    return _verdict(record.log_lines and instances, f"{len(instances)} agents, {record.log_lines} lines of log", wrongs)


def no_counter_runs_backwards(record):
    steps = [(name, *step) for name, values in record.counters.items() for step in pairwise(values)]
    wrongs = (f"{name} fell from {before} to {after}" for name, before, after in steps if after < before)
    return _verdict(steps, f"{len(steps)} changes of {len(record.counters)} counters", wrongs)


def no_rate_is_impossible(record):
    steps = [
        (path, after[0] - before[0], after[1] - before[1])
        for path, reads in record.cpu_reads.items()
        for before, after in pairwise(reads)
    ]
    wrongs = [
        f"{path} used {used:.3f} s of CPU in {elapsed:.3f} s"
        for path, elapsed, used in steps
        if elapsed <= 0 or used > record.cpus * (elapsed + _TICKS)
    ]
    wrongs += [f"a peak of {peak} cores" for peak in record.peaks if not 0 <= peak <= record.cpus * (1 + _TICKS / 0.04)]
    highest = max((used / elapsed for _, elapsed, used in steps if elapsed > 0), default=0)
    figure = f"at most {highest:.2f} of {record.cpus} cores in {len(steps)} rates; {len(record.peaks)} peaks"
    return _verdict(steps and record.peaks, figure, wrongs)


def summed_cpu_matches_the_kernel(record):
    """While an agent samples. Just after a start or a freeze, it finds containers with CPU time from before."""
    counted = actual = seconds = 0
    for first, last in _unbroken(record.sums) if record.kernel_cpu else ():
        counted += last.seconds - first.seconds
        actual += np.diff(np.interp([first.at, last.at], *np.transpose(record.kernel_cpu))).item()
        seconds += last.at - first.at
    error = counted / actual - 1 if actual else math.nan
    figure = f"{counted:.2f} s against {actual:.2f} s over {seconds:.0f} s: {error:+.3%}"
    return _verdict(actual, figure, [] if abs(error) <= CPU_TOLERANCE else [f"off by over {CPU_TOLERANCE:.1%}"])


def _unbroken(sums):
    runs = [sums[:1]]
    for before, after in pairwise(sums):
        if after.instance != before.instance or after.at - before.at > STALL_SECONDS:
            runs.append([])
        runs[-1].append(after)
    settled = ([each for each in run if each.at >= run[0].at + _DISCOVERY_SECONDS] for run in runs)
    return [(run[0], run[-1]) for run in settled if run]


def every_frame_is_delivered_or_reported(record):
    wrongs, gaps = [], Counter()
    for (name, stride), deliveries in record.deliveries.items():
        if not deliveries or deliveries[-1].at < record.end:
            wrongs.append(f"{name} did not get to the end")
        gaps.update(each.gap.reason for each in deliveries if each.gap)
        for before, after in pairwise(deliveries):
            if not _follows(before, after, stride):
                wrongs.append(f"{name} got {after} after {before}")
    frames = sum(map(len, record.deliveries.values()))
    return _verdict(frames, f"{frames} frames; gaps: {dict(gaps)}", wrongs)


def _follows(before, after, stride):
    gap, is_restart = after.gap, after.instance != before.instance
    if is_restart != (gap is not None and gap.reason == "restarted"):
        return False
    due = 1 if is_restart else before.sequence + stride
    if gap and gap.last_sequence:
        return (gap.first_sequence, gap.last_sequence + 1) == (due, after.sequence)
    is_prompt = after.at - before.at <= STALL_SECONDS + stride / 10
    return after.sequence == due and (is_restart or is_prompt or (gap is not None and gap.reason == "stalled"))


def every_oom_kill_is_counted_once(record):
    """An agent owes the kills of its own life. One from just before or after it may be counted, but only once."""
    owed, wrongs, counted = [], [], Counter()
    for number, life in enumerate(record.lives, 1):
        own = _kills(record, life.ready, life.scraped - COUNTING_SECONDS)
        owed += own
        counted.update(life.kills)
        wrongs += _shortfalls(f"agent {number}", life.kills, set(own) - record.forgotten)
        if sum(life.kills.values()) + life.unnamed_kills < len(own):
            wrongs.append(f"agent {number} counted fewer than {len(own)} kills, even with those that it cannot name")
    unnamed = sum(life.unnamed_kills for life in record.lives)
    if counted.total() + unnamed > record.machine_kills:
        wrongs.append(f"the agents counted more than the machine's {record.machine_kills} kills")
    saved = [kill for life in record.lives for kill in _kills(record, life.ready, _kills_saved_until(record, life))]
    wrongs += _shortfalls("the history", record.kept_kills, set(saved) - record.forgotten)
    if record.kept_node_kills < len(saved) + len(record.traceless):
        wrongs.append(f"the node's history has only {record.kept_node_kills:g} kills")
    actual = Counter(kill.pod for kill in record.kills)
    for who, counts in (("the agents", counted), ("the history", record.kept_kills)):
        wrongs += [f"{who}: {n:g} kills in {pod}, of {actual[pod]}" for pod, n in counts.items() if n > actual[pod]]
    figure = (
        f"{len(record.kills)} kills, {len(owed)} owed, {counted.total():g} counted by name and {unnamed:g} without, "
        f"{sum(record.kept_kills.values()):g} in the history; {len(record.traceless)} left no trace in a freeze"
    )
    return _verdict(owed and saved, figure, wrongs)


def _kills(record, start, end):
    return [kill for kill in record.kills if start <= kill.at <= end and kill not in record.traceless]


def _kills_saved_until(record, life):
    return _saved_until(record, life) - COUNTING_SECONDS


def _shortfalls(who, counts, kills):
    owed = Counter(kill.pod for kill in kills)
    return [
        f"{who}: {counts.get(pod, 0):g} kills in {pod}, not {n}" for pod, n in owed.items() if counts.get(pod, 0) < n
    ]


def _saved_until(record, life):
    return life.ended if life.saves_open_minute else _minute(record, life.ended - CLOSING_SECONDS) - record.epoch


def _minute(record, at):
    return int((at + record.epoch) // 60 * 60)


def no_closed_minute_is_lost(record):
    """Nor is a second kept twice. A wrong clock misnames the minutes around its jumps, so those count as one."""
    if not record.lives:
        return _verdict(False, "no agent", [])
    run = range(_minute(record, record.lives[0].ready) - 120, _minute(record, record.lives[-1].ended) + 60, 60)
    misnamed = {start for start in record.covered if start not in run}
    for jump in (fault for fault in record.faults if fault.name == CLOCK_JUMP):
        misnamed.update(range(_minute(record, jump.start - CLOSING_SECONDS), _minute(record, jump.end) + 60, 60))
    spans = [(life.ready + record.epoch, _saved_until(record, life) + record.epoch) for life in record.lives]
    wrongs, all_owed = [], 0
    for group in (*([start] for start in run if start not in misnamed), sorted(misnamed)):
        owed = sum(max(0, min(end, start + 60) - max(ready, start)) for start in group for ready, end in spans)
        kept = sum(record.covered.get(start, 0) for start in group)
        all_owed += owed
        if not owed - _MINUTE_SLACK <= kept <= 60 * sum(start in run for start in group) + _MINUTE_SLACK:
            wrongs.append(f"the minutes at {group} cover {kept:.1f} s, and {owed:.1f} s were sampled")
    figure = f"{len(record.covered)} minutes cover {sum(record.covered.values()):.0f} s; {all_owed:.0f} s owed"
    return _verdict(all_owed, figure, wrongs)


def no_online_pod_is_throttled_or_evicted(record):
    wrongs = {f"{pod} was not watched" for pod in record.own_quotas.keys() - {each.pod for each in record.online}}
    for pod, quota, throttled_periods in record.online:
        own = record.own_quotas.get(pod)
        if quota is None:
            wrongs.add(f"{pod} lost its container")
        elif own is not None and quota != -1 and (own == -1 or quota < own):
            wrongs.add(f"{pod} had a quota of {quota}, and its own is {own}")
        elif own is not None and throttled_periods:
            wrongs.add(f"{pod} was throttled")
    figure = f"{len(record.online)} looks at {len({each.pod for each in record.online})} pods"
    return _verdict(record.online and record.own_quotas, figure, sorted(wrongs))


def nothing_is_lent_twice(record):
    """Not what online pods hold, not what amplification made up, and no more in the kernel than in the books."""
    lending = [each for each in record.books if each.placed]
    wrongs = {f"{each}" for each in record.books if max(each.offered, each.placed) + each.online > each.real}
    wrongs |= {f"a quota of {quota} for {lent}" for quota, lent in record.borrowed_quotas if not 0 < quota <= lent}
    most = max(((each.offered + each.online) / each.real for each in record.books), default=0)
    figure = f"at most {most:.0%} of the real node in {len(record.books)} looks"
    quotas = [quota for quota, _ in record.borrowed_quotas]
    figure += f"; the borrower's quota from {min(quotas, default=0)} to {max(quotas, default=0)}"
    return _verdict(lending and record.borrowed_quotas, figure, sorted(wrongs))


def nothing_leaks(record):
    before, after = record.before, record.after
    if not (before and after and record.cgroups_seen):
        return _verdict(False, "not measured", [])
    wrongs = [f"{name} grew" for name in excess(before, after)]
    if record.cgroups_seen < record.cgroups_wanted:
        wrongs.append(f"the agent saw fewer than {record.cgroups_wanted} cgroups")
    counts = ", ".join(
        f"{name} {was} to {now}" for name, was, now in zip(before._fields[:3], before, after, strict=False)
    )
    memory = f"{before.resident_bytes / 2**20:.1f} to {after.resident_bytes / 2**20:.1f} MiB"
    growth = after.resident_bytes / before.resident_bytes - 1
    return Verdict(f"after {record.cgroups_seen} cgroups: {counts}, {memory} ({growth:+.1%})", wrongs)


def excess(before, after):
    allowed = before._replace(resident_bytes=before.resident_bytes * (1 + MEMORY_TOLERANCE))
    return [name for name, most, now in zip(Footprint._fields, allowed, after, strict=True) if now > most]


CHECKS = (
    every_fault_met_every_switch,
    nothing_crashes,
    no_counter_runs_backwards,
    no_rate_is_impossible,
    summed_cpu_matches_the_kernel,
    every_frame_is_delivered_or_reported,
    every_oom_kill_is_counted_once,
    no_closed_minute_is_lost,
    no_online_pod_is_throttled_or_evicted,
    nothing_is_lent_twice,
    nothing_leaks,
)
