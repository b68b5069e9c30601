"""The API as a command uses it for a whole cluster: in pages, patient with a busy server, and failing with a cure."""

import asyncio
import contextlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path

import httpx2
import msgspec

from collector.errors import UserError
from collector.kube.api import API_ERRORS, connect_plainly
from collector.kube.kubectl import Kubectl
from collector.kube.ref import FIELD_MANAGER
from collector.kube.reflector import Page
from collector.policy.pods import Json

PAGE_SIZE = 500
PARALLEL_REQUESTS = 8
RETRY_SECONDS = (0.5, 1, 2, 4, 8)
PATIENCE_SECONDS = 120  # A credential plug-in may have a person log in first.
_PASSING = (429, 500, 502, 503, 504)
_CURES = {
    400: "Check the options.",
    401: "Log in again, and check with: kubectl auth whoami",
    403: "Run it as a user who has that right.",
    410: "Run it again.",
}


class Forbidden(UserError):
    pass


class Missing(UserError):
    pass


class AdminApi:
    """Each call may be repeated, so a passing failure is retried. Any other raises UserError."""

    def __init__(self, client: httpx2.AsyncClient) -> None:
        self._client = client
        self._turns = asyncio.Semaphore(PARALLEL_REQUESTS)

    async def items(self, path: str, labels: str = "", fields: str = "") -> AsyncIterator[bytes]:
        """Each object's JSON. Only one page is held at a time."""
        query = {"limit": str(PAGE_SIZE), "labelSelector": labels, "fieldSelector": fields}
        while True:
            response = await self._send("GET", path, query)
            try:
                page = msgspec.json.decode(response.content, type=Page)
            except msgspec.DecodeError:
                raise UserError(f"The answer to GET /{path} is no list. Check the kubeconfig's server.") from None
            for item in page.items or ():
                yield bytes(item)
            if not page.metadata.next_page:
                return
            query["continue"] = page.metadata.next_page

    async def patch(self, path: str, patch: Json) -> None:
        """An object that has gone needs no change."""
        await self._send("PATCH", path, {"fieldManager": FIELD_MANAGER}, msgspec.json.encode(patch))

    async def delete(self, path: str) -> None:
        await self._send("DELETE", path, {})

    async def _send(self, method: str, path: str, query: dict[str, str], body: bytes | None = None) -> httpx2.Response:
        headers = {"Content-Type": "application/merge-patch+json"} if body else {}
        async with self._turns:
            for pause in (*RETRY_SECONDS, None):
                try:
                    response = await self._client.request(
                        method, path, params=query, content=body, headers=headers, timeout=PATIENCE_SECONDS
                    )
                except API_ERRORS as error:
                    status, cause = 503, str(error) or type(error).__name__
                else:
                    if response.is_success or (response.status_code == 404 and method != "GET"):
                        return response
                    status, cause = response.status_code, _complaint(response)
                if pause is None or status not in _PASSING:
                    break
                await asyncio.sleep(pause)
        cure = _CURES.get(status, "Check that `kubectl get nodes` works, and run it again.")
        raise {403: Forbidden, 404: Missing}.get(status, UserError)(
            f"Cannot {method} /{path}: {cause.rstrip('.')}. {cure}"
        )


def _complaint(response: httpx2.Response) -> str:
    try:
        said = str(msgspec.json.decode(response.content, type=dict)["message"])
    except (msgspec.DecodeError, KeyError):
        said = response.reason_phrase
    return f"HTTP {response.status_code} {said[:400]}"


@contextlib.asynccontextmanager
async def as_user(kubectl: Kubectl) -> AsyncIterator[AdminApi]:
    """Through `kubectl proxy`, on a socket that only this user can reach. A pod with no kubectl uses its account."""
    if not shutil.which("kubectl"):
        if kubectl.kubeconfig or kubectl.context or "KUBERNETES_SERVICE_HOST" not in os.environ:
            raise UserError("Reaching the cluster takes kubectl, which is not on the PATH. Install it.")
        async with connect_plainly(None) as client:
            yield AdminApi(client)
        return
    with tempfile.TemporaryDirectory(prefix="cgpulse-") as folder:
        socket = str(Path(folder) / "api")
        command = kubectl.command(None, "proxy", f"--unix-socket={socket}")
        proxy = await asyncio.create_subprocess_exec(*command, stdout=subprocess.PIPE)
        try:
            assert proxy.stdout
            if not await proxy.stdout.readline():  # It prints a line once it listens.
                raise UserError("kubectl cannot use the kubeconfig, for the reason above. Check it and --context.")
            transport = httpx2.AsyncHTTPTransport(uds=socket)
            async with httpx2.AsyncClient(transport=transport, base_url="http://localhost") as client:
                yield AdminApi(client)
        finally:
            if proxy.returncode is None:
                proxy.terminate()
            await proxy.wait()
