"""The limits of docs/limits.md on files. Endless input meets a command whose memory is capped."""

import contextlib
import itertools
import subprocess

import pytest

from tests.support.agent import CGPULSE
from tests.test_settings import alias_bomb

HEADER = "series,timestamp,cpu_cores,memory_bytes\n"
AGENT, CONTROLLER = ("run", "--config=/dev/stdin"), ("controller", "--config=/dev/stdin")
FORECAST, RECOMMEND = ("forecast", "--from-csv=-"), ("recommend", "--no-cluster", "--from-csv=-")


def endless(text, first=""):
    return itertools.chain([first], itertools.repeat(text * 10_000))


def new_series(padding=""):
    return itertools.chain([HEADER], (f"s{number}{padding},1,1,1\n" for number in itertools.count()))


REFUSED = {
    "larger than 256 KiB": (AGENT, endless("# and so on\n")),
    "nests more than 16 levels": (CONTROLLER, ["a: " + "[" * 200_000]),
    "once its aliases are expanded": (AGENT, [alias_bomb()]),
    "a line of over 65,536 characters": (FORECAST, endless("x", HEADER)),
    "has no header": (RECOMMEND, endless("prose\n")),
    "unclosed quote": (FORECAST, endless("x\n", HEADER + '"')),
    "100,000 series": (RECOMMEND, new_series()),
    "does not fit in memory": (FORECAST, new_series("x" * 60_000)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_file_past_a_limit_is_refused_with_that_limit(message):
    arguments, pieces = REFUSED[message]
    command = ["prlimit", f"--data={192 << 20}", "--cpu=60", CGPULSE, *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        with contextlib.suppress(BrokenPipeError):
            process.stdin.writelines(pieces)
        _, error = process.communicate(timeout=60)
    assert (process.returncode, error[:7]) == (1, "Error: "), error
    assert message in error
