"""The calls of cgpulse.v1.Collector about the agent and its rings."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Callable

import grpc

from collector.client import cgpulse_pb2 as pb
from collector.errors import UserError
from collector.sampling.layout import RETENTION_NS, SECOND
from collector.sampling.metrics import METRICS, Cadence
from collector.sampling.session import Session
from collector.sampling.targets import Target
from collector.series import windows
from collector.serve import messages
from collector.serve.frames import Feeds, Subscription
from collector.serve.health import Health
from collector.serve.messages import nested, packed
from collector.serve.rpc import Caller

MAX_SUBSCRIBERS = 256
MAX_QUANTILES = 32
MAX_SUMMARIES = 200_000


class SampleService:
    def __init__(self, session: Session, health: Health, node_name: str) -> None:
        self.colocation: Callable[[], pb.Colocation | None] = lambda: None
        self._session = session
        self._sampler = session.sampler
        self._health = health
        self._node_name = node_name
        self._feeds = Feeds(session)

    async def GetStatus(self, request: pb.GetStatusRequest, caller: Caller) -> pb.GetStatusResponse:
        session, sampler = self._session, self._sampler
        return pb.GetStatusResponse(
            cursor=pb.Cursor(instance=session.instance, sequence=sampler.sequence()),
            clock=messages.clock(sampler, sampler.now()),
            version=self._health.version,
            node_name=self._node_name,
            start_time=messages.timestamp(round(session.start_time * SECOND)),
            source=session.source,
            interval=messages.duration(sampler.intervals_ns[Cadence.FAST]),
            detail_interval=messages.duration(sampler.intervals_ns[Cadence.DETAIL]),
            retention=messages.duration(RETENTION_NS),
            cgroups=len(session.targets.cgroups),
            subscribers=self._health.subscribers,
            late_sweeps=sampler.stats().lanes["fast"].late_sweeps,
            cpu_seconds=time.process_time(),
            resident_bytes=self._health.resident_bytes(),
            problems=session.problems.messages() if caller.scope is None else [],  # They can name others' cgroups.
            cpu_count=os.cpu_count(),
            is_one_pod=sampler.plan.hierarchies.is_one_pod,
            colocation=self.colocation() if caller.scope is None else None,
        )

    async def ListMetrics(self, request: pb.ListMetricsRequest, caller: Caller) -> pb.ListMetricsResponse:
        return pb.ListMetricsResponse(
            metrics=[
                pb.Metric(
                    name=metric.name,
                    type=f"TYPE_{metric.type.name}",
                    group=metric.group,
                    interval=messages.duration(
                        self._session.source_interval_ns or self._sampler.intervals_ns[metric.table.cadence]
                    ),
                    help=metric.help,
                    available=self._sampler.plan.provides(metric),
                )
                for metric in METRICS
            ]
        )

    async def ListTargets(self, request: pb.ListTargetsRequest, caller: Caller) -> pb.ListTargetsResponse:
        targets = messages.selector(request.selector, caller.scope).filter(self._session.targets.live.values())
        return pb.ListTargetsResponse(targets=map(messages.target, targets))

    async def Subscribe(self, request: pb.SubscribeRequest, caller: Caller) -> AsyncIterator[bytes]:
        if self._health.subscribers >= MAX_SUBSCRIBERS:
            await caller.refuse(
                grpc.StatusCode.RESOURCE_EXHAUSTED, f"This agent serves {MAX_SUBSCRIBERS} subscribers. End another one."
            )
        subscription = Subscription(self._feeds, request, caller.scope)
        self._health.subscribers += 1
        try:
            while True:
                await self._session.wait_for_sweep(subscription.next_sequence)
                subscription.limit_to(await caller.current_scope())
                yield subscription.next_frame()
        finally:
            self._health.subscribers -= 1

    async def Query(self, request: pb.QueryRequest, caller: Caller) -> AsyncIterator[bytes]:
        sampler = self._sampler
        metrics = messages.metrics(sampler, request.metrics)
        from_ns, to_ns = messages.window(sampler, request.window)
        instants = windows.instants(sampler, from_ns, to_ns, messages.stride(sampler, request.step))
        clock = messages.clock(sampler, to_ns)
        for target in self._alive_in(request.selector, caller, from_ns, to_ns):
            encoded = [
                nested(
                    pb.QueryResponse.SERIES_FIELD_NUMBER,
                    pb.Series(metric=metric.name).SerializeToString(),
                    packed(pb.Series.READ_NANOS_FIELD_NUMBER, read_ns),
                    packed(pb.Series.VALUES_FIELD_NUMBER, values),
                )
                for metric, read_ns, values in windows.series(sampler, target, metrics, instants)
            ]
            if encoded:
                start = pb.QueryResponse(target=messages.target(target), clock=clock)
                yield b"".join([start.SerializeToString(), *encoded])

    async def Summarize(self, request: pb.SummarizeRequest, caller: Caller) -> pb.SummarizeResponse:
        if len(request.quantiles) > MAX_QUANTILES or not all(0 <= quantile <= 1 for quantile in request.quantiles):
            raise UserError(f"Give up to {MAX_QUANTILES} quantiles, each from 0 to 1, such as 0.95.")
        metrics = messages.metrics(self._sampler, request.metrics)
        from_ns, to_ns = messages.window(self._sampler, request.window)
        targets = self._alive_in(request.selector, caller, from_ns, to_ns)
        if len(targets) * len(metrics) > MAX_SUMMARIES:
            raise UserError(f"That is over {MAX_SUMMARIES} summaries. Select fewer targets or metrics.")
        response = pb.SummarizeResponse(targets=map(messages.target, targets))
        for metric in metrics:
            rows = [target for target in targets if metric.table in target.tables]
            found = windows.summarize(self._sampler, windows.select([metric], rows), from_ns, to_ns, request.quantiles)
            columns = (found.covered_seconds, found.mean, found.max, found.quantiles.T)
            for row, covered, mean, highest, quantiles in zip(rows, *(c.tolist() for c in columns), strict=True):
                if covered:
                    response.summaries.add(
                        target_id=row.id,
                        metric=metric.name,
                        mean=mean,
                        max=highest,
                        quantiles=quantiles,
                        covered_seconds=covered,
                    )
            await asyncio.sleep(0)  # Lets frames through.
        return response

    def _alive_in(self, selector: pb.Selector, caller: Caller, from_ns: int, to_ns: int) -> list[Target]:
        targets = messages.selector(selector, caller.scope).filter(self._session.targets.since(from_ns))
        return sorted((target for target in targets if target.added_ns <= to_ns), key=lambda target: target.id)
