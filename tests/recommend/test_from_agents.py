"""From a real agent's history."""

import contextlib
import socket

import pytest

from collector.cli.reach import ClusterOptions, Endpoint
from collector.cli.recommend import from_agents
from collector.cli.recommend.from_agents import Agents, Nodes
from collector.cli.recommend.tracks import Scope, Window
from collector.errors import UserError
from tests.support.agent import run_agent
from tests.support.desk import cgpulse
from tests.support.history import MIDNIGHT, NODE, minute, subject, write_history
from tests.support.recommend import DAY, MIB, by_series, recommend
from tests.support.trees import Tree

END = MIDNIGHT + DAY + 600
COLUMNS = {
    "memory_peak_bytes": 1024 * MIB,
    "cpu_peak_cores": 0.9,
    "cpu_request_cores": 2,
    "cpu_limit_cores": 1,
    "cpu_periods": 600,
    "cpu_throttled_periods": 30,
    "cpu_throttled_seconds": 6,
}


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    folder = tmp_path_factory.mktemp("history")
    pods = [
        NODE,
        *(subject(f"web-7d9f8c6b54-x2k7{letter}", workload="web") for letter in "pq"),
        subject("db-0", "bank"),
    ]
    write_history(folder, (minute(number, pods, **COLUMNS) for number in range(1450)))
    with run_agent(*Tree.v2(folder).arguments, f"--state-dir={folder}") as running:
        yield running


@pytest.fixture(scope="module")
def advice(agent):
    return by_series(f"--grpc={agent.grpc}", f"--end={END}")


def test_an_agent_gives_workloads_requests_and_the_limit_that_would_end_throttling(advice):
    web, db = advice["shop/Deployment/web/app"], advice["bank/StatefulSet/db/app"]
    assert (web["replicas"], web["current_cpu_cores"], web["current_memory_bytes"]) == (2, 2, None)
    assert 0.5 <= web["cpu_cores"] < 1
    assert (web["throttled_ratio"], web["unthrottled_limit_cpu_cores"]) == (0.05, 3)
    assert (web["workload_is_guessed"], db["workload_is_guessed"], len(advice)) == (False, True, 2)


def test_each_form_of_its_export_gives_the_same_advice(agent, advice, tmp_path):
    def exported(*flags):
        (tmp_path / "u.csv").write_text(cgpulse("history", f"--grpc={agent.grpc}", f"--end={END}", *flags).stdout)
        return by_series(f"--from-csv={tmp_path}/u.csv")

    assert exported("--wide") == advice
    for flags, replicas in (((), 2), (("--by=workload",), None)):
        web, direct = (rows["shop/Deployment/web/app"] for rows in (exported(*flags), advice))
        assert (web["cpu_cores"], web["memory_bytes"]) == (direct["cpu_cores"], direct["memory_bytes"])
        assert (web["replicas"], web["current_cpu_cores"]) == (replicas, None)


def test_a_short_window_is_not_enough_data(agent):
    (row,) = by_series(f"--end={END}", "--last=6h", "-nshop", CGPULSE_GRPC=agent.grpc).values()
    assert (row["status"], row["history_seconds"]) == ("not enough data", 6 * 3600)


def test_with_no_source_and_no_kubectl_the_other_sources_are_named(tmp_path):
    assert "use --from-prometheus URL or --from-csv FILE" in recommend(code=1, PATH=str(tmp_path)).stderr


def test_nodes_that_fail_or_hang_are_named_and_the_others_count(agent, monkeypatch):
    tunnels, most = set(), []

    @contextlib.contextmanager
    def through_tunnel(kubectl, node, options, token_file):
        if node == "down":
            raise UserError("The agent on down is not running.")
        tunnels.add(node)
        most.append(len(tunnels))
        try:
            yield Endpoint(f"127.0.0.1:{mute.getsockname()[1]}" if node == "hung" else agent.grpc)
        finally:
            tunnels.remove(node)

    monkeypatch.setattr(from_agents, "through_tunnel", through_tunnel)
    monkeypatch.setattr(from_agents, "PARALLEL_NODES", 3)
    monkeypatch.setattr(from_agents, "SILENCE_SECONDS", 4)
    tracks = []
    nodes = Nodes(["hung", "down", *"abcdef"], None, ClusterOptions(*[None] * 5))
    with socket.create_server(("127.0.0.1", 0)) as mute:
        failures = Agents(Scope(("shop",)), Window(MIDNIGHT, END), None, tracks.append).read_nodes(nodes, None, id)
    assert list(failures) == ["down", "hung"]
    assert "fell silent" in failures["hung"]
    assert (len(tracks), tunnels) == (12, set())
    assert 1 < max(most) <= 3
