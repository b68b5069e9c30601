"""These tests run on the lab's node: `tests/lab/bin/minicluster exec .venv/bin/pytest tests/lab/cluster`."""

import socket
import subprocess

import pytest

from tests.support.cluster import temporary_namespace
from tests.support.colocation_chart import borrowing_namespace
from tests.support.helm import PROJECT


@pytest.fixture(scope="session", autouse=True)
def _on_the_node():
    # Also keeps kubectl away from whatever real cluster the developer's kubeconfig names.
    assert socket.gethostname() == "lab", "Run these tests through `tests/lab/bin/minicluster exec`."


@pytest.fixture(scope="session")
def image():
    name = subprocess.check_output([PROJECT / "tests/lab/bin/build-image", "--name"], text=True).strip()
    loaded = subprocess.check_output(["ctr", "-n", "k8s.io", "images", "ls", "-q"], text=True).split()
    assert name in loaded, "The cluster has no image of these sources. Run tests/lab/bin/build-image."
    return name


@pytest.fixture
def namespace():
    with temporary_namespace() as made:
        yield made


@pytest.fixture
def batch():
    with borrowing_namespace() as made:
        yield made
