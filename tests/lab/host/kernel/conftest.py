"""These tests need root. They run on the host's own cgroups, and again on v2 in tests/lab/bin/v2guest."""

import contextlib
import gc
import os
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from collector.client import Client
from collector.sampling.budget import descriptor_budget, raise_descriptor_limit
from tests.support import cgroups
from tests.support.agent import run_agent
from tests.support.node import SteppedNode
from tests.support.one_core import one_core_node


@pytest.fixture
def sandbox():
    with cgroups.sandbox() as top:
        yield top


@pytest.fixture(scope="module")
def _shared():
    with cgroups.sandbox() as top, run_agent(*top.arguments) as agent, Client(agent.grpc) as client:
        yield top, agent, client


@pytest.fixture
def agent(_shared):
    """One for the whole module, since a start is slow in the guest."""
    return _shared[1]


@pytest.fixture
def client(_shared):
    return _shared[2]


@pytest.fixture
def pod(_shared, request):
    """A new cgroup in sight of `agent`."""
    made = _shared[0].child(request.node.name)
    yield made
    made.remove()


@pytest.fixture(scope="module")
def _active(tmp_path_factory, active_flag):
    with one_core_node(tmp_path_factory.mktemp("node")) as node, node.run_agent("active", active_flag) as agent:
        yield node, agent


@pytest.fixture
def active(_active):
    """A node with no pods, and the module's one agent, which colocates with the module's `active_flag`."""
    yield _active
    _active[0].clear()


@pytest.fixture
def stepped(sandbox):
    """Makes samplers of `sandbox` on a clock that the test moves, so that minutes pass at once."""
    tree = SimpleNamespace(cgroups=sandbox.root, proc=Path("/proc"), folder=Path("/"))
    gc.collect()  # Earlier tests' samplers close their files.
    raise_descriptor_limit()
    budget = descriptor_budget() // 4
    with contextlib.ExitStack() as stack:
        yield lambda *, skip: stack.enter_context(contextlib.closing(SteppedNode(tree, skip=skip, descriptors=budget)))


class Disk:
    def __init__(self, folder):
        self.folder = folder
        device = folder.stat().st_dev
        self.numbers = f"{os.major(device)}:{os.minor(device)}"
        self.name = f"/dev/{Path('/sys/dev/block', self.numbers).resolve().name}"

    def count_for(self, cgroup):
        """Recent kernels count no I/O for v1 on a device until it has a throttling rule, however generous."""
        if not cgroup.is_v2:
            cgroup.write("blkio.throttle.write_bps_device", f"{self.numbers} {10**12}")

    def written_by(self, cgroup):
        if cgroup.is_v2:
            return cgroup.number("io.stat", "wbytes")
        return cgroup.number("blkio.throttle.io_service_bytes_recursive", f"{self.numbers} Write")


@pytest.fixture
def disk():
    """A filesystem on a block device that nothing else uses: the guest's own, or a loop device."""
    guest_disk = Path("/scratch") if os.uname().nodename == "v2guest" else None
    with tempfile.TemporaryDirectory(dir=guest_disk) as temporary, contextlib.ExitStack() as stack:
        folder = Path(temporary, "disk")
        folder.mkdir()
        if not guest_disk:
            image = Path(temporary, "image")
            subprocess.run(["/usr/sbin/mkfs.ext4", "-q", "-O", "^has_journal", image, "128M"], check=True)
            subprocess.run(["mount", "-o", "loop", image, folder], check=True)
            stack.callback(subprocess.run, ["umount", "--lazy", folder], check=True)
        yield Disk(folder)
