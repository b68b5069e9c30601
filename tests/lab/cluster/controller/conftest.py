"""One release with all four switches active, for every test here. Each leaves it as it found it."""

import importlib.util

import pytest

from collector.controller.feature import FEATURES
from collector.policy.nodes import NORMALIZATION_ANNOTATION
from collector.policy.normalization import CPU_INFO_ANNOTATION
from tests.support.cluster import kubectl, temporary_namespace
from tests.support.colocation_chart import ACTIVE, release_that_may_lend
from tests.support.controller import ControllerRelease

SHARING = {
    "mode": "active",
    "labels": {"shared": "slice"},
    "hold": "2s",
}

RIGHTSIZING = {
    "mode": "active",
}

AMPLIFICATION = {
    "mode": "active",
}


@pytest.fixture(scope="package")
def group_namespace():
    with temporary_namespace() as made:
        yield made


@pytest.fixture(scope="package")
def release(image, group_namespace, tmp_path_factory):
    sharing = SHARING | {"namespace": group_namespace.name}
    switches = {"sharing": sharing, "rightsizing": RIGHTSIZING, "amplification": AMPLIFICATION}
    with release_that_may_lend(image, tmp_path_factory.mktemp("state")) as made:
        made.values |= {name: each for name, each in switches.items() if importlib.util.find_spec(FEATURES[name])}
        made.values["controller"] = {"settings": {"lease_duration": "6s"}, "resources": {"requests": {"cpu": "10m"}}}
        made.values["colocation"] = ACTIVE
        made.apply()
        made.ready_pod()
        made.controller = ControllerRelease(made.namespace)
        made.controller.wait_until_ready()
        yield made
        print(made.controller.logs())
    kubectl("annotate", "node/lab", f"{CPU_INFO_ANNOTATION}-", f"{NORMALIZATION_ANNOTATION}-")
