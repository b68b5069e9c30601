"""Server-side dry runs on the lab's cluster, with real tokens."""

import json
import os
from pathlib import Path

from lightkube import KubeConfig
from lightkube.config import client_adapter

from collector.policy.eviction_api import eviction_body
from collector.policy.pods import Pod
from tests.support.agent import eventually
from tests.support.cluster import kubectl

ADMITTED = ""


class Caller:
    """Its calls return the refusal's message."""

    def __init__(self, token=None):
        config = KubeConfig.from_file(Path(os.environ["KUBECONFIG"])).get()
        config.user.token = token or config.user.token
        self._client = client_adapter.Client(config, client_adapter.ConnectionParams(trust_env=False))

    def ask(self, method, path, body):
        headers = {"Content-Type": f"application/{'merge-patch+' if method == 'PATCH' else ''}json"}
        reply = self._client.request(method, path, content=json.dumps(body), headers=headers, params={"dryRun": "All"})
        return ADMITTED if reply.is_success else reply.json()["message"]

    def patch_status(self, node, **patch):
        return self.ask("PATCH", f"api/v1/nodes/{node}/status", patch)

    def advertise(self, node, values):
        return self.patch_status(node, status={"capacity": values, "allocatable": values})

    def create(self, namespace, kind, body):
        return self.ask("POST", f"api/v1/namespaces/{namespace}/{kind}", body)

    def evict(self, namespace, name, change=lambda body: body):
        body = eviction_body(Pod.from_api(namespace.get(f"pod/{name}")), 1)
        return self.create(namespace.name, f"pods/{name}/eviction", change(body))


def event(kind, name, namespace=None, host="here", component="cgpulse"):
    return {
        "metadata": {"name": "some.event"},
        "involvedObject": {"apiVersion": "v1", "kind": kind, "name": name, "namespace": namespace},
        "source": {"component": component, "host": host},
    }


def type_errors(namespace):
    """In the admission policies of the release that is there."""

    def statuses():
        policies = json.loads(kubectl("get", "validatingadmissionpolicies", "--output=json"))["items"]
        found = [each.get("status", {}) for each in policies if each["metadata"]["name"].endswith(namespace.name)]
        return all("observedGeneration" in each for each in found) and found

    return [each["typeChecking"] for each in eventually(statuses) if each.get("typeChecking")]
