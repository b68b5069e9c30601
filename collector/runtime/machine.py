"""The node's hardware and system, for cAdvisor's machine_* families and its version info."""

import os
import re
from collections import Counter
from pathlib import Path

from collector.runtime.prometheus_text import Sample

FAMILIES = {
    "cadvisor_version_info": "Always 1, with the versions of the kernel and the operating system.",
    "machine_cpu_cores": "Logical CPUs.",
    "machine_cpu_physical_cores": "Physical CPU cores.",
    "machine_cpu_sockets": "CPU sockets.",
    "machine_memory_bytes": "Memory of the machine.",
    "machine_swap_bytes": "Swap space of the machine.",
    "machine_dimm_count": "Memory modules, by type.",
    "machine_dimm_capacity_bytes": "Size of the memory modules, by type.",
    "machine_scrape_error": "1 if the machine's CPUs or memory could not be read.",
}


def host_root(proc_root: Path) -> Path:
    """The host's files. From a pod they are reached through PID 1, which takes the right to trace it."""
    return (
        Path("/")
        if text_of(proc_root / "1/mountinfo") == text_of(Path("/proc/self/mountinfo"))
        else proc_root / "1/root"
    )


def read_machine(proc_root: Path, sys_root: Path, root: Path) -> list[Sample]:
    def host_file(name: str) -> str:
        return text_of(root / name)

    machine_id = host_file("etc/machine-id") or host_file("var/lib/dbus/machine-id")
    os_name = re.search(r"^PRETTY_NAME=(.*)$", host_file("etc/os-release") or host_file("usr/lib/os-release"), re.M)
    meminfo = {key: int(kb) * 1024 for key, kb in re.findall(r"(\w+): +(\d+) kB", text_of(proc_root / "meminfo"))}
    # An offline CPU has no topology.
    cpus = [
        (text_of(core.with_name("physical_package_id")), text_of(core))
        for core in sys_root.glob("devices/system/cpu/cpu[0-9]*/topology/core_id")
    ]
    dimm_count: Counter[str] = Counter()
    dimm_bytes: Counter[str] = Counter()
    for kind in sys_root.glob("devices/system/edac/mc/mc*/dimm*/dimm_mem_type"):
        if (mebibytes := text_of(kind.with_name("size"))).isdigit():
            dimm_count[text_of(kind)] += 1
            dimm_bytes[text_of(kind)] += int(mebibytes) << 20
    versions = {"kernelVersion": os.uname().release, "osVersion": os_name[1].strip("\"'") if os_name else ""}
    labels = {
        "boot_id": text_of(proc_root / "sys/kernel/random/boot_id"),
        "machine_id": machine_id,
        "system_uuid": text_of(sys_root / "class/dmi/id/product_uuid") or machine_id,
    }
    values = {
        "machine_cpu_cores": len(cpus) or None,
        "machine_cpu_physical_cores": len(set(cpus)) or None,
        "machine_cpu_sockets": len({package for package, _ in cpus}) or None,
        "machine_memory_bytes": meminfo.get("MemTotal"),
        "machine_swap_bytes": meminfo.get("SwapTotal"),
    }
    return [
        Sample("cadvisor_version_info", versions, 1),
        *(Sample(name, labels, value) for name, value in values.items() if value is not None),
        *(Sample("machine_dimm_count", labels | {"type": kind}, count) for kind, count in dimm_count.items()),
        *(Sample("machine_dimm_capacity_bytes", labels | {"type": kind}, size) for kind, size in dimm_bytes.items()),
        Sample("machine_scrape_error", {}, int(None in values.values())),
    ]


def text_of(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
