import contextlib
import http.server
import math
import ssl
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

from collector.client import Client, Selector
from collector.runtime.cadvisor import _next_pause
from collector.runtime.cadvisor_page import Cgroup, Page, read_page
from collector.sampling.metrics import Table
from tests.support.agent import CGPULSE, eventually, run_agent
from tests.support.certificates import Authority
from tests.support.desk import cgpulse

POD = "/kubepods/burstable/podu1"
APP = f"{POD}/{'a' * 64}"
CPU = "container_cpu_usage_seconds_total"


def kubelet_page(seconds, read_at, started=1000):
    labels = f'container="app",id="{APP}",image="redis",name="{"a" * 64}",namespace="shop",pod="web"'
    return (
        f'{CPU}{{{labels},cpu="total"}} {seconds} {round(read_at * 1000)}\n'
        f"container_start_time_seconds{{{labels}}} {started}\n"
        'machine_cpu_cores{boot_id="b"} 64\n'
    )


@contextlib.contextmanager
def serving(page, tls=None):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.authorizations.append(self.headers["Authorization"])
            self.send_response(server.status)
            self.end_headers()
            self.wfile.write(server.page.encode())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.page, server.status, server.authorizations = page, 200, []
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}/metrics"
        server.arguments = ["--source=cadvisor", f"--cadvisor-url={url}", "--cgroup-root=/nonexistent"]
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


def test_samples_keep_cadvisors_times_and_a_remade_cgroup_is_a_new_target():
    began, app = time.time(), Selector(containers="app", kinds="container")
    with serving(kubelet_page(10, began - 8)) as server, run_agent(*server.arguments) as agent:
        assert agent.scrape().value(CPU, pod="web", image="redis") == 10
        assert agent.scrape().value("machine_cpu_cores", boot_id="b") == 64
        with Client(agent.grpc) as client:
            server.page = kubelet_page(13, began - 2)
            eventually(lambda: agent.scrape().value(CPU, pod="web") == 13)
            (summary,) = client.summarize(app, "cpu_usage_seconds")
            assert summary.mean == pytest.approx(0.5, rel=0.02)
            (sample,) = agent.scrape("/metrics/resource").find(CPU)
            assert sample.timestamp == pytest.approx(began - 2, abs=0.06)
            assert client.status().source == "cadvisor"
            metrics = {metric.name: metric for metric in client.metrics()}
            assert metrics["cpu_usage_seconds"].interval >= 1
            assert not metrics["cpu_weight"].available

            (old,) = client.targets(app)
            server.page = kubelet_page(1, began, started=2000)
            eventually(lambda: [target.start_time for target in client.targets(app)] == [2000])
            assert client.targets(app)[0].id != old.id


def test_kills_and_history_come_from_cadvisor_too_and_bursts_say_that_there_are_none(tmp_path):
    def page(kills):
        now = time.time()
        lines = kubelet_page(10 + (now - began) / 2, now)
        labels = lines[lines.index("{") : lines.index(',cpu="total"')] + "}"
        return f"{lines}container_oom_events_total{labels} {kills}\ncontainer_memory_working_set_bytes{labels} 4096\n"

    began, app, state = time.time(), Selector(containers="app"), f"--state-dir={tmp_path}"
    with serving(page(kills=3)) as server:
        with run_agent(*server.arguments, state) as agent, Client(agent.grpc) as client:
            server.page = page(kills=4)
            (event,) = eventually(client.events)
            assert (event.kind, event.subject.container, event.figures["kills"]) == ("oom_kill", "app", 1)
            server.page = page(kills=4)
            eventually(lambda: agent.scrape().value("cgpulse_oom_kills_total", container="app") == 1)
            assert agent.scrape().value("cgpulse_burst_resolution_seconds") == 0
            assert not agent.scrape().find("cgpulse_cpu_peak_cores")
            assert "at cAdvisor's pace" in cgpulse("status", f"--grpc={agent.grpc}").stdout
        with run_agent(*server.arguments, state) as agent, Client(agent.grpc) as client:  # The exit saved the minute.
            (history,) = eventually(lambda: list(client.history(app)))
    assert np.nanmax(history.columns["cpu_mean_cores"]) == pytest.approx(0.5, rel=0.1)
    assert np.nansum(history.columns["oom_kills"]) == 1


def test_a_refusal_or_a_wrong_page_is_named_and_the_agent_recovers():
    with serving("<html>") as server, run_agent(*server.arguments) as agent, Client(agent.grpc) as client:
        assert "has no container metrics" in agent.log
        server.status = 403
        eventually(lambda: "nodes/metrics" in "".join(client.status().problems))
        server.status, server.page = 200, kubelet_page(10, time.time())
        eventually(lambda: agent.scrape().value(CPU, pod="web") == 10)
        assert not any("cadvisor-url" in problem for problem in client.status().problems)


def test_a_token_goes_only_to_a_server_whose_certificate_is_trusted(tmp_path):
    authority, tls = Authority("cluster"), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(*authority.issue().save(tmp_path))
    (tmp_path / "ca.crt").write_bytes(authority.certificate)
    (tmp_path / "token").write_text("s3cret\r\n")
    token = f"--cadvisor-token-file={tmp_path / 'token'}"
    with serving(kubelet_page(10, time.time()), tls) as server:
        with run_agent(*server.arguments, token) as agent:
            assert "certificate is not trusted" in agent.log
        assert not server.authorizations
        with run_agent(*server.arguments, token, f"--cadvisor-ca-file={tmp_path / 'ca.crt'}") as agent:
            assert agent.scrape().value(CPU, pod="web") == 10
        assert set(server.authorizations) == {"Bearer s3cret"}
    with serving("") as server:
        done = subprocess.run([CGPULSE, "run", *server.arguments, token], capture_output=True, text=True, timeout=60)
    assert "only over TLS" in done.stderr
    assert not server.authorizations


def test_a_standalone_page_gives_names_totals_and_unset_limits():
    k8s = "container_label_io_kubernetes_"
    labels = f'{k8s}container_name="app",{k8s}pod_name="web",{k8s}pod_namespace="shop",id="{APP}",name="x"'
    page = read_page(
        f'{CPU}{{{labels},cpu="cpu00"}} 1.5 7000\n{CPU}{{{labels},cpu="cpu01"}} 2 7000\n'
        f"container_spec_memory_limit_bytes{{{labels}}} 0\ncontainer_spec_cpu_period{{{labels}}} 100000\n"
        f'container_blkio_device_usage_total{{{labels},device="/dev/sda",major="8",minor="0",operation="Read"}} 512\n'
        f'container_memory_usage_bytes{{id="{POD}"}} 1\n'
    )
    app, pod = page.cgroups[APP], page.cgroups[POD]
    assert (app.identity.namespace, app.identity.pod, app.identity.container) == ("shop", "web", "app")
    assert (pod.kind.name, pod.identity.pod, pod.identity.qos_class) == ("POD", "web", "burstable")
    assert (app.unix_ns, app.tables[Table.FAST]) == (7 * 10**9, {"cpu_usage_seconds": 3.5})
    assert app.tables[Table.LIMITS]["memory_limit_bytes"] == math.inf
    assert app.tables[Table.LIMITS]["cpu_quota_microseconds"] == math.inf
    assert (app.devices[Table.DISK, "/dev/sda"], app.disk_numbers) == ({"disk_read_bytes": 512}, {"/dev/sda": "8:0"})


@pytest.mark.parametrize(("housekeeping", "fastest", "slowest"), [(1, 1, 1), (15, 7, 10)])
def test_the_page_is_fetched_at_about_cadvisors_own_pace(housekeeping, fastest, slowest):
    def page_at(now):
        offsets = (number * housekeeping / 100 for number in range(100))
        return Page({str(o): Cgroup(unix_ns=int((now + o) // housekeeping)) for o in offsets}, [])

    now, pause = 100, 1
    for _ in range(20):
        now, pause = now + pause, _next_pause(pause, page_at(now), page_at(now + pause))
    assert fastest <= pause <= slowest


STUCK_LOOKUP = """
import aiohttp, pathlib, socket, sys, time
from collector.cli import main

look_up = socket.getaddrinfo

def stuck(host, *args, **kwargs):
    if host == "localhost" and pathlib.Path(sys.argv[-1].partition("=")[2], "dns-is-down").exists():
        print("Looking up.", flush=True)
        time.sleep(3600)
    return look_up(host, *args, **kwargs)

socket.getaddrinfo = stuck
aiohttp.TCPConnector.__init__.__kwdefaults__["use_dns_cache"] = False
main()
"""


def test_a_lookup_that_never_ends_does_not_hold_up_the_exit(tmp_path):
    program = tmp_path / "cgpulse"
    program.write_text(f"#!{sys.executable}{STUCK_LOOKUP}")
    program.chmod(0o755)
    with serving(kubelet_page(10, time.time())) as server:
        by_name = [each.replace("127.0.0.1", "localhost") for each in server.arguments]
        with run_agent(*by_name, f"--state-dir={tmp_path}", command=program) as agent:
            (tmp_path / "dns-is-down").touch()
            eventually(lambda: "Looking up." in agent.log)
            agent.process.terminate()
            assert agent.process.wait(20) == 0
