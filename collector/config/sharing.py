"""The `sharing` section."""

from typing import Annotated

import msgspec

from collector.config.syntax import MODE, About, Mode


class Sharing(msgspec.Struct, frozen=True, kw_only=True):
    mode: Annotated[Mode, About(MODE, "Keep a labelled group of pods within a slice of each node.")] = "disabled"
