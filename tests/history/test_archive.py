"""The history on disk: what comes back, what expires, and what each fault costs."""

import asyncio
import contextlib
import math
import random
import shutil
import sqlite3
import subprocess
import sys
import threading
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

from collector.history import archive as archive_module
from collector.history import backlog
from collector.history.archive import Archive, Unavailable
from collector.history.rows import INDEX
from collector.history.store import KEPT_HOURS, Store, Wanted
from collector.loops.problems import Problems
from tests.support.desk import ROOT
from tests.support.history import ALL, MIDNIGHT, NODE, minute, read, subject, write_history

WEB, DB = subject("web"), subject("db")


@contextlib.asynccontextmanager
async def opened(state_dir, max_bytes=256 << 20):
    problems = Problems()
    archive = Archive(state_dir / "history", max_bytes, problems)
    archive.problems = problems.messages
    await archive.open()
    try:
        yield archive
    finally:
        await archive.close([], 30)


@pytest.mark.parametrize("seed", range(8))
async def test_any_window_gives_what_was_written_whatever_the_clock_and_the_restarts_did(tmp_path, seed):
    chance, now = random.Random(seed), 0
    written = defaultdict(lambda: defaultdict(int))
    for _ in range(4):
        async with opened(tmp_path) as archive:
            for _ in range(60):
                now += chance.choices([1, 0, -7, 45, -200, 10**6], [30, 2, 1, 2, 1, 0.3])[0]
                pods = chance.choices("abcdef", k=4)
                kills = [chance.randrange(5) for _ in pods]
                await archive.append(minute(now, [subject(pod) for pod in pods], oom_kills=kills))
                for pod, count in zip(pods, kills, strict=True):
                    written[pod][now] += count
            assert await read(archive, "oom_kills") == written
            start, end = sorted(chance.choices(list(written["a"]), k=2))
            inside = {pod: {n: k for n, k in kills.items() if start <= n < end} for pod, kills in written.items()}
            found = await read(archive, "oom_kills", Wanted(MIDNIGHT + 60 * start, MIDNIGHT + 60 * end, {}))
            assert found == {pod: kills for pod, kills in inside.items() if kills}


@pytest.mark.parametrize("later", [[], [minute(60, [NODE])]], ids=["open hour", "closed hour"])
async def test_two_parts_of_a_minute_become_one_row_and_absent_stays_absent(tmp_path, later):
    first = minute(0, [WEB], covered_seconds=10, cpu_mean_cores=1, cpu_peak_cores=2, oom_kills=1)
    second = minute(0, [WEB], covered_seconds=30, cpu_mean_cores=0.2, cpu_peak_cores=0.3, cpu_limit_cores=math.inf)
    write_history(tmp_path, [first, second, *later])
    async with opened(tmp_path) as archive:
        row = {name: (await read(archive, name))["web"][0] for name in INDEX}
    assert {name: value for name, value in row.items() if not math.isnan(value)} == {
        "covered_seconds": 40,
        "cpu_mean_cores": 0.4,
        "cpu_peak_cores": 2,
        "memory_peak_bytes": 4096,
        "oom_kills": 1,
        "cpu_limit_cores": math.inf,
    }


async def test_a_restart_without_the_api_forgets_no_workload_or_label(tmp_path):
    known = subject("web", workload="front", tier="new")
    write_history(tmp_path, [minute(0, [WEB]), minute(1, [known]), minute(2, [subject("web", tier="old")])])
    async with opened(tmp_path) as archive:
        assert [each.subject async for each in archive.read(ALL, lambda _: True)] == [known]


async def test_fifteen_days_are_kept_and_a_pod_is_forgotten_with_its_last_hour(tmp_path):
    gone = minute(0, [subject("gone", "old")])
    write_history(tmp_path, [gone, *(minute(60 * hour, [WEB]) for hour in range(KEPT_HOURS + 5))])
    async with opened(tmp_path) as archive:
        found = await read(archive)
        assert list(found) == ["web"]
        assert 15 * 1440 <= max(found["web"]) - min(found["web"]) <= 15 * 1440 + 60
        assert archive.namespaces == {"shop"}


async def test_a_clock_that_is_years_ahead_for_a_moment_expires_nothing(tmp_path):
    write_history(tmp_path, [minute(number, [WEB]) for number in (0, 60, 10**7, 61, 120)])
    async with opened(tmp_path) as archive:
        assert list((await read(archive))["web"]) == [0, 60, 61, 120, 10**7]


def churning(hours, labels_size):
    for number in range(0, hours * 60, 6):
        yield minute(number, [NODE, *(subject(f"job-{number}-{n}", note="x" * labels_size) for n in range(50))])


@pytest.mark.parametrize(("hours", "labels_size"), [(30, 1000), (2, 30_000)], ids=["many hours", "one hour is too big"])
async def test_the_folder_never_passes_its_cap_and_the_newest_minutes_stay(tmp_path, hours, labels_size):
    cap = (8 if hours > 2 else 16) << 20
    async with opened(tmp_path, cap) as archive:
        for each in churning(hours, labels_size):
            await archive.append(each)
            assert sum(file.stat().st_size for file in (tmp_path / "history").iterdir()) <= cap
            assert archive.problems() == []
        kept = (await read(archive))[""]
    assert min(kept) > 0
    assert list(kept) == list(range(int(min(kept)), hours * 60, 6))


async def test_a_lower_cap_shrinks_the_file(tmp_path):
    path = write_history(tmp_path, churning(25, 1000))
    assert path.stat().st_size > 12 << 20
    async with opened(tmp_path, 8 << 20) as archive:
        await archive.append(minute(25 * 60, [WEB]))
        assert "web" in await read(archive)
    assert path.stat().st_size < 8 << 20


async def test_a_reading_neither_repeats_nor_loses_minutes_when_the_hour_closes_under_it(tmp_path):
    subjects = [subject(f"pod-{n:03}") for n in range(200)]
    async with opened(tmp_path) as archive:
        await archive.append(minute(59, subjects))
        covered = []
        async for each in archive.read(ALL, lambda _: True):
            if not covered:
                await archive.append(minute(60, subjects))
            covered += each.rows[INDEX["covered_seconds"]].tolist()
    assert covered == [60] * 200


async def test_kill_9_in_the_middle_of_writing_loses_no_finished_minute(tmp_path):
    script = """
import itertools, pathlib, sys
from tests.support.history import minute, subject, write_history
def minutes():
    for number in itertools.count(int(sys.argv[2]), 20):
        yield minute(number, [subject("web")])
        print(number, flush=True)
write_history(pathlib.Path(sys.argv[1]), minutes())
"""
    finished = []
    for start in (0, 10**5, 2 * 10**5):
        argv = [sys.executable, "-c", script, tmp_path, str(start)]
        writer = await asyncio.create_subprocess_exec(*argv, cwd=ROOT, stdout=subprocess.PIPE)
        finished += [int(await writer.stdout.readline()) for _ in range(10)]
        writer.kill()
        finished += map(int, (await writer.communicate())[0].split())
    async with opened(tmp_path) as archive:
        assert set(finished[-KEPT_HOURS:]) <= set((await read(archive))["web"])
        assert archive.problems() == []


def _execute(path, statement):
    with contextlib.closing(sqlite3.connect(path)) as db, db:
        db.execute(statement)


DAMAGES = {
    "text": lambda path: path.write_bytes(b"not a database" * 1000),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:9000]),
    "zeroed pages": lambda path: path.write_bytes(path.read_bytes()[:4096].ljust(path.stat().st_size, b"\0")),
    "another program's": lambda path: _execute(path, "PRAGMA application_id = 7"),
    "table dropped": lambda path: _execute(path, "DROP TABLE series"),
    "bad minute": lambda path: _execute(path, "UPDATE minutes SET data = substr(data, 1, 30)"),
    "bad block": lambda path: _execute(path, "UPDATE blocks SET data = randomblob(80)"),
}


@pytest.mark.parametrize("damage", DAMAGES)
async def test_a_damaged_file_is_set_aside_whole_and_history_goes_on(tmp_path, damage):
    path = write_history(tmp_path, [minute(0, [WEB]), minute(60, [WEB])])
    DAMAGES[damage](path)
    damaged = path.read_bytes()
    async with opened(tmp_path) as archive:
        with contextlib.suppress(Unavailable):
            await read(archive)
        await archive.append(minute(61, [DB]))
        assert await read(archive) == {"db": {61: 0.5}}
        [aside] = path.parent.glob("damaged-*")
        [problem] = archive.problems()
    assert str(aside) in problem
    assert (aside / path.name).read_bytes() == damaged


async def test_damage_that_keeps_coming_does_not_fill_the_disk(tmp_path):
    path = write_history(tmp_path, [])
    for number in range(7):
        DAMAGES["text"](path)
        async with opened(tmp_path) as archive:
            await archive.append(minute(number, [WEB]))
    aside = list(path.parent.glob("damaged-*"))
    assert len(aside) == 4
    async with opened(tmp_path) as archive:
        assert "delete the damaged-* folders" in archive.problems()[0]
        shutil.rmtree(aside[0])
        await archive.append(minute(7, [WEB]))
        assert await read(archive) == {"web": {7: 0.5}}


async def test_a_file_of_format_1_opens_and_takes_more(tmp_path):
    """Its minutes 0 and 60 have 1, 2, 3 and so on in these columns."""
    stored = [
        *("covered_seconds", "cpu_mean_cores", "cpu_p95_cores", "cpu_peak_cores", "memory_peak_bytes"),
        *("cpu_periods", "cpu_throttled_periods", "cpu_throttled_seconds", "oom_kills"),
        *("cpu_request_cores", "cpu_limit_cores", "memory_request_bytes", "memory_limit_bytes"),
    ]
    (tmp_path / "history").mkdir()
    with contextlib.closing(sqlite3.connect(tmp_path / "history/history.db")) as db:
        db.executescript(Path(__file__).with_name("format-1.sql").read_text())
    async with opened(tmp_path) as archive:
        await archive.append(minute(120, [WEB]))
        [web] = [each async for each in archive.read(ALL, lambda _: True)]
        assert archive.problems() == []
    assert web.subject == subject("web", workload="front", tier="new")
    assert (web.starts - MIDNIGHT).tolist() == [0, 3600, 7200]
    assert [web.rows[INDEX[name], :2].tolist() for name in stored] == [[n, n] for n in range(1, 14)]


@pytest.mark.parametrize("seed", range(40))
async def test_bytes_changed_anywhere_do_not_end_the_history(tmp_path, seed):
    path = write_history(tmp_path, [minute(number, [WEB, subject("db", app="db")]) for number in (0, 60, 61)])
    chance, content = random.Random(seed), bytearray(path.read_bytes())
    for place in chance.sample(
        [place for place, byte in enumerate(content) if byte and place != 63], 3
    ):  # 63: the format.
        content[place] ^= 1 << chance.randrange(8)
    path.write_bytes(content)
    async with opened(tmp_path) as archive:
        for number in (62, 120):
            await archive.append(minute(number, [WEB]))
            with contextlib.suppress(Unavailable):
                await read(archive)
        await archive.append(minute(121, [subject("new")]))
        assert (await read(archive))["new"] == {121: 0.5}


async def test_a_newer_format_is_refused_and_left_as_it_is_with_its_log(tmp_path):
    path = write_history(tmp_path, [minute(0, [WEB])])
    _execute(path, "PRAGMA user_version = 2")
    path.with_name("history.db-wal").write_bytes(b"the newer agent's log")
    before = {file: file.read_bytes() for file in path.parent.iterdir()}
    async with opened(tmp_path) as archive:
        await archive.append(minute(1, [WEB]))
        assert "has format 2" in archive.problems()[0]
        with pytest.raises(Unavailable, match="has format 2"):
            await read(archive)
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == before


async def test_a_second_agent_on_the_folder_waits_for_the_first(tmp_path):
    async with contextlib.AsyncExitStack() as first_runs:
        first = await first_runs.enter_async_context(opened(tmp_path))
        async with opened(tmp_path) as second:
            await first.append(minute(0, [WEB]))
            await second.append(minute(0, [DB]))
            assert "another agent" in second.problems()[0]
            await first_runs.aclose()
            await second.append(minute(1, [DB]))
            assert await read(second) == {"web": {0: 0.5}, "db": {1: 0.5}}
            assert second.problems() == []


async def test_a_folder_that_cannot_be_made_is_reported_until_it_can(tmp_path):
    (tmp_path / "state").write_text("a file")
    async with opened(tmp_path / "state") as archive:
        await archive.append(minute(0, [WEB]))
        assert "--state-dir" in archive.problems()[0]
        (tmp_path / "state").unlink()
        await archive.append(minute(1, [WEB]))
        assert (await read(archive), archive.problems()) == ({"web": {0: 0.5, 1: 0.5}}, [])


@pytest.mark.parametrize("limit", ["MAX_MINUTES", "MAX_ROWS"])
async def test_only_the_newest_minutes_wait_for_the_disk_and_the_exit_saves_them(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(backlog, limit, {"MAX_MINUTES": 3, "MAX_ROWS": 7}[limit])
    (tmp_path / "state").write_text("a file")
    async with opened(tmp_path / "state") as archive:
        for number in range(58, 63):
            await archive.append(minute(number, [subject("web"), subject("db")]))
        (tmp_path / "state").unlink()
    async with opened(tmp_path / "state") as archive:
        assert await read(archive, "covered_seconds") == {pod: {60: 60, 61: 60, 62: 60} for pod in ("web", "db")}


async def test_a_minute_whose_write_hung_is_kept_once_and_so_are_those_behind_it(tmp_path, monkeypatch):
    answers, append = threading.Event(), Store.append
    async with opened(tmp_path) as archive:
        with monkeypatch.context() as patch:
            patch.setattr(archive_module, "PATIENCE_SECONDS", 0.05)
            patch.setattr(Store, "append", lambda *arguments: answers.wait() and append(*arguments))
            await archive.append(minute(0, [WEB]))
            await archive.append(minute(1, [WEB]))
        answers.set()
    async with opened(tmp_path) as archive:
        assert await read(archive, "covered_seconds") == {"web": {0: 60, 1: 60}}


async def test_a_program_that_keeps_a_transaction_open_cannot_make_the_log_pass_the_cap(tmp_path):
    path = write_history(tmp_path, [minute(0, [WEB])])
    async with opened(tmp_path, 8 << 20) as archive:
        with contextlib.closing(sqlite3.connect(path)) as other:
            other.executescript("BEGIN; SELECT * FROM series")
            while not archive.problems():
                await archive.append(minute(1, [WEB]))
                assert path.with_name("history.db-wal").stat().st_size <= 1 << 20
            assert "another program" in archive.problems()[0]
        await archive.append(minute(2, [WEB]))
        assert archive.problems() == []


async def test_a_disk_that_hangs_holds_up_neither_the_loop_nor_the_exit(tmp_path, monkeypatch):
    answers = threading.Event()
    problems = Problems()
    archive = Archive(tmp_path, 8 << 20, problems)
    monkeypatch.setattr(archive_module, "PATIENCE_SECONDS", 0.05)
    monkeypatch.setattr(Store, "append", lambda *_: answers.wait())
    await archive.append(minute(0, [WEB]))
    assert "does not answer" in problems.messages()[0]
    await archive.close([minute(1, [WEB])], 0.05)
    assert all(thread.daemon for thread in threading.enumerate() if thread.name == "history")
    answers.set()


async def test_byte_counts_come_back_exactly(tmp_path):
    sizes = [1, 10**9 + 7, 2**50 + 1]
    write_history(tmp_path, [minute(60 * n, [WEB], memory_peak_bytes=size) for n, size in enumerate(sizes)])
    async with opened(tmp_path) as archive:
        assert np.array_equal(list((await read(archive, "memory_peak_bytes"))["web"].values()), sizes)


async def test_a_cancellation_that_arrives_with_the_disks_answer_is_not_lost(tmp_path, monkeypatch):
    archive, answer = Archive(tmp_path, 256 << 20, Problems()), asyncio.get_running_loop().create_future()
    monkeypatch.setattr(archive._worker, "run", lambda job: answer)
    opening = asyncio.create_task(archive.open())
    await asyncio.sleep(0)
    answer.set_result(None)
    opening.cancel()
    await asyncio.wait([opening])
    archive._worker.stop()
    assert opening.cancelled()
