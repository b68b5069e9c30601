"""How values are written, and how a setting is declared."""

import difflib
import ipaddress
import os
import re
from collections.abc import Callable, Collection
from fractions import Fraction
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args
from urllib.parse import urlsplit

import msgspec

from collector.errors import BadValue
from collector.policy.durations import format_duration, parse_duration

_TRUE, _FALSE = ("true", "yes", "on", "1"), ("false", "no", "off", "0")
_ADDRESS = r"(?:\[(?P<ipv6>[^\]]+)\]|(?P<host>[A-Za-z0-9._-]*)):(?P<port>[0-9]{1,5})"


class Address(msgspec.Struct, frozen=True):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        match = re.fullmatch(_ADDRESS, text)
        if not match or int(match["port"]) > 65535:
            raise BadValue(f"{text!r} is not an address. Write HOST:PORT, such as 127.0.0.1:9810 or [::1]:9810.")
        if match["ipv6"]:
            try:
                ipaddress.IPv6Address(match["ipv6"])
            except ValueError:
                raise BadValue(f"{text!r} has no IPv6 address in its brackets. Write one like [::1]:9810.") from None
        return cls(match["ipv6"] or match["host"] or "0.0.0.0", int(match["port"]))

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host.lower() == "localhost"

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def suggest(word: str, known: Collection[str]) -> str:
    """A sentence that offers the valid word nearest to a wrong one."""
    candidates = [name for name in known if name.startswith(word)] or known
    return f"The nearest valid one is {difflib.get_close_matches(word[:100], candidates, n=1, cutoff=0)[0]}."


class Syntax(NamedTuple):
    """How a value is written: the same on the command line, in a variable and in the file."""

    metavar: str
    parse: Callable[[str], Any]
    format: Callable[[Any], str] = str
    is_list: bool = False  # It may be empty, and the file may give it as a list or a mapping.


def duration_between(shortest: str, longest: str) -> Syntax:
    def parse(text: str) -> float:
        seconds = parse_duration(text)
        if not parse_duration(shortest) <= seconds <= parse_duration(longest):
            raise BadValue(f"{text} is out of range. Choose from {shortest} to {longest}.")
        return seconds

    return Syntax("DURATION", parse, format_duration)


def one_of(*choices: str) -> Syntax:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise BadValue(f"{text!r} is not one of {', '.join(choices)}. {suggest(text.lower(), choices)}")
        return text.lower()

    return Syntax("|".join(choices), parse)


def count_between(least: int, most: int) -> Syntax:
    def parse(text: str) -> int:
        if not re.fullmatch("[0-9]{1,9}", text) or not least <= int(text) <= most:
            raise BadValue(f"{text!r} is not a whole number from {least} to {most}. Write one.")
        return int(text)

    return Syntax("N", parse)


def _parse_percent(text: str) -> Fraction:
    """A bare 0.1 could mean a tenth or a thousandth, so it is refused."""
    match = re.fullmatch(r"([0-9]{1,3}(?:\.[0-9]{1,6})?) ?%", text)
    if not match or Fraction(match[1]) > 100:
        raise BadValue(f"{text!r} is not a percentage from 0% to 100%. Write one with its sign, such as 10%.")
    return Fraction(match[1]) / 100


def _parse_object_name(text: str) -> str:
    if not re.fullmatch(r"[a-z0-9-]{1,63}/([a-z0-9.-]|\{node\}){1,253}", text):
        raise BadValue(f"{text!r} is not a namespace and a name. Write one like crane-system/noderesource-{{node}}.")
    return text


def _parse_kubernetes_name(text: str) -> str:
    if not re.fullmatch("[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", text):
        raise BadValue(f"{text!r} is not a Kubernetes name. Use up to 63 lower-case letters, digits and hyphens.")
    return text


def _parse_mode(text: str) -> str:
    if text.lower() in (*_TRUE, *_FALSE):  # Helm turns a bare `on` or `off` into one of these.
        raise BadValue(f"{text!r} is not a mode. Write disabled, dry-run or active.")
    return str(one_of(*get_args(Mode)).parse(text))


def _parse_switch(text: str) -> bool:
    if text.lower() not in (*_TRUE, *_FALSE):
        raise BadValue(f"{text!r} is neither true nor false. Write one of the two.")
    return text.lower() in _TRUE


def _parse_url(text: str) -> str:
    try:
        url = urlsplit(text)
        valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        valid = False
    if not valid:  # A URL may hold a password, so the message does not repeat it.
        raise BadValue("It is not an HTTP URL. Write one like https://127.0.0.1:10250/metrics/cadvisor.")
    return text


def _parse_size(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,6}) ?([MG])(i?)B?", text)
    size = int(match[1]) * (1024 if match[3] else 1000) ** (2 if match[2] == "M" else 3) if match else 0
    if size < 8 << 20:
        raise BadValue(f"{text!r} is not a size of 8Mi or more. Write one like 256Mi or 1Gi.")
    return int(size)


def _parse_names(text: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(text.replace(",", " ").split()))


def _parse_pairs(text: str) -> tuple[tuple[str, str], ...]:
    pairs: dict[str, str] = {}
    for entry in _parse_names(text):
        key, equals, value = entry.partition("=")
        if not (key and equals) or key in pairs:
            raise BadValue(f"{entry!r} is not KEY=VALUE with a key of its own. Write a list like a=1,b=2.")
        pairs[key] = value
    return tuple(pairs.items())


def parse_path(text: str) -> Path:
    # Path.expanduser raises for a user with no home, which is usual in a container.
    return Path(os.path.expanduser(text))  # noqa: PTH111


SWITCH = Syntax("", _parse_switch, lambda value: str(value).lower())
ADDRESS = Syntax("HOST:PORT", Address.parse)
NAMES = Syntax("NAME,...", _parse_names, ",".join, is_list=True)
PAIRS = Syntax("KEY=VALUE,...", _parse_pairs, lambda pairs: ",".join(map("=".join, pairs)), is_list=True)
URL = Syntax("URL", _parse_url)
SIZE = Syntax("SIZE", _parse_size, lambda size: f"{size >> 20}Mi")
FILE = Syntax("FILE", parse_path)
DIRECTORY = Syntax("DIR", parse_path)

Mode = Literal["disabled", "dry-run", "active"]

MODE = Syntax("|".join(get_args(Mode)), _parse_mode)
PERCENT = Syntax("PERCENT", _parse_percent, lambda share: f"{float(share * 100):g}%")
OBJECT = Syntax("NAMESPACE/NAME", _parse_object_name)
KUBERNETES_NAME = Syntax("NAME", _parse_kubernetes_name)
WAIT = duration_between("0s", "1h")


class About(NamedTuple):
    syntax: Syntax
    help: str
    default_text: str = ""  # Describes a default that depends on the host.
