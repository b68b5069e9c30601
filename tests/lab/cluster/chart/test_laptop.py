"""The commands from outside the cluster, with nothing but a kubeconfig. Run tests/lab/bin/build-image first."""

import contextlib
import json
import os
import subprocess
import threading

import psutil
import pytest

from collector.client import AccessDenied, Client
from collector.kube.kubectl import Kubectl
from collector.kube.tunnel import Route, open_tunnel
from tests.support.agent import CGPULSE, eventually
from tests.support.cluster import container, kubectl, pod
from tests.support.desk import cgpulse
from tests.support.terminal import in_terminal


class Laptop:
    """Its user logs in by an exec plug-in, and has the rights that the test grants."""

    def __init__(self, folder, home, agents):
        self.home, self.agents = home, agents
        self.user = f"{home.name}:{folder.name.replace('_', '-')}"
        home.kubectl("create", "serviceaccount", self.user.partition(":")[2])
        token = home.kubectl("create", "token", self.user.partition(":")[2]).strip()
        version = "client.authentication.k8s.io/v1"
        answer = json.dumps({"apiVersion": version, "kind": "ExecCredential", "status": {"token": token}})
        config = json.loads(kubectl("config", "view", "--raw", "--minify", "--output=json"))
        plugin = {"apiVersion": version, "command": "echo", "args": [answer], "interactiveMode": "Never"}
        config["users"][0]["user"] = {"exec": plugin}
        config["contexts"][0]["context"]["namespace"] = home.name
        (folder / "kubeconfig").write_text(json.dumps(config))
        self.scratch = folder
        self.flags = [f"--kubeconfig={folder}/kubeconfig", f"--agent-namespace={agents.name}"]

    def bind(self, namespace, role):
        name = f"{self.user}:{role}"
        namespace.kubectl("create", "rolebinding", name, f"--role={role}", f"--serviceaccount={self.user}")

    def grant(self, namespace, name, *rule):
        name = f"{self.user}:{name}"
        namespace.kubectl("create", "role", name, *rule)
        self.bind(namespace, name)

    def run(self, *arguments, code=0):
        return cgpulse(arguments[0], *self.flags, *arguments[1:], code=code, TMPDIR=str(self.scratch))

    def has_left_nothing(self):
        commands = (" ".join(each.info["cmdline"] or ()) for each in psutil.process_iter(["cmdline"]))
        return not [each for each in commands if self.flags[0] in each] and len(list(self.scratch.iterdir())) == 1


@pytest.fixture
def stranger(release, tenants, tmp_path_factory):
    release.ready_pod()
    return Laptop(tmp_path_factory.mktemp("user"), tenants[0], release.namespace)


@pytest.fixture
def laptop(stranger):
    stranger.bind(stranger.agents, "cgpulse-viewer")
    stranger.grant(stranger.home, "pods", "--verb=get", "--resource=pods")
    return stranger


def namespaces_in(done):
    return {json.loads(line)["namespace"] for line in done.stdout.splitlines()}


def test_a_node_leads_to_its_agent(laptop):
    assert "at lab (through the API server)" in laptop.run("status", "--node=lab").stdout
    assert laptop.has_left_nothing()


def test_a_pod_leads_to_its_agent_and_not_to_its_namesake_in_another_namespace(laptop):
    assert namespaces_in(laptop.run("watch", "web", "--count=1", "-ojson")) == {laptop.home.name}


@pytest.mark.parametrize("command", ["events", "explain", "history"])
def test_other_commands_take_the_same_way(laptop, command):
    laptop.run(command, "-n", laptop.home.name, "web")
    assert "There is no pod gone" in laptop.run(command, "gone", code=1).stderr


def test_a_kill_is_listed_and_explained_also_once_its_pod_is_deleted(laptop):
    hog = container(script="sleep 2; exec tail /dev/zero", resources={"limits": {"memory": "32Mi"}})
    laptop.home.apply(pod("hog", hog, restartPolicy="Never"))
    laptop.home.wait("jsonpath={.status.phase}=Failed", "pod/hog")
    listed = eventually(lambda: laptop.run("events", "hog", "-e", "oom_kill", "-ojson").stdout, 60)
    assert json.loads(listed)["subject"]["container"] == "app"
    told = laptop.run("explain", "hog", "-e", "oom_kill").stdout
    assert told.startswith(f"OOM kill: {laptop.home.name}/hog/app\n")
    laptop.home.kubectl("delete", "pod", "hog")
    assert laptop.run("explain", "--node=lab", "-n", laptop.home.name, "hog", "-e", "oom_kill").stdout == told
    assert laptop.has_left_nothing()


def test_recommend_reads_every_nodes_history_and_does_without_the_right_to_list_workloads(laptop):
    def recommended():
        return laptop.run("recommend", "-n", laptop.home.name, "-wweb", "-ojson")

    done = eventually(recommended, 180, 2)  # Once the agent has saved a minute.
    (row,) = json.loads(done.stdout)
    assert (row["series"], row["status"], row["replicas"]) == (f"{laptop.home.name}/Pod/web/app", "not enough data", 1)
    assert "Went on without the cluster's workloads" in done.stderr
    assert "No agent answered, of other" in laptop.run("recommend", "--node=other", code=1).stderr
    assert laptop.has_left_nothing()


def test_top_shows_the_pod(laptop):
    with in_terminal(CGPULSE, "top", "-n", laptop.home.name, "web", *laptop.flags, TMPDIR=str(laptop.scratch)) as top:
        top.wait_for(f"{laptop.home.name}/web")
        top.type("q")
        assert top.exit_code() == 0
    assert laptop.has_left_nothing()


def test_a_tenants_service_account_sees_its_namespace_alone(stranger):
    stranger.grant(stranger.agents, "forward", "--verb=get,list,create", "--resource=pods,pods/portforward")
    stranger.grant(stranger.home, "token", "--verb=create", "--resource=serviceaccounts/token")
    arguments = ("watch", "--node=lab", "--count=1", "-ojson")
    assert namespaces_in(stranger.run(*arguments, f"--service-account={stranger.home.name}/default")) == {
        stranger.home.name
    }
    assert "create serviceaccounts/token" in stranger.run(*arguments, code=1).stderr


def test_each_missing_right_is_named(stranger):
    assert "the right to get pods" in stranger.run("status", "web", code=1).stderr
    assert "the right to list pods" in stranger.run("status", "--node=lab", code=1).stderr
    stranger.grant(stranger.agents, "pods", "--verb=get,list", "--resource=pods")
    assert "create pods/portforward" in stranger.run("status", "--node=lab", code=1).stderr
    assert stranger.has_left_nothing()


def test_what_is_not_there_is_named(laptop):
    laptop.home.apply(pod("waiting", nodeSelector={"no": "such-node"}))
    assert "There is no pod gone" in laptop.run("status", "gone", code=1).stderr
    assert "on no node yet" in laptop.run("status", "waiting", code=1).stderr
    assert "no agent on the node other" in laptop.run("status", "--node=other", code=1).stderr


def test_the_token_that_a_node_gets_is_of_no_use_elsewhere(release):
    release.ready_pod()
    agents = release.namespace.name
    with open_tunnel(Route(Kubectl(), "lab", agents)) as (socket, token_file):
        assert socket.parent.stat().st_mode & 0o777 == 0o700
        whoami = subprocess.run(["kubectl", "auth", "whoami", f"--token={token_file.read_text()}"], capture_output=True)
        assert b"Unauthorized" in whoami.stderr
        with Client(f"unix:{socket}", token_file=token_file) as client:
            assert client.status().node_name == "lab"
        with (
            Client(f"unix:{socket}", token=Kubectl().token(agents, "cgpulse-viewer", "other")) as client,
            pytest.raises(AccessDenied),
        ):
            client.status()


def test_a_stream_goes_on_when_the_agents_pod_is_replaced_and_stays_in_its_context(laptop, release):
    command = [CGPULSE, "watch", "--node=lab", "--kind=node", "-ojson", *laptop.flags]
    environ = os.environ | {"TMPDIR": str(laptop.scratch)}
    instances = set()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environ) as watch, contextlib.ExitStack() as stack:
        reader = threading.Thread(target=lambda: [instances.add(json.loads(row)["instance"]) for row in watch.stdout])
        reader.start()
        stack.callback(reader.join)
        stack.callback(watch.terminate)
        eventually(lambda: instances, 60)
        kubectl(laptop.flags[0], "config", "unset", "current-context")
        release.namespace.kubectl("delete", "pod", release.ready_pod()["metadata"]["name"])
        eventually(lambda: len(instances) == 2, 120)
    assert laptop.has_left_nothing()
