"""The order of a cleanup. Each step can be repeated, so one that was interrupted can be run again."""

from dataclasses import replace

from collector.cleanup import chart
from collector.cleanup.job import Job, counted
from collector.cleanup.lending import Lending
from collector.kube.admin import Forbidden
from collector.kube.fleet import Borrower
from collector.kube.parts import BINDINGS, KINDS, parts


async def clean(job: Job, wait: float = 0) -> list[Borrower]:
    """Returns the borrowers that are still in the way after `wait` seconds. Until none is, only lending is touched."""
    scope = job.scope
    ending = [
        each for each in await parts(job.api, *KINDS) if each.switch in scope.switches and scope.ends(each.release)
    ]
    lending = Lending(job)
    was_lent = "colocation" in scope.switches and await lending.find()
    if was_lent and (holding := await lending.withdraw(wait)):
        return holding
    await chart.revoke(job, ending)
    if was_lent:
        await lending.lift_stop()
    await chart.dismiss_hook(job, ending)
    if not (ending or was_lent):
        job.say(f"Found nothing to undo on {counted(lending.nodes)}.")
    return []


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
