"""The controller as processes. With `lab_controller` they use the lab's API server, which calls them by URL."""

import contextlib
import json
import os
import re
import ssl
import sys

from tests.support.access import get
from tests.support.agent import CGPULSE, Agent, Scrape, eventually
from tests.support.cluster import kubectl, temporary_namespace
from tests.support.helm import PROJECT

NAME = "cgpulse-controller"
NEW_PODS = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}
NODE_STATUS = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["UPDATE"], "resources": ["nodes/status"]}


class Replica(Agent):
    def wait_until_ready(self, timeout):
        self.http, self.webhook = self._announced(r"HTTP on (\S+), webhooks on (\S+)\.\n(?s:.*) Ready\.\n", timeout)

    @property
    def is_leader(self):
        return self.scrape().value("cgpulse_controller_leader") == 1


def run_controller(*arguments, program=None, expects_traceback=False, shows_log=True):
    """Gives a replica once it is ready. `program` is a module that runs the command with features of its own."""
    command = [sys.executable, "-m", program] if program else [CGPULSE, "controller"]
    argv = [*command, "--http=127.0.0.1:0", "--webhook=127.0.0.1:0", *map(str, arguments)]
    return Replica.running(argv, 60, shows_log=shows_log, expects_traceback=expects_traceback, cwd=PROJECT)


class LabController:
    def __init__(self, namespace, stack, arguments, options):
        self.namespace = namespace  # Of its Lease and Secret.
        self._stack = stack
        self._arguments = (f"--kubeconfig={os.environ['KUBECONFIG']}", f"--namespace={namespace.name}", *arguments)
        self._options = options

    def start(self, *arguments):
        return self._stack.enter_context(run_controller(*self._arguments, *arguments, **self._options))

    def configuration(self, feature):
        return f"mutatingwebhookconfiguration/{feature}.{NAME}.{self.namespace.name}"

    def register(self, feature, replica, *rules, **fields):
        """Points the feature's webhook at a replica. The API server takes it up a moment later: use `eventually`."""
        webhook = {
            "name": f"{feature}.cgpulse.io",
            "clientConfig": {"url": f"https://{replica.webhook}"},
            "rules": rules,
            "admissionReviewVersions": ["v1"],
            "failurePolicy": "Ignore",
            "sideEffects": "NoneOnDryRun",
            "timeoutSeconds": 3,
            **fields,
        }
        name = self.configuration(feature)
        kind = {"apiVersion": "admissionregistration.k8s.io/v1", "kind": "MutatingWebhookConfiguration"}
        self._stack.callback(kubectl, "delete", "--ignore-not-found", name)
        manifest = {**kind, "metadata": {"name": name.partition("/")[2]}, "webhooks": [webhook]}
        kubectl("apply", "-f-", stdin=json.dumps(manifest))
        eventually(lambda: re.search(rf'"caBundle"(?s:.*)/{feature}"', kubectl("get", name, "-ojson")))


@contextlib.contextmanager
def lab_controller(*arguments, webhooks=None, **options):
    """Inside `minicluster exec`. `replica` is the first, which leads, and `start()` adds others.

    with lab_controller("--sharing-mode=active", webhooks={"sharing": NEW_PODS}) as controller:
        controller.replica.scrape()
    """
    with temporary_namespace() as namespace, contextlib.ExitStack() as stack:
        controller = LabController(namespace, stack, arguments, options)
        controller.replica = controller.start()
        for feature, rule in (webhooks or {}).items():
            controller.register(feature, controller.replica, rule)
        eventually(lambda: controller.replica.is_leader)
        yield controller


class ControllerRelease:
    """The controller that the chart has installed in this namespace."""

    _SELECTOR = "--selector=app.kubernetes.io/component=controller"

    def __init__(self, namespace):
        self.namespace = namespace

    def wait_until_ready(self):
        """Until it has a leader and its webhooks are registered."""
        self.namespace.kubectl("rollout", "status", f"deployment/{NAME}", "--timeout=120s")
        eventually(self.leader, 60, 0.3)
        eventually(lambda: all("caBundle" in each["webhooks"][0]["clientConfig"] for each in self.configurations()))

    def configurations(self):
        own = f"--selector=cgpulse.io/namespace={self.namespace.name}"
        return json.loads(kubectl("get", "mutatingwebhookconfigurations", own, "-ojson"))["items"]

    def pods(self):
        return json.loads(self.namespace.kubectl("get", "pods", self._SELECTOR, "-ojson"))["items"]

    def leader(self):
        """Its pod, or None."""
        name = self.namespace.get(f"lease/{NAME}")["spec"]["holderIdentity"].partition("_")[0]
        return next((each for each in self.pods() if each["metadata"]["name"] == name), None)

    def get(self, path, token=None, pod=None):
        address = f"{(pod or self.leader())['status']['podIP']}:9812"
        return get(address, path, token, ssl._create_unverified_context())

    def scrape(self, pod=None):
        """The leader's metrics, unless another pod is given."""
        return Scrape(self.get("/metrics", self.namespace.kubectl("create", "token", "default").strip(), pod).text)

    def logs(self):
        return self.namespace.kubectl("logs", self._SELECTOR, "--tail=-1", "--prefix")
