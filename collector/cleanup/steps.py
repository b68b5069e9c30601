"""The order of a cleanup. Each step can be repeated, so one that was interrupted can be run again."""

from dataclasses import replace

from collector.cleanup import amplification, chart, controller, resized
from collector.cleanup.job import Job, Scope, listed
from collector.cleanup.lending import Lending
from collector.kube.admin import Forbidden
from collector.kube.fleet import Borrower
from collector.kube.parts import BINDINGS, KINDS, Part, parts


async def clean(job: Job, wait: float = 0) -> list[Borrower]:
    """Returns the borrowers that are still in the way after `wait` seconds. Until none is, only lending is touched."""
    scope, found = job.scope, await parts(job.api, *KINDS)
    ending = [each for each in found if each.switch in scope.switches and scope.ends(each.release)]
    lending = Lending(job)
    was_lent = "colocation" in scope.switches and await lending.find()
    if was_lent and (holding := await lending.withdraw(wait)):
        return holding
    await resized.name_pods(job, ending)
    await chart.revoke(job, ending)
    was_amplified = _ends_amplification(scope, found) and await amplification.restore(job)
    if was_lent:
        await lending.lift_stop()
    await controller.remove_idle(job, found, ending)
    await chart.dismiss_hook(job, ending)
    if not (ending or was_lent or was_amplified):
        job.say(f"Found nothing to undo{f' on {listed(lending.nodes)}' if lending.nodes else ''}.")
    return []


def _ends_amplification(scope: Scope, found: list[Part]) -> bool:
    """A controller serves every node, so they are left alone while the only one that amplifies goes on."""
    releases = {each.release for each in found if each.switch == "amplification"}
    return "amplification" in scope.switches and not scope.selector and (not releases or any(map(scope.ends, releases)))


async def clean_as_hook(job: Job, wait: float) -> list[Borrower]:
    """Only of the switches that are on in the cluster. Each of those gave the hook its rights, and no other did."""
    try:
        bindings = await parts(job.api, BINDINGS)
    except Forbidden:
        bindings = []
    granted = {each.switch for each in bindings if each.is_for_hook and each.release == job.scope.release}
    if not (switches := [each for each in job.scope.switches if each in granted]):
        job.say("There is nothing to switch off.")
        return []
    return await clean(replace(job, scope=replace(job.scope, switches=switches)), wait)
