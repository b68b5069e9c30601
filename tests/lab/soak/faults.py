"""The faults. Each returns once it is over, and touches only the lab's own processes and mounts."""

import contextlib
import errno
import os
import signal
import time
from pathlib import Path

import psutil

from tests.lab.soak.agent import patiently, pid_of
from tests.lab.soak.checks import CLOCK_JUMP
from tests.lab.soak.load import OVERFLOW, passing_pod
from tests.lab.soak.record import Fault
from tests.lab.soak.report import say
from tests.lab.soak.stage import set_clock
from tests.lab.soak.witness import runtime_knows
from tests.support.cluster import killed
from tests.support.helm import helm

_JUMP_SECONDS = 3 * 3600 + 17
_DESCRIPTORS = 128
_WAKING_SECONDS = 3


class Faults:
    def __init__(self, stage, record, plan):
        self._plan = plan
        self._stage = stage
        self._agent = stage.agent
        self._record = record

    @contextlib.contextmanager
    def _noted(self, name):
        say(name)
        start = time.monotonic()
        yield
        self._record.faults.append(Fault(name, start, time.monotonic()))

    @contextlib.contextmanager
    def _replacing_agent(self, name, *, saves_open_minute):
        with self._noted(name):
            self._agent.will_end(saves_open_minute=saves_open_minute)
            yield
            self._agent.wait_for_next()

    def kill_agent(self):
        with self._replacing_agent("killed agent", saves_open_minute=False):
            self._agent.process.kill()

    def kill_controller(self):
        with self._noted("killed controller"):
            os.kill(patiently(lambda: (leader := self._stage.controller.leader()) and pid_of(leader)), signal.SIGKILL)

    def upgrade(self):
        release = self._stage.release
        with self._replacing_agent("upgrade", saves_open_minute=True):
            controller = release.values["controller"] | {"settings": {"lease_duration": "7s"}}
            release.apply(settings={"pod_labels": ["app"]}, controller=controller)

    def roll_back(self):
        with self._replacing_agent("rollback", saves_open_minute=True):
            helm("rollback", "cgpulse", "--namespace", self._stage.release.namespace.name)

    def let_rings_fill(self):
        time.sleep(100)

    def outages_on_a_full_disk(self):
        with self._full_disk():
            self.freeze()
            for program in ("containerd", "kubelet", "kube-apiserver"):
                with self._noted(f"killed {program}"), killed(program):
                    time.sleep(self._plan.outage)
                time.sleep(self._plan.rest)

    def freeze(self):
        """With a container that is killed meanwhile, and whose pod stays."""
        self._stage.batch.run(passing_pod("killed-in-freeze", f"sleep 6; exec {OVERFLOW}"))
        known, start = _cgroup_ids(), time.monotonic()
        time.sleep(1)
        with self._noted("freeze"):
            self._agent.process.suspend()
            try:
                time.sleep(self._plan.freeze)
            finally:
                self._agent.process.resume()
        end = time.monotonic()
        time.sleep(_WAKING_SECONDS)
        traced = _cgroup_ids().union(filter(runtime_knows, known))
        meanwhile = (kill for kill in self._record.kills if start <= kill.at <= end)
        self._record.traceless.update(kill for kill in meanwhile if kill.container_id not in traced)

    def limit_descriptors(self):
        """To fewer than it has open."""
        process = self._agent.process
        limits = process.rlimit(psutil.RLIMIT_NOFILE)
        assert process.num_fds() > _DESCRIPTORS
        with self._noted("few descriptors"):
            process.rlimit(psutil.RLIMIT_NOFILE, (_DESCRIPTORS, limits[1]))
            try:
                time.sleep(self._plan.outage)
                patiently(lambda: self._agent.has_problem("too few descriptors"), 60)
            finally:
                process.rlimit(psutil.RLIMIT_NOFILE, limits)

    def jump_clock(self):
        with self._noted(CLOCK_JUMP):
            for offset in (_JUMP_SECONDS, -_JUMP_SECONDS, 0):
                set_clock(self._stage.disk, offset)
                patiently(lambda offset=offset: abs(self._agents_time() - time.time() - offset) < 60)
                if offset:
                    self._stage.batch.apply(passing_pod("killed-in-jump", f"exec {OVERFLOW}"))
                    time.sleep(self._plan.outage)

    def _agents_time(self):
        with self._agent.client() as client:
            return client.status().time

    @contextlib.contextmanager
    def _full_disk(self):
        """Meanwhile, and at least until a minute has failed to be saved."""
        filler = self._stage.disk / "filler"

        def fill():
            try:
                with filler.open("ab", buffering=0) as file:
                    while True:
                        file.write(bytes(1 << 20))
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise

        with self._noted("full disk"):
            try:
                fill()
                yield
                patiently(lambda: fill() or self._agent.has_problem("History is paused"))
            finally:
                filler.unlink()


def _cgroup_ids():
    return {name for _, names, _ in os.walk(Path("/sys/fs/cgroup/memory/kubepods")) for name in names}
