"""Writes selectors in which a name is never more than a name."""

import json
import re
from collections.abc import Sequence

from collector.errors import UserError

_MATCHER = re.compile(
    r"""\s*([A-Za-z_][A-Za-z0-9_]*)\s*(=~|!~|!=|=)\s*(?:("(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*')|([^\s,"'{}=]+))\s*(?:,|$)"""
)


def matcher(label: str, operator: str, value: str) -> str:
    return f"{label}{operator}{json.dumps(value, ensure_ascii=False)}"


def any_of(label: str, values: Sequence[str], then: str = "") -> list[str]:
    """No values is no condition. `then` is a pattern for what may follow a value."""
    return [matcher(label, "=~", "|".join(re.escape(value) + then for value in values))] if values else []


def parse_matchers(text: str) -> list[str]:
    """From cluster="prod",env!=test, with or without braces."""
    rest, matchers = text.strip().removeprefix("{").removesuffix("}").strip(), list[str]()
    while rest or not matchers:
        if not (match := _MATCHER.match(rest)):
            raise UserError("""--prometheus-selector takes label matchers. Write them like 'cluster="prod"'.""")
        label, operator, quoted, bare = match.groups()
        matchers.append(f"{label}{operator}{quoted}" if quoted else matcher(label, operator, bare))
        rest = rest[match.end() :]
    return matchers


def select(metric: str, *matchers: str) -> str:
    return f"{metric}{{{','.join(matchers)}}}"
