"""Which processor the node has, and whether its hyper-threading and turbo are on."""

import re
from pathlib import Path

from collector.policy.normalization import CpuInfo
from collector.runtime.machine import text_of

_FIRST_CPU_BYTES = 4096  # Reading on makes the kernel ask every CPU for its speed.


def read_processor(proc_root: Path, sys_root: Path) -> CpuInfo:
    """Raises OSError."""
    with (proc_root / "cpuinfo").open("rb", buffering=0) as file:
        first = file.read(_FIRST_CPU_BYTES).decode(errors="replace").partition("\n\n")[0]
    fields = dict(re.findall(r"^(.*?)[ \t]*:[ \t]*(.*?)[ \t]*$", first, re.M))
    # ARM has no model name, only the numbers of its maker and its core.
    part = " ".join(fields[name] for name in ("CPU implementer", "CPU part") if name in fields)
    cpus = sys_root / "devices/system/cpu"
    return CpuInfo(
        cpu_model=fields.get("model name") or part or "unknown",
        hyper_thread_enabled=text_of(cpus / "smt/active") == "1",
        turbo_enabled=text_of(cpus / "intel_pstate/no_turbo") == "0" or text_of(cpus / "cpufreq/boost") == "1",
    )
