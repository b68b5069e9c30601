"""Reads settings from flags, variables and the file."""

import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, get_type_hints

import msgspec

from collector.config.agent import Settings
from collector.config.controller import ControllerSettings
from collector.config.syntax import Syntax, suggest
from collector.errors import BadValue, UserError

S = TypeVar("S", Settings, ControllerSettings)

VARIABLE_PREFIX = "CGPULSE_"
CONFIG_VARIABLE = VARIABLE_PREFIX + "CONFIG"

_SECTIONS = ("colocation", "sharing", "rightsizing", "amplification")
# Kubernetes gives each pod such variables for every Service in its namespace, one named cgpulse included.
_SERVICE_LINK = r"\w+_(SERVICE_(HOST|PORT\w*)=|PORT_\d+_(TCP|UDP|SCTP)\w*=|PORT=(tcp|udp|sctp)://)"


class Setting(NamedTuple):
    """One field of a program's settings, with the names that it goes by."""

    section: str  # Empty at the top level.
    name: str
    syntax: Syntax
    help: str
    default_text: str

    @property
    def key(self) -> str:
        return f"{self.section}_{self.name}" if self.section else self.name

    @property
    def flag(self) -> str:
        return "--" + self.key.replace("_", "-")

    @property
    def variable(self) -> str:
        return VARIABLE_PREFIX + self.key.upper()


def _declared(struct: type[msgspec.Struct], section: str = "") -> Iterator[Setting]:
    hints = get_type_hints(struct, include_extras=True)
    for field in msgspec.structs.fields(struct):
        if field.name in _SECTIONS and not section:
            yield from _declared(field.type, field.name)
            continue
        syntax, help, default_text = hints[field.name].__metadata__[0]
        if not default_text and field.default is not None:
            default_text = syntax.format(field.default)
        yield Setting(section, field.name, syntax, help, default_text)


SETTINGS = {setting.key: setting for setting in _declared(Settings)}
CONTROLLER_SETTINGS = {setting.key: setting for setting in _declared(ControllerSettings)}
_KNOWN = CONTROLLER_SETTINGS | SETTINGS


class _Given(NamedTuple):
    key: str
    text: str
    origin: str


def _from_file(path: Path) -> Iterator[_Given]:
    from collector.config.yamlfile import read_mapping

    return _from_mapping(read_mapping(path), "", path)


def _from_mapping(mapping: Mapping[str, Any], section: str, path: Path) -> Iterator[_Given]:
    known = {setting.name: setting for setting in _KNOWN.values() if setting.section == section}
    sections = () if section else _SECTIONS
    seen = set()
    for written, value in _flattened(mapping, known) if section else mapping.items():
        name, place = (written.replace(".", "_"), f"{section}.{written}") if section else (written, written)
        if name in seen:
            raise UserError(f"{path} sets {place} a second time, in another spelling. Remove one of the two.")
        seen.add(name)
        if name in sections:
            if value and not isinstance(value, dict):
                raise UserError(f"Bad value for {name} in {path}: it is a section. Indent `mode: ...` below it.")
            yield from _from_mapping(value or {}, name, path)
            continue
        if name not in known:
            raise UserError(f"Unknown key {place!r} in {path}. {suggest(name.lower(), [*known, *sections])}")
        if known[name].syntax.is_list:
            value = _joined(value)
        if isinstance(value, list | dict):
            raise UserError(f"Bad value for {place} in {path}: write it as plain text, in quotes if it has brackets.")
        if value:
            yield _Given(known[name].key, value, f"{place} in {path}")


def _flattened(mapping: Mapping[str, Any], known: Collection[str], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Within a section, `a: {b: 1}` and `a.b: 1` both stand for `a_b: 1`. Helm's --set writes the first."""
    for key, value in mapping.items():
        stem = f"{prefix}{key}_".replace(".", "_")
        if isinstance(value, dict) and any(name.startswith(stem) for name in known):
            yield from _flattened(value, known, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _joined(value: Any) -> Any:
    """A list or a mapping of plain values, as a flag would give it."""
    if isinstance(value, list) and all(isinstance(each, str) for each in value):
        return ",".join(value)
    if isinstance(value, dict) and all(isinstance(each, str | None) for each in value.values()):
        return ",".join(f"{key}={each or ''}" for key, each in value.items())
    return value


def _from_variables(environ: Mapping[str, str]) -> Iterator[_Given]:
    keys = {setting.variable: setting.key for setting in _KNOWN.values()}
    for name, text in environ.items():
        if name in keys:
            if text.strip():
                yield _Given(keys[name], text, name)
        elif (
            name.startswith(VARIABLE_PREFIX)
            and name != CONFIG_VARIABLE
            and not re.match(_SERVICE_LINK, f"{name}={text}")
        ):
            raise UserError(f"Unknown variable {name}. {suggest(name.upper(), [*keys, CONFIG_VARIABLE])}")


def load(program: type[S], flags: Mapping[str, str], environ: Mapping[str, str], file: Path | None = None) -> S:
    """A flag (given by its key) beats a variable, which beats the file.

    A value that loses must still be valid, and so must one that only the other program uses.
    """
    own = {setting.key for setting in _declared(program)}
    values: dict[str, dict[str, Any]] = {section: {} for section in ("", *_SECTIONS)}
    for key, text, origin in (
        *(_from_file(file) if file else ()),
        *_from_variables(environ),
        *(_Given(key, text, _KNOWN[key].flag) for key, text in flags.items()),
    ):
        setting = _KNOWN[key]
        try:
            if "\0" in text or not (text.strip() or setting.syntax.is_list):
                raise BadValue(f"{text!r} is empty or holds a NUL. Give a value, or leave the setting out.")
            value = setting.syntax.parse(text.strip())
        except BadValue as error:
            raise UserError(f"Bad value for {origin}: {error}") from None
        if key in own:
            values[setting.section][setting.name] = value
    for field in msgspec.structs.fields(program):
        if field.name in _SECTIONS:
            values[""][field.name] = field.type(**values[field.name])
    return program(**values[""])


def load_settings(flags: Mapping[str, str], environ: Mapping[str, str], file: Path | None = None) -> Settings:
    return load(Settings, flags, environ, file)
