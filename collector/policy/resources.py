"""Amounts of CPU and memory, and the names under which they are lent."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from collector.policy.quantity import format_bytes, format_millicores, parse_bytes, parse_millicores

Resource = Literal["cpu", "memory"]
RESOURCES: tuple[Resource, ...] = ("cpu", "memory")
PER_BASE_UNIT: dict[Resource, int] = {"cpu": 1000, "memory": 1}  # In a core, and in a byte.


@dataclass(frozen=True, slots=True)
class Amounts:
    """Millicores and bytes."""

    cpu: int = 0
    memory: int = 0

    def __getitem__(self, resource: Resource) -> int:
        return self.cpu if resource == "cpu" else self.memory

    def __add__(self, other: "Amounts") -> "Amounts":
        return Amounts(self.cpu + other.cpu, self.memory + other.memory)

    def __bool__(self) -> bool:
        return bool(self.cpu or self.memory)

    def at_least(self, other: "Amounts") -> "Amounts":
        return Amounts(max(self.cpu, other.cpu), max(self.memory, other.memory))

    def at_most(self, other: "Amounts") -> "Amounts":
        return Amounts(min(self.cpu, other.cpu), min(self.memory, other.memory))


@dataclass(frozen=True, slots=True)
class Stated:
    """Millicores and bytes, each None where no figure is given."""

    cpu: int | None = None
    memory: int | None = None

    def __getitem__(self, resource: Resource) -> int | None:
        return self.cpu if resource == "cpu" else self.memory

    @classmethod
    def from_api(cls, quantities: Mapping[str, str] | None) -> "Stated":
        if not quantities or not ("cpu" in quantities or "memory" in quantities):
            return UNSTATED
        cpu, memory = quantities.get("cpu"), quantities.get("memory")
        return cls(None if cpu is None else parse_millicores(cpu), None if memory is None else parse_bytes(memory))

    def otherwise(self, other: "Stated") -> "Stated":
        """These figures, with the other's where one is missing."""
        return Stated(other.cpu if self.cpu is None else self.cpu, other.memory if self.memory is None else self.memory)

    def or_zero(self) -> Amounts:
        return Amounts(self.cpu or 0, self.memory or 0) if self.cpu or self.memory else NOTHING


NOTHING = Amounts()
UNSTATED = Stated()


@dataclass(frozen=True, slots=True)
class Profile:
    """The extended resources that borrowers ask for. A cluster uses one profile."""

    cpu_name: str
    memory_name: str
    millicores_per_unit: int

    def name(self, resource: Resource) -> str:
        return self.cpu_name if resource == "cpu" else self.memory_name

    def unit(self, resource: Resource) -> int:
        """An extended resource comes in whole units."""
        return self.millicores_per_unit if resource == "cpu" else 1

    def read(self, quantities: Mapping[str, str] | None) -> Stated:
        """The lent figures among a container's requests or limits, or a node's capacity."""
        cpu, memory = (quantities or {}).get(self.cpu_name), (quantities or {}).get(self.memory_name)
        return Stated(
            None if cpu is None else parse_bytes(cpu) * self.millicores_per_unit,
            None if memory is None else parse_bytes(memory),
        )

    def quantity(self, resource: Resource, amount: int) -> str:
        return str(amount // self.unit(resource))


DEFAULT_PROFILE = Profile("mixer.io/ext-cpu", "mixer.io/ext-memory", 1)
CRANE_PROFILE = Profile("gocrane.io/cpu", "gocrane.io/memory", 1000)
PROFILES = {"default": DEFAULT_PROFILE, "crane": CRANE_PROFILE}


def format_amount(resource: Resource, amount: int) -> str:
    return format_millicores(amount) if resource == "cpu" else format_bytes(amount)


def describe(resource: Resource, amount: float) -> str:
    """An amount for a sentence."""
    return f"{amount:.0f}m" if resource == "cpu" else f"{amount / 2**20:.0f}Mi"


def in_base_units(name: str, amounts: Amounts) -> dict[str, float]:
    """As an event's figures."""
    return {f"{name}_cores": amounts.cpu / 1000, f"{name}_bytes": amounts.memory}
