import gzip
import json
import math

import numpy as np
import pytest

from collector.cli import series_rows, usage_csv
from collector.cli.usage_csv import read_usage
from collector.errors import UserError
from collector.policy.forecast import forecast_peak
from tests.support.desk import cgpulse
from tests.support.usage import made_up_usage

HEADER = "series,timestamp,cpu_cores,memory_bytes\n"
TIME = 1767362700  # 2026-01-02T14:05:00Z
ROW = f"web,{TIME},1.25,2000000\n"


@pytest.fixture
def save(tmp_path):
    def save(content, name="usage.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return str(tmp_path / name)

    return save


def rows(path):
    return [(u.name, *row) for u in read_usage(path) for row in zip(u.times, u.cpu_cores, u.memory_bytes, strict=True)]


@pytest.mark.parametrize(
    "text",
    [
        HEADER + ROW,
        "\ufeff" + (HEADER + ROW).replace("\n", "\r\n"),
        (HEADER + ROW).replace("\n", "\r"),
        (HEADER + ROW).replace(",", "\t"),
        (HEADER + ROW).replace(",", " , "),
        (HEADER + ROW).replace("\n", ",,\n"),
        f"Usage in January,,,\n\n{HEADER}\n{ROW},,,\n# the end\n{HEADER}{ROW}",
        f"sep=;\nSeries;Timestamp;CPU (cores);Memory Bytes\nweb;{TIME};1,250;2.000.000",
        f'MEMORY_BYTES,note,cpuCores,timestamp,series\n"2,000,000","a\nb",1.25,{TIME},"web"\n',
        HEADER + f"web,{TIME},1.25E+00,2e6\n",
        *(
            HEADER + ROW.replace(str(TIME), time)
            for time in (
                f"{TIME}.0",
                f"{TIME}000",
                f"{TIME}000000000",
                "2026-01-02T14:05:00Z",
                "2026-01-02T15:05:00.000+01:00",
                "2026-01-02 14:05",
                "2026-01-02 14:05:00 UTC",
                "2026/1/2 14:05",
                "02.01.2026 14:05:00",
            )
        ),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(save, text):
    assert rows(save(text)) == [("web", TIME, 1.25, 2e6)]


def test_rows_are_sorted_and_of_repeats_the_highest_counts(save):
    text = HEADER + "b,600,1,9\na,300,5,5\nb,300,2,2\nb,600,3,\n"
    assert rows(save(gzip.compress(text.encode()), "u.csv.gz")) == [
        ("b", 300, 2, 2),
        ("b", 600, 3, 9),
        ("a", 300, 5, 5),
    ]


def test_many_series_that_take_turns_keep_their_own_rows(save, monkeypatch):
    monkeypatch.setattr(series_rows, "_BATCH_ROWS", 1000)
    text = "".join(f"{' ' * (time % 2)}s{n},{time},{n},{time}000\n" for time in range(1, 40) for n in range(300))
    assert rows(save(HEADER + text)) == [(f"s{n}", time, n, time * 1000) for n in range(300) for time in range(1, 40)]


def test_a_single_point_in_a_whole_number_marks_thousands(save):
    assert rows(save("series;timestamp;cpu_cores;memory_bytes\nweb;1;1.500;512.000\n")) == [("web", 1, 1.5, 512_000)]


def test_an_absent_figure_is_not_zero(save):
    (usage,) = read_usage(save("series,timestamp,cpu_cores\nweb,1,\nweb,2,N/A\nweb,3,0\n"))
    np.testing.assert_array_equal([usage.cpu_cores, usage.memory_bytes], [[np.nan, np.nan, 0], [np.nan] * 3])


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (f"web,{TIME},250m,1", "cpu_cores is '250m', which is no number"),
        (f"web,{TIME},-1,1", "cpu_cores is '-1', which is not from 0"),
        (f"web,{TIME},1,inf", "memory_bytes is 'inf', which is not from 0"),
        (f'web,{TIME},"1,250",1', "decimals or thousands"),
        (f"web,{TIME},1,25,1", "has 4 cells and this row 5"),
        (f"web,{TIME},1", "has 4 cells and this row 3"),
        (f",{TIME},1,1", "series is empty"),
        ("web,,1,1", "no time"),
        ("web,nan,1,1", "no time"),
        ("web,20260102140500,1,1", "no time"),
        ("web,2026-13-02 14:05,1,1", "no time"),
        ("web,01/02/2026 14:05,1,1", "either way round"),
        ("web,1.76736E+09,1,1", "lost its last digits"),
        ("web,46024.5868,1,1", "count of days"),
        ('"web,1,1,1', "unclosed quote"),
    ],
)
def test_a_bad_row_is_named_with_its_cause(save, row, cause):
    text = f'A title\n{HEADER}{ROW * 600}\n"two\nlines",1,1,1\n{row}\n'
    with pytest.raises(UserError, match=f"usage.csv, line 606: .*{cause}"):
        read_usage(save(text))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "has no header"),
        (ROW, "has no header"),
        (HEADER + "\n", "no rows below its header"),
        ("node,timestamp,cpu_cores,memory_bytes\n", "no column named series"),
        ("series,timestamp,cpu,memory\n", "no column named cpu_cores or memory_bytes"),
        ("series,timestamp,cpu_cores,CPU cores\n", "two columns are named cpu_cores"),
        ((HEADER + ROW).encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(save, content, cause):
    with pytest.raises(UserError, match=cause):
        read_usage(save(content))


def test_a_file_that_cannot_be_read_is_refused(save, tmp_path):
    for path in (str(tmp_path), str(tmp_path / "absent"), save(gzip.compress(HEADER.encode())[:-9], "cut.gz")):
        with pytest.raises(UserError, match="Cannot read"):
            read_usage(path)


@pytest.mark.parametrize("block_length", [1, 50, 1000])
def test_plain_blocks_and_others_join_up_wherever_they_are_cut(save, monkeypatch, block_length):
    monkeypatch.setattr(usage_csv, "_BLOCK_LENGTH", block_length)
    monkeypatch.setattr(series_rows, "_BATCH_ROWS", 70)
    plain = "".join(f"s{n % 3},{n},{n},{n}000\r\n" for n in range(200))
    text = f'{HEADER}{plain}\n"a\n\nb",1,2,3\n{plain}'
    assert rows(save(text)) == [(f"s{s}", n, n, 1000 * n) for s in range(3) for n in range(s, 200, 3)] + [
        ("a\n\nb", 1, 2, 3)
    ]
    with pytest.raises(UserError, match="line 406: cpu_cores"):
        read_usage(save(text + "s0,1,-1,1\n"))


def test_other_columns_are_read_on_request(save):
    path = save("series,timestamp,cpu_cores,CPU limit (cores),workload\na,2,1,Infinity,web\na,1,1,0.5,\nb,1,1,,\n")
    a, b = read_usage(path, ["cpu_limit_cores", "oom_kills"], ["workload"])
    assert {name: values.tolist() for name, values in a.figures.items()} == {"cpu_limit_cores": [0.5, math.inf]}
    assert (a.texts, b.texts) == ({"workload": "web"}, {})


@pytest.mark.parametrize("limit", ["MAX_ROWS", "MAX_SERIES"])
def test_size_is_limited(save, monkeypatch, limit):
    monkeypatch.setattr(usage_csv, limit, 10)
    with pytest.raises(UserError, match="has more than"):
        read_usage(save(HEADER + "".join(f"s{n},1,1,1\n" for n in range(11))))


@pytest.mark.parametrize("before", [0, 10_000])
@pytest.mark.parametrize("length", [70_000, 300_000])
def test_a_line_past_the_limit_is_refused_and_never_read_as_two_rows(save, before, length):
    with pytest.raises(UserError, match="a line of over 65,536 characters"):
        read_usage(save(HEADER + "web,1,1,1\n" * before + "x" * length + ",1,1,1\nweb,2,1,1\n"))


def test_the_command_gives_the_librarys_bounds_as_json_or_a_table(save):
    times, cores = made_up_usage(seed=0, days=4)
    text = "".join(f"web,{time},{cpu},{2**30}\n" for time, cpu in zip(times, cores, strict=True))
    path = save(f"{HEADER}{text}\x1b[2Jnew,{TIME},0.25,\n")

    web, new = json.loads(cgpulse("forecast", "--from-csv", path, "--horizon", "2h", "--output", "json").stdout)
    assert math.isclose(web["cpu_cores"], forecast_peak(times, cores, 7200).bound, abs_tol=1e-6)
    assert 2**30 <= web["memory_bytes"] < 1.03 * 2**30
    assert (web["confidence"], new["confidence"], new["memory_bytes"]) == (1, 0, None)

    table = cgpulse("forecast", "--from-csv", path).stdout.splitlines()
    assert table[2].split() == ["memory", "█" * 24, "█", "1.0", "GiB", "1.0", "GiB", "4d"]
    assert table[3].split() == ["\\x1b[2Jnew", "cpu", "▃", "█", "250m", "724m", "5m*"]
    assert "out of range" in cgpulse("forecast", "--from-csv", path, "--horizon", "2d", code=2).stderr
