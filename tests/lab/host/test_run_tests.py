"""The script that runs all the tests, in a copy where every program that it calls is a stand-in."""

import os
import shutil
import signal
import subprocess

import pytest

from tests.support.agent import eventually
from tests.support.helm import PROJECT

PARTS = ["guest", "race", "test", "host", "lint", "test-c", "cluster"]
# Notes its call, runs the shell code in $HOOK, and says that the cluster is down.
STAND_IN = """#!/bin/bash
call="$(basename "$0") $*"
echo "$call" | tee -a calls
eval "$HOOK"
[[ $call != "minicluster exec true" ]]
"""


@pytest.fixture
def start(tmp_path):
    (folder := tmp_path / "tests/lab/bin").mkdir(parents=True)
    shutil.copy(PROJECT / "tests/lab/bin/run-tests", folder)
    for name in ("minicluster", "v2guest", "build-image", "make", "pytest"):
        (folder / name).write_text(STAND_IN)
        (folder / name).chmod(0o755)

    def start(hook):
        environ = {"PATH": f"{folder}:{os.environ['PATH']}", "PYTEST": "pytest", "HOOK": hook}
        options = {"stdout": subprocess.PIPE, "text": True, "start_new_session": True}
        # Tests that were started in the background have SIGINT ignored, and would hand that down.
        return subprocess.Popen(["env", "--default-signal=INT", folder / "run-tests", *PARTS], env=environ, **options)

    return start


def test_the_other_parts_run_while_the_clusters_tests_do_and_the_races_after_all(start):
    waits = "[[ $call != *lab/cluster ]] || timeout 30 sh -c 'until grep -q test-c calls; do sleep 0.05; done' || exit"
    output = (run := start(waits)).communicate()[0]
    assert run.returncode == 0
    assert all(f"run-tests: {part} passed in" in output for part in PARTS)
    assert "host: pytest -m not race tests/lab/host\n" in output
    assert output.partition("run-tests:")[0].endswith("race: pytest -m race tests/lab/host\n")


@pytest.mark.parametrize(
    ("part", "call"), [("test", "make*test"), ("guest", "*kernel"), ("cluster", "build*"), ("cluster", "*lab/cluster")]
)
def test_a_part_that_fails_fails_the_run_and_stops_no_other(start, part, call):
    output = (run := start(f"[[ $call != {call} ]] || exit 1")).communicate()[0]
    assert (run.returncode, output.count(" passed in ")) == (1, len(PARTS) - 1)
    assert f"run-tests: {part} FAILED" in output
    assert "cluster: minicluster down" in output


def test_what_failed_is_said_again_at_the_end(start):
    output = start("[[ $call != *lab/cluster ]] || { echo FAILED test_lending; exit 1; }").communicate()[0]
    assert output.partition("run-tests:")[0].endswith("lab/host\ncluster: FAILED test_lending\n")


def test_ctrl_c_ends_every_part_and_the_cluster(start, tmp_path):
    run = start("[[ $call != @(make*|*lab/cluster) ]] || { touch began-$$; exec sleep 100; }")
    eventually(lambda: len(list(tmp_path.glob("began-*"))) == 2)
    os.killpg(run.pid, signal.SIGINT)
    run.communicate(timeout=30)
    assert run.returncode != 0
    assert (tmp_path / "calls").read_text().endswith("minicluster down\n")
