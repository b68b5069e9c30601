"""Reads a YAML file of bounded size. Scalars stay text, so that `no`, `1.10` and `12:30` mean what they say."""

from pathlib import Path
from typing import TypeAlias

import yaml

from collector.errors import UserError

MAX_BYTES = 256 * 1024
MAX_DEPTH = 16
MAX_VALUES = 10_000

Value: TypeAlias = "str | list[Value] | dict[str, Value] | None"


def read_mapping(path: Path) -> dict[str, Value]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from None
    if len(content) > MAX_BYTES:
        raise UserError(f"{path} is larger than {MAX_BYTES // 1024} KiB. Check that it is the file of settings.")
    try:
        _check_depth(content, path)
        expander = _Expander(path)
        documents = [expander.expand(node) for node in yaml.compose_all(content, yaml.SafeLoader)]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = " Replace its no-break spaces with plain ones." if "\xa0".encode() in content else ""
        raise UserError(f"{path}, line {line}, is not valid YAML: {error.problem}.{hint}") from None
    except yaml.YAMLError:
        raise UserError(f"{path} is not text that YAML allows. Save it as UTF-8.") from None
    match [document for document in documents if document is not None]:
        case []:
            return {}
        case [dict() as mapping]:
            return mapping
    raise UserError(f"{path} must be one YAML document of `key: value` lines, with a space after each colon.")


def _check_depth(content: bytes, path: Path) -> None:
    """The parser's events come without recursion, unlike the nodes that are built from them."""
    depth = 0
    for event in yaml.parse(content, yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise UserError(f"{path} nests more than {MAX_DEPTH} levels deep. Flatten it.")


class _Expander:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._values = 0

    def expand(self, node: yaml.Node, depth: int = 0) -> Value:
        self._values += 1
        if depth > MAX_DEPTH or self._values > MAX_VALUES:
            raise UserError(
                f"{self._path} has more than {MAX_VALUES} values or {MAX_DEPTH} levels once its aliases are expanded. "
                "Shorten it."
            )
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag == "tag:yaml.org,2002:null" else str(node.value)
        if isinstance(node, yaml.SequenceNode):
            return [self.expand(item, depth + 1) for item in node.value]
        mapping: dict[str, Value] = {}
        for key, value in node.value:
            where = f"{self._path}, line {key.start_mark.line + 1},"
            if not isinstance(key, yaml.ScalarNode):
                raise UserError(f"{where} has a list or mapping as a key. Write `key: value`.")
            if key.tag == "tag:yaml.org,2002:merge":
                raise UserError(f"{where} merges a mapping with `<<`. Write its keys out.")
            if key.value in mapping:
                raise UserError(f"{where} sets {key.value!r} a second time. Remove one of the two.")
            mapping[key.value] = self.expand(value, depth + 1)
        return mapping
