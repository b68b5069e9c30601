"""Kubernetes label selectors, as kubectl takes them and as objects hold them."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from collector.errors import UserError

MAX_SELECTOR_LENGTH = 4096

_WORD = r"[A-Za-z0-9._/-]"
_REQUIREMENT = re.compile(
    rf"\s*+(?:!\s*+(?P<lacks>{_WORD}++)|(?P<key>{_WORD}++)"
    rf"(?:\s*+(?P<sign>==|=|!=)\s*+(?P<value>{_WORD}*+)|\s++(?P<set>in|notin)\s*+\((?P<values>(?:{_WORD}|[\s,])*+)\))?)"
    r"\s*+(?:,(?!\s*+$)|$)"
)


@dataclass(frozen=True)
class Requirement:
    key: str
    values: frozenset[str] | None  # None: any value will do.
    is_negated: bool

    @classmethod
    def of(cls, key: str, operator: str, values: Iterable[str]) -> "Requirement":
        """From a valid entry of matchExpressions."""
        listed = frozenset(values) if operator in ("In", "NotIn") else None
        return cls(key, listed, operator in ("NotIn", "DoesNotExist"))

    def matches(self, labels: Mapping[str, str]) -> bool:
        return (self.key in labels and (self.values is None or labels[self.key] in self.values)) != self.is_negated


def parse_label_selector(text: str) -> tuple[Requirement, ...]:
    """Labels match if they meet every requirement."""
    if len(text) > MAX_SELECTOR_LENGTH:
        raise UserError(f"The label selector is longer than {MAX_SELECTOR_LENGTH} characters. Shorten it.")
    requirements, position, text = [], 0, text.strip()
    while position < len(text):
        match = _REQUIREMENT.match(text, position)
        if not match:
            raise UserError(
                f"Cannot read the label selector from {text[position:][:40]!r} on. "
                "Write one like app=web,tier in (front,back),!canary."
            )
        listed = match["value"] if match["sign"] else match["values"]
        values = None if listed is None else frozenset(value.strip() for value in listed.split(","))
        is_negated = bool(match["lacks"]) or match["sign"] == "!=" or match["set"] == "notin"
        requirements.append(Requirement(match["lacks"] or match["key"], values, is_negated))
        position = match.end()
    return tuple(requirements)


def read_label_selector(selector: object) -> tuple[Requirement, ...]:
    """From the API's LabelSelector. An unknown key is refused, since a misspelt selector would match everything."""
    if not isinstance(selector, Mapping) or selector.keys() - {"matchLabels", "matchExpressions"}:
        raise UserError("A label selector has matchLabels, matchExpressions or both. Remove anything else.")
    labels, expressions = selector.get("matchLabels") or {}, selector.get("matchExpressions") or []
    if not isinstance(labels, Mapping) or not isinstance(expressions, list):
        raise UserError("Write matchLabels as a mapping, and matchExpressions as a list.")
    pairs = ({"key": key, "operator": "In", "values": [value]} for key, value in labels.items())
    return tuple(_read_expression(each) for each in (*pairs, *expressions))


def _read_expression(expression: object) -> Requirement:
    fields = expression if isinstance(expression, Mapping) else {}
    key, operator, values = fields.get("key"), fields.get("operator"), fields.get("values") or []
    if not isinstance(key, str) or not re.fullmatch(f"{_WORD}{{1,317}}", key):
        raise UserError(f"{str(key)[:40]!r} is not a label's key. Write one like example.com/pool.")
    if operator in ("Exists", "DoesNotExist") and not values:
        return Requirement.of(key, operator, ())
    if operator not in ("In", "NotIn") or not values or not isinstance(values, list):
        raise UserError(f"For {key}, write In or NotIn with a list of values, or Exists or DoesNotExist with none.")
    if not all(isinstance(value, str) and re.fullmatch("[A-Za-z0-9._-]{0,63}", value) for value in values):
        raise UserError(f"A value for {key} is not one that a label can have. Write each as text, in quotes.")
    return Requirement.of(key, operator, values)


def selects(selector: Iterable[Requirement], labels: Mapping[str, str]) -> bool:
    return all(requirement.matches(labels) for requirement in selector)
