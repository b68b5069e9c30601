"""Pods and Nodes as the API server sends them, with only what a test cares about."""

from collector.policy.nodes import Node
from collector.policy.pods import Pod
from collector.policy.resources import DEFAULT_PROFILE

MI, GI = 2**20, 2**30


def container(name="main", *, lent_cpu=None, lent_memory=None, limits=None, requests=None, **fields):
    lent = {DEFAULT_PROFILE.cpu_name: lent_cpu, DEFAULT_PROFILE.memory_name: lent_memory}
    limits = {**(limits or {}), **{key: str(value) for key, value in lent.items() if value is not None}}
    return {"name": name, "resources": {"limits": limits, "requests": requests or {}}, **fields}


def pod_json(name="job", *containers, init=(), waiting=(), metadata=None, spec=None, status=None):
    """Its containers run, with the id POD-CONTAINER, unless they are named in `waiting`."""

    def statuses(entries):
        return [
            {"name": entry["name"], "state": {"waiting": {}}}
            if entry["name"] in waiting
            else {
                "name": entry["name"],
                "state": {"running": {}},
                "containerID": f"cri://{name}-{entry['name']}",
                "resources": entry.get("resources", {}),
            }
            for entry in entries
        ]

    return {
        "metadata": {"name": name, "namespace": "batch", "uid": f"uid-{name}", **(metadata or {})},
        "spec": {"nodeName": "node-1", "containers": list(containers), "initContainers": list(init), **(spec or {})},
        "status": {
            "phase": "Running",
            "containerStatuses": statuses(containers),
            "initContainerStatuses": statuses(init),
            **(status or {}),
        },
    }


def pod(*arguments, profile=DEFAULT_PROFILE, **options):
    return Pod.from_api(pod_json(*arguments, **options), profile)


def node(cpu="8", memory="16Gi", *, annotations=None, capacity=None, allocatable=None, profile=DEFAULT_PROFILE):
    """`capacity` and `allocatable` hold lent resources; the second defaults to the first."""
    lent = (capacity or {}) if allocatable is None else allocatable
    status = {
        "capacity": capacity,
        "allocatable": {"cpu": cpu, "memory": memory, **lent},
        "addresses": [{"type": "InternalIP", "address": "192.0.2.7"}],
    }
    return Node.from_api({"metadata": {"name": "node-1", "annotations": annotations}, "status": status}, profile)
