"""Many nodes' agents behind one TLS port on loopback. The audience in a caller's token says which node it has."""

import asyncio
import contextlib
import socket
from collections import defaultdict
from dataclasses import dataclass, field

import grpc
import numpy as np

from collector.client import cgpulse_pb2 as pb
from collector.serve.messages import nested, packed
from collector.serve.rpc import SERVICE
from tests.support.certificates import Authority

TOKEN_PREFIX = "token-for-"


def token_reply(request):
    """The API server's answer to a TokenRequest."""
    (audience,) = request["spec"]["audiences"]
    return {"status": {"token": TOKEN_PREFIX + audience, "expirationTimestamp": "2100-01-01T00:00:00Z"}}


def agent_pod(node, port, namespace="cgpulse"):
    labels = {"app.kubernetes.io/name": "cgpulse", "app.kubernetes.io/component": "agent"}
    return {
        "metadata": {"name": f"agent-{node}", "namespace": namespace, "uid": f"agent-{node}-{port}", "labels": labels},
        "spec": {
            "nodeName": node,
            "containers": [{"name": "agent", "ports": [{"name": "grpc", "containerPort": port}]}],
        },
        "status": {"phase": "Running", "podIP": "127.0.0.1"},
    }


@dataclass
class Series:
    """One container, with the same usage in each minute from `start` up to `end`."""

    pod: dict  # As the API has it.
    container: str = "app"
    start: float = 0
    end: float = float("inf")
    workload: tuple[str, str] = ("", "")
    columns: dict = field(default_factory=dict)  # A value, or a function of the minutes' times.
    working_set: float | None = None


class SimulatedAgents:
    def __init__(self):
        self.series = defaultdict(list)  # By node.
        self.hanging = set()  # Nodes that take a call and never answer.
        self.slow = set()  # Those that do so only when asked for over a day.
        self.break_after = {}  # By node, after how many series its history breaks off.
        self.calls = []  # The node and the request of each.
        self.port = self.dead_port = self.silent_port = 0

    @contextlib.asynccontextmanager
    async def serving(self, pair=None):
        pair = pair or Authority("agents").issue()
        handlers = {
            "QueryHistory": grpc.unary_stream_rpc_method_handler(self._history, pb.QueryHistoryRequest.FromString),
            "Summarize": grpc.unary_unary_rpc_method_handler(self._summarize, pb.SummarizeRequest.FromString),
        }
        server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler(SERVICE.full_name, handlers)])
        credentials = grpc.ssl_server_credentials([(pair.key, pair.certificate)])
        self.port = server.add_secure_port(f"127.0.0.1:{self.port}", credentials)
        await server.start()
        with socket.socket() as dead, socket.create_server(("127.0.0.1", 0), backlog=4096) as silent:
            dead.bind(("127.0.0.1", 0))
            self.dead_port, self.silent_port = dead.getsockname()[1], silent.getsockname()[1]
            try:
                yield self
            finally:
                await server.stop(None)

    async def _node(self, request, context):
        node = dict(context.invocation_metadata())["authorization"].removeprefix(f"Bearer {TOKEN_PREFIX}cgpulse/")
        self.calls.append((node, request))
        is_long = isinstance(request, pb.QueryHistoryRequest) and _seconds(request.window) > 86400
        if node in self.hanging or (is_long and node in self.slow):
            await asyncio.Event().wait()
        return node

    async def _summarize(self, request, context):
        reply = pb.SummarizeResponse()
        for number, each in enumerate(self.series[await self._node(request, context)]):
            if each.working_set is not None:
                reply.targets.add(id=number, pod_uid=each.pod["metadata"]["uid"], container=each.container)
                reply.summaries.add(target_id=number, max=each.working_set)
        return reply.SerializeToString()

    async def _history(self, request, context):
        node = await self._node(request, context)
        for number, each in enumerate(self.series[node]):
            if number == self.break_after.get(node):
                await context.abort(grpc.StatusCode.INTERNAL, "The disk failed.")
            metadata = each.pod["metadata"]
            first = -int(-max(request.window.start.seconds, each.start) // 60) * 60
            times = np.arange(first, int(min(request.window.end.seconds, each.end)), 60, dtype=np.int64)
            if len(times) and metadata["namespace"] in request.selector.namespaces:
                await context.write(_encode(each, times, request.columns))


def _seconds(window):
    return window.end.seconds - window.start.seconds


def _encode(series, times, columns):
    metadata = series.pod["metadata"]
    head = pb.History(
        kind="KIND_CONTAINER",
        namespace=metadata["namespace"],
        pod=metadata["name"],
        pod_uid=metadata["uid"],
        container=series.container,
        workload_kind=series.workload[0],
        workload=series.workload[1],
        pod_labels=metadata.get("labels"),
    )
    parts = [head.SerializeToString(), packed(pb.History.TIMES_FIELD_NUMBER, times)]
    for name in columns:
        given = ({"covered_seconds": 60, "oom_kills": 0} | series.columns).get(name, np.nan)
        values = np.full(len(times), given(times) if callable(given) else given, float)
        parts.append(
            nested(
                pb.History.COLUMNS_FIELD_NUMBER,
                pb.Column(metric=name).SerializeToString(),
                packed(pb.Column.VALUES_FIELD_NUMBER, values),
            )
        )
    return b"".join(parts)
