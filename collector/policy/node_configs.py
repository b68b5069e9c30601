"""The two keys of amplification's ConfigMap, in Koordinator's format, and what each says for one node."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from fractions import Fraction
from typing import Any, Generic, TypeVar

import msgspec

from collector.errors import UserError
from collector.policy.labels import Requirement, read_label_selector, selects
from collector.policy.notice import Notice
from collector.policy.resources import RESOURCES

AMPLIFICATION_KEY = "resource-amplification-config"
NORMALIZATION_KEY = "cpu-normalization-config"
MAX_NODE_CONFIGS = 1000


class BadConfig(UserError, ValueError):
    pass


class _Strategy(msgspec.Struct, frozen=True, rename="camel"):
    """None is a field that was left out."""

    enable: bool | None = None


class Amplification(_Strategy, frozen=True):
    resource_amplification_ratio: dict[str, Fraction] | None = None

    def __post_init__(self) -> None:
        for name in self.resource_amplification_ratio or ():
            if name not in RESOURCES and "/" not in name:  # An extended resource's ratio is for whoever serves it.
                raise ValueError(f"{name[:63]!r} cannot be amplified, only cpu and memory, in lower case")


class ModelRatios(msgspec.Struct, frozen=True, rename="camel"):
    base_ratio: Fraction | None = None
    hyper_thread_enabled_ratio: Fraction | None = None
    turbo_enabled_ratio: Fraction | None = None
    hyper_thread_turbo_enabled_ratio: Fraction | None = None


class Normalization(_Strategy, frozen=True):
    default_ratio: Fraction | None = None
    ratio_model: dict[str, ModelRatios] | None = None


class _Entry(msgspec.Struct, rename="camel"):
    name: str | None = None
    node_selector: dict[str, Any] | None = None


class _Entries(msgspec.Struct, rename="camel"):
    node_configs: list[_Entry] | None = None


S = TypeVar("S", Amplification, Normalization)


@dataclass(frozen=True)
class NodeConfigs(Generic[S]):
    default: S
    entries: tuple[tuple[tuple[Requirement, ...], S], ...] = ()  # Each already has what it inherits.
    skipped: tuple[str, ...] = ()  # Why, for each entry whose selector is not valid.

    def for_node(self, labels: Mapping[str, str]) -> S:
        return next((strategy for selector, strategy in self.entries if selects(selector, labels)), self.default)


def parse_node_configs(text: str | None, kind: type[S]) -> NodeConfigs[S]:
    """No text means disabled. Unknown fields are passed over, as Koordinator has more."""
    if not (text := (text or "").removeprefix("\ufeff").strip()):
        return NodeConfigs(kind())
    try:
        document = decode_exactly(text)
        default = msgspec.convert(document, kind, dec_hook=_number)
        listed = msgspec.convert(document, _Entries).node_configs or []
        if len(listed) > MAX_NODE_CONFIGS:
            raise ValueError(f"it has more than {MAX_NODE_CONFIGS} nodeConfigs")
        entries, skipped = [], []
        for index, entry in enumerate(listed):
            own = document["nodeConfigs"][index]
            strategy = _inherit(default, msgspec.convert(own, kind, dec_hook=_number))
            try:
                if entry.node_selector is not None:
                    entries.append((read_label_selector(entry.node_selector), strategy))
            except UserError as error:
                skipped.append(f"nodeConfigs[{index}] ({(entry.name or 'no name')[:63]}) is skipped. {error}")
    except (ValueError, msgspec.DecodeError) as error:
        raise BadConfig(str(error)[:300]) from None
    return NodeConfigs(default, tuple(entries), tuple(skipped))


@dataclass(frozen=True)
class Config:
    """The last good settings of each key, or None if it has had none yet."""

    amplification: NodeConfigs[Amplification] | None = None
    normalization: NodeConfigs[Normalization] | None = None
    warnings: tuple[Notice, ...] = field(default=(), compare=False)  # About the data that was read last.

    def updated(self, data: Mapping[str, str] | None) -> "Config":
        """After reading the ConfigMap's `data`, which is None if there is no such ConfigMap."""
        warnings: list[Notice] = []

        def read(key: str, kind: type[S], name: str, last: NodeConfigs[S] | None) -> NodeConfigs[S] | None:
            try:
                configs = parse_node_configs((data or {}).get(key), kind)
            except BadConfig as error:
                effect = "its last good settings stay" if last else "nodes are left as they are"
                message = f"Cannot read {key}, so {effect}: {error}. Correct its JSON."
                warnings.append(Notice("Warning", f"{name}CfgUnmarshalFailed", message))
                return last
            warnings.extend(Notice("Warning", f"{name}CfgInvalidSelector", f"{key}: {why}") for why in configs.skipped)
            return configs

        amplification = read(AMPLIFICATION_KEY, Amplification, "ResourceAmplification", self.amplification)
        normalization = read(NORMALIZATION_KEY, Normalization, "CPUNormalization", self.normalization)
        return Config(amplification, normalization, tuple(warnings))


def parse_ratios(text: str) -> dict[str, Fraction] | None:
    """A JSON object of numbers, or None if it is not one."""
    with contextlib.suppress(ValueError, msgspec.DecodeError):
        return msgspec.convert(decode_exactly(text), dict[str, Fraction], dec_hook=_number)
    return None


def decode_exactly(text: str) -> Any:
    """As a float, 1.15 is a little less, and 1.5 times it would round to 1.72."""
    try:
        return msgspec.json.Decoder(float_hook=Decimal).decode(text)
    except (RecursionError, ArithmeticError):
        raise ValueError("it nests too deeply, or has a number that is out of range") from None


def _number(kind: type, value: object) -> Fraction:
    if isinstance(value, bool) or not isinstance(value, int | Decimal):
        raise TypeError(f"Expected a number, got `{type(value).__name__}`")
    if value and not -40 < int(Decimal(value).as_tuple().exponent) <= Decimal(value).adjusted() < 40:
        raise ValueError("The number is out of range")  # 1e999999999 would take minutes to spell out.
    return Fraction(value) if value else Fraction(0)


def _inherit(parent: Any, child: Any) -> Any:
    if isinstance(parent, msgspec.Struct) and child is not None:
        return type(parent)(**_inherit(msgspec.structs.asdict(parent), msgspec.structs.asdict(child)))
    if isinstance(parent, dict) and child is not None:
        return parent | {key: _inherit(parent.get(key), value) for key, value in child.items()}
    return parent if child is None else child
