"""The order of a run."""

import argparse
import contextlib
import itertools
import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

from tests.lab.soak import listeners, load
from tests.lab.soak.agent import patiently
from tests.lab.soak.checks import COUNTING_SECONDS, excess
from tests.lab.soak.crew import side_by_side
from tests.lab.soak.faults import Faults
from tests.lab.soak.plans import FULL, SHORT
from tests.lab.soak.record import Record
from tests.lab.soak.report import report, say
from tests.lab.soak.stage import staged
from tests.lab.soak.witness import log_keeper, witnesses
from tests.support.helm import PROJECT

_RESTARTS_SHARE = 0.2
_ENDING_SECONDS = 150


def _restart_ours(faults, plan, until):
    while True:
        for fault in (faults.kill_controller, faults.kill_agent, faults.upgrade):
            fault()
            time.sleep(3 * plan.rest)
        if time.monotonic() >= until:
            return
        faults.roll_back()
        time.sleep(3 * plan.rest)


def _strain(faults, plan, until):
    """Each fault once, and then again while there is time for it."""
    took = {}
    for name in itertools.cycle(plan.strain):
        began = time.monotonic()
        if name in took and began + took[name] > until:
            break
        getattr(faults, name)()
        time.sleep(plan.rest)
        took[name] = time.monotonic() - began
    time.sleep(max(0, until - time.monotonic()))


def _soak(stage, record, plan, folder, began):
    agent, faults = stage.agent, Faults(stage, record, plan)
    with load.busy(stage):
        _restart_ours(faults, plan, began + _RESTARTS_SHARE * plan.length)
        getattr(faults, plan.warm_up)()
        stage.controller.wait_until_ready()
    patiently(lambda: stage.has_no_stray_cgroups() and not any(map(agent.has_problem, ("Cannot watch", "Cannot ask"))))
    record.before = patiently(agent.footprint)
    (folder / "before.txt").write_text(patiently(agent.inventory))
    say(f"at rest: {record.before}")

    with load.busy(stage), side_by_side(load.churn_cgroups(stage, record)) as (churn,):
        _strain(faults, plan, began + plan.length - _ENDING_SECONDS)
        churn.result()
    time.sleep(plan.settle)
    last_kill = max((kill.at for kill in record.kills), default=0)
    patiently(lambda: record.lives[-1].scraped > last_kill + COUNTING_SECONDS)

    def is_back():
        record.after = agent.footprint()
        return not excess(record.before, record.after)

    with contextlib.suppress(AssertionError):  # The check says what is left over.
        patiently(is_back, _ENDING_SECONDS)
    (folder / "after.txt").write_text(patiently(agent.inventory))
    say(f"at rest: {record.after}")

    faults.roll_back()  # Last, so that the history is read by an agent that did not write it.
    listeners.read_history(agent, record)
    agent.will_end(saves_open_minute=False)
    record.end = time.monotonic()
    with contextlib.suppress(AssertionError):
        patiently(lambda: all(each[-1].at >= record.end for each in record.deliveries.values()), 60)


def _run(record, plan, folder):
    began = time.monotonic()
    image = subprocess.check_output([PROJECT / "tests/lab/bin/build-image", "--name"], text=True).strip()
    say(f"installing {image}")
    with (
        staged(image, record) as stage,
        side_by_side(
            *witnesses(stage, record),
            log_keeper(stage.release.namespace, folder, record),
            listeners.scraper(stage.agent, record),
            listeners.steady_subscriber(stage.agent, record),
            listeners.stalling_subscriber(stage.agent, record, plan.stall),
        ),
    ):
        _soak(stage, record, plan, folder, began)
        say("uninstalling")


def main():
    parser = argparse.ArgumentParser(prog="make soak")
    parser.add_argument("--minutes", type=float, default=FULL.length / 60)
    parser.add_argument("--short", action="store_true", help="each fault once and briefly, with fewer cgroups")
    arguments = parser.parse_args()
    if socket.gethostname() != "lab":  # Also keeps kubectl away from a real cluster.
        parser.error("run it through `make soak`, which enters the lab's cluster")
    logging.getLogger("collector.client").setLevel(logging.ERROR)  # It would log each outage.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    plan = SHORT if arguments.short else FULL._replace(length=60 * arguments.minutes)
    record = Record(cpus=os.cpu_count(), epoch=time.time() - time.monotonic(), cgroups_wanted=plan.cgroups)
    (PROJECT / "build").mkdir(exist_ok=True)
    folder, is_complete = Path(tempfile.mkdtemp(prefix="soak-", dir=PROJECT / "build")), False
    try:
        _run(record, plan, folder)
        is_complete = True
    except (Exception, KeyboardInterrupt):
        traceback.print_exc()
        for life in record.lives:
            life.ended = min(life.ended, time.monotonic())
    say("done")
    return report(record, folder, is_complete=is_complete)


sys.exit(0 if main() else 1)
