"""The things that are measured, from their discovery until their last samples expire."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path

from collector.sampling.layout import RETENTION_NS
from collector.sampling.metrics import Table
from collector.sampling.native import Sampler, SamplerFull

MAX_TARGETS = 100_000
RINGS_OUTLIVE_NS = 30 * 10**9
MAX_ENDED_RINGS = 1_000
MAX_ENDED = 3_000  # Python's heap never gives back what these took at their peak.


class Kind(IntEnum):
    """Numbered as in the gRPC API."""

    NODE = 1
    CGROUP = 2
    QOS = 3
    POD = 4
    SANDBOX = 5
    CONTAINER = 6
    DISK = 7
    INTERFACE = 8
    FILESYSTEM = 9


CGROUP_TABLES = (Table.FAST, Table.DETAIL, Table.MEMORY, Table.LIMITS, Table.PROCESSES)
DEVICE_KINDS = {Table.DISK: Kind.DISK, Table.NETWORK: Kind.INTERFACE, Table.FILESYSTEM: Kind.FILESYSTEM}


@dataclass(frozen=True, slots=True)
class Identity:
    """What a runtime calls a cgroup. Empty where unknown."""

    namespace: str = ""
    pod: str = ""
    pod_uid: str = ""
    container: str = ""
    container_id: str = ""
    name: str = ""  # cAdvisor's `name` label.
    image: str = ""
    qos_class: str = ""
    pod_labels: Mapping[str, str] = field(default_factory=dict)
    host_network: bool = False
    cpu_shares: int = 0  # As the runtime was asked for them; v2's weight rounds them.


NAMELESS = Identity()


@dataclass(frozen=True, slots=True)
class Exit:
    """How a runtime says that a container ended."""

    code: int | None  # None if it does not know the container.
    is_oom: bool = False


@dataclass(eq=False, slots=True)
class Target:
    """A cgroup, or one device of a cgroup. A device has its cgroup's path and identity."""

    id: int  # Never reused.
    handle: int  # Its rings in the sampler; 0 once they are freed.
    kind: Kind
    path: str  # Valid Unicode: bytes that are not UTF-8 are spelled \xNN.
    parent: "Target | None"
    tables: tuple[Table, ...]
    start_time: float  # Unix seconds.
    added_ns: int
    age_ns: int = 0  # When it was added.
    ended_ns: int | None = None
    identity: Identity = NAMELESS
    device: str = ""
    device_key: str = ""  # The kernel's name for the device: "8:0" or "eth0".
    devices: dict[tuple[Table, str], "Target"] = field(default_factory=dict)
    is_alias: bool = False  # Shows another target's rings.
    is_pushed: bool = False  # Its values come from elsewhere, seconds apart.
    has_lent_limits: bool = False  # Most changes to its limits are the agent's own.

    @property
    def is_device(self) -> bool:
        return self.kind >= Kind.DISK

    def alive_at(self, instant_ns: int) -> bool:
        return self.added_ns <= instant_ns and (self.ended_ns is None or instant_ns < self.ended_ns)


@dataclass(slots=True)
class _Ended:
    """Oldest first."""

    with_rings: deque[Target] = field(default_factory=deque)
    known: deque[Target] = field(default_factory=deque)


Listener = Callable[[Target], None]


class Targets:
    """The registry of targets. Use it from the event loop only; listeners are called there too."""

    def __init__(self, sampler: Sampler, sys_root: Path = Path("/sys")) -> None:
        self.sampler = sampler
        self.live: dict[int, Target] = {}  # By id, oldest first.
        self.cgroups: dict[str, Target] = {}  # By path.
        self.ended: deque[Target] = deque()  # Oldest first; kept as long as a subscriber could ask for their time.
        self.forgotten_until_ns = 0  # Targets that ended before this may be missing from `ended`.
        self.awake_until_ns = 2**63  # Time past this makes nothing expire.
        self.version = 0  # Rises whenever a target is added, ended, renamed or loses its rings.
        self.on_added: list[Listener] = []  # These four are called for cgroups, not for devices.
        self.on_identified: list[Listener] = []
        self.on_removed: list[Listener] = []
        self.on_limits_changed: list[Listener] = []
        self.stored_namespaces: list[Callable[[], Iterable[str]]] = []  # Their tenants are still admitted.
        self._sys_root = sys_root
        self._ids = itertools.count(1)
        self._by_handle: dict[int, Target] = {}
        # Apart, so that a storm of other cgroups does not cost a container its last minute.
        self._ended_containers, self._ended_others = _Ended(), _Ended()
        self._on_node_network: dict[int, Target] = {}
        self._namespaces: tuple[int, frozenset[str]] = (0, frozenset())

    @property
    def node(self) -> Target:
        return self.cgroups["/"]

    def since(self, instant_ns: int) -> Iterator[Target]:
        """Targets that are alive, or were after this instant."""
        yield from self.live.values()
        yield from itertools.takewhile(lambda target: (target.ended_ns or 0) > instant_ns, reversed(self.ended))

    def namespaces(self) -> frozenset[str]:
        """Of the live, of the lately ended, and of what is stored about earlier ones."""
        if self._namespaces[0] != self.version:
            self._namespaces = self.version, frozenset(t.identity.namespace for t in self.since(0)) - {""}
        return self._namespaces[1].union(*(stored() for stored in self.stored_namespaces))

    def by_handle(self, handle: int) -> Target | None:
        return self._by_handle.get(handle)

    def add_cgroup(self, path: str, raw_path: bytes, inodes: Mapping[Path, int], start_time: float) -> Target:
        """Starts sampling a cgroup, given its inode in each hierarchy that has it."""
        self._make_room()
        parent = self._parent_of(path)
        handle = self.sampler.add_cgroup(raw_path, inodes, parent.handle if parent else 0)
        return self._register_cgroup(handle, path, parent, start_time)

    def add_pushed(self, path: str, start_time: float) -> Target:
        """Adds a cgroup that the sampler cannot read. Its values come from `push`."""
        self._make_room()
        target = self._register_cgroup(self.sampler.add_pushed(), path, self._parent_of(path), start_time)
        target.is_pushed = True
        return target

    def add_pushed_device(self, owner: Target, table: Table, device: str, key: str = "") -> Target:
        """The device of that name, made if it is new. Its values come from `push`."""
        if known := owner.devices.get((table, key or device)):
            return known
        self._make_room()
        return self._register_device(self.sampler.add_pushed(), owner, table, device, key or device)

    def push(self, target: Target, table: Table, read_ns: int, values: Mapping[str, float]) -> None:
        """Records a sample, by metric name and in base units. The table's other metrics become absent."""
        self.sampler.push(target.handle, table, read_ns, values)

    def identify(self, target: Target, kind: Kind, identity: Identity) -> None:
        if (target.kind, target.identity) != (kind, identity):
            target.kind = kind
            for named in (target, *target.devices.values()):
                named.identity = identity
            self.version += 1
            for listener in self.on_identified:
                listener(target)

    def watch_network(self, target: Target, pid: int) -> None:
        """Samples the interfaces that this process sees. That goes on after it exits."""
        self.sampler.watch_network(target.handle, pid)

    def share_node_network(self, target: Target) -> None:
        """Shows the node's interfaces as this cgroup's too, without reading them again."""
        self._on_node_network[target.id] = target
        for device in self.node.devices.values():
            self._alias(target, device)

    def drop_network(self, target: Target) -> None:
        """Undoes either of the two above."""
        self.sampler.watch_network(target.handle, 0)
        self._on_node_network.pop(target.id, None)
        for device in [device for device in target.devices.values() if device.kind is Kind.INTERFACE]:
            self.remove(device)

    def limits_changed(self, target: Target) -> None:
        self.sampler.refresh(target.handle, Table.LIMITS)
        for listener in self.on_limits_changed:
            listener(target)

    def device_seen(self, owner_handle: int, table: Table, raw_key: bytes) -> None:
        owner, key = self.by_handle(owner_handle), as_text(raw_key)
        if owner is None or (table, key) in owner.devices:
            return
        self._make_room()
        name = self._disk_name(key) if table is Table.DISK else key
        device = self._register_device(self.sampler.add_device(owner_handle, table, raw_key), owner, table, name, key)
        if owner.kind is Kind.NODE:
            for sharer in self._on_node_network.values():
                self._alias(sharer, device)

    def remove(self, target: Target) -> None:
        """Ends a target with its devices. Descriptors are closed at once; `expire` frees the rings."""
        if self.live.pop(target.id, None) is None:
            return
        for device in list(target.devices.values()):
            self.remove(device)
        target.ended_ns = self.sampler.now()
        self.ended.append(target)
        alike = self._ended_containers if target.kind is Kind.CONTAINER else self._ended_others
        alike.with_rings.append(target)
        alike.known.append(target)
        self.version += 1
        if not target.is_alias:
            del self._by_handle[target.handle]
            self.sampler.remove(target.handle)
        if target.is_device:
            self._detach_device(target)
            return
        del self.cgroups[target.path]
        self._on_node_network.pop(target.id, None)
        for listener in self.on_removed:
            listener(target)

    def expire(self) -> None:
        """Frees what is kept for ended targets once it is too old, or there is too much of it."""
        now = min(self.sampler.now(), self.awake_until_ns)
        for alike in (self._ended_containers, self._ended_others):
            for target in _overdue(alike.with_rings, now - RINGS_OUTLIVE_NS, MAX_ENDED_RINGS):
                if not target.is_alias:
                    self.sampler.release(target.handle)
                target.handle = 0
                self.version += 1
            for target in _overdue(alike.known, now - RETENTION_NS, MAX_ENDED):
                self.ended.remove(target)
                self.forgotten_until_ns = max(self.forgotten_until_ns, target.ended_ns or 0)

    def _make_room(self) -> None:
        self.expire()
        if len(self.live) >= MAX_TARGETS:
            raise SamplerFull

    def _parent_of(self, path: str) -> Target | None:
        """The nearest ancestor: a pushed cgroup's own parent may be unknown."""
        while path != "/":
            path = path.rpartition("/")[0] or "/"
            if path in self.cgroups:
                return self.cgroups[path]
        return None

    def _register_cgroup(self, handle: int, path: str, parent: Target | None, start_time: float) -> Target:
        if replaced := self.cgroups.get(path):
            self.remove(replaced)
        kind, tables = (Kind.NODE, (*CGROUP_TABLES, Table.NODE)) if path == "/" else (Kind.CGROUP, CGROUP_TABLES)
        target = Target(next(self._ids), handle, kind, path, parent, tables, start_time, self.sampler.now())
        target.age_ns = round((time.time() - start_time) * 10**9)
        self.cgroups[path] = self._register(target)
        for listener in self.on_added:
            listener(target)
        return target

    def _register_device(
        self, handle: int, owner: Target, table: Table, name: str, key: str, *, is_alias: bool = False
    ) -> Target:
        device = Target(
            next(self._ids), handle, DEVICE_KINDS[table], owner.path, owner, (table,), time.time(), self.sampler.now()
        )
        device.identity, device.device, device.device_key, device.is_alias = owner.identity, name, key, is_alias
        owner.devices[table, key] = self._register(device)
        return device

    def _register(self, target: Target) -> Target:
        self.live[target.id] = target
        if not target.is_alias:
            self._by_handle[target.handle] = target
        self.version += 1
        return target

    def _alias(self, sharer: Target, device: Target) -> None:
        if device.kind is Kind.INTERFACE and (Table.NETWORK, device.device_key) not in sharer.devices:
            self._register_device(device.handle, sharer, Table.NETWORK, device.device, device.device_key, is_alias=True)

    def _detach_device(self, device: Target) -> None:
        assert device.parent is not None
        key = device.tables[0], device.device_key
        del device.parent.devices[key]
        if device.parent.kind is Kind.NODE:
            for sharer in self._on_node_network.values():
                if (alias := sharer.devices.get(key)) and alias.is_alias:
                    self.remove(alias)

    def _disk_name(self, numbers: str) -> str:
        try:
            return f"/dev/{(self._sys_root / 'dev/block' / numbers).resolve(strict=True).name}"
        except OSError:  # Some runtimes also mask this folder.
            return numbers


def as_text(raw: bytes) -> str:
    """The kernel takes any bytes as a name, but Prometheus and protobuf take only UTF-8."""
    return raw.decode(errors="backslashreplace")


def _overdue(ended: deque[Target], before_ns: int, keep: int) -> Iterable[Target]:
    while ended and (len(ended) > keep or (ended[0].ended_ns or 0) < before_ns):
        yield ended.popleft()
