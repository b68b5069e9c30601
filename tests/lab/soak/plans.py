"""The two forms of a run."""

from typing import NamedTuple


class Plan(NamedTuple):
    """Times are in seconds, and steps are methods of `Faults`."""

    length: float  # Faults are repeated while there is time.
    warm_up: str  # The step before the agent's footprint is first taken. A new agent's rings and buffers are empty.
    strain: tuple[str, ...]  # The steps while the cgroups come and go.
    cgroups: int
    freeze: float
    outage: float  # Of each other fault.
    rest: float  # After a fault.
    stall: float  # Of a subscriber.
    settle: float  # Before the last footprint. What has ended is kept for 90 s.


FULL = Plan(
    length=1800,
    warm_up="let_rings_fill",
    strain=("outages_on_a_full_disk", "limit_descriptors", "jump_clock", "kill_controller", "freeze"),
    cgroups=50_000,
    freeze=90,
    outage=25,
    rest=15,
    stall=120,
    settle=100,
)
SHORT = Plan(
    length=0,
    warm_up="outages_on_a_full_disk",
    strain=("limit_descriptors", "jump_clock"),
    cgroups=1000,
    freeze=12,
    outage=3,
    rest=0,
    stall=10,
    settle=0,
)
