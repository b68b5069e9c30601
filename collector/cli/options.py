"""Options that the commands which look at an agent share."""

import functools
import logging
import re
from dataclasses import fields, replace
from datetime import datetime
from typing import Any, get_args

import click
from click.core import ParameterSource

from collector.cli.decorators import Command, Decorator, with_options
from collector.cli.reach import AGENT_NAMESPACE, ClusterOptions, Endpoint, is_elsewhere, through_cluster
from collector.client import Client, Selector
from collector.client.model import Kind
from collector.config import ADDRESS, SETTINGS, BadValue, Syntax, parse_duration

_TLS_OPTIONS = ("tls", "ca", "cert", "key", "server_name")


class Parsed(click.ParamType[Any]):
    """A value that is written as it is in the agent's settings."""

    def __init__(self, syntax: Syntax) -> None:
        self.name = syntax.metavar
        self._parse = syntax.parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value.strip())
        except BadValue as error:
            self.fail(str(error), param, ctx)


def _parse_time(text: str) -> float:
    try:
        seconds = (
            float(text) if re.fullmatch(r"[0-9]{9,}(\.[0-9]*)?", text) else datetime.fromisoformat(text).timestamp()
        )
    except (ValueError, OverflowError):
        seconds = 0
    if not 0 < seconds < 1e10:
        raise BadValue(f"{text!r} is not a time. Write one like 2026-03-01, 2026-03-01T09:30Z, or Unix seconds.")
    return seconds


DURATION = Parsed(Syntax("DURATION", parse_duration))
TIME = Parsed(Syntax("TIME", _parse_time))


def names_option(*flags: str, help: str, metavar: str = "NAME", commas: bool = True) -> Decorator:
    """An option that may be repeated, or hold a list with commas."""

    def split(_context: click.Context, _parameter: click.Parameter, given: tuple[str, ...]) -> tuple[str, ...]:
        names = tuple(name.strip() for text in given for name in text.split(",")) if commas else given
        if not all(names):  # Such as an unset shell variable, which must not select everything.
            raise click.BadParameter("a name is empty.")
        return names

    return click.option(*flags, multiple=True, callback=split, metavar=metavar, help=help)


def _not_empty(_context: click.Context, _parameter: click.Parameter, name: str | None) -> str | None:
    if name == "":
        raise click.BadParameter("the name is empty.")
    return name


pod_argument = click.argument("pod", required=False, callback=_not_empty)
namespace_option = click.option("-n", "--namespace", callback=_not_empty, metavar="NAME", help="The pod's namespace.")


def output_option(*formats: str) -> Decorator:
    return click.option("-o", "--output", type=click.Choice(formats), default=formats[0], show_default=True)


def with_client(command: Command) -> Command:
    """As `with_endpoint`, but passes the command a `client`."""
    return with_endpoint(_connected(command))


def with_direct_client(command: Command) -> Command:
    """For a command about this host, which has no use for an agent elsewhere in a cluster."""

    @functools.wraps(command)
    def direct(**given: Any) -> None:
        endpoint = _direct_endpoint(given)
        _connected(command)(endpoint=endpoint, **given)

    return _with_address(direct)


def with_endpoint(command: Command) -> Command:
    """Adds the options that say which agent to call and how, and passes the command an `endpoint`.

    Below `with_selector`, or in a command with a `pod` and a `namespace`, those also lead to the pod's agent.
    """

    @functools.wraps(command)
    def reached(cluster: ClusterOptions, direct: Endpoint, **given: Any) -> None:
        wanted = given.get("selector") or Selector(
            namespaces=_listed(given.get("namespace")), pods=_listed(given.get("pod"))
        )
        may_be_elsewhere = direct.is_default and wanted.pods
        reads_events = "event_kinds" in given
        if not (cluster.any_given or (may_be_elsewhere and is_elsewhere(direct, wanted, reads_events=reads_events))):
            command(endpoint=direct, **given)
            return
        with through_cluster(cluster, wanted, token_for_nodes(direct)) as (endpoint, namespace):
            # The node may have a pod of the same name in another namespace.
            if namespace and "selector" in given:
                given["selector"] = replace(wanted, namespaces=(namespace,))
            elif namespace:
                given["namespace"] = namespace
            command(endpoint=endpoint, **given)

    return with_ways(reached)


def token_for_nodes(direct: Endpoint) -> str | None:
    """The token's file to use through a cluster. Refuses the options that have no meaning there."""
    if any(map(was_typed, ("grpc", *_TLS_OPTIONS))):
        raise click.UsageError("--grpc and the --tls options are for an address, not for a way through a cluster.")
    # One from the environment is meant for the local agent, and must not travel to a node.
    return direct.credentials["token_file"] if was_typed("token_file") else None


def with_ways(command: Command) -> Command:
    """Adds the options of both ways to an agent, and passes the command a `cluster` and a `direct` to choose from."""

    @functools.wraps(command)
    def gathered(**given: Any) -> None:
        cluster = ClusterOptions(**{field.name: given.pop(field.name) for field in fields(ClusterOptions)})
        direct = _direct_endpoint(given)
        command(cluster=cluster, direct=direct, **given)

    options: list[Decorator] = [
        click.option("--node", metavar="NAME", help="Reach this node's agent through the cluster, with kubectl."),
        click.option("--kubeconfig", metavar="FILE", help="As in kubectl."),
        click.option("--context", metavar="NAME", help="As in kubectl."),
        click.option("--agent-namespace", metavar="NAME", help=f"Where the agents run.  [default: {AGENT_NAMESPACE}]"),
        click.option(
            "--service-account",
            metavar="NAMESPACE/NAME",
            help="See what this account may see.  [default: the chart's viewer]",
        ),
    ]
    return with_options(_with_address(gathered), options)


def _listed(name: str | None) -> tuple[str, ...]:
    return () if name is None else (name,)


def was_typed(parameter: str) -> bool:
    return click.get_current_context().get_parameter_source(parameter) is ParameterSource.COMMANDLINE


def _connected(command: Command) -> Command:
    @functools.wraps(command)
    def connected(endpoint: Endpoint, **given: Any) -> None:
        logging.basicConfig(format="%(message)s")
        with endpoint.connect(Client) as client:
            command(client=client, **given)

    return connected


def _direct_endpoint(given: dict[str, Any]) -> Endpoint:
    """Takes the options of `_with_address` out of `given`."""
    credentials = {name: given.pop(name) for name in ("token_file", *_TLS_OPTIONS)}
    is_default = click.get_current_context().get_parameter_source("grpc") is ParameterSource.DEFAULT
    return Endpoint(str(given.pop("grpc")), credentials, is_default=is_default)


def _with_address(command: Command) -> Command:
    grpc, token_file = SETTINGS["grpc"], SETTINGS["token_file"]
    options: list[Decorator] = [
        click.option(
            grpc.flag,
            type=Parsed(ADDRESS),
            envvar=grpc.variable,
            default=grpc.default_text,
            show_default=True,
            help="The agent's gRPC address.",
        ),
        click.option(token_file.flag, envvar=token_file.variable, metavar="FILE", help="Present this bearer token."),
        click.option("--tls", is_flag=True, help="Use TLS. Each --tls-* option implies it."),
        click.option("--tls-ca-file", "ca", metavar="FILE", help="Trust this PEM authority, not the public ones."),
        click.option("--tls-cert-file", "cert", metavar="FILE", help="Present this PEM certificate."),
        click.option("--tls-key-file", "key", metavar="FILE", help="That certificate's PEM private key."),
        click.option("--tls-server-name", "server_name", metavar="NAME", help="The name in the agent's certificate."),
    ]
    return with_options(command, options)


def with_selector(command: Command) -> Command:
    """Adds the options that choose targets, and passes the command a `selector`."""

    @functools.wraps(command)
    def selected(**given: Any) -> None:
        lists = {name: given.pop(name) for name in ("paths", "subtrees", "kinds", "namespaces", "pods", "containers")}
        lists["pods"] += _listed(given.pop("pod"))
        command(selector=Selector(label_selector=",".join(given.pop("labels")), **lists), **given)

    options = [
        pod_argument,
        # Unlike Kubernetes' names, a path may hold a comma.
        names_option("--path", "paths", commas=False, metavar="PATH", help="This cgroup, such as /system.slice."),
        names_option("--subtree", "subtrees", commas=False, metavar="PATH", help="This cgroup and all below it."),
        names_option("-k", "--kind", "kinds", metavar="KIND", help=f"Any of {', '.join(get_args(Kind))}."),
        names_option("-n", "--namespace", "namespaces", help="Pods in this namespace."),
        names_option("-p", "--pod", "pods", help="This pod and its containers."),
        names_option("-c", "--container", "containers", help="Containers of this name."),
        click.option("-l", "--selector", "labels", multiple=True, metavar="LABELS", help="Pod labels, as in kubectl."),
    ]
    return with_options(selected, options)
