"""A user's own way into a cluster. kubectl alone handles their credential, so every kind of kubeconfig works."""

import contextlib
import json
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from collector.errors import UserError
from collector.kube.agent_pods import AGENT_LABELS, grpc_port
from collector.kube.audiences import node_audience

TOKEN_SECONDS = 600  # The least that Kubernetes grants.

_PATIENCE_SECONDS = {True: 300, False: 30}  # With and without a person who may have to log in.
_ROLE = "Ask to be bound to the chart's viewer Role in the namespace {}."


def checked_name(name: str, noun: str) -> str:
    """Also keeps kubectl from taking it for an option or a selector."""
    if not re.fullmatch(r"[a-z0-9][a-z0-9.-]{0,252}", name):
        raise UserError(f"{name[:100]!r} is not the name of a {noun}. Write it as `kubectl get {noun}s` lists it.")
    return name


class AgentPod(NamedTuple):
    namespace: str
    name: str
    port: int
    service_account: str


@dataclass(frozen=True)
class Kubectl:
    kubeconfig: str | None = None
    context: str | None = None
    is_attended: bool = True  # Then kubectl has the terminal, for its errors and for a plug-in's login prompt.

    def command(self, namespace: str | None, *arguments: str) -> list[str]:
        given = {"kubeconfig": self.kubeconfig, "context": self.context, "namespace": namespace}
        return ["kubectl", *(f"--{name}={value}" for name, value in given.items() if value), *arguments]

    def pinned(self) -> "Kubectl":
        """Stays with the current context, even if the user switches to another cluster while a command runs."""
        if not self.context:
            with contextlib.suppress(UserError):  # In a pod there is no context. Other failures show at the next call.
                current = replace(self, is_attended=False)._run(self.command(None, "config", "current-context"), "")
                return replace(self, context=current.strip())
        return self

    def locate(self, namespace: str | None, pods: Sequence[str]) -> tuple[str, str]:
        """The pods' namespace, which is by default the context's, and their node."""
        names = [checked_name(pod, "pod") for pod in pods]
        where = f"the namespace {checked_name(namespace, 'namespace')}" if namespace else "the context's namespace"
        answer = self._run(
            self.command(namespace, "get", "pods", *names, "--ignore-not-found", "--output=json"),
            f"Cannot look up {', '.join(names)} in {where}. That takes a working kubeconfig and the right to get "
            "pods there. With --node no lookup is needed.",
        )
        described = json.loads(answer or '{"items": []}')
        found = {pod["metadata"]["name"]: pod for pod in described.get("items", [described])}
        for name in names:
            if name not in found:
                raise UserError(
                    f"There is no pod {name} in {where}. Check the name and -n. For a deleted pod, add --node."
                )
            if not found[name]["spec"].get("nodeName"):
                raise UserError(f"The pod {name} is on no node yet. `kubectl describe pod` says why.")
        nodes = sorted({pod["spec"]["nodeName"] for pod in found.values()})
        if len(nodes) > 1:
            raise UserError(f"Those pods are on {', '.join(nodes)}, and an agent knows one node. Ask for each apart.")
        return found[names[0]]["metadata"]["namespace"], nodes[0]

    def check_reachable(self) -> None:
        """Fails in seconds where a proxy would wait for minutes."""
        self._run(
            self.command(None, "get", "--raw=/version", "--request-timeout=5s"),
            f"The cluster {self.context or 'of the kubeconfig'} does not answer. Check with: kubectl version",
        )

    def nodes_with_agents(self, namespace: str) -> list[str]:
        """Whether the agent is running or not."""
        checked_name(namespace, "namespace")
        output = "--output=jsonpath={.items[*].spec.nodeName}"
        answer = self._run(
            self.command(namespace, "get", "pods", f"--selector={AGENT_LABELS}", output),
            "Cannot look for the agents. That takes a working kubeconfig and the right to list pods in their "
            f"namespace. {_ROLE.format(namespace)}",
        )
        if not answer.strip():
            raise UserError(f"The namespace {namespace} has no agents. Give the chart's with --agent-namespace.")
        return sorted(set(answer.split()))

    def agent_on(self, node: str, namespace: str) -> AgentPod:
        """Looks in one namespace only: whoever may create pods in another could give them an agent's labels."""
        on_node = f"--field-selector=spec.nodeName={checked_name(node, 'node')}"
        checked_name(namespace, "namespace")
        answer = self._run(
            self.command(namespace, "get", "pods", f"--selector={AGENT_LABELS}", on_node, "--output=json"),
            f"Cannot look for the agent of {node}. That takes a working kubeconfig and the right to list pods in the "
            f"agents' namespace. {_ROLE.format(namespace)}",
        )
        pods = [pod for pod in json.loads(answer)["items"] if "deletionTimestamp" not in pod["metadata"]]
        if not pods:
            raise UserError(
                f"The namespace {namespace} has no agent on the node {node}. Check the node's name and the chart's "
                "nodeSelector, or give the chart's namespace with --agent-namespace."
            )
        pod = max(pods, key=_is_running)
        name = pod["metadata"]["name"]
        if not _is_running(pod):
            raise UserError(f"The agent on {node} is not running. See why: kubectl -n {namespace} describe pod {name}")
        if not (port := grpc_port(pod)):
            raise UserError(f"The agent's pod {name} has no port named grpc. Declare it as the chart does.")
        return AgentPod(namespace, name, port, pod["spec"]["serviceAccountName"])

    def token(self, namespace: str, service_account: str, node: str) -> str:
        limits = f"--audience={node_audience(node)}", f"--duration={TOKEN_SECONDS}s"
        checked_name(namespace, "namespace")
        return self._run(
            self.command(namespace, "create", "token", checked_name(service_account, "serviceaccount"), *limits),
            f"Cannot make a token of the service account {namespace}/{service_account}. That takes the right to "
            "create serviceaccounts/token for it, which the chart's viewer Role gives for its own. Name one of yours "
            "with --service-account, or give --token-file if the agents take a shared token.",
        )

    def _run(self, command: list[str], failure: str) -> str:
        terminal: Any = None if self.is_attended else subprocess.DEVNULL
        patience = _PATIENCE_SECONDS[self.is_attended]
        try:
            return subprocess.check_output(command, stdin=terminal, stderr=terminal, text=True, timeout=patience)
        except FileNotFoundError:
            raise UserError(
                "Reaching an agent through the cluster takes kubectl, which is not on the PATH. "
                "Install it, or give the agent's address with --grpc."
            ) from None
        except subprocess.SubprocessError:
            raise UserError(failure) from None


def _is_running(pod: dict[str, Any]) -> bool:
    return any("running" in status["state"] for status in pod["status"].get("containerStatuses", ()))
