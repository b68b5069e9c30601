"""Usage from the kubelet's cAdvisor series in Prometheus, with owners and requests from any kube-state-metrics."""

import asyncio
import math
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import TypeVar

import numpy as np

from collector.cli.recommend.inventory import Inventory
from collector.cli.recommend.pod_names import CRON_JOB_POD, possible_owners
from collector.cli.recommend.prometheus_api import Labels, PrometheusApi, Series, TooMuch
from collector.cli.recommend.promql import any_of, matcher, select
from collector.cli.recommend.templates import Key
from collector.cli.recommend.tracks import (
    CPU,
    KILLS,
    MEMORY,
    MEMORY_REQUEST,
    Scope,
    Sink,
    Spec,
    Subject,
    Track,
    Window,
    stated,
)
from collector.config import format_duration
from collector.errors import UserError
from collector.policy.pods import Role, Workload

MAX_STEPS = 10_000  # Prometheus refuses more than 11,000 points of a series.
POINTS_PER_ANSWER = 1_000_000  # About 30 MB of JSON.

_FIRST_STEPS = 12
_LATELY = 3600
_CONTAINERS = ('container!=""', 'container!="POD"', 'pod!=""')  # Not the pause container, the pod's sum or the node's.
# A scrape that does not honour labels moves those of kube-state-metrics to exported_*.
_NAMES = "cluster,namespace,pod,container,exported_namespace,exported_pod,exported_container"
_OWNED = {"kube_pod_owner": "Pod", "kube_replicaset_owner": "ReplicaSet", "kube_job_owner": "Job"}
_NAME_LABELS = {"Pod": "pod", "ReplicaSet": "replicaset", "Job": "job_name"}

Piece = TypeVar("Piece", bound=Sequence[object])
ContainerKey = tuple[str, str, str]  # Namespace, pod and container.


class Prometheus:
    def __init__(
        self, api: PrometheusApi, matchers: Sequence[str], scope: Scope, window: Window, step: int, inventory: Inventory
    ) -> None:
        self._api = api
        self._matchers = [*matchers, *any_of("namespace", scope.namespaces)]
        self._containers = [*self._matchers, *_CONTAINERS, *any_of("container", scope.containers)]
        if scope.workloads:  # A pod's name begins with its workload's, as far as there is room.
            self._containers += any_of("pod", [name[:50] for name in scope.workloads], then=".*")
        self._step = step
        # Each value sums up the step before its time.
        self._first, self._last = (math.ceil(window.start / step) + 1) * step, int(window.end // step) * step
        self._inventory = inventory
        self._owners: dict[Key, Workload] = {}
        self._specs: dict[ContainerKey, Spec] = {}
        self._clusters: set[str] = set()

    async def read(self, sink: Sink, advance: Callable[[float], None]) -> None:
        async with self._api.client:
            await self._read_owners()
            await self._read_specs()
            seen: set[str] = set()
            async for end, containers in self._in_pieces(self._usage, _FIRST_STEPS):
                for key, columns in containers:
                    seen.update(columns)
                    sink(self._track(key, columns))
                advance((end - self._first + 1) / (self._last - self._first + 1))
        if MEMORY in seen and CPU not in seen:
            raise UserError(
                f"{self._api.name} has memory use, but no two samples of container_cpu_usage_seconds_total within "
                f"{format_duration(self._step)}. Give a --step of at least twice the scrape interval."
            )
        if not seen:
            raise UserError(
                f"{self._api.name} has no container_cpu_usage_seconds_total for that time and those names. Check "
                "that it scrapes the kubelets' /metrics/cadvisor, and check any -n, -w, -c and --prometheus-selector."
            )

    async def _in_pieces(
        self, fetch: Callable[[int, int], Awaitable[Piece]], steps: int, points: float = POINTS_PER_ANSWER
    ) -> AsyncIterator[tuple[int, Piece]]:
        """Pieces grow while answers are small, and stay under half of any that was refused."""
        start, ceiling = self._first, MAX_STEPS
        while start <= self._last:
            steps = min(steps, ceiling, (self._last - start) // self._step + 1)
            end = start + (steps - 1) * self._step
            try:
                piece = await fetch(start, end)
            except TooMuch as error:
                if steps == 1:
                    raise _too_much(error) from None
                ceiling = steps // 2
                continue
            yield end, piece
            start = end + self._step
            # An empty piece says nothing of the next, in which the data may begin.
            steps = max(1, int(min(4 * steps, points / (len(piece) or 3000))))

    async def _usage(self, start: int, end: int) -> list[tuple[ContainerKey, dict[str, Series]]]:
        found: dict[ContainerKey, dict[str, Series]] = defaultdict(dict)
        queries = self._usage_queries()
        calls = (self._api.query_range(query, start, end, self._step) for query in queries.values())
        for column, answer in zip(queries, await asyncio.gather(*calls, return_exceptions=True), strict=True):
            if isinstance(answer, BaseException):
                raise answer
            for series in answer:
                found[self._key(series.labels)][column] = series
        return [(key, columns) for key, columns in found.items() if CPU in columns or MEMORY in columns]

    def _usage_queries(self) -> dict[str, str]:
        """`max` makes one of a container that is scraped twice, or whose restart overlaps with it."""

        def over_step(metric: str, *more: str) -> str:
            return f"{select(metric, *self._containers, *more)}[{self._step}s]"

        counter = "container_cpu_usage_seconds_total"
        # A rate would spread a run of one minute over the whole step. A slope is of the time that it ran.
        cpu = f"deriv({over_step(counter, matcher('pod', '=~', CRON_JOB_POD))}) >= 0 or rate({over_step(counter)}) >= 0"
        memory = f"max_over_time({over_step('container_memory_working_set_bytes')}) >= 0"
        restarts = select("kube_pod_container_status_restarts_total", *self._matchers)
        killed = select("kube_pod_container_status_last_terminated_reason", 'reason="OOMKilled"', *self._matchers)
        before = f"offset {self._step}s"
        kills = (
            f"({restarts} and on ({_NAMES}) {killed} == 1) - {restarts} {before} > 0"
            f" or {select('container_oom_events_total', *self._containers)}"
            f" - {select('container_oom_events_total', *self._containers)} {before} > 0"
        )
        # As it was at the kill. The present one may be the cure, which would then be raised again by each run.
        request = select("kube_pod_container_resource_requests", 'resource="memory"', *self._matchers)
        request = f"{request} >= 0 and on ({_NAMES}) ({kills})"
        queries = {CPU: cpu, MEMORY: memory, KILLS: kills, MEMORY_REQUEST: request}
        return {name: f"max by ({_NAMES}) ({query})" for name, query in queries.items()}

    async def _read_owners(self) -> None:
        selector = select("", *any_of("__name__", list(_OWNED)), 'owner_is_controller!="false"', *self._matchers)

        async def fetch(start: int, end: int) -> list[Labels]:
            return await self._api.series(selector, start - self._step, end)

        async for _, rows in self._in_pieces(fetch, _FIRST_STEPS**2, math.inf):
            for labels in rows:
                kind = _OWNED[labels["__name__"]]
                key = self._key(labels)[0], kind, _label(labels, _NAME_LABELS[kind])
                owner = Workload(labels.get("owner_kind", ""), labels.get("owner_name", ""))
                self._owners[key] = Workload(*key[1:]) if owner.kind in ("", "<none>", "Node") else owner

    async def _read_specs(self) -> None:
        """Of the pods that are there at the end."""

        async def latest(query: str, by: str = "resource") -> list[tuple[ContainerKey, Labels, float]]:
            try:
                query = f"max by ({_NAMES},{by}) ({query})"
                answer = await self._api.query_range(query, self._last, self._last, self._step)
            except TooMuch as error:
                raise _too_much(error) from None
            return [(self._key(each.labels), each.labels, each.values[-1]) for each in answer]

        def lately(metric: str, *matchers: str) -> str:
            return f"(last_over_time({select(metric, *matchers)}[{_LATELY}s]) >= 0)"

        figures: dict[ContainerKey, dict[tuple[str, str], float]] = defaultdict(lambda: defaultdict(lambda: math.nan))
        roles: dict[ContainerKey, Role] = {}
        quota, period, size = (
            lately(f"container_spec_{name}", *self._containers)
            for name in ("cpu_quota", "cpu_period", "memory_limit_bytes")
        )
        for resource, query in (("cpu", f"{quota} / ({period} > 0)"), ("memory", size)):
            for key, _, value in await latest(f"{query} > 0 < {2**62}"):
                figures[key]["limits", resource] = value
        for prefix in ("container", "init_container"):
            for field in ("requests", "limits"):
                metric = f"kube_pod_{prefix}_resource_{field}"
                for key, labels, value in await latest(lately(metric, 'resource=~"cpu|memory"', *self._matchers)):
                    figures[key][field, labels["resource"]] = value
                    roles[key] = "app" if prefix == "container" else "init"
        for key, labels, _ in await latest(lately("kube_pod_init_container_info", *self._matchers), "restart_policy"):
            roles[key] = "sidecar" if labels.get("restart_policy") == "Always" else "init"
        for key in {*figures, *roles}:
            amounts = (
                stated(figures[key][field, "cpu"], figures[key][field, "memory"]) for field in ("requests", "limits")
            )
            requests, limits = amounts
            self._specs[key] = Spec(requests, limits, roles.get(key))

    def _key(self, labels: Labels) -> ContainerKey:
        if (cluster := labels.get("cluster")) and cluster not in self._clusters:
            self._clusters.add(cluster)
            if len(self._clusters) > 1:
                raise UserError(
                    f"{self._api.name} holds several clusters, such as {' and '.join(sorted(self._clusters))}. "
                    f"Choose one: --prometheus-selector '{matcher('cluster', '=', cluster)}'"
                )
        return _label(labels, "namespace"), _label(labels, "pod"), _label(labels, "container")

    def _track(self, key: ContainerKey, found: dict[str, Series]) -> Track:
        namespace, pod, container = key
        first = min(series.times[0] for series in found.values())
        places = {name: np.rint((series.times - first) / self._step).astype(np.intp) for name, series in found.items()}
        length = max(each[-1] for each in places.values()) + 1
        columns = {name: np.full(length, np.nan) for name in (CPU, MEMORY, *found)}
        for name, series in found.items():
            columns[name][places[name]] = series.values
        is_measured = ~np.all(np.isnan(list(columns.values())), axis=0)
        times = first + (np.flatnonzero(is_measured) - 1) * self._step
        owner, is_guessed = self._owner(namespace, pod)
        columns = {name: values[is_measured] for name, values in columns.items()}
        spec = self._specs.get(key, Spec())
        return Track(Subject(namespace, *owner, container), pod, times, self._step, columns, spec, is_guessed)

    def _owner(self, namespace: str, pod: str) -> tuple[Workload, bool]:
        owner = self._owners.get((namespace, "Pod", pod))
        if owner and owner.kind in ("ReplicaSet", "Job"):
            above = self._owners.get((namespace, *owner))
            # Without its series, the pod's name is the best there is, unless it fits no owner of such a thing.
            owner = above or (None if next(possible_owners(pod)).kind in ("Deployment", "CronJob") else owner)
        return (owner, False) if owner else (self._inventory.owner_by_name(namespace, pod), True)


def _label(labels: Labels, name: str) -> str:
    return labels.get(f"exported_{name}") or labels.get(name, "")


def _too_much(error: TooMuch) -> UserError:
    return UserError(f"{error} That was for a single step. Ask for fewer namespaces at a time, with -n.")
