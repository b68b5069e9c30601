"""cgpulse cleanup: switch things off across a cluster, and undo what they wrote."""

import asyncio

import click

from collector.cleanup.job import SWITCHES, Job, Scope, Switch
from collector.cleanup.steps import clean, clean_as_hook
from collector.cli.options import DURATION
from collector.cli.signals import unwind_on_signals
from collector.cli.text import for_terminal
from collector.errors import first_user_error
from collector.kube.admin import as_user
from collector.kube.fleet import Borrower, Release
from collector.kube.kubectl import Kubectl
from collector.policy.nodes import LENDING_ANNOTATION
from collector.policy.resources import PROFILES, describe


@click.command("cleanup")
@click.option("--release", metavar="NAMESPACE/NAME", help="Only this release of the chart, and its nodes.")
@click.option("--only", type=click.Choice(SWITCHES), multiple=True, help="Only this switch. It may be repeated.")
@click.option("-l", "--selector", metavar="LABELS", help="Only lending on the nodes with these labels.")
@click.option("--profile", type=click.Choice(list(PROFILES)), help="Also remove its resources if others wrote them.")
@click.option("--wait", type=DURATION, default="0s", help="How long to wait for borrowers to end.")
@click.option("--dry-run", is_flag=True, help="Say what would be done, and write nothing.")
@click.option("--kubeconfig", metavar="FILE", help="By default the one that kubectl uses.")
@click.option("--context", metavar="NAME", help="By default the kubeconfig's current one.")
@click.option("--as-hook", is_flag=True, hidden=True)
def command(
    release: str | None,
    only: tuple[Switch, ...],
    selector: str | None,
    profile: str | None,
    wait: float,
    dry_run: bool,
    kubeconfig: str | None,
    context: str | None,
    as_hook: bool,
) -> None:
    """Switch off lending and the controller's work across the cluster, and undo what they wrote.

    No pod is ever deleted. While borrowers remain, it stops new lending, lists them and exits with 3.
    """
    # Such as an unset shell variable, which must not mean every node or another cluster.
    if any(text is not None and not text.strip() for text in (release, selector, kubeconfig, context)):
        raise click.UsageError("An option is empty. Give it a value, or leave it out.")
    if release and (release.count("/") != 1 or "" in release.split("/")):
        raise click.UsageError("Write --release as NAMESPACE/NAME, from `helm list --all-namespaces`.")
    if selector and {*only} - {"colocation"}:
        raise click.UsageError("--selector ends lending only: the controller serves every node. Leave out one option.")
    named = Release(*release.split("/")) if release else None
    scope = Scope(named, selector or "", PROFILES.get(profile or ""), only or SWITCHES)
    kubectl = Kubectl(kubeconfig, context).pinned()

    async def run() -> list[Borrower]:
        async with as_user(kubectl) as api:
            if kubectl.context:
                _say(f"In the context {kubectl.context}:")
            return await (clean_as_hook if as_hook else clean)(Job(api, scope, _say, dry_run), wait)

    unwind_on_signals()
    with first_user_error():
        holding = asyncio.run(run())
    if holding:
        _report(holding, is_dry_run=dry_run)
        raise SystemExit(3)
    _say("Dry run: nothing was written." if dry_run else "Done.")


def _say(line: str) -> None:
    click.echo(for_terminal(line))


def _report(holding: list[Borrower], *, is_dry_run: bool) -> None:
    rows = sorted(
        (
            pod.node_name or "",
            pod.key,
            "/".join(pod.workload),
            describe("cpu", pod.lent_request.cpu),
            describe("memory", pod.lent_request.memory),
        )
        for pod, _ in holding
    )
    rows.insert(0, ("NODE", "POD", "OWNER", "CPU", "MEMORY"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    _say("These borrowers still hold lent capacity:")
    for row in rows:
        _say("  " + "  ".join(map(str.ljust, row, widths)).rstrip())
    _say("Let them finish (see --wait) or delete them, then run this again.")
    if not is_dry_run:
        _say(f"To go on lending instead: kubectl annotate nodes --all {LENDING_ANNOTATION}-")
