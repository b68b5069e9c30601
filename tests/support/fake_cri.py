"""A CRI server for what the lab's containerd cannot be made to do: other runtimes' habits, faults and size."""

import collections
import hashlib
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc

from collector.runtime import cri_pb2 as pb

SECRET = "hunter2-do-not-leak"


def runtime_id(*names):
    return hashlib.sha256(repr(names).encode()).hexdigest()


class FakeCri:
    def __init__(self, socket, name="containerd"):
        self.socket = socket
        self.name = name
        self.pause_image = "registry.k8s.io/pause:3.10"
        self.sandboxes = {}
        self.containers = {}
        self.statuses = {}
        self.stats = {}
        self.stopped = []  # Requests.
        self.on_host_network = set()
        self.calls = collections.Counter()
        self.failing = {}  # A status code by method.
        self.garbled = {}  # Text of the replies, and the bytes that are sent in its place.
        self.awake = threading.Event()
        self.awake.set()
        self._server = None

    def add_sandbox(self, pod, uid, namespace="shop", labels=None, host_network=False, **fields):
        sandbox_id = runtime_id(uid)
        if host_network:
            self.on_host_network.add(sandbox_id)
        self.sandboxes[sandbox_id] = pb.PodSandbox(
            id=sandbox_id,
            metadata=pb.PodSandboxMetadata(name=pod, namespace=namespace, uid=uid),
            labels={"io.kubernetes.pod.uid": uid, **(labels or {})},
            **fields,
        )
        return sandbox_id

    def add_container(self, sandbox_id, name, image="docker.io/library/redis:7", attempt=0, shares=0):
        container_id = runtime_id(sandbox_id, name, attempt)
        self.statuses[container_id] = pb.ContainerStatus(
            id=container_id, image={"image": image}, resources={"linux": {"cpu_shares": shares}}
        )
        self.containers[container_id] = pb.Container(
            id=container_id,
            pod_sandbox_id=sandbox_id,
            metadata=pb.ContainerMetadata(name=name, attempt=attempt),
            image={"image": "sha256:" + runtime_id(image)},
            state=pb.CONTAINER_RUNNING,
            created_at=time.time_ns(),
            labels={"io.kubernetes.pod.uid": self.sandboxes[sandbox_id].metadata.uid},
        )
        return container_id

    def set_stats(self, container_id, **parts):
        self.stats[container_id] = pb.ContainerStats(attributes={"id": container_id}, **parts)

    def start(self):
        handlers = {
            method.name: grpc.unary_unary_rpc_method_handler(
                self._serve(method.name), getattr(pb, method.input_type.name).FromString, self._serialize
            )
            for method in pb.DESCRIPTOR.services_by_name["RuntimeService"].methods
        }
        service = grpc.method_handlers_generic_handler("runtime.v1.RuntimeService", handlers)
        self._server = grpc.server(ThreadPoolExecutor(16), [service])
        self._server.add_insecure_port(f"unix:{self.socket}")
        self._server.start()
        return self

    def stop(self):
        self.awake.set()
        if self._server:
            self._server.stop(None).wait()

    def _serialize(self, reply):
        data = reply.SerializeToString()
        for text, replacement in self.garbled.copy().items():
            data = data.replace(text.encode(), replacement)
        return data

    def _serve(self, method):
        def handle(request, context):
            self.calls[method] += 1
            self.awake.wait()
            if method in self.failing:
                context.abort(self.failing[method], f"failed with {SECRET}")
            try:
                return getattr(self, method)(request)
            except KeyError:
                context.abort(grpc.StatusCode.NOT_FOUND, "no such id")

        return handle

    def Version(self, _):
        return pb.VersionResponse(runtime_name=self.name, runtime_version="1.0")

    def ListPodSandbox(self, request):
        return pb.ListPodSandboxResponse(
            items=[s for s in self.sandboxes.copy().values() if request.filter.id in ("", s.id)]
        )

    def PodSandboxStatus(self, request):
        sandbox = self.sandboxes[request.pod_sandbox_id]
        network = pb.NODE if sandbox.id in self.on_host_network else pb.POD
        info = {"image": self.pause_image, "runtimeSpec": {"process": {"env": [f"PASSWORD={SECRET}"]}}}
        return pb.PodSandboxStatusResponse(
            status={"id": sandbox.id, "linux": {"namespaces": {"options": {"network": network}}}},
            info={"info": json.dumps(info)} if request.verbose else {},
        )

    def ListContainers(self, request):
        only = request.filter
        found = [c for c in self._containers(only) if not only.HasField("state") or c.state == only.state.state]
        return pb.ListContainersResponse(containers=found)

    def ContainerStatus(self, request):
        return pb.ContainerStatusResponse(status=self.statuses[request.container_id])

    def StopContainer(self, request):
        self.stopped.append(request)
        return pb.StopContainerResponse()

    def ListContainerStats(self, request):
        stats = [self.stats[c.id] for c in self._containers(request.filter) if c.id in self.stats]
        for entry in stats:
            for part in ("cpu", "memory", "writable_layer"):
                if entry.HasField(part):
                    getattr(entry, part).timestamp = time.time_ns()
        return pb.ListContainerStatsResponse(stats=stats)

    def _containers(self, only):
        return [
            c
            for c in self.containers.copy().values()
            if only.id in ("", c.id) and only.pod_sandbox_id in ("", c.pod_sandbox_id)
        ]
