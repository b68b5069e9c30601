"""The history of a real agent, through the client and `cgpulse history`."""

import contextlib
import csv
import io
import json
import math
import os
import pty
import subprocess

import pytest

from collector.client import AsyncClient, Client, ClientError, Selector
from collector.client import cgpulse_pb2 as pb
from collector.history.archive import Archive
from collector.loops.problems import Problems
from collector.serve.history_service import HistoryService
from tests.support.agent import CGPULSE, eventually, run_agent
from tests.support.desk import cgpulse, examples
from tests.support.history import MIDNIGHT, NODE, ONLINE, minute, subject, write_history
from tests.support.trees import Tree

ODD = '=1+1,"nan%d\n\x1b'
PODS = [subject("web-1", workload="web", app="web"), subject("web-2", workload="web", app="web"), subject("db", "bank")]
MINUTES = [
    minute(59, [NODE, ONLINE, *PODS], cpu_mean_cores=[4, 3, 0.25, 0.75, 1], cpu_peak_cores=9, cpu_limit_cores=math.inf),
    minute(60, [PODS[0], subject("db", "bank", uid="recreated")], memory_peak_bytes=[2**33, math.nan]),
    minute(61, [subject("odd", ODD, note=ODD)]),
]
END = MIDNIGHT + 86400  # Leaves out what the agent itself records.


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    folder = tmp_path_factory.mktemp("history")
    write_history(folder, MINUTES)
    with run_agent(*Tree.v2(folder).arguments, f"--state-dir={folder}", "--node-name=node-1") as running:
        yield running


def export(agent, *arguments, **expected):
    return cgpulse("history", f"--grpc={agent.grpc}", f"--end={END}", *arguments, **expected)


def test_the_csv_has_a_series_for_each_container_and_leaves_absent_cells_empty(agent):
    lines = export(agent).stdout.splitlines()
    assert [line for line in lines if "odd" not in line] == [
        "series,timestamp,cpu_cores,memory_bytes",
        "node/node-1,1700009940,4.000000,4096",
        "online/node-1,1700009940,3.000000,4096",
        "bank/db/app,1700009940,1.000000,4096",
        "bank/db/app,1700010000,0.500000,",
        "shop/web-1/app,1700009940,0.250000,4096",
        "shop/web-1/app,1700010000,0.500000,8589934592",
        "shop/web-2/app,1700009940,0.750000,4096",
    ]


@pytest.mark.parametrize("options", [[], ["--wide"], ["--by=workload"]])
def test_an_export_feeds_the_forecast_and_an_empty_cell_is_a_gap(agent, tmp_path, options):
    (tmp_path / "all.csv").write_text(export(agent, *options).stdout)
    (tmp_path / "gap.csv").write_text(export(agent, "--pod=db", f"--start={MIDNIGHT + 3600}", *options).stdout)
    whole, [db] = (
        json.loads(cgpulse("forecast", f"--from-csv={tmp_path}/{name}.csv", "-ojson").stdout) for name in ("all", "gap")
    )
    assert len(whole) == (5 if options == ["--by=workload"] else 6)
    assert all(each["cpu_cores"] > 0.5 and each["memory_bytes"] > 4096 for each in whole)
    assert (db["cpu_cores"] > 0.5, db["memory_bytes"]) == (True, None)


def test_by_workload_each_minute_has_the_highest_of_the_replicas(agent):
    assert export(agent, "--by=workload", "--workload=web").stdout.splitlines()[1:] == [
        "shop/Deployment/web/app,1700009940,0.750000,4096",
        "shop/Deployment/web/app,1700010000,0.500000,8589934592",
    ]


def test_names_stay_text_in_a_spreadsheet_and_a_terminal(agent):
    [row] = csv.DictReader(io.StringIO(export(agent, "--wide", "--pod=odd").stdout))
    assert row["series"] == "'=1+1,\"nan%d\\n\\x1b/odd/app"
    assert row["pod_labels"] == 'note==1+1,"nan%d\\n\\x1b'


def test_wide_and_json_give_all_that_is_kept(agent):
    [row] = csv.DictReader(io.StringIO(export(agent, "--wide", "--pod=web-2", "--cpu=peak").stdout))
    shown = ("cpu_cores", "cpu_mean_cores", "cpu_limit_cores", "oom_kills", "workload", "pod_labels")
    assert [row[name] for name in shown] == ["9.000000", "0.750000", "Infinity", "", "web", "app=web"]
    series = json.loads(export(agent, "--output=json", "--pod=web-1").stdout)
    assert (series["pod_labels"], series["timestamps"]) == ({"app": "web"}, [1700009940, 1700010000])
    assert series["cpu_limit_cores"] == ["Infinity", None]


@pytest.mark.parametrize("start", ["1700010000", "2023-11-15T01:00Z", "2023-11-15 03:00+02:00", "2023-11-15T00:59:01"])
def test_a_start_is_unix_seconds_or_iso(agent, start):
    assert export(agent, "-n", "shop", "--start", start, TZ="UTC").stdout.splitlines()[1:] == [
        "shop/web-1/app,1700010000,0.500000,8589934592"
    ]


@pytest.mark.parametrize(
    ("arguments", "code", "says"),
    [
        (["--start=yesterday"], 2, "is not a time"),
        ([f"--start={END + 1}"], 1, "ends before it starts"),
        (["--last=1h", "--start=2023-01-01"], 1, "Give one of the two"),
        (["--kind=pod"], 1, "only the kinds node and container"),
        (["--path=/"], 1, "no ids or paths"),
        (["--by=workload", "--wide"], 1, "plain CSV"),
    ],
)
def test_a_bad_request_is_explained_and_prints_no_csv(agent, arguments, code, says):
    done = export(agent, *arguments, code=code)
    assert says in done.stderr
    assert done.stdout == ""


def test_an_export_that_matches_nothing_says_so(agent):
    done = export(agent, "--pod=nobody")
    assert done.stdout == "series,timestamp,cpu_cores,memory_bytes\n"
    assert "No minutes match" in done.stderr


def test_progress_is_drawn_on_a_terminal_and_stays_out_of_the_file(agent):
    near, far = pty.openpty()
    argv = [CGPULSE, "history", f"--grpc={agent.grpc}", f"--end={END}"]
    drawn = b""
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=far, text=True) as process:
        os.close(far)
        with os.fdopen(near, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
            while chunk := terminal.read(4096):
                drawn += chunk
        assert process.stdout.read() == export(agent).stdout
    assert b"Exported 8 minutes" in drawn


@pytest.mark.parametrize(
    ("selector", "window", "expected"),
    [
        (Selector(kinds="node"), {}, ["node", "online"]),
        (Selector(label_selector="app=web"), {}, ["web-1", "web-2"]),
        (Selector(label_selector="!app", namespaces=["bank", "shop"]), {}, ["db", "db"]),
        (Selector(containers="app", pods="web-1"), {}, ["web-1"]),
        (Selector(), {"last": END - MIDNIGHT - 61 * 60}, ["odd"]),
    ],
)
async def test_the_client_selects_as_in_other_calls(agent, selector, window, expected):
    async with AsyncClient(agent.grpc) as client:
        found = [each async for each in client.history(selector, "oom_kills", end=END, **window)]
    assert [each.pod or each.kind for each in found] == expected
    assert all(list(each.columns) == ["oom_kills"] for each in found)


def test_an_unknown_column_is_answered_with_the_nearest(agent):
    with Client(agent.grpc) as client, pytest.raises(ClientError, match="cpu_peak_cores"):
        list(client.history(columns="cpu_peak"))


def test_the_manuals_example_runs(agent):
    [example] = examples("history.md", "python")
    scope = {}
    exec(example.replace("127.0.0.1:9811", agent.grpc), scope)
    assert scope["newest"] >= MIDNIGHT + 3600


class Tenant:
    def __init__(self, *scopes):
        self.scope, *self._later = map(frozenset, scopes)

    async def current_scope(self):
        return self._later.pop(0) if self._later else self.scope


@pytest.mark.parametrize(
    ("caller", "asked", "expected"),
    [
        (Tenant({"shop"}), {}, ["web-1", "web-2"]),
        (Tenant({"shop"}), {"namespaces": ["bank"]}, []),
        (Tenant({"shop"}), {"kinds": ["KIND_NODE"]}, []),
        (Tenant(()), {}, []),
        (Tenant({"shop"}, {"shop"}, ()), {}, ["web-1"]),
    ],
    ids=["own", "another's", "the node", "no rights", "rights withdrawn"],
)
async def test_a_tenant_gets_only_its_namespaces(tmp_path, caller, asked, expected):
    archive = Archive(write_history(tmp_path, MINUTES).parent, 8 << 20, Problems())
    replies = HistoryService(archive, "node-1").QueryHistory(pb.QueryHistoryRequest(selector=asked), caller)
    assert [pb.History.FromString(reply).pod async for reply in replies] == expected
    await archive.close([], 30)


def test_on_a_host_with_no_containers_the_nodes_open_minute_outlives_a_restart(tmp_path):
    flags = [*Tree.captured(tmp_path).arguments, f"--state-dir={tmp_path}/state"]
    with run_agent(*flags) as first, Client(first.grpc) as client:
        began = client.status().cursor.sequence
        eventually(lambda: client.status().cursor.sequence > began + 12)
    assert first.process.returncode == 0
    with run_agent(*flags) as second, Client(second.grpc) as client:
        [node] = client.history(Selector(kinds="node"))
    assert node.columns["covered_seconds"].sum() >= 1
    assert (node.columns["memory_peak_bytes"] > 0).any()


def test_an_unusable_folder_stops_only_the_history_and_says_so(tmp_path):
    (tmp_path / "history").write_text("a file")
    with run_agent(*Tree.v2(tmp_path).arguments, f"--state-dir={tmp_path}") as agent, Client(agent.grpc) as client:
        eventually(lambda: any("History is paused" in problem for problem in client.status().problems))
        assert "--state-dir" in export(agent, code=1).stderr
        assert agent.scrape().value("cgpulse_cgroups") == 1
