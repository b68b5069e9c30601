"""The `sharing` section. In a file, Bitflow's dotted keys stand for these: `resource.limit` is `resource_limit`."""

import re
from collections.abc import Iterator
from fractions import Fraction
from typing import Annotated

import msgspec

from collector.config.syntax import (
    KUBERNETES_NAME,
    MODE,
    PAIRS,
    WAIT,
    About,
    Mode,
    Syntax,
    count_between,
    duration_between,
)
from collector.errors import BadValue, UserError
from collector.policy.quantity import parse_decimal
from collector.policy.sharing import DEFAULTS, Group, SharingSettings

_WORD = "[A-Za-z0-9]([A-Za-z0-9._-]{0,61}[A-Za-z0-9])?"
_KEY = f"([a-z0-9]([a-z0-9.-]{{0,251}}[a-z0-9])?/)?{_WORD}"


def _parse_number(text: str) -> Fraction:
    if (number := parse_decimal(text)) is None:
        raise BadValue(f"{text!r} is not a decimal number. Write one like 0.25 or 2, with no unit or % sign.")
    return number


def _parse_key(text: str) -> str:
    if not re.fullmatch(_KEY, text):
        raise BadValue(f"{text!r} is not the key of a label or an annotation. Write one like example.com/share.")
    return text


def _parse_labels(text: str) -> tuple[tuple[str, str], ...]:
    pairs = tuple(PAIRS.parse(text))
    for key, value in pairs:
        _parse_key(key)
        if value and not re.fullmatch(_WORD, value):
            raise BadValue(f"{value!r} is not the value of a label. Use up to 63 letters, digits, and - _ or . within.")
    return pairs


_NUMBER = Syntax("NUMBER", _parse_number, lambda number: f"{float(number):g}")


class Sharing(msgspec.Struct, frozen=True, kw_only=True):
    """Durations are in seconds."""

    mode: Annotated[Mode, About(MODE, "Keep a labelled group of pods within a slice of each node.")] = "disabled"
    namespace: Annotated[str | None, About(KUBERNETES_NAME, "The group's namespace.")] = None
    labels: Annotated[
        tuple[tuple[str, str], ...], About(PAIRS._replace(parse=_parse_labels), "The labels that all members carry.")
    ] = ()
    resource_limit: Annotated[
        Fraction,
        About(_NUMBER, "The group's fraction of a node. Unless it is above 0 and at most 1, there is no limit."),
    ] = DEFAULTS.fraction
    resource_limit_annotation: Annotated[
        str, About(Syntax("KEY", _parse_key), "The Node annotation that overrides that fraction.")
    ] = DEFAULTS.annotation
    resource_buffer_init: Annotated[int, About(count_between(1, 10_000), "The least number of slots.")] = (
        DEFAULTS.initial_slots
    )
    resource_buffer_factor: Annotated[Fraction, About(_NUMBER, "By how much the number of slots grows.")] = (
        DEFAULTS.factor
    )
    hold: Annotated[float, About(WAIT, "How long a larger slot must last before limits are raised.")] = DEFAULTS.hold
    respawn_window: Annotated[float, About(WAIT, "How long slots are kept for a pod that is expected.")] = (
        DEFAULTS.respawn_window
    )
    check_interval: Annotated[
        float, About(duration_between("100ms", "1h"), "How often a node is checked when nothing changes.")
    ] = 60.0

    def __post_init__(self) -> None:
        if self.mode != "disabled" and not (self.namespace and self.labels):
            raise UserError(
                "Sharing needs its group. Set sharing.namespace, and at least one label in sharing.labels, "
                "such as --sharing-namespace monitoring --sharing-labels app=probe."
            )

    @property
    def group(self) -> Group | None:
        """None while sharing is disabled."""
        return None if self.mode == "disabled" else Group(self.namespace or "", dict(self.labels))

    @property
    def for_policy(self) -> SharingSettings:
        return SharingSettings(
            fraction=self.resource_limit,
            annotation=self.resource_limit_annotation,
            initial_slots=self.resource_buffer_init,
            factor=self.resource_buffer_factor,
            hold=self.hold,
            respawn_window=self.respawn_window,
        )

    def warnings(self) -> Iterator[str]:
        if self.resource_buffer_factor <= 1:
            yield "sharing.resource.buffer.factor must be above 1, so 2 is used."
        if not 0 < self.resource_limit <= 1:
            yield (
                "sharing.resource.limit is not above 0 and at most 1, so only nodes with the annotation "
                f"{self.resource_limit_annotation} have a limit."
            )
