"""How many files and cgroups the agent takes on, given its limits on open files and on memory."""

import resource

from collector.sampling.targets import MAX_TARGETS

_BASE_BYTES = 128 << 20  # The interpreter, its libraries, and room for callers.
_BYTES_A_CGROUP = 48 << 10  # With its devices, its watches and its share of a scrape.
_BYTES_AN_OPEN_FILE = 5 << 10  # The kernel keeps a page for each, and charges the reader.
_FEWEST_CGROUPS = 1_000


def raise_descriptor_limit() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def descriptors_by_limit() -> int:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return min(limit - min(limit // 2, 1024), 2**31)  # The rest is for sockets and the state folder.


def descriptor_budget(memory_limit: int | None = None) -> int:
    """How many cgroup files may stay open. They get at most a quarter of the memory."""
    by_limit = descriptors_by_limit()
    return min(by_limit, memory_limit // 4 // _BYTES_AN_OPEN_FILE) if memory_limit else by_limit


def cgroup_budget(memory_limit: int | None) -> int:
    if not memory_limit:
        return MAX_TARGETS
    return min(max((memory_limit * 3 // 4 - _BASE_BYTES) // _BYTES_A_CGROUP, _FEWEST_CGROUPS), MAX_TARGETS)


def descriptors_needed(cgroups: int) -> int:
    """A limit on open files under which every file of this many cgroups stays open."""
    return 40 * cgroups + 1024
