"""A node of 4 cores and 8Gi, and the members of a group that shares a tenth of it."""

from collector.policy.pods import Pod
from collector.policy.resources import Amounts
from tests.support.objects import container, node, pod_json

HALF, QUARTER = Amounts(200, 429496729), Amounts(100, 214748364)  # Of the slice.
LABELS = {"app": "probe"}
LEAVING = {"deletionTimestamp": "2027-01-01T00:00:00Z"}


def shared_node(annotation=None, *, cpu="4", memory="8Gi", more=None):
    annotations = {} if annotation is None else {"bitflow-resource-limit": annotation}
    return node(cpu, memory, annotations=annotations | (more or {}))


def member_json(name, slot=HALF, *, containers=1, resources=None, metadata=None, status=None, **options):
    """`resources` replaces the limits and requests that admission would have given it."""
    admitted = {"limits": {"cpu": f"{slot.cpu}m", "memory": str(slot.memory)}, "requests": {"cpu": "0", "memory": "0"}}
    entries = [container(f"c{n}", **(admitted if resources is None else resources)) for n in range(containers)]
    metadata, status = {"labels": LABELS, **(metadata or {})}, {"qosClass": "Burstable", **(status or {})}
    return pod_json(name, *entries, metadata=metadata, status=status, **options)


def member(*arguments, **options):
    return Pod.from_api(member_json(*arguments, **options))


def required(*terms):
    """A spec's required node affinity."""
    affinity = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": list(terms)}}
    return {"affinity": {"nodeAffinity": affinity}}


def limit_range(kind="Container", **rule):
    return {"metadata": {"name": "bounds", "uid": "bounds"}, "spec": {"limits": [{"type": kind, **rule}]}}
