"""The workloads that a pod's name could come from, for sources that do not give its owner."""

import re
from collections.abc import Iterator

from collector.policy.pods import Workload

_RANDOM = "[bcdfghjklmnpqrstvwxz2456789]"  # Kubernetes' own alphabet, which cannot spell a word.
_HASH = "(?:[4-9bcdf]{5,7}|[0-9a-f]{8,10})"  # A 32-bit number, with its digits mapped to 456789bcdf.
_LONGEST = 63  # A longer name loses the end of its prefix, and keeps its five random characters.

CRON_JOB_POD = "(.+)-[23][0-9]{7}(?:-[0-9]+)?-[a-z0-9]{5}"  # With the Unix minute when it was due.

_PATTERNS = (
    (re.compile(CRON_JOB_POD), "CronJob"),
    (re.compile(f"(.+)-{_HASH}-[a-z0-9]{{5}}"), "Deployment"),
    (re.compile(r"(.+)-(?:0|[1-9][0-9]{0,3})"), "StatefulSet"),
    (re.compile(f"(.+)-{_RANDOM}{{5}}"), "DaemonSet"),
)
_CUT_SHORT = re.compile(f"(.+)-[4-9bcdf]{{1,10}}{_RANDOM}{{5}}")


def possible_owners(pod: str) -> Iterator[Workload]:
    """The likeliest first. The last is the pod itself."""
    if len(pod) == _LONGEST and (match := _CUT_SHORT.fullmatch(pod)):
        yield Workload("Deployment", match[1])
    for pattern, kind in _PATTERNS:
        if match := pattern.fullmatch(pod):
            yield Workload(kind, match[1])
    yield Workload("Pod", pod)
