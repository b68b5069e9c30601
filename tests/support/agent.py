"""A real agent in a process of its own, on free loopback ports."""

import asyncio
import contextlib
import gzip
import re
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

CGPULSE = str(Path(sys.executable).with_name("cgpulse"))


def eventually(condition, timeout=30, interval=0.05):
    """The condition's first true result. An AssertionError inside it counts as not yet."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            result = condition()
            assert result, f"still {result!r} after {timeout} s"
            return result
        except AssertionError:
            if time.monotonic() > deadline:
                raise
        time.sleep(interval)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


def open_url(url, **headers):
    """Through no proxy."""
    request = urllib.request.Request(url, headers=headers)
    return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60)


class Scrape:
    def __init__(self, text):
        self.text = text
        # The parser would add _total to a counter that lacks it, so it is not told the types.
        untyped = re.sub(r"(?m)^#.*\n", "", text)
        self.samples = [sample for family in text_string_to_metric_families(untyped) for sample in family.samples]

    def find(self, family, /, **labels):
        return [
            s for s in self.samples if s.name == family and all(s.labels.get(k, "") == v for k, v in labels.items())
        ]

    def value(self, family, /, **labels):
        """Of the one series that matches; None if there is none."""
        found = self.find(family, **labels)
        assert len(found) <= 1, found
        return found[0].value if found else None


class Agent:
    def __init__(self, process, log_file):
        self.process = process
        self._log_file = log_file
        self.http = self.grpc = None

    @property
    def log(self):
        return self._log_file.read_text(errors="replace")

    def wait_until_ready(self, timeout):
        self.http, self.grpc = self._announced(r"HTTP on (\S+), gRPC on (\S+)\.\n", timeout)

    def _announced(self, pattern, timeout):
        def search():
            if self.process.poll() is not None:
                raise RuntimeError(f"It exited with {self.process.returncode}:\n{self.log}")
            return re.search(pattern, self.log)

        return eventually(search, timeout, 0.02).groups()

    @classmethod
    @contextlib.contextmanager
    def running(cls, argv, timeout, *, shows_log=True, expects_traceback=False, **popen):
        """Gives it once it is ready."""
        with tempfile.TemporaryDirectory() as folder:
            log_file = Path(folder, "log")
            with log_file.open("wb") as log:
                process = subprocess.Popen(argv, stdout=log, stderr=log, **popen)
            program = cls(process, log_file)
            try:
                program.wait_until_ready(timeout)
                yield program
            finally:
                process.send_signal(signal.SIGCONT)
                process.terminate()
                try:
                    process.wait(30)
                finally:
                    process.kill()
                    print(program.log if shows_log else "", end="", file=sys.stderr)
            assert expects_traceback or "Traceback" not in program.log

    def open(self, path, **headers):
        return open_url(f"http://{self.http}{path}", **headers)

    def get(self, path, **headers):
        with self.open(path, **headers) as response:
            body = response.read()
            return (gzip.decompress(body) if response.headers["Content-Encoding"] == "gzip" else body).decode()

    def scrape(self, path="/metrics", **headers):
        return Scrape(self.get(path, **headers))


@contextlib.contextmanager
def run_agent(*arguments, prefix=(), command=CGPULSE, timeout=120, finds_runtime=False, **popen):
    """Later arguments win, so these defaults can be overridden. `prefix` is a wrapper that execs, such as prlimit."""
    with tempfile.TemporaryDirectory() as folder:
        defaults = ["--http=127.0.0.1:0", "--grpc=127.0.0.1:0", f"--state-dir={folder}/state"]
        defaults += [] if finds_runtime else ["--cri-socket=none"]
        defaults.append("--no-watch-pods")  # If the tests run in a pod, its cluster is not theirs.
        with Agent.running([*prefix, command, "run", *defaults, *map(str, arguments)], timeout, **popen) as agent:
            yield agent
