"""A node with one core to allocate, which one busy online pod fills, and a borrower for it."""

import contextlib

from collector.client import Client
from collector.policy.nodes import NORMALIZATION_ANNOTATION
from tests.support import cgroups
from tests.support.agent import eventually
from tests.support.cgroups import SPIN
from tests.support.colocated import colocated_node, quota_of
from tests.support.objects import MI, container

LENT, QUOTA = 800, 80_000
BATCH = container(lent_cpu=LENT, lent_memory=32 * MI)


@contextlib.contextmanager
def one_core_node(folder):
    with cgroups.sandbox() as top, colocated_node(top, folder, 1000) as node:
        yield node


def reasons(agent, kind):
    with Client(agent.grpc) as client:
        return [event.reason for event in client.events() if event.kind == kind]


def surge(node, name="web"):
    (web,) = node.add_pod(name, container(), qos="burstable")
    web.start(*SPIN)
    return web


def limited(node, name, cores, **lent):
    """An online pod with a CPU limit, set as the kubelet sets it. Gives its container's cgroup."""

    def prepare(main):
        node.pods[name].limit_cpu(cores)
        main.limit_cpu(cores)

    (main,) = node.add_pod(name, container(limits={"cpu": str(cores)}, **lent), qos="burstable", prepare=prepare)
    return main


def normalize(node, ratio):
    node.annotate({NORMALIZATION_ANNOTATION: ratio} if ratio else {})


def wait_for_throttle(batch):
    eventually(lambda: (quota_of(batch) or QUOTA) < QUOTA)
