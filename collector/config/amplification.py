"""The `amplification` section."""

from typing import Annotated

import msgspec

from collector.config.syntax import MODE, About, Mode


class AmplificationSwitch(msgspec.Struct, frozen=True, kw_only=True):
    """What the agent needs of the section."""

    mode: Annotated[Mode, About(MODE, "Amplify nodes' allocatable, and normalize their CPUs.")] = "disabled"


class Amplification(AmplificationSwitch, frozen=True, kw_only=True):
    """The controller's."""
