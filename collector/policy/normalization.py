"""How many standard CPUs one of a node's is worth."""

import math
from fractions import Fraction

import msgspec

from collector.errors import UserError
from collector.policy.node_configs import ModelRatios, NodeConfigs, Normalization
from collector.policy.nodes import MAX_NORMALIZATION, Node

CPU_INFO_ANNOTATION = "node.koordinator.sh/cpu-basic-info"
ENABLED_LABEL = "node.koordinator.sh/cpu-normalization-enabled"


class BadRatio(UserError, ValueError):
    """The node's annotation is to be left as it is."""


class CpuInfo(msgspec.Struct, frozen=True, rename="camel"):
    cpu_model: str
    hyper_thread_enabled: bool = False
    turbo_enabled: bool = False

    @classmethod
    def of(cls, node: Node) -> "CpuInfo | None":
        try:
            return msgspec.json.decode(node.annotations.get(CPU_INFO_ANNOTATION, ""), type=cls)
        except (msgspec.DecodeError, RecursionError):
            return None

    @property
    def annotation(self) -> str:
        return msgspec.json.encode(self).decode()


def normalization_ratio(node: Node, configs: NodeConfigs[Normalization]) -> Fraction:
    """To two decimals. Raises BadRatio."""
    strategy = configs.for_node(node.labels)
    if not {"true": True, "false": False}.get(node.labels.get(ENABLED_LABEL, ""), strategy.enable):
        return Fraction(1)
    if not (cpu := CpuInfo.of(node)):
        raise BadRatio(f"The node has no readable {CPU_INFO_ANNOTATION}. Run an agent on it with amplification active.")
    model = (strategy.ratio_model or {}).get(cpu.cpu_model, ModelRatios())
    if cpu.hyper_thread_enabled:
        ratio = model.hyper_thread_turbo_enabled_ratio if cpu.turbo_enabled else model.hyper_thread_enabled_ratio
    else:
        ratio = model.turbo_enabled_ratio if cpu.turbo_enabled else model.base_ratio
    ratio = strategy.default_ratio if ratio is None else ratio
    if ratio is None:
        raise BadRatio(f"No ratio is given for {cpu.annotation[:200]}. Add one to ratioModel, or set defaultRatio.")
    if not 1 <= ratio <= MAX_NORMALIZATION:
        raise BadRatio(f"The normalization ratio is {float(ratio):g}. Choose one from 1 to {MAX_NORMALIZATION}.")
    return round_ratio(ratio)


def round_ratio(ratio: Fraction) -> Fraction:
    """Half up, to two decimals."""
    return Fraction(math.floor(100 * ratio + Fraction(1, 2)), 100)


def format_ratio(ratio: Fraction) -> str:
    return "{}.{:02}".format(*divmod(int(100 * round_ratio(ratio)), 100))
