"""Usage from the agents' history: one agent's, or every node's through the API server."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from collector.cli.reach import AGENT_NAMESPACE, ClusterOptions, Endpoint, kubectl_for, through_tunnel
from collector.cli.recommend.inventory import Inventory
from collector.cli.recommend.tracks import CPU, EVIDENCE, MEMORY, Scope, Sink, Spec, Subject, Track, Window
from collector.client import Client, ClientError, History, Selector
from collector.errors import UserError
from collector.kube.kubectl import Kubectl
from collector.policy.rightsizing.summary import MINUTE

PARALLEL_NODES = 8
SILENCE_SECONDS = 60.0


class Nodes(NamedTuple):
    names: list[str]
    kubectl: Kubectl
    options: ClusterOptions

    @classmethod
    def find(cls, options: ClusterOptions) -> "Nodes":
        kubectl = kubectl_for(options)
        if options.node:
            return cls([options.node], kubectl, options)
        names = kubectl.nodes_with_agents(options.agent_namespace or AGENT_NAMESPACE)
        return cls(names, replace(kubectl, is_attended=False), options)  # The listing has seen to any login.


class Agents:
    def __init__(self, scope: Scope, window: Window, inventory: Inventory, sink: Sink) -> None:
        self._selector = Selector(kinds="container", namespaces=scope.namespaces, containers=scope.containers)
        self._workloads = scope.workloads
        self._window = window
        self._inventory = inventory
        self._sink = sink
        self._lock = threading.Lock()
        self._clients: set[Client] = set()
        self._is_over = False

    def read_one(self, endpoint: Endpoint, advance: Callable[[float], None]) -> None:
        with self._connected(endpoint) as client:
            histories = client.history(
                self._selector,
                (CPU, MEMORY, *EVIDENCE),
                workloads=self._workloads,
                start=self._window.start,
                end=self._window.end,
            )
            while history := _next_in_time(histories, client):
                if len(history.times):
                    with self._lock:
                        self._sink(self._track(history))
                advance(history.progress)

    def read_nodes(self, nodes: Nodes, token_file: str | None, advance: Callable[[float], None]) -> dict[str, str]:
        """Gives the nodes that failed, and why."""

        def read_node(node: str) -> None:
            with through_tunnel(nodes.kubectl, node, nodes.options, token_file) as endpoint:
                self.read_one(endpoint, lambda _: None)

        failures = {}
        with ThreadPoolExecutor(PARALLEL_NODES) as pool:
            try:
                futures = {pool.submit(read_node, node): node for node in nodes.names}
                for count, future in enumerate(as_completed(futures), 1):
                    try:
                        future.result()
                    except UserError as error:
                        failures[futures[future]] = str(error)
                    advance(count / len(futures))
            finally:
                pool.shutdown(wait=False, cancel_futures=True)
                self._hang_up()
        return dict(sorted(failures.items()))

    @contextlib.contextmanager
    def _connected(self, endpoint: Endpoint) -> Iterator[Client]:
        with endpoint.connect(Client) as client:
            self._clients.add(client)
            try:
                if self._is_over:
                    client.close()
                yield client
            finally:
                self._clients.discard(client)

    def _hang_up(self) -> None:
        """After Ctrl-C, so that each thread ends now and takes its tunnel down."""
        self._is_over = True
        for client in self._clients.copy():
            client.close()

    def _track(self, history: History) -> Track:
        namespace, pod, container = history.namespace, history.pod, history.container
        if not pod:
            subject = Subject.bare(f"container/{container}")
        elif history.workload:
            subject = Subject(namespace, history.workload_kind, history.workload, container)
        else:
            subject = Subject(namespace, *self._inventory.owner_by_name(namespace, pod), container)
        times, spec = history.times.astype(np.float64), Spec.from_last_row(history.columns)
        return Track(subject, pod or None, times, MINUTE, history.columns, spec, bool(pod) and not history.workload)


def _next_in_time(histories: Iterator[History], client: Client) -> History | None:
    """A stream has no deadline, and an agent that hangs may still answer gRPC's pings."""
    watchdog = threading.Timer(SILENCE_SECONDS, client.close)
    watchdog.start()
    try:
        return next(histories, None)
    except ClientError:
        if watchdog.finished.wait(0.1):
            raise UserError(f"The agent at {client.address} fell silent. Look at it with `cgpulse status`.") from None
        raise
    finally:
        watchdog.cancel()
