"""The chart, installed on the lab's cluster."""

import contextlib
import json

import pytest

from tests.support.agent import eventually
from tests.support.cluster import temporary_namespace
from tests.support.helm import CHART, helm


class Release:
    def __init__(self, namespace, image, state_dir):
        self.namespace = namespace
        repository, tag = image.split(":")
        self.values = {"image": {"repository": repository, "tag": tag}, "host": {"stateDir": str(state_dir)}}
        self.readers = {"readers": [{"namespace": namespace.name, "name": "default"}]}

    def apply(self, *flags, **values):
        values = {**self.values, "access": self.readers, **values}
        helm("upgrade", "--install", "cgpulse", CHART, "--namespace", self.namespace.name, *flags, values=values)

    def ready_pod(self):
        def current():
            generation = str(self.namespace.get("daemonset/cgpulse")["metadata"]["generation"])
            for each in self.pods():
                for status in each["status"].get("containerStatuses", ()):
                    if status["restartCount"]:
                        pytest.fail(f"The agent crashed: {status['lastState']}")
                if each["metadata"]["labels"].get("pod-template-generation") == generation:
                    assert any(status["ready"] for status in each["status"].get("containerStatuses", ())), each[
                        "status"
                    ]
                    return each
            return None

        return eventually(current, 120, 0.3)

    def pods(self):
        return json.loads(self.namespace.kubectl("get", "pods", "-lapp.kubernetes.io/name=cgpulse", "-ojson"))["items"]

    def uninstall(self, *flags):
        helm("uninstall", "cgpulse", "--namespace", self.namespace.name, "--ignore-not-found", *flags)


@contextlib.contextmanager
def temporary_release(image, state_dir):
    with temporary_namespace() as namespace:
        release = Release(namespace, image, state_dir)
        try:
            yield release
        finally:
            release.uninstall("--no-hooks")
