"""The `rightsizing` section."""

from typing import Annotated

import msgspec

from collector.config.syntax import MODE, About, Mode


class Rightsizing(msgspec.Struct, frozen=True, kw_only=True):
    mode: Annotated[Mode, About(MODE, "Recommend and apply requests for EffectiveVerticalPodAutoscalers.")] = "disabled"
