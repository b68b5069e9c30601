"""The chart, installed on the lab's cluster."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.agent import eventually
from tests.support.cluster import kubectl, temporary_namespace
from tests.support.helm import CHART, HelmError, helm

RIGHTSIZING_CRDS = ("effectiveverticalpodautoscalers.autoscaling.crane.io", "usagecheckpoints.cgpulse.io")
CLUSTER_KINDS = (
    "clusterroles,clusterrolebindings,validatingadmissionpolicies,validatingadmissionpolicybindings,"
    "mutatingwebhookconfigurations"
)


def cleanup(*arguments):
    command = [Path(sys.executable).with_name("cgpulse"), "cleanup", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def remove_releases(namespace, *names):
    """Whatever their state, and with no cleanup of the nodes."""
    parts = kubectl("get", CLUSTER_KINDS, f"--selector=cgpulse.io/namespace={namespace.name}", "--output=name").split()
    if policies := [each for each in parts if each.startswith("validating")]:
        kubectl("patch", *policies, "--type=merge", '--patch={"metadata": {"finalizers": null}}')
        kubectl("delete", *policies, "--ignore-not-found", "--wait=false")

    def remove():
        try:
            for name in names:
                helm("uninstall", name, "--namespace", namespace.name, "--ignore-not-found", "--no-hooks")
        except HelmError as error:  # A guard holds for a second after it has gone.
            raise AssertionError(error) from None
        return not parts or kubectl("delete", *parts, "--ignore-not-found", "--wait=false") is not None

    eventually(remove, 30, 0.5)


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

    def cluster_objects(self):
        return {name for name in kubectl("get", CLUSTER_KINDS, "--output=name").split() if self.namespace.name in name}

    def kill_agent(self):
        """The kubelet starts it again: at once the first time, and then with a back-off."""
        [pod] = self.pods()
        container_id = pod["status"]["containerStatuses"][0]["containerID"].partition("//")[2]
        tasks = subprocess.check_output(["ctr", "-n", "k8s.io", "tasks", "ls"], text=True).splitlines()
        [pid] = (line.split()[1] for line in tasks if line.startswith(container_id))
        os.kill(int(pid), signal.SIGKILL)

    def uninstall(self, *flags):
        helm("uninstall", "cgpulse", "--namespace", self.namespace.name, "--ignore-not-found", *flags)


@contextlib.contextmanager
def temporary_release(image, state_dir):
    with temporary_namespace() as namespace:
        release = Release(namespace, image, state_dir)
        try:
            yield release
        finally:
            remove_releases(namespace, "cgpulse")
            # They outlive the release, and would keep the next one out.
            kubectl("delete", "crd", "--ignore-not-found", *RIGHTSIZING_CRDS)
