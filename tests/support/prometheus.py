"""A real Prometheus on a free loopback port."""

import contextlib
import json
import re
import shutil
import subprocess
import sys
import tempfile
import urllib.error
import urllib.parse
from pathlib import Path

import psutil

from tests.support.agent import eventually, open_url


class Prometheus:
    def __init__(self, address, pid):
        self.address = address
        self._pid = pid

    def cpu_seconds(self):
        return sum(psutil.Process(self._pid).cpu_times()[:2])

    def query(self, expression):
        """Pairs of labels and value. Empty also while it is starting."""
        url = f"http://{self.address}/api/v1/query?{urllib.parse.urlencode({'query': expression})}"
        try:
            with open_url(url) as response:
                return [(row["metric"], float(row["value"][1])) for row in json.load(response)["data"]["result"]]
        except urllib.error.HTTPError as error:
            if error.code == 503:
                return []
            raise

    def value(self, expression):
        """Waits until the expression has a result, which must be one series."""
        ((_, value),) = eventually(lambda: self.query(expression), timeout=60, interval=0.2)
        return value


def backfill(folder, lines):
    """Turns OpenMetrics samples into blocks, and gives their folder."""
    with Path(folder, "samples").open("w") as file:
        file.writelines(lines)
        file.write("# EOF\n")
    command = ["promtool", "tsdb", "create-blocks-from", "--max-block-duration=486h", "openmetrics", "samples", "data"]
    subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
    return Path(folder, "data")


@contextlib.contextmanager
def run_prometheus(*targets, interval="1s", blocks=None, flags=(), **config):
    """Scrapes these addresses as the job `cgpulse`. Other arguments are top-level keys of its configuration."""
    job = {"job_name": "cgpulse", "static_configs": [{"targets": list(targets)}]}
    config = {
        "global": {"scrape_interval": interval, "evaluation_interval": interval},
        "scrape_configs": [job],
    } | config
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "prometheus.yml").write_text(json.dumps(config))
        log_file = Path(folder, "log")
        flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", "--web.listen-address=127.0.0.1:0", *flags]
        if blocks:
            shutil.copytree(blocks, Path(folder, "data"))
        with log_file.open("wb") as log, subprocess.Popen(["prometheus", *flags], cwd=folder, stderr=log) as process:
            try:
                eventually(lambda: "Server is ready" in log_file.read_text())
                listening = eventually(lambda: re.search(r'Listening on" address=(\S+)', log_file.read_text()))
                yield Prometheus(listening[1], process.pid)
            finally:
                process.kill()
                print(log_file.read_text(), file=sys.stderr)
