"""cgpulse recommend: requests for each workload, from Prometheus, a file or the agents' history."""

import asyncio
import contextlib
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import click

from collector.cli.options import TIME, Parsed, names_option, output_option, token_for_nodes, was_typed, with_ways
from collector.cli.reach import ClusterOptions, Endpoint
from collector.cli.recommend import from_csv, records
from collector.cli.recommend.advice import Advice, Prices, Total, by_namespace
from collector.cli.recommend.adviser import ESTIMATORS, Adviser
from collector.cli.recommend.inventory import Inventory
from collector.cli.recommend.pools import Pools
from collector.cli.recommend.table import Table
from collector.cli.recommend.tracks import Scope, Sink, Window
from collector.cli.signals import unwind_on_signals
from collector.cli.text import counted, for_terminal
from collector.cli.usage_csv import from_csv_option
from collector.config import BadValue, Syntax, duration_between
from collector.errors import UserError
from collector.kube.kubectl import Kubectl
from collector.policy.quantity import parse_decimal
from collector.policy.rightsizing.summary import MINUTE

_FOR_PROMETHEUS = ("step", "matchers", "bearer_file", "headers", "ca_file")
_FOR_AGENTS = (
    "grpc",
    "token_file",
    "tls",
    "ca",
    "cert",
    "key",
    "server_name",
    "node",
    "agent_namespace",
    "service_account",
)
_WITHOUT_AGENTS = "With no agents installed, use --from-prometheus URL or --from-csv FILE."


def _parse_price(text: str) -> float:
    if (price := parse_decimal(text)) is None or not 0 <= price < 1e9:
        raise BadValue(f"{text[:40]!r} is not a price. Write a plain number, such as 0.031.")
    return float(price)


_PRICE = Parsed(Syntax("PRICE", _parse_price))
_LAST, _STEP = Parsed(duration_between("1h", "15d")), Parsed(duration_between("1m", "1h"))


@click.command("recommend")
@from_csv_option(required=False)
@click.option("--from-prometheus", "url", metavar="URL", help="A Prometheus that scrapes the kubelets' cAdvisor.")
@names_option("-n", "--namespace", "namespaces", help="Only this namespace.")
@names_option("-w", "--workload", "workloads", help="Only workloads, or bare series, of this name.")
@names_option("-c", "--container", "containers", help="Only containers of this name.")
@click.option("--last", type=_LAST, default="14d", show_default=True, help="How much history to fetch, up to 15d.")
@click.option("--end", type=TIME, help="When that history ends.  [default: now]")
@output_option("table", "json", "csv", "patches")
@click.option("--totals", is_flag=True, help="Only the totals, a row for each namespace.")
@click.option("--cpu-price", type=_PRICE, help="Of a core for an hour.")
@click.option("--memory-price", type=_PRICE, help="Of a GiB for an hour.")
@click.option("--currency", default="$", show_default=True, metavar="SIGN", help="What the table puts before money.")
@click.option(
    "--estimator",
    type=click.Choice(ESTIMATORS, case_sensitive=False),
    default="Calibrated",
    show_default=True,
    help="OOM runs beside it, and the larger answer counts.",
)
@click.option("--estimator-config", "config", multiple=True, metavar="KEY=VALUE", help="As in the estimator's config.")
@click.option("--step", type=_STEP, default="5m", show_default=True, help="Prometheus: the time that CPU is a mean of.")
@click.option("--prometheus-selector", "matchers", multiple=True, metavar="LABELS", help='Such as cluster="prod".')
@click.option("--prometheus-token-file", "bearer_file", metavar="FILE", help="Present this bearer token.")
@click.option(
    "--prometheus-header", "headers", multiple=True, metavar="HEADER", help="'Name: value', or @FILE of them."
)
@click.option("--prometheus-ca-file", "ca_file", metavar="FILE", help="Trust this PEM authority, not the public ones.")
@click.option("--no-cluster", is_flag=True, help="Do not ask kubectl's cluster for requests, limits and replicas.")
@with_ways
def command(cluster: ClusterOptions, direct: Endpoint, path: str | None, url: str | None, **given: Any) -> None:
    """Recommend CPU and memory requests for each workload, and say what they would save.

    The history comes from Prometheus, from a file, from the agent at --grpc, or by default from the agents on all nodes
    of kubectl's cluster. Nothing is changed.
    """
    _check_usage(cluster, path, url, given)
    scope = Scope(given["namespaces"], given["workloads"], given["containers"])
    window = Window.of(given["last"], given["end"], round(given["step"]) if url else MINUTE, time.time())
    adviser = Adviser(given["estimator"], given["config"])
    pools, notices = Pools(scope, adviser.samplings), list[str]()
    kubectl = None if given["no_cluster"] else Kubectl(cluster.kubeconfig, cluster.context)
    is_named = bool(cluster.kubeconfig or cluster.context) and (path, url) != (None, None)
    inventory = Inventory(kubectl, scope.namespaces, notices.append, is_required=is_named)
    unwind_on_signals()
    try:
        if path is not None:
            from_csv.read(path, inventory, pools.add, notices.append)
        elif url is not None:
            _read_prometheus(url, given, scope, window, inventory, pools.add, notices.append)
        else:
            _read_agents(cluster, direct, scope, window, inventory, pools.add, notices.append)
        if not pools:
            raise UserError(
                "There is no history of such containers in that time. Check any -n, -w, -c, --last and --end."
            )
        advice = [
            adviser.advise(subject, pool, inventory.template(subject), pools.end) for subject, pool in pools.items()
        ]
        if any(each.template for each in advice):
            notices.append(f"Replicas, limits and missing requests are from the context {inventory.context}.")
        if inventory.may_miss_sharing and given["output"] == "patches":
            notices.append("Leave out any members of a sharing group. Finding them takes the right to list webhooks.")
        _show(advice, given, notices.append)
    finally:
        for notice in dict.fromkeys(notices):
            click.echo(for_terminal(notice), err=True)


def _check_usage(cluster: ClusterOptions, path: str | None, url: str | None, given: Mapping[str, Any]) -> None:
    def refuse(names: Sequence[str], why: str) -> None:
        for parameter in click.get_current_context().command.params:
            if parameter.name in names and was_typed(parameter.name):
                raise click.UsageError(f"{parameter.opts[-1]} {why}")

    if "" in (path, url, *vars(cluster).values()):  # Such as an unset shell variable, which must not mean the default.
        raise click.UsageError("An option is empty. Give it a value, or leave it out.")
    if path:
        refuse(("url", "last", "end"), "does not go with --from-csv, which reads all of a file.")
    if path or url:
        refuse(_FOR_AGENTS, "is for the agents' history. Give one source.")
    if not url:
        refuse(_FOR_PROMETHEUS, "is for --from-prometheus.")
    if (given["cpu_price"] is None) != (given["memory_price"] is None):
        raise click.UsageError("Money takes both --cpu-price and --memory-price. Give 0 for one that is free.")
    if given["output"] == "patches":
        refuse(("totals",), "does not go with patches.")


def _read_prometheus(
    url: str,
    given: Mapping[str, Any],
    scope: Scope,
    window: Window,
    inventory: Inventory,
    sink: Sink,
    notify: Callable[[str], None],
) -> None:
    from collector.cli.recommend.from_prometheus import Prometheus
    from collector.cli.recommend.prometheus_api import Access, PrometheusApi
    from collector.cli.recommend.promql import parse_matchers

    matchers = [matcher for text in given["matchers"] for matcher in parse_matchers(text)]
    api = PrometheusApi(Access(url, given["bearer_file"], given["headers"], given["ca_file"]), notify)
    inventory.load()  # Now, since a login would garble the bar.
    with _progress("Reading Prometheus") as advance:
        asyncio.run(Prometheus(api, matchers, scope, window, round(given["step"]), inventory).read(sink, advance))


def _read_agents(
    cluster: ClusterOptions,
    direct: Endpoint,
    scope: Scope,
    window: Window,
    inventory: Inventory,
    sink: Sink,
    notify: Callable[[str], None],
) -> None:
    from collector.cli.recommend.from_agents import Agents, Nodes

    agents = Agents(scope, window, inventory, sink)
    # With --grpc, the options for a kubeconfig say only where the workloads are looked up.
    is_routed = (
        (cluster.node or cluster.agent_namespace or cluster.service_account) if was_typed("grpc") else cluster.any_given
    )
    if not (direct.is_default or is_routed):
        with _progress("Reading the agent") as advance:
            agents.read_one(direct, advance)
        return
    token_file = token_for_nodes(direct)
    try:
        nodes = Nodes.find(cluster)
    except UserError as error:
        raise UserError(f"{error}\n{_WITHOUT_AGENTS}") from None
    inventory.load()
    with _progress(f"Reading {counted(len(nodes.names), 'node')}") as advance:
        failures = agents.read_nodes(nodes, token_file, advance)
    if len(failures) == len(nodes.names):
        raise UserError(f"No agent answered, of {', '.join(failures)}.\n{next(iter(failures.values()))}")
    if failures:
        notify(f"Missing the history of {len(failures)} of {len(nodes.names)} nodes: {', '.join(failures)}.")
        for node, cause in list(failures.items())[:5]:
            notify(f"  {node}: {' '.join(cause.split())}")


@contextlib.contextmanager
def _progress(label: str) -> Iterator[Callable[[float], None]]:
    """Gives a function that takes the share that is done."""
    with click.progressbar(length=1000, label=label, file=sys.stderr, hidden=not sys.stderr.isatty()) as bar:
        yield lambda share: bar.update(round(1000 * share) - bar.pos)
        bar.update(1000 - bar.pos)


def _show(advice: Sequence[Advice], given: Mapping[str, Any], notify: Callable[[str], None]) -> None:
    prices = None if given["cpu_price"] is None else Prices(given["cpu_price"], given["memory_price"])
    present = by_namespace((each for each in advice if not each.is_gone), prices)
    if given["output"] in ("json", "csv"):
        if given["totals"]:
            rows = [records.of_namespace(name, Total.of(group), prices) for name, group in present.items()]
        else:
            rows = [
                records.of_container(each, prices) for group in by_namespace(advice, prices).values() for each in group
            ]
        click.echo(records.as_json(rows) if given["output"] == "json" else records.as_csv(rows), nl=False)
        return
    if gone := sum(each.is_gone for each in advice):
        notify(f"Left out {counted(gone, 'container')} no longer running, which -o json and -o csv list.")
    if given["output"] == "patches":
        from collector.cli.recommend.patches import as_patches

        click.echo(as_patches([each for group in present.values() for each in group], notify), nl=False)
    elif present:
        table = Table(shutil.get_terminal_size((100, 24)).columns, prices, for_terminal(given["currency"]))
        totals = list(table.totals(present))
        parts = [] if given["totals"] and totals else [table.containers(present)]  # They say why there is no total.
        click.echo("\n\n".join(filter(None, map("\n".join, [*parts, totals]))))
