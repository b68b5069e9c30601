"""A private socket that leads to a node's agent through the API server, and a token that only that agent takes.

The socket stays while the port-forward, the agent's pod and its certificate come and go, so a client just reconnects.
"""

import asyncio
import contextlib
import logging
import re
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from collector.errors import UserError
from collector.kube.agent_pods import unverified_tls
from collector.kube.kubectl import TOKEN_SECONDS, AgentPod, Kubectl

log = logging.getLogger(__name__)

RENEW_SECONDS = TOKEN_SECONDS / 3
_CONNECT_SECONDS = 30
_UPKEEP_SECONDS = 2


@dataclass(frozen=True)
class Route:
    kubectl: Kubectl
    node: str
    agent_namespace: str
    service_account: str | None = None  # NAMESPACE/NAME. By default the chart's viewer.
    needs_token: bool = True


class Entrance(NamedTuple):
    socket: Path
    token_file: Path | None


class _Forward:
    """One run of `kubectl port-forward`."""

    def __init__(self, kubectl: Kubectl, pod: AgentPod) -> None:
        self.port = 0
        self._last_words = "it gave no answer"
        self._is_settled = threading.Event()
        command = kubectl.command(pod.namespace, "port-forward", "--address=127.0.0.1", pod.name, f":{pod.port}")
        self._process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
        )
        threading.Thread(target=self._listen, daemon=True).start()
        try:
            self._is_settled.wait(_CONNECT_SECONDS)
        finally:
            if not self.port:
                self.close()
        if not self.port:
            raise UserError(
                f"Cannot forward a port to the agent {pod.namespace}/{pod.name}: {self._last_words}\n"
                "That takes the rights to get pods and to create pods/portforward there, which the chart's viewer "
                "Role gives."
            )

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def close(self) -> None:
        self._process.kill()
        self._process.wait()

    def _listen(self) -> None:
        assert self._process.stdout
        with self._process.stdout as output:
            for line in output:
                self._last_words = line.strip()
                if not self.port and (match := re.match(r"Forwarding from 127\.0\.0\.1:(\d+)", line)):
                    self.port = int(match[1])
                    self._is_settled.set()
        self._is_settled.set()


class _Tunnel:
    def __init__(self, route: Route, folder: Path) -> None:
        self.entrance = Entrance(folder / "agent", folder / "token" if route.needs_token else None)
        self._route = route
        self._forward: _Forward | None = None
        self._pod: AgentPod | None = None
        self._token_made_at = 0.0
        # The API server, not a certificate, vouches for the far end: it leads the connection into that very pod.
        self._tls = unverified_tls()

    def mend(self, kubectl: Kubectl) -> None:
        route = self._route
        if not (self._pod and self._forward and self._forward.is_alive):
            self._pod = kubectl.agent_on(route.node, route.agent_namespace)
            self._forward = _Forward(kubectl, self._pod)
        # By the wall clock, as the token expires: the monotonic one stands still while a laptop sleeps.
        if self.entrance.token_file and not 0 <= time.time() - self._token_made_at < RENEW_SECONDS:
            account = route.service_account or f"{self._pod.namespace}/{self._pod.service_account}-viewer"
            namespace, _, name = account.partition("/")
            draft = self.entrance.token_file.with_suffix(".new")
            draft.write_text(kubectl.token(namespace, name, route.node))
            draft.replace(self.entrance.token_file)
            self._token_made_at = time.time()

    def keep_up(self, is_over: threading.Event) -> None:
        unattended = replace(self._route.kubectl, is_attended=False)
        pause = _UPKEEP_SECONDS
        while not is_over.wait(pause):
            try:
                self.mend(unattended)
                pause = _UPKEEP_SECONDS
            except (UserError, OSError) as error:
                log.debug("%s", error)
                pause = min(pause + 1, 10)
        self.close()  # In case it was mending when the end came.

    def close(self) -> None:
        if self._forward:
            self._forward.close()

    async def relay(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        forward = self._forward
        with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.CancelledError):
            # Once kubectl has ended, its port is anybody's.
            if not (forward and forward.is_alive and time.time() - self._token_made_at < self._token_seconds):
                return
            try:
                far_reader, far_writer = await asyncio.open_connection(
                    "127.0.0.1", forward.port, ssl=self._tls, ssl_handshake_timeout=_CONNECT_SECONDS
                )
            except OSError:
                forward.close()  # kubectl can outlive the pod that it leads to.
                return
            with contextlib.closing(far_writer):
                if forward.is_alive:
                    await asyncio.gather(_pump(reader, far_writer), _pump(far_reader, writer))

    @property
    def _token_seconds(self) -> float:
        """With an expired token a client would give up, while with no connection it tries again."""
        return TOKEN_SECONDS if self.entrance.token_file else float("inf")


async def _pump(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()


@contextlib.contextmanager
def open_tunnel(route: Route) -> Iterator[Entrance]:
    """The first attempt's failure is an error. After that the tunnel is mended in the background."""
    with (
        tempfile.TemporaryDirectory(prefix="cgpulse-") as folder,  # Only this user may enter it.
        contextlib.closing(_Tunnel(route, Path(folder))) as tunnel,
        asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner,
    ):
        tunnel.mend(route.kubectl)
        loop, is_over = runner.get_loop(), threading.Event()
        server = runner.run(asyncio.start_unix_server(tunnel.relay, tunnel.entrance.socket))
        relays = threading.Thread(target=loop.run_forever, daemon=True)
        relays.start()
        threading.Thread(target=tunnel.keep_up, args=(is_over,), daemon=True).start()
        try:
            yield tunnel.entrance
        finally:
            is_over.set()
            loop.call_soon_threadsafe(loop.stop)
            relays.join()
            server.close()
