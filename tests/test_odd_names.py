"""Names stay text in every output, whether they come from cgroups, the runtime, the API or a file."""

import contextlib
import csv
import html
import io
import json
import os
import re
import tempfile
from pathlib import Path

import httpx2
import pytest
import yaml
from click.testing import CliRunner

from collector.cli import COMMANDS, main
from collector.client import Client, Selector
from collector.kube.admin import AdminApi
from tests.support.agent import CGPULSE, eventually, run_agent
from tests.support.fake_cri import FakeCri
from tests.support.history import MIDNIGHT, minute, subject, write_history
from tests.support.recommend import DAY, Run, write_csv
from tests.support.recorded import FakeCgroup
from tests.support.terminal import in_terminal
from tests.support.trees import Tree
from tests.test_cleanup import CPU, Fleet

ODD = "=odd\"',\\n\nFORGED\r\x1b]0;x\x07\x9b2J\u202e\u2028<img src=x>[b]end"
SPELLED = "=odd\"',\\n\\nFORGED\\r\\x1b]0;x\\x07\\x9b2J\\u202e\\u2028<img src=x>[b]end"
FOLDER, PATH = "/" + ODD + os.fsdecode(b"\xff"), f"/{ODD}\\xff"
END = f"--end={MIDNIGHT + DAY + 600}"


class Scene:
    """An agent whose cgroup, node, pod, namespace, container, image, label and state folder all have that name."""

    def __init__(self, folder, stack):
        self.tree = Tree.v2(folder)
        self.cri = FakeCri(Path(stack.enter_context(tempfile.TemporaryDirectory()), "cri.sock"), name=ODD)
        sandbox = self.cri.add_sandbox(ODD, "uid", ODD, {"app": ODD, ODD: "key"})
        container = self.cri.add_container(sandbox, ODD, image=ODD)
        self.tree.add("/kubepods/poduid")
        self.tree.add(f"/kubepods/poduid/{sandbox}")
        victims = [FakeCgroup(self.tree, path) for path in (FOLDER, f"/kubepods/poduid/{container}")]
        victims[1].work(1)  # Or it is taken for the empty cgroup of an isolated pod.
        stack.callback(self.cri.start().stop)
        state = folder / ODD
        write_history(
            state,
            (minute(number, [subject(ODD, ODD, ODD, app=ODD)], cpu_request_cores=2) for number in range(1450)),
        )
        (state / "events").touch()  # In place of a folder: a problem that names the path.
        flags = [f"--cri-socket={self.cri.socket}", f"--state-dir={state}", f"--node-name={ODD}", "--pod-labels=app"]
        self.agent = stack.enter_context(run_agent(*self.tree.arguments, *flags))
        self.client = stack.enter_context(Client(self.agent.grpc))
        eventually(lambda: self.client.targets(Selector(containers=[ODD])))
        for each in victims:
            each.kills += 1
            each.save()
        self.csv = write_csv(folder / "usage.csv", Run(ODD, until=1.1))
        owned = Run("shop/web-0/app", until=1.1, columns={"workload_kind": "Deployment", "workload": ODD})
        self.owned_csv = write_csv(folder / "owned.csv", owned)
        eventually(lambda: len(self.client.events()) == 2 and self.client.status().problems)

    def run(self, command):
        given = {
            "AGENT": [f"--grpc={self.agent.grpc}"],
            "CSV": [self.csv],
            "OWNED": [self.owned_csv],
            "HOST": [*self.tree.arguments[:2], f"--cri-socket={self.cri.socket}"],
            "CGROUP": [f"--path={PATH}"],
            "POD": [f"--id={self.client.events(Selector(pods=[ODD]))[0].id}"],
        }
        return invoke(*(part for word in command.split() for part in given.get(word, [word])))


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Scene(tmp_path_factory.mktemp("host"), stack)


@pytest.fixture(autouse=True)
def _pytest_keeps_its_signals(monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)


def invoke(*arguments):
    # With colours, or click would strip the very escapes that are looked for.
    done = CliRunner().invoke(main, arguments, env={"COLUMNS": "400"}, color=True, catch_exceptions=False)
    assert done.exit_code in (0, 3), done.output
    assert_inert(done.stderr)
    return done.stdout_bytes.decode()


def assert_inert(output):
    """Nothing but the program's own colours and line ends is left for a terminal to obey."""
    for line in re.sub(r"\x1b\[[\d;]*m", "", output).split("\n"):
        assert line.isprintable(), line
        assert not line.startswith("FORGED")


def as_text(output):
    assert SPELLED in output


def as_json(output):
    documents = [json.loads(each) for each in (output.splitlines() if output.startswith('{"') else [output])]
    assert json.dumps(ODD)[1:-1] in json.dumps(documents)


def as_csv(output):
    rows = list(csv.reader(io.StringIO(output), strict=True))
    named = [cell for row in rows for cell in row if "odd" in cell]
    assert len(set(map(len, rows))) == 1
    assert named
    assert all(SPELLED in cell and not cell.startswith("=") for cell in named)


def as_html(output):
    assert "<img" not in output
    assert SPELLED in html.unescape(output)


def as_patches(output):
    [patch] = yaml.safe_load_all(output)
    assert patch["metadata"]["name"] == ODD


COMMAND_OUTPUTS = {
    "watch AGENT --count=1 --period=100ms": as_text,
    "watch AGENT --count=1 -ojson": as_json,
    "watch AGENT --count=1 -ocsv": as_csv,
    "events AGENT": as_text,
    "events AGENT -ojson": as_json,
    "explain AGENT POD": as_text,
    "explain AGENT CGROUP": as_text,
    "explain AGENT CGROUP --now": as_text,
    "explain AGENT POD -ojson": as_json,
    "explain AGENT POD -ohtml": as_html,
    "explain AGENT CGROUP -ohtml": as_html,
    "history AGENT": as_csv,
    "history AGENT --wide": as_csv,
    "history AGENT --by=workload": as_csv,
    "history AGENT -ojson": as_json,
    "status AGENT": as_text,
    "status AGENT -ojson": as_json,
    "doctor AGENT HOST": as_text,
    "doctor AGENT HOST -ojson": as_json,
    "forecast CSV": as_text,
    "forecast CSV -ojson": as_json,
    **{
        f"recommend --no-cluster {source} {options}": check
        for source in ("CSV", "OWNED", f"AGENT {END}")
        for options, check in {"-otable": as_text, "-ojson": as_json, "-ocsv": as_csv}.items()
    },
    f"recommend --no-cluster AGENT {END} --totals": as_text,
    f"recommend --no-cluster AGENT {END} --totals -ocsv": as_csv,
    f"recommend --no-cluster AGENT {END} -opatches": as_patches,
    "recommend --no-cluster OWNED -opatches": as_patches,
}


@pytest.mark.parametrize("command", COMMAND_OUTPUTS)
def test_in_a_commands_output(scene, command):
    output = scene.run(command)
    assert_inert(output)
    COMMAND_OUTPUTS[command](output)


def test_no_command_is_left_out():
    below = {"run", "controller", "top", "cleanup"}  # The two servers have one log.
    assert {command.split()[0] for command in COMMAND_OUTPUTS} | below == set(COMMANDS)


@pytest.mark.parametrize(
    ("page", "family", "labels"),
    [
        ("/metrics", "container_memory_usage_bytes", {"id": PATH}),
        ("/metrics", "container_memory_usage_bytes", dict.fromkeys(("container", "pod", "image", "label_app"), ODD)),
        ("/metrics", "cgpulse_oom_kills_total", {"id": PATH}),
        ("/metrics", "cgpulse_oom_kills_total", {"pod": ODD}),
        ("/metrics/resource", "container_cpu_usage_seconds_total", {"namespace": ODD, "container": ODD}),
    ],
)
def test_prometheus_reads_them_back_exactly(scene, page, family, labels):
    assert scene.agent.scrape(page).value(family, **labels) is not None


def test_grpc_gives_them_back_exactly_and_selects_by_them(scene):
    assert [each.path for each in scene.client.targets(Selector(paths=[PATH]))] == [PATH]
    [container] = scene.client.targets(Selector(containers=[ODD]))
    assert (container.namespace, container.pod, container.image, container.pod_labels["app"]) == (ODD,) * 4


def test_in_the_log(scene):
    log = scene.agent.log
    assert_inert(log)
    as_text(log)
    as_json("\n".join(re.findall(r" INFO event (.*)", log)))


def test_in_top(scene):
    with in_terminal(CGPULSE, "top", f"--grpc={scene.agent.grpc}", columns=400, lines=40) as terminal:
        terminal.wait_for(SPELLED)
        terminal.wait_for("oom_kill")
    assert not re.search("\x1b]0;x|[\x9b\u202e\u2028]|\nFORGED", terminal.output.decode(errors="replace"))


def test_in_cleanup(monkeypatch):
    fleet = Fleet()
    fleet.add_node(ODD)
    fleet.add_pod(ODD, ODD, {CPU: "1k"})

    @contextlib.asynccontextmanager
    async def as_user(_):
        async with httpx2.AsyncClient(transport=httpx2.MockTransport(fleet._answer), base_url="http://api") as client:
            yield AdminApi(client)

    monkeypatch.setattr("collector.cli.cleanup.as_user", as_user)
    output = invoke("cleanup", "--dry-run", "--context=test")
    assert_inert(output)
    as_text(output)
