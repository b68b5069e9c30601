"""External estimators over gRPC. They are asked beside the pass, which then takes the newest answers."""

import asyncio
import functools
import logging
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import grpc
import msgspec

from collector.client import estimator_pb2 as pb
from collector.controller.rightsizing.backlog import Backlog
from collector.controller.rightsizing.status import quantities
from collector.controller.rightsizing.tracked import Tracked
from collector.errors import UserError
from collector.policy.pods import Container, Json
from collector.policy.resources import RESOURCES, Stated

log = logging.getLogger(__name__)

DEADLINE_SECONDS = 5.0
CALLS_AT_ONCE = 16
PASS_WAITS_SECONDS = 1.0
MAX_REPLY_BYTES = 64 << 10

_SERVICE = pb.DESCRIPTOR.services_by_name["Estimator"].full_name
_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_REPLY_BYTES),
    ("grpc.max_reconnect_backoff_ms", 10_000),
    ("grpc.enable_http_proxy", 0),
)
_Question = tuple[str, str, tuple[tuple[str, str], ...], Stated, Stated]


def _question(evpa: Json, config: Mapping[str, str], container: str, requests: Stated, limits: Stated) -> _Question:
    return evpa["metadata"]["uid"], container, tuple(sorted(config.items())), requests, limits


class GrpcPlugin:
    def __init__(self, type: str, address: str) -> None:
        self._type = type
        self._address = address
        self._channel = grpc.aio.insecure_channel(address, _OPTIONS)
        self._backlog = Backlog()
        self._answers: dict[_Question, Mapping[str, str] | str | None] = {}  # Text is a failure, and None is not yet.
        self._waiting: set[_Question] = set()
        self._users: dict[str, Json] = {}
        self._is_idle = asyncio.Event()
        self._timeouts = 0  # In a row.

    async def run(self) -> None:
        async with self._channel, asyncio.TaskGroup() as tasks:
            for _ in range(CALLS_AT_ONCE):
                tasks.create_task(self._backlog.work())

    def ask(self, everything: Iterable[Tracked]) -> None:
        answers, users = {}, {}
        for tracked in everything:
            for question, evpa, config, container in self._questions(tracked):
                answers[question] = self._answers.get(question)
                users[tracked.uid] = evpa
                if question not in self._waiting:
                    self._waiting.add(question)
                    self._backlog.put(question, functools.partial(self._ask, question, evpa, config, container))
        for uid in self._users.keys() - users.keys():
            self.delete_estimation(self._users[uid])
        self._answers, self._users, self._timeouts = answers, users, 0
        (self._is_idle.clear if self._waiting else self._is_idle.set)()

    async def idle(self) -> None:
        await self._is_idle.wait()

    def has_answered(self, tracked: Tracked) -> bool:
        """Or failed to. Until then an estimator of lower priority would win, only to be overruled a pass later."""
        return all(self._answers.get(question) is not None for question, *_ in self._questions(tracked))

    def get_resource_estimation(
        self, evpa: Json, config: Mapping[str, str], container: str, requests: Stated, limits: Stated
    ) -> Mapping[str, str]:
        answer = self._answers.get(_question(evpa, config, container, requests, limits))
        if isinstance(answer, str):
            raise UserError(answer)
        return answer or {}

    def delete_estimation(self, evpa: Json) -> None:
        async def delete() -> None:
            request = pb.DeleteEstimationRequest(autoscaler_json=msgspec.json.encode(evpa).decode())
            if isinstance(failure := await self._call("DeleteEstimation", request, pb.DeleteEstimationResponse), str):
                log.warning("Cannot delete the estimation of %s: %r", evpa["metadata"]["name"], failure)

        self._backlog.put(evpa["metadata"]["uid"], delete)

    def _questions(self, tracked: Tracked) -> Iterator[tuple[_Question, Json, Mapping[str, str], Container]]:
        if (spec := tracked.autoscaler.spec) is None:
            return
        for config in (each.config for each in spec.estimators if each.type == self._type):
            for container in tracked.template.containers:
                if container.name in tracked.record.usage:
                    about = container.name, container.requests, container.limits
                    yield _question(spec.json, config, *about), spec.json, config, container

    async def _ask(self, question: _Question, evpa: Json, config: Mapping[str, str], container: Container) -> None:
        if question in self._answers:
            request = pb.GetResourceEstimationRequest(
                autoscaler_json=msgspec.json.encode(evpa).decode(),
                config=config,
                container=container.name,
                requests=quantities(container.requests),
                limits=quantities(container.limits),
            )
            reply = await self._call("GetResourceEstimation", request, pb.GetResourceEstimationResponse)
            if not isinstance(reply, str):
                reply = {name: reply.resources[name][:100] for name in RESOURCES if name in reply.resources}
            self._answers[question] = reply
        self._waiting.remove(question)
        if not self._waiting:
            self._is_idle.set()

    async def _call(self, method: str, request: Any, reply_type: Any) -> Any:
        """The reply, or a sentence. A plug-in that hangs on every call is not called again before the next pass."""
        late = f"The plug-in at {self._address} did not answer within {DEADLINE_SECONDS:g} s."
        if self._timeouts >= CALLS_AT_ONCE:
            return late
        call = self._channel.unary_unary(
            f"/{_SERVICE}/{method}", type(request).SerializeToString, reply_type.FromString
        )
        try:
            reply = await call(request, timeout=DEADLINE_SECONDS)
        except grpc.aio.AioRpcError as error:
            if error.code() is not grpc.StatusCode.DEADLINE_EXCEEDED:
                return f"The plug-in at {self._address} gave {error.code().name}: {(error.details() or '')[:300]}"
            self._timeouts += 1
            return late
        self._timeouts = 0
        return f"The reply of the plug-in at {self._address} is not of the service's type." if reply is None else reply
