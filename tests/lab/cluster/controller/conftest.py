"""One release with all four switches active, for every test here. Each leaves it as it found it."""

import time

import pytest

from collector.policy.nodes import NORMALIZATION_ANNOTATION
from collector.policy.normalization import CPU_INFO_ANNOTATION
from tests.support.cluster import kubectl, temporary_namespace
from tests.support.colocation_chart import ACTIVE, release_that_may_lend
from tests.support.controller import ControllerRelease
from tests.support.history import MIDNIGHT, minute, subject, write_history

SHARING = {
    "mode": "active",
    "labels": {"shared": "slice"},
    "hold": "2s",
}

RIGHTSIZING = {
    "mode": "active",
    "interval": "1s",
    "checkpoint_interval": "2s",
}

AMPLIFICATION = {
    "mode": "active",
}


@pytest.fixture(scope="package")
def group_namespace():
    with temporary_namespace() as made:
        yield made


@pytest.fixture(scope="package")
def sized_namespace():
    with temporary_namespace() as made:
        yield made


@pytest.fixture(scope="package")
def state_dir(sized_namespace, tmp_path_factory):
    """With the last week and a day of an earlier pod of the Deployment `web`."""
    folder, now = tmp_path_factory.mktemp("state"), int(time.time() - MIDNIGHT) // 60
    web = [subject("earlier", sized_namespace.name, "web", app="web")]
    usage = {"cpu_mean_cores": 0.02, "cpu_peak_cores": 0.05, "memory_peak_bytes": 2**26}
    write_history(folder, (minute(number, web, **usage) for number in range(now - 8 * 1440, now)))
    return folder


@pytest.fixture(scope="package")
def release(image, group_namespace, state_dir):
    sharing = SHARING | {"namespace": group_namespace.name}
    switches = {"sharing": sharing, "rightsizing": RIGHTSIZING, "amplification": AMPLIFICATION}
    with release_that_may_lend(image, state_dir) as made:
        made.values |= switches
        made.values["controller"] = {"settings": {"lease_duration": "6s"}, "resources": {"requests": {"cpu": "10m"}}}
        made.values["colocation"] = ACTIVE
        made.apply()
        made.ready_pod()
        made.controller = ControllerRelease(made.namespace)
        made.controller.wait_until_ready()
        yield made
        print(made.controller.logs())
    kubectl("annotate", "node/lab", f"{CPU_INFO_ANNOTATION}-", f"{NORMALIZATION_ANNOTATION}-")
