"""Decides which agent a command talks to: the one at an address, or a node's, through the cluster."""

import contextlib
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

import click

from collector.cli.signals import unwind_on_signals
from collector.client import AsyncClient, Client, ClientError, Selector
from collector.errors import UserError

if TYPE_CHECKING:
    from collector.kube.kubectl import Kubectl

AnyClient = TypeVar("AnyClient", Client, AsyncClient)

AGENT_NAMESPACE = "cgpulse"


@dataclass(frozen=True)
class Endpoint:
    address: str
    credentials: Mapping[str, Any] = field(default_factory=dict)
    description: str = ""  # For messages, where the address would tell the user nothing.
    is_default: bool = False  # The user named no agent.

    def connect(self, kind: type[AnyClient]) -> AnyClient:
        client = kind(self.address, **self.credentials)
        client.address = self.description or self.address
        return client


@dataclass(frozen=True)
class ClusterOptions:
    node: str | None
    kubeconfig: str | None
    context: str | None
    agent_namespace: str | None
    service_account: str | None

    @property
    def any_given(self) -> bool:
        return any(value is not None for value in vars(self).values())


def is_elsewhere(local: Endpoint, wanted: Selector, *, reads_events: bool = False) -> bool:
    """Whether to look for these pods in the cluster, when the user has named neither an agent nor a cluster."""
    try:
        with local.connect(Client) as client:
            pods = Selector(namespaces=wanted.namespaces, pods=wanted.pods)
            # A pod that was killed for good has no cgroups left, but its events are still here.
            is_here = bool(client.targets(pods) or (reads_events and client.events(pods, limit=1)))
    except ClientError:
        return True
    return not is_here and shutil.which("kubectl") is not None


@contextlib.contextmanager
def through_cluster(
    options: ClusterOptions, wanted: Selector, token_file: str | None
) -> Iterator[tuple[Endpoint, str | None]]:
    """Also gives the namespace in which the pods were found, if they were looked up."""
    kubectl = kubectl_for(options)
    namespace, node = None, options.node
    if node is None:
        if not wanted.pods or len(wanted.namespaces) > 1:
            raise UserError("Each agent knows one node. Say which, with -n NAMESPACE POD or with --node.")
        namespace, node = kubectl.locate(next(iter(wanted.namespaces), None), wanted.pods)
    unwind_on_signals()
    with through_tunnel(kubectl, node, options, token_file) as endpoint:
        yield endpoint, namespace


def kubectl_for(options: ClusterOptions) -> "Kubectl":
    from collector.kube.kubectl import Kubectl

    if "" in vars(options).values():  # Such as an unset shell variable, which must not mean another cluster.
        raise click.UsageError("An option for reaching the cluster is empty.")
    if options.service_account and "/" not in options.service_account:
        raise click.UsageError("Write --service-account as NAMESPACE/NAME.")
    return Kubectl(options.kubeconfig, options.context).pinned()


@contextlib.contextmanager
def through_tunnel(
    kubectl: "Kubectl", node: str, options: ClusterOptions, token_file: str | None
) -> Iterator[Endpoint]:
    from collector.kube.tunnel import Route, open_tunnel

    route = Route(kubectl, node, options.agent_namespace or AGENT_NAMESPACE, options.service_account, not token_file)
    with open_tunnel(route) as entrance:
        credentials = {"token_file": token_file or entrance.token_file, "timeout": 30}
        yield Endpoint(f"unix:{entrance.socket}", credentials, f"{node} (through the API server)")
