"""The release's agent, from outside: its ports, its process and its lives."""

import ssl
import time
from collections import Counter
from pathlib import Path

import psutil

from collector.client import Client
from tests.lab.soak.crew import OUTAGE
from tests.lab.soak.record import Footprint, Life
from tests.support.access import get, served_certificate
from tests.support.agent import eventually

TLS = ssl._create_unverified_context()
# Its clients of the API server connect when they next have something to say, so any of these may be closed.
_POOLED_CONNECTIONS = 8
_CONTROLLERS = 2  # Each dials when it next has a question, which after an outage may take minutes.


def pid_of(pod):
    container_id = pod["status"]["containerStatuses"][0]["containerID"].partition("//")[2]
    (procs,) = Path("/sys/fs/cgroup/cpu/kubepods").glob(f"**/{container_id}/cgroup.procs")
    return min(map(int, procs.read_text().split()))


def patiently(ask, seconds=180):
    """Its first true answer, whatever is down or missing meanwhile."""

    def attempt():
        try:
            return ask()
        except (*OUTAGE, LookupError, ValueError) as error:
            raise AssertionError(error) from error

    return eventually(attempt, seconds, 0.3)


class Agent:
    def __init__(self, release, record):
        self._release = release
        self._lives = record.lives
        self.token = release.namespace.kubectl("create", "token", "default", "--duration=48h").strip()
        self.process = self.host = self._certificate = None

    def wait_for_next(self):
        def found():
            pods = self._release.pods()
            (pod,) = (each for each in pods if each["metadata"]["labels"]["app.kubernetes.io/component"] == "agent")
            generation = str(self._release.namespace.get("daemonset/cgpulse")["metadata"]["generation"])
            assert pod["metadata"]["labels"]["pod-template-generation"] == generation
            host, process = pod["status"]["podIP"], psutil.Process(pid_of(pod))
            assert process != self.process
            assert get(f"{host}:9810", "/readyz", tls=TLS).status == 200
            return process, host, served_certificate(f"{host}:9810")

        self.process, self.host, self._certificate = patiently(found)
        self._lives.append(Life(time.monotonic()))

    def will_end(self, *, saves_open_minute):
        self._lives[-1].ended, self._lives[-1].saves_open_minute = time.monotonic(), saves_open_minute

    def client(self):
        return Client(f"{self.host}:9811", token=self.token, ca=self._certificate)

    def scrape(self):
        """With Prometheus' timeout, since the address of a replaced pod does not even refuse."""
        reply = get(f"{self.host}:9810", "/metrics", self.token, TLS, timeout=10)
        assert reply.status == 200
        return reply.text

    def has_problem(self, words):
        with self.client() as client:
            return any(words in problem for problem in client.status().problems)

    def footprint(self):
        """Only while both subscribers are connected, and less the connections that are made on demand."""
        folder = Path(f"/proc/{self.process.pid}")
        links = {each.name: str(each.readlink()) for each in (folder / "fd").iterdir()}
        notes = ((folder / "fdinfo" / name).read_text() for name, link in links.items() if link == "anon_inode:inotify")
        watches = sum(text.count("inotify wd:") for text in notes)
        rows = (line.split() for name in ("tcp", "tcp6") for line in (folder / "net" / name).read_text().splitlines())
        ends = [(row[1], row[2]) for row in rows if f"socket:[{row[9]}]" in links.values()]
        callers = Counter(far[:-5] for near, far in ends if near.endswith(f":{9811:04X}") and far[-4:] != "0000")
        assert max(callers.values(), default=0) >= 2, callers
        controllers = min(len(callers) - 1, _CONTROLLERS)
        pooled = min(sum(far.endswith(f":{443:04X}") for _, far in ends), _POOLED_CONNECTIONS)
        return Footprint(
            len(links) - controllers - pooled, watches, self.process.num_threads(), self.process.memory_info().rss
        )

    def inventory(self):
        """What is behind the footprint's counts, for whoever looks for a leak."""
        folder = Path(f"/proc/{self.process.pid}")
        lines = [str(each.readlink()) for each in (folder / "fd").iterdir()]
        lines += [each.read_text().strip() for each in folder.glob("task/*/comm")]
        tables = ((folder / name).read_text() for name in ("status", "net/tcp", "net/tcp6", "net/unix"))
        return "\n".join([*sorted(lines), *tables])
