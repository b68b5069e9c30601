"""Writes to the Kubernetes API. A refusal or an outage is a reply like any other, never an exception."""

import asyncio
import re
from typing import TYPE_CHECKING, Literal

import msgspec

from collector.kube.ref import FIELD_MANAGER, Ref
from collector.policy.eviction_api import Reply, eviction_body
from collector.policy.pods import Json, Pod
from collector.policy.predictions import API_PATH

if TYPE_CHECKING:
    import httpx2

PATIENCE_SECONDS = 10.0


PatchKind = Literal["merge", "strategic-merge", "json"]


class ApiSender:
    def __init__(self, client: "httpx2.AsyncClient") -> None:
        self._client = client

    async def get(self, path: str, patience: float = PATIENCE_SECONDS) -> Reply:
        """For a write that must start from the newest version."""
        return await self.send("GET", path, None, patience=patience)

    async def create_event(self, event: Json) -> Reply:
        return await self.send("POST", f"api/v1/namespaces/{event['metadata']['namespace']}/events", event)

    async def send(
        self, method: str, path: str, body: object, patch_kind: PatchKind = "merge", patience: float = PATIENCE_SECONDS
    ) -> Reply:
        from collector.kube.api import API_ERRORS

        content_type = f"application/{patch_kind}-patch+json" if method == "PATCH" else "application/json"
        try:
            async with asyncio.timeout(patience):
                response = await self._client.request(
                    method,
                    path,
                    content=None if body is None else msgspec.json.encode(body),
                    headers={"Content-Type": content_type},
                    # The server gives up when we do, so that a write cannot land long after it was decided.
                    params={"fieldManager": FIELD_MANAGER, "timeout": f"{round(patience, 3):g}s"},
                    timeout=None,
                )
        except API_ERRORS:
            return Reply()
        try:
            answer = msgspec.json.decode(response.content, type=dict)
        except msgspec.DecodeError:  # A proxy's page, or the plain text of an overloaded server.
            answer = None
        pause = response.headers.get("Retry-After", "")
        return Reply(response.status_code, answer, float(pause) if pause.isdecimal() else None)


class ApiWriter(ApiSender):
    """The agent's."""

    def __init__(self, client: "httpx2.AsyncClient", node_name: str) -> None:
        super().__init__(client)
        self._node_path = Ref.node(node_name).path

    async def patch_node_status(self, patch: Json) -> Reply:
        return await self.send("PATCH", f"{self._node_path}/status", patch)

    async def annotate_node(self, key: str, text: str) -> Reply:
        return await self.send("PATCH", self._node_path, {"metadata": {"annotations": {key: text}}})

    async def evict(self, pod: Pod, grace_seconds: int) -> Reply:
        return await self.send("POST", f"{Ref.pod(pod).path}/eviction", eviction_body(pod, grace_seconds))

    async def patch_prediction_status(self, prediction: Json, status: Json) -> Reply:
        """Refused with a 409 if the object has changed, since the status answers the spec that was read."""
        metadata = prediction["metadata"]
        path = f"{API_PATH}/namespaces/{metadata['namespace']}/timeseriespredictions/{metadata['name']}/status"
        patch = {"metadata": {"resourceVersion": metadata["resourceVersion"]}, "status": status}
        return await self.send("PATCH", path, patch)


def refusal(reply: Reply, right: str, program: str = "agent") -> str | None:
    """The cause and the cure, unless the write succeeded. `right` is what RBAC must grant for it."""
    if reply.status is None:
        return "The API server did not reply."
    if reply.status < 300:
        return None
    said = f"The API server replied {reply.status} {reply.message[:300]}".rstrip(". ")
    # Admission policies, webhooks and quotas refuse with the same status, and no right helps against those.
    lacks_right = reply.status == 403 and not re.search("denied (the )?request|(exceeded|failed) quota", reply.message)
    return f"{said}. Let the {program} {right}." if lacks_right else f"{said}."
