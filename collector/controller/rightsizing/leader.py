"""The leader's pass: match pods, read their usage, estimate, and queue what is to be written."""

import asyncio
import contextlib
import functools
import logging
import time
from collections import Counter, defaultdict
from dataclasses import replace

from collector.controller.agents import Agents
from collector.controller.feature import Frame
from collector.controller.mirrors import synced
from collector.controller.rightsizing.catalog import Catalog
from collector.controller.rightsizing.checkpoints import Checkpoints
from collector.controller.rightsizing.faults import Faults
from collector.controller.rightsizing.gauges import Gauges
from collector.controller.rightsizing.objects import TARGET_GROUPS, Autoscaler
from collector.controller.rightsizing.plugins import PASS_WAITS_SECONDS, GrpcPlugin
from collector.controller.rightsizing.publisher import Publisher
from collector.controller.rightsizing.record import Record
from collector.controller.rightsizing.resizer import Resizer
from collector.controller.rightsizing.status import Condition, Report
from collector.controller.rightsizing.tracked import Tracked
from collector.controller.rightsizing.usage import (
    CATCH_UP_WORKERS,
    RECENT_WORKERS,
    RETRY_WORKERS,
    UsageReader,
    horizon,
    is_behind,
    note_pods,
)
from collector.controller.rightsizing.wishes import without_horizontal
from collector.controller.version import follow_resize_support
from collector.loops.breathing import breathe
from collector.policy.pods import Pod
from collector.policy.resize import Support
from collector.policy.resources import PER_BASE_UNIT, RESOURCES, Resource
from collector.policy.rightsizing.estimator import Subject
from collector.policy.rightsizing.manager import BUILT_IN, EstimatorManager
from collector.policy.rightsizing.resize import Goal, LimitGuards
from collector.policy.rightsizing.spec import Evpa
from collector.policy.rightsizing.summary import UsageSummary

log = logging.getLogger(__name__)

_READY = Condition("Ready", True, "Following", "Its target's usage is followed.")


class Leader:
    """Lasts as long as this replica leads. The next leader starts from the checkpoints."""

    def __init__(self, frame: Frame, catalog: Catalog, gauges: Gauges) -> None:
        self._frame = frame
        self._catalog = catalog
        self._gauges = gauges
        self._faults = Faults(frame.problems)
        self._agents = Agents.of(frame.client, frame.settings)
        self._plugins = {name: GrpcPlugin(name, address) for name, address in frame.settings.rightsizing.plugins}
        self._manager = EstimatorManager(self._plugins)
        self._checkpoints = Checkpoints(frame)
        self._reader = UsageReader(self._agents, catalog)
        self._resizer = Resizer(frame, catalog, self._agents, self._checkpoints)
        self._publisher = Publisher(frame, catalog, {*BUILT_IN, *self._plugins})
        self._tracked: dict[str, Tracked] = {}  # Also those whose spec or target is amiss just now.
        self._departed: dict[str, list[Pod]] = defaultdict(list)  # Since the last pass, by autoscaler.
        self._backlogs = {
            "history": self._reader.backlog,
            "statuses": self._publisher.backlog,
            "pods": self._resizer.backlog,
            "checkpoints": self._checkpoints.backlog,
        }

    async def run(self) -> None:
        loops = [self._agents.run, self._follow_version, *(plugin.run for plugin in self._plugins.values())]
        workers = [*self._backlogs.values(), *[self._reader.backlog] * (CATCH_UP_WORKERS - 1)]
        workers += [self._reader.recent] * RECENT_WORKERS + [self._reader.retries] * RETRY_WORKERS
        loops += [functools.partial(self._faults.outlast, "a pod or an object", each.work) for each in workers]
        self._catalog.pods.on_changed.append(self._note_departure)
        try:
            async with asyncio.TaskGroup() as tasks:
                for loop in loops:
                    tasks.create_task(loop())
                await self._checkpoints.load()
                while True:
                    await synced(self._catalog.pods, self._agents.endpoints, *self._catalog.mirrors)
                    await synced(*filter(None, [self._catalog.nodes]))
                    started = time.monotonic()
                    await self._pass(time.time())
                    self._gauges.pass_seconds.set(time.monotonic() - started)
                    self._gauges.passes.inc()
                    await asyncio.sleep(started + self._frame.settings.rightsizing.interval - time.monotonic())
        finally:
            self._catalog.pods.on_changed.remove(self._note_departure)
            self._gauges.clear()

    async def _follow_version(self) -> None:
        def take(support: Support) -> None:
            self._resizer.support = support

        await follow_resize_support(self._frame.client, take)

    def _note_departure(self, old: Pod | None, new: Pod | None) -> None:
        """A pod may come and go between two passes."""
        if old and not new:
            for autoscaler in self._catalog.selecting(old.namespace, old.labels, old.workload):
                self._departed[autoscaler.ref.uid].append(old)

    async def _pass(self, now: float) -> None:
        states = Counter[str]()
        sound = await self._track(now, states)
        rivals = await self._match(sound, now)
        for plugin in self._plugins.values():
            plugin.ask(sound.values())
        await asyncio.gather(self._reader.read(sound.values(), now), self._wait_for_plugins())
        requested, recommended = Counter[Resource](), Counter[Resource]()
        for tracked in sound.values():
            with self._faults.contained(tracked.autoscaler.ref):
                if report := self._estimate(tracked, now):
                    report.conditions += self._remarks(tracked, rivals.get(tracked.uid))
                    self._publisher.publish(tracked.uid, tracked.autoscaler.generation, report)
                    _add_up(tracked, report, requested, recommended)
                states[report.conditions[1].reason if report else "AskingPlugin"] += 1
                self._checkpoints.save_if_due(tracked)
                for pod in tracked.pods:
                    self._resizer.consider(tracked, pod, now)
                    await breathe()
            await breathe()
        self._show(states, requested, recommended)
        self._faults.end_pass()

    async def _wait_for_plugins(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(PASS_WAITS_SECONDS):
                for plugin in self._plugins.values():
                    await plugin.idle()

    async def _track(self, now: float, states: Counter[str]) -> dict[str, Tracked]:
        """Those that have a valid spec and a target. The others are told why not, and keep their records."""
        autoscalers, sound = dict(self._catalog.autoscalers.items), {}
        for uid in self._tracked.keys() - autoscalers.keys():
            del self._tracked[uid]
            self._resizer.evictor.forget(uid)
        self._checkpoints.keep_only(
            {(each.ref.namespace, each.ref.name) for each in autoscalers.values()}, {*autoscalers}
        )
        self._publisher.keep_only(autoscalers)
        for uid, autoscaler in autoscalers.items():
            await breathe()
            template = autoscaler.target and self._catalog.templates.get(autoscaler.target)
            tracked = self._tracked.get(uid)
            if not (autoscaler.spec and template):
                condition = _not_ready(autoscaler)
                states[condition.reason] += 1
                with self._faults.contained(autoscaler.ref):
                    self._publisher.publish(uid, autoscaler.generation, Report([condition]))
                if tracked:
                    tracked.goals = {}
                continue
            target = template.key.kind, template.key.name
            if not tracked or tracked.record.state.target != target:
                record = self._checkpoints.restore(autoscaler, target) or Record.new(target, now, horizon(now))
                tracked = self._tracked[uid] = Tracked(autoscaler, template, record)
                self._keep_summaries(tracked, autoscaler.spec)
            elif tracked.template is not template or tracked.autoscaler.generation != autoscaler.generation:
                tracked.template, tracked.goals = template, {}
                self._keep_summaries(tracked, autoscaler.spec)
            tracked.autoscaler, sound[uid] = autoscaler, tracked
        return sound

    def _keep_summaries(self, tracked: Tracked, spec: Evpa) -> None:
        usage, samplings = tracked.record.usage, self._manager.samplings(spec)
        names = [each.name for each in tracked.template.containers if spec.policy_for(each.name)]
        tracked.record.usage = {name: usage.get(name) or UsageSummary() for name in names}
        for summary in tracked.record.usage.values():
            summary.keep(samplings)

    async def _match(self, sound: dict[str, Tracked], now: float) -> dict[str, str]:
        """Returns, for each autoscaler that must leave a pod to an older one, the name of that."""
        pods: dict[str, list[Pod]] = defaultdict(list)
        rivals: dict[str, str] = {}
        for namespace in {tracked.template.key.namespace for tracked in sound.values()}:
            for pod in self._catalog.pods.by_namespace[namespace]:
                selecting = self._catalog.selecting(namespace, pod.labels, pod.workload)
                for autoscaler in selecting:
                    pods[autoscaler.ref.uid].append(pod)
                acting = [each for each in selecting if each.mode != "Off"]
                for loser in acting[1:]:
                    rivals[loser.ref.uid] = min(acting[0].ref.name, rivals.get(loser.ref.uid, acting[0].ref.name))
                await breathe()
        departed, self._departed = self._departed, defaultdict(list)
        for uid, tracked in sound.items():
            tracked.pods = pods[uid]
            with self._faults.contained(tracked.autoscaler.ref):
                if note_pods(tracked, departed[uid], now):
                    self._checkpoints.make_due(tracked)
            await breathe()
        return rivals

    def _estimate(self, tracked: Tracked, now: float) -> Report | None:
        """None while a plug-in has yet to answer for the first time. The second condition is RecommendationProvided."""
        provided = functools.partial(Condition, "RecommendationProvided")
        state, spec = tracked.record.state, tracked.autoscaler.spec
        if not state.is_filled:
            if not self._reader.has_caught_up(tracked, now):
                return Report([_READY, provided(False, "ReadingHistory", "The nodes' history is being read.")])
            state.is_filled = True
            self._checkpoints.make_due(tracked)
        if spec is None or not all(plugin.has_answered(tracked) for plugin in self._plugins.values()):
            return None
        report, goals, is_stale = Report([_READY]), {}, is_behind(tracked, now)
        for container in tracked.template.containers:
            usage, policy = tracked.record.usage.get(container.name), spec.policy_for(container.name)
            subject = usage and Subject(container.name, usage, now, container.requests, container.limits)
            if subject and policy and (recommendation := self._manager.recommend(spec, subject)):
                guards = LimitGuards.of(subject.usage)
                guards = replace(guards, cpu=None, may_lower_memory=False) if is_stale else guards
                report.recommendations[container.name] = recommendation, guards
                goals[container.name] = Goal(recommendation.targets, policy, guards)
                for notice in recommendation.warnings:
                    self._frame.actuator.announce(tracked.autoscaler.ref, notice)
        tracked.goals = without_horizontal(self._catalog, tracked.template.key, goals)
        if any(goal.targets for goal in goals.values()):
            report.conditions.append(provided(True, "Estimated", "An estimator has an answer."))
        elif goals:
            message = "No estimator has an answer yet. The default one needs 24 hours of usage from the nodes' agents."
            report.conditions.append(provided(False, "NotEnoughData", message))
        else:
            report.conditions.append(
                provided(False, "NoContainerMatched", "No policy names a container of the target.")
            )
        return report

    def _remarks(self, tracked: Tracked, rival: str | None) -> list[Condition]:
        remarks = []
        scaled = {
            f"the {resource} of {name} (HorizontalPodAutoscaler {horizontal.name})": None
            for name in tracked.record.usage
            for resource in RESOURCES
            if (horizontal := self._catalog.horizontal_on(tracked.template.key, name, resource))
        }
        if scaled:
            message = (
                f"Replicas are scaled by the utilisation of {', '.join(scaled)}, which a new request would change."
            )
            remarks.append(Condition("ResourcesLeftAlone", True, "ScaledHorizontally", message))
        elif any(map(self._catalog.is_exempt, tracked.pods)):
            message = "Borrowers and members of the sharing group are never resized."
            remarks.append(Condition("ResourcesLeftAlone", True, "SizedByAnotherFeature", message))
        if rival:
            message = (
                f"Some of its pods are left to {rival}, which is older and selects them too. Delete one of the two."
            )
            remarks.append(Condition("Conflict", True, "PodsSelectedTwice", message))
        if stray := tracked.autoscaler.stray_fields:
            message = (
                f"A container policy has no field {', '.join(stray)[:300]}. Check the spelling and the indentation."
            )
            remarks.append(Condition("FieldsIgnored", True, "UnknownFields", message))
        return remarks

    def _show(self, states: Counter[str], requested: Counter[Resource], recommended: Counter[Resource]) -> None:
        gauges = self._gauges
        gauges.clear()
        for state, count in states.items():
            gauges.autoscalers.labels(state).set(count)
        for name, backlog in self._backlogs.items():
            gauges.backlog.labels(name).set(len(backlog))
        for resource in recommended:
            gauges.requested.labels(resource).set(requested[resource] / PER_BASE_UNIT[resource])
            gauges.recommended.labels(resource).set(recommended[resource] / PER_BASE_UNIT[resource])
        gauges.failing_agents.set(len(self._agents.failures()))


def _add_up(tracked: Tracked, report: Report, requested: Counter[Resource], recommended: Counter[Resource]) -> None:
    for pod in tracked.pods:
        for container in () if pod.is_finished else pod.containers:
            if found := report.recommendations.get(container.name):
                for resource, target in found[0].targets.items():
                    requested[resource] += container.requests[resource] or 0
                    recommended[resource] += target.amount


def _not_ready(autoscaler: Autoscaler) -> Condition:
    if not autoscaler.spec:
        return Condition("Ready", False, "FailedValidation", autoscaler.error)
    target = autoscaler.spec.target
    message = f"There is no {target.kind} {target.name} in this namespace. Create it, or correct spec.targetRef."
    if autoscaler.target is None:
        kinds = ", ".join(f"{kind} ({group}/v1)" for kind, group in TARGET_GROUPS.items())
        message = f"A {target.kind} of {target.api_version[:100]} cannot be sized. Target one of {kinds}."
    elif target.kind == "ReplicaSet":
        message += " If a Deployment owns it, target that."
    return Condition("Ready", False, "FailedGetPodTemplate", message)
