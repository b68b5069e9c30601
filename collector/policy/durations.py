"""Durations as people write them."""

import re
from decimal import Decimal

from collector.errors import BadValue

_SECONDS_IN = {"d": Decimal(86400), "h": Decimal(3600), "m": Decimal(60), "s": Decimal(1), "ms": Decimal("0.001")}
_DURATION_PART = r"([0-9]{1,9}(?:\.[0-9]{1,9})?|\.[0-9]{1,9}) ?(ms|s|m|h|d) ?"


def parse_duration(text: str) -> float:
    """Seconds in "100ms", "1.5s" or "1h30m". A bare number could mean either unit, so it is refused."""
    if not re.fullmatch(f"(?:{_DURATION_PART}){{1,5}}", text):
        raise BadValue(f"{text!r} is not a duration. Write a number and its unit (ms, s, m, h or d), such as 100ms.")
    return float(sum(Decimal(number) * _SECONDS_IN[unit] for number, unit in re.findall(_DURATION_PART, text)))


def format_duration(seconds: float) -> str:
    """The inverse of `parse_duration`, to the millisecond: "100ms", "1.5s", "1h30m"."""
    rest = Decimal(round(seconds * 1000)) / 1000
    if 0 < rest < 1:
        return f"{rest * 1000:.0f}ms"
    text = ""
    for unit in "dhm":
        count, rest = divmod(rest, _SECONDS_IN[unit])
        text += f"{count}{unit}" if count else ""
    return text + (f"{float(rest):g}s" if rest or not text else "")
