"""Text for people: names such as cgroup paths and pod labels made safe to show, and numbers made easy to read."""

import math
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from collector.wording import counted as counted
from collector.wording import for_terminal as for_terminal

if TYPE_CHECKING:
    from collector.client import Target


_BARS = "▁▂▃▄▅▆▇█"


def target_name(target: "Target") -> str:
    name = "/".join(filter(None, (target.namespace, target.pod, target.container))) or target.path
    return f"{name} {target.device}".rstrip()


def for_spreadsheet(text: str) -> str:
    """A CSV cell that no spreadsheet takes for a formula. CSV is often printed, so it suits a terminal too."""
    text = for_terminal(text)
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text


def bars(heights: Iterable[float]) -> str:
    """On a scale from zero to the highest. NaN is a blank."""
    heights = list(heights)
    top = max((height for height in heights if height > 0), default=1)
    return "".join(" " if math.isnan(height) else _BARS[round(height * (len(_BARS) - 1) / top)] for height in heights)


def iso_time(unix_seconds: float) -> str:
    return datetime.fromtimestamp(unix_seconds, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def human_bytes(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if abs(size) < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} PiB"
