"""The `amplification` section."""

import re
from typing import Annotated

import msgspec

from collector.config.syntax import MODE, About, Mode, Syntax
from collector.errors import BadValue


def _parse_config_map(text: str) -> str:
    if not re.fullmatch("([a-z0-9-]{1,63}/)?[a-z0-9][a-z0-9.-]{0,252}", text):
        raise BadValue(f"{text!r} is not a ConfigMap's name. Write one like koordinator-system/slo-controller-config.")
    return text


class AmplificationSwitch(msgspec.Struct, frozen=True, kw_only=True):
    """What the agent needs of the section."""

    mode: Annotated[Mode, About(MODE, "Amplify nodes' allocatable, and normalize their CPUs.")] = "disabled"


class Amplification(AmplificationSwitch, frozen=True, kw_only=True):
    """The controller's."""

    config_map: Annotated[
        str,
        About(
            Syntax("NAME", _parse_config_map), "The ConfigMap with the ratios. Write NAMESPACE/NAME for one elsewhere."
        ),
    ] = "cgpulse-amplification"
