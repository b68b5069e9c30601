"""Takes back what an earlier run advertised, once colocation is no longer active under that profile."""

import asyncio

from prometheus_client import CollectorRegistry

from collector.actuator.actuator import Actuator, Decision
from collector.actuator.api import ApiWriter
from collector.actuator.markers import Marker, markers_in
from collector.config import Settings
from collector.kube.cluster import Cluster
from collector.loops.problems import Problems
from collector.managers.advertisement import Advertisement
from collector.policy.ledger import Ledger
from collector.policy.lending import withdrawal_patch
from collector.policy.resources import PROFILES, RESOURCES, describe
from collector.sampling.session import Session
from collector.series.events import EventLog

LOOK_SECONDS = 1.0


async def withdraw_leftovers(settings: Settings, session: Session, events: EventLog) -> None:
    """This writes even in a dry run, which would otherwise leave capacity on offer that nobody guards."""
    in_use = settings.colocation.profile if settings.colocation.mode == "active" else None
    actuator = Actuator(events, CollectorRegistry(), is_dry_run=False)
    async with asyncio.TaskGroup() as tasks:
        for marker in markers_in(settings.state_dir):
            if marker.profile != in_use:
                tasks.create_task(_withdraw(settings, session, actuator, marker))


async def _withdraw(settings: Settings, session: Session, actuator: Actuator, marker: Marker) -> None:
    # Watches of its own, since the agent's read pods under the present profile.
    profile, problems, topic = PROFILES[marker.profile], session.problems, f"leftover {marker.profile} capacity"
    cluster = Cluster.for_settings(settings, Problems(), profile)
    names = f"{profile.cpu_name} and {profile.memory_name}"
    stranded = f"The Node may still advertise {names} from an earlier run. Remove them with `cgpulse cleanup`."
    if not cluster.has_api:
        problems.report(topic, stranded)
        return
    advertisement = Advertisement(cluster, actuator, ApiWriter(cluster.client, settings.node_name), marker)
    async with asyncio.TaskGroup() as tasks:
        watch = tasks.create_task(cluster.run())
        while marker.is_set:
            await asyncio.sleep(LOOK_SECONDS)  # Also lets a pod show up that was bound just before the last write.
            if not advertisement.is_watched or not (node := advertisement.node):
                continue
            placed = Ledger.of(cluster.pods.items.values()).total
            if patch := withdrawal_patch(node, placed, profile):
                held = " and ".join(describe(each, placed[each]) for each in RESOURCES)
                rest = f", except for the {held} that borrowers still hold" if placed else ""
                reason = f"Withdrawing {names}, which are no longer lent{rest}"
                await advertisement.write(patch, Decision("lending", session.targets.node, reason))
            else:
                advertisement.settle()
            if advertisement.failure:
                problems.report(topic, f"{stranded} {advertisement.failure}")
            else:
                problems.clear(topic)
        watch.cancel()
