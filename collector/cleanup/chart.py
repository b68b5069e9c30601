"""Removes what the chart installed for the switches that end. An upgrade with a switch on brings it back."""

from collections.abc import Iterable

from collector.cleanup.job import Job
from collector.kube.parts import BINDINGS, FINALIZER, ROLES, Part


async def revoke(job: Job, ending: list[Part]) -> None:
    """On return the switches can write no more. What confines a right goes only after it."""
    guards, powers = [each for each in ending if each.is_guard], [each for each in ending if each.is_power]
    await remove(job, guards)
    if guards and powers:
        await job.settle()
    await remove(job, powers)
    for release, switch in sorted({(each.release, each.switch) for each in powers}):
        job.did("Took", "take", f"the rights of {switch} from the release {release}")
    if guards or powers:
        await job.settle()
    rest = [each for each in ending if not (each.is_guard or each.is_power or each.is_for_hook)]
    await remove(job, rest)
    for release, switch in sorted({(each.release, each.switch) for each in rest}):
        job.did("Removed", "remove", f"the roles and admission policies of {switch} from the release {release}")


async def dismiss_hook(job: Job, ending: list[Part]) -> None:
    """The hook has no right left after deleting either its role or its binding, so the one takes the other along."""
    await remove(job, (each for each in ending if each.is_for_hook and each.kind not in (ROLES, BINDINGS)))
    roles = {each.metadata["name"]: each for each in ending if each.is_for_hook and each.kind == ROLES}
    for binding in (each for each in ending if each.is_for_hook and each.kind == BINDINGS):
        if role := roles.get(binding.metadata["name"]):
            owner = {"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRole"}
            await job.patch(
                binding.path,
                {"metadata": {"ownerReferences": [owner | {key: role.metadata[key] for key in ("name", "uid")}]}},
            )
        else:
            await job.delete(binding.path)
    await remove(job, roles.values())


async def remove(job: Job, parts: Iterable[Part]) -> None:
    for part in parts:
        if FINALIZER in (finalizers := part.metadata.get("finalizers") or ()):
            others = [each for each in finalizers if each != FINALIZER]
            await job.patch(part.path, {"metadata": {"finalizers": others}})
        await job.delete(part.path)
