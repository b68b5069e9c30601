"""What comes and goes: pods, cgroups, and callers that stall and vanish."""

import contextlib
import itertools
import random
import socket
import struct
import time

from collector.client import Selector
from collector.sampling.mounts import find_hierarchies
from tests.lab.soak.agent import TLS, patiently
from tests.lab.soak.crew import every, side_by_side
from tests.lab.soak.stage import MEMBER
from tests.support.cgroups import CGROUP_ROOT, Cgroup
from tests.support.cluster import container, pod
from tests.support.lending import lent

OVERFLOW = "dd if=/dev/zero of=/dev/null bs=64M count=1"
_SMALL = {"requests": {"cpu": "1m"}, "limits": {"memory": "32Mi"}}
_PASSING = "passing"
_KINDS = {  # The script, the restart policy, the resources and the labels.
    "killed-at-once": (f"exec {OVERFLOW}", "Never", _SMALL, {}),
    "member": ("exec sleep 86400", "Always", {}, MEMBER),
    "killed-again": (f"sleep 2; exec {OVERFLOW}", "Always", _SMALL, {}),
    "borrower": ("exec sleep 86400", "Always", lent("10"), {}),
    "child-killed": (f"while :; do {OVERFLOW}; sleep 5; done", "Always", _SMALL, {}),
    "crashing": ("sleep 1; exit 1", "Always", _SMALL, {}),
}
_PODS_AT_ONCE = 7
_CGROUPS_AT_ONCE = 100
_serials = itertools.count()


def passing_pod(kind, script, policy="Never", resources=_SMALL, labels=None):
    app = container(script=script, resources=resources)
    return pod(f"{kind}-{next(_serials)}", app, labels={_PASSING: "yes", **(labels or {})}, restartPolicy=policy)


@contextlib.contextmanager
def busy(stage):
    """Afterwards the node has only the pods that stay, and the agent only the callers that stay."""
    chance = random.Random(0)
    with side_by_side(_churn_pods(stage.batch), *(every(0.5, lambda: _visit(stage.agent, chance)) for _ in range(3))):
        yield
    stage.batch.kubectl("delete", "pods", f"--selector={_PASSING}", "--timeout=180s")


def _churn_pods(namespace):
    kinds, names = itertools.cycle(_KINDS.items()), []

    def step():
        kind, fields = next(kinds)
        made = passing_pod(kind, *fields)
        namespace.apply(made)
        names.append(made["metadata"]["name"])
        if len(names) > _PODS_AT_ONCE:
            namespace.kubectl("delete", "pod", names[0], "--wait=false", "--ignore-not-found")
            del names[0]

    return every(4, step)


def _visit(agent, chance):
    stay = chance.uniform(0, 4)
    if chance.random() < 0.4:
        with agent.client() as client:
            next(frames := client.subscribe(period=chance.choice([0.1, 0.5]), reconnect_for=0))
            time.sleep(stay)
            frames.close()
        return
    request = f"GET /metrics HTTP/1.1\r\nHost: agent\r\nAuthorization: Bearer {agent.token}\r\n\r\n".encode()
    with socket.socket() as plain:
        plain.settimeout(3)
        plain.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        plain.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))  # Ends with a reset.
        plain.connect((agent.host, 9810))
        sent = chance.choice([None, request[:20], request, request])
        with plain if sent is None else TLS.wrap_socket(plain) as connection:
            connection.sendall(sent or b"")
            time.sleep(stay)


def churn_cgroups(stage, record):
    """A job. Each batch stays until the agent lists it, so that all of them count."""

    def job(stop):
        top = Cgroup(find_hierarchies(CGROUP_ROOT).folders).child(stage.batch.name)
        with contextlib.ExitStack() as stack:
            stack.callback(top.remove)
            while record.cgroups_seen < record.cgroups_wanted and not stop.is_set():
                batch = top.child(str(record.cgroups_seen))
                for number in range(_CGROUPS_AT_ONCE):
                    batch.child(str(number))

                def is_listed(path=batch.path):
                    with stage.agent.client() as client:
                        return len(client.targets(Selector(subtrees=path))) > _CGROUPS_AT_ONCE

                patiently(is_listed, 300)
                batch.remove()
                record.cgroups_seen += _CGROUPS_AT_ONCE

    return job
