"""The history on a real filesystem that fills up or turns read-only."""

import contextlib
import subprocess

import pytest

from collector.history.archive import Archive
from collector.loops.problems import Problems
from tests.support.history import minute, read, subject

WEB = subject("web")


@pytest.fixture
def disk(tmp_path):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2M", "history", tmp_path], check=True)
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def remount(disk, mode):
    subprocess.run(["mount", "-o", f"remount,{mode}", disk], check=True)


def fill(disk):
    with contextlib.suppress(OSError):
        (disk / "filler").write_bytes(bytes(4 << 20))


async def test_minutes_that_close_while_the_disk_is_full_are_written_once_there_is_room(disk):
    archive = Archive(disk / "history", 8 << 20, problems := Problems())
    await archive.append(minute(0, [WEB]))
    fill(disk)
    for number in (1, 60):
        await archive.append(minute(number, [WEB, subject("new")]))
        assert "disk is full" in problems.messages()[0]
    assert list((await read(archive))["web"]) == [0]
    (disk / "filler").unlink()
    await archive.append(minute(61, [WEB, subject("new")]))
    assert await read(archive) == {"web": dict.fromkeys((0, 1, 60, 61), 0.5), "new": dict.fromkeys((1, 60, 61), 0.5)}
    assert problems.messages() == []
    await archive.close([], 30)


@pytest.mark.parametrize("has_history", [False, True])
@pytest.mark.parametrize("fault", ["full", "read-only"])
async def test_a_start_on_a_bad_disk_is_not_taken_for_damage(disk, fault, has_history):
    if has_history:
        earlier = Archive(disk / "history", 8 << 20, Problems())
        await earlier.append(minute(0, [WEB]))
        await earlier.close([], 30)
    if fault == "full":
        fill(disk)
    else:
        remount(disk, "ro")
    archive = Archive(disk / "history", 8 << 20, problems := Problems())
    await archive.append(minute(1, [WEB]))
    assert "History is paused" in problems.messages()[0]

    remount(disk, "rw")
    (disk / "filler").unlink(missing_ok=True)
    await archive.append(minute(2, [WEB]))
    assert list((await read(archive))["web"]) == ([0, 1, 2] if has_history else [1, 2])
    assert problems.messages() == []
    await archive.close([], 30)
