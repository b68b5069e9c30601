"""Each invariant of the soak holds on a sound record, and fails on a doctored one and on an empty one."""

import pytest

from collector.client import Gap
from tests.lab.soak import checks
from tests.lab.soak.record import Books, Delivery, Fault, Footprint, Kill, Life, Online, Record, Sum
from tests.lab.soak.report import report

STEADY, JUMPED = ("steady", 1), 12_000


def gap(reason, first=0, last=0):
    return Gap(reason, first, last, ())


@pytest.fixture
def record():
    """One agent is killed at 250 s. The next is frozen at 310 s, meets a wrong clock at 430 s, and ends at 570 s."""
    return Record(
        cpus=2,
        end=570,
        lives=[Life(30, 250, False, 249, {"a": 2}), Life(260, 570, True, 569, {"a": 1, "b": 1})],
        faults=[Fault(name, 430, 440) for name in checks.FAULTS],
        acted=dict.fromkeys(checks.SWITCHES, 1),
        log_lines=9,
        counters={("cpu",): [1, 2, 3]},
        cpu_reads={"/a": [(0, 0), (0.1, 0.21), (0.2, 0.21)]},
        peaks=[0, 2.1],
        sums=[*(Sum("x", at, at / 2) for at in range(30, 250)), *(Sum("y", at, at / 2 - 9) for at in range(260, 310))],
        kernel_cpu=[(0, 0), (600, 300)],
        deliveries={
            STEADY: [
                *(Delivery("x", 7, 30, None), Delivery("x", 8, 30.1, None)),
                Delivery("x", 900, 119, gap("expired", 9, 899)),
                Delivery("y", 1, 260, gap("restarted")),
                Delivery("y", 2, 570, gap("stalled")),
            ]
        },
        covered={0: 30, 60: 60, 120: 60, 180: 60, 240: 40, 300: 60, 360: 60, 420: 50, JUMPED: 10, 480: 60, 540: 30},
        kept_kills={"a": 3, "b": 1},
        kept_node_kills=5,
        machine_kills=6,
        kills=[Kill(at, pod, "") for at, pod in ((40, "a"), (50, "a"), (255, "a"), (270, "a"), (280, "b"), (320, "c"))],
        traceless={Kill(320, "c", "")},
        own_quotas={"web": 1000, "plain": -1},
        online=[Online("web", 1000, 0), Online("plain", -1, 0), Online("member", 10, 5)],
        books=[Books("memory", 100, 20, 80, 30)],
        borrowed_quotas=[(500, 900)],
        cgroups_wanted=1000,
        cgroups_seen=1000,
        before=Footprint(50, 60, 14, 100),
        after=Footprint(49, 60, 14, 110),
    )


def deliver(place, **changes):
    def doctor(record):
        deliveries = record.deliveries[STEADY]
        deliveries[place] = deliveries[place]._replace(**changes)

    return doctor


def setting(name, value):
    return lambda record: setattr(record, name, value)


DOCTORED = {
    checks.every_fault_met_every_switch: [lambda r: r.faults.pop(), lambda r: r.acted.update(sharing=0)],
    checks.nothing_crashes: [lambda r: r.tracebacks.append("in a log"), deliver(4, instance="z")],
    checks.no_counter_runs_backwards: [lambda r: r.counters["cpu",].append(2.999)],
    checks.no_rate_is_impossible: [
        lambda r: r.cpu_reads["/a"].append((0.3, 0.5)),
        lambda r: r.cpu_reads["/a"].append((0.2, 0.22)),
        *(setting("peaks", peaks) for peaks in ([3.5], [-1], [])),
    ],
    checks.summed_cpu_matches_the_kernel: [setting("kernel_cpu", [(0, 0), (600, end)]) for end in (298, 302, 0)],
    checks.every_frame_is_delivered_or_reported: [
        deliver(0, sequence=6),
        deliver(0, sequence=8),
        *(deliver(2, gap=wrong) for wrong in (None, gap("expired", 10, 899), gap("expired", 9, 898))),
        deliver(3, gap=None),
        deliver(4, gap=None),
        deliver(4, at=569),
        lambda r: r.deliveries.update({("silent", 1): []}),
    ],
    checks.every_oom_kill_is_counted_once: [
        lambda r: r.lives[0].kills.update(a=1),
        lambda r: r.lives[1].kills.update(b=2),
        lambda r: r.lives[0].kills.update(b=1),
        lambda r: r.lives[0].kills.update(innocent=1),
        lambda r: r.kept_kills.update(a=2),
        lambda r: r.kept_kills.update(b=2),
        lambda r: r.traceless.clear(),
        setting("kept_node_kills", 4),
        setting("machine_kills", 3),
        lambda r: r.forgotten.add(r.kills[0]) or r.lives[0].kills.update(a=1),
    ],
    checks.no_closed_minute_is_lost: [
        *(lambda r, start=start: r.covered.pop(start) for start in (0, 180, 240, 300, JUMPED, 540)),
        lambda r: r.covered.update({120: 57}),
        lambda r: r.covered.update({120: 120}),
        lambda r: r.covered.update({JUMPED: 20}),
    ],
    checks.no_online_pod_is_throttled_or_evicted: [
        *(
            lambda r, look=look: r.online.append(Online(*look))
            for look in (("web", 999, 0), ("web", 1000, 1), ("plain", 10**6, 0), ("member", None, None))
        ),
        lambda r: r.online.pop(0),
    ],
    checks.nothing_is_lent_twice: [
        *(setting("books", [Books("memory", 100, 20, *lent)]) for lent in ((81, 30), (80, 81), (80, 0))),
        *(setting("borrowed_quotas", quotas) for quotas in ([(901, 900)], [(-1, 900)], [])),
    ],
    checks.nothing_leaks: [
        *(setting("after", Footprint(*now)) for now in ((51, 60, 14, 99), (50, 61, 14, 99), (50, 60, 15, 99))),
        setting("after", Footprint(50, 60, 14, 111)),
        setting("cgroups_seen", 999),
    ],
}


@pytest.mark.parametrize("check", checks.CHECKS)
def test_a_check_passes_a_sound_record_and_fails_an_empty_one(check, record):
    assert check(record).wrongs == []
    assert check(Record()).wrongs


@pytest.mark.parametrize(("check", "case"), [(each, n) for each in checks.CHECKS for n in range(len(DOCTORED[each]))])
def test_a_check_fails_a_doctored_record(check, case, record):
    DOCTORED[check][case](record)
    assert check(record).wrongs


@pytest.mark.parametrize(("is_complete", "is_sound"), [(True, True), (True, False), (False, True)])
def test_the_logs_are_kept_only_if_the_run_failed(record, tmp_path, capsys, is_complete, is_sound):
    record.tracebacks += [] if is_sound else ["in a log"]
    passed = report(record, tmp_path, is_complete=is_complete)
    assert passed == (is_complete and is_sound) == (not tmp_path.exists())
    assert capsys.readouterr().out.count("ok  ") == len(checks.CHECKS) - (not is_sound)
