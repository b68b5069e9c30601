"""A whole replica, as a process, on the fake API."""

import asyncio
import contextlib
import http.client
import re
import socket
import subprocess

import pytest

from collector.controller.webhook_server import MAX_REVIEW_BYTES
from collector.serve.connections import MAX_WEBHOOK_CONNECTIONS
from tests.support.access import get, trusting
from tests.support.agent import CGPULSE, until
from tests.support.controller import run_controller
from tests.support.fake_api import api_pod
from tests.support.fake_cluster import admitted, review
from tests.support.helm import PROJECT
from tests.support.webhook import call, configuration, registered

ASKING = api_pod("new", labels={"stamp": "me"})


@contextlib.asynccontextmanager
async def replica_on(api, *arguments):
    """The fake API shares the test's loop, so whatever blocks is done in a thread."""
    stack = contextlib.ExitStack()
    started = run_controller(f"--kubeconfig={api.kubeconfig}", *arguments, program="tests.support.labeller")
    try:
        yield await asyncio.to_thread(stack.enter_context, started)
    finally:
        await asyncio.to_thread(stack.close)


@contextlib.contextmanager
def crowded(address):
    """Leaks more connections than either port keeps."""
    with contextlib.ExitStack() as stack:
        where = address.rsplit(":", 1)
        leaked = [stack.enter_context(socket.create_connection(where, 30)) for _ in range(MAX_WEBHOOK_CONNECTIONS + 1)]
        assert leaked[0].recv(1) == b""
        yield


async def test_a_replica_registers_itself_answers_only_its_api_server_and_hands_over(api, tmp_path):
    api.put("mutatingwebhookconfigurations", configuration())
    (tmp_path / "token").write_text("first")
    async with replica_on(api, f"--token-file={tmp_path}/token") as replica:
        await until(lambda: registered(api) and api.find("leases", "cgpulse-controller"))
        authority, path = registered(api)
        connection = http.client.HTTPSConnection(replica.webhook, context=trusting(authority), timeout=60)
        with contextlib.closing(connection), crowded(replica.webhook), crowded(replica.http):
            assert admitted(ASKING, call(connection, path, review("Pod", ASKING)).text) != ASKING
            for forged in ("/sharing", f"/{'0' * 40}/sharing", "/%ff/sharing", path.replace("sharing", "other")):
                assert call(connection, forged, review("Pod", ASKING)).status == 404
            for nonsense in (b"?", b" " * MAX_REVIEW_BYTES + review("Pod", ASKING)):
                assert admitted(ASKING, call(connection, path, nonsense).text) == ASKING

        assert [get(replica.http, page).status for page in ("/healthz", "/readyz", "/metrics")] == [200, 200, 401]
        scrape = replica.scrape(Authorization="Bearer first")
        assert scrape.value("cgpulse_webhook_reviews_total", outcome="changed") == 1
        assert scrape.value("cgpulse_webhook_reviews_total", outcome="nonsense") == 2
        undocumented = {re.sub("_(bucket|count|sum)$", "", each.name) for each in scrape.samples}
        undocumented -= set(re.findall(r"cgpulse_\w+", (PROJECT / "docs/metrics.md").read_text()))
        assert not [name for name in undocumented if not name.endswith("_created")]
        assert scrape.value("cgpulse_controller_problems") == 0
        assert path.split("/")[1] not in replica.log + scrape.text
    assert replica.process.returncode == 0
    assert api.find("leases", "cgpulse-controller")["spec"]["holderIdentity"] == ""


@pytest.mark.parametrize(
    ("flag", "message"), [("--log-level=info", "has nothing to do"), ("--http=0.0.0.0:0", "Refusing to serve")]
)
async def test_a_mistake_ends_the_command_with_its_cure(api, flag, message):
    command = [CGPULSE, "controller", f"--kubeconfig={api.kubeconfig}", flag]
    done = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    assert message in done.stderr
    assert "Traceback" not in done.stderr
