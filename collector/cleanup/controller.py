"""Removes a release's controller once its last switch has ended. Helm would not, after an upgrade that failed."""

from collector.cleanup import chart
from collector.cleanup.job import Job
from collector.kube.parts import CONTROLLER, Part

_NAME_LABEL = "cgpulse.io/controller"


async def remove_idle(job: Job, found: list[Part], ending: list[Part]) -> None:
    if not (ended := {each.release for each in ending if each.switch != "colocation"}):
        return
    staying = (each for each in found if each.switch not in (*job.scope.switches, "colocation", CONTROLLER))
    for release in sorted(ended - {each.release for each in staying}):
        own = [each for each in found if each.release == release and each.switch == CONTROLLER]
        for name in {each.labels[_NAME_LABEL] for each in own if _NAME_LABEL in each.labels}:
            await job.delete(f"apis/apps/v1/namespaces/{release.namespace}/deployments/{name}")
            await job.delete(f"api/v1/namespaces/{release.namespace}/secrets/{name}")  # It owns the Lease.
            job.did("Removed", "remove", f"the controller of the release {release}, with its certificates and Lease")
        await chart.remove(job, own)
