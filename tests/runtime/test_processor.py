import pytest

from collector.policy.normalization import CpuInfo
from collector.runtime.processor import read_processor

X86 = "processor\t: 0\nmodel\t\t: 85\nmodel name\t: Intel(R) Xeon(R) CPU @ 2.50GHz\n\nmodel name\t: B\n"
ARM = "processor\t: 0\nCPU implementer\t: 0x41\nCPU architecture: 8\nCPU part\t: 0xd0c\n"
XEON = "Intel(R) Xeon(R) CPU @ 2.50GHz"


@pytest.mark.parametrize(
    ("cpuinfo", "files", "expected"),
    [
        (X86, {"smt/active": 1, "intel_pstate/no_turbo": 1}, CpuInfo(XEON, hyper_thread_enabled=True)),
        (X86, {"smt/active": 0, "intel_pstate/no_turbo": 0}, CpuInfo(XEON, turbo_enabled=True)),
        (ARM, {"cpufreq/boost": 1}, CpuInfo("0x41 0xd0c", turbo_enabled=True)),
        ("", {}, CpuInfo("unknown")),
    ],
)
def test_the_model_and_its_state(tmp_path, cpuinfo, files, expected):
    (tmp_path / "cpuinfo").write_text(cpuinfo)
    for name, value in files.items():
        path = tmp_path / "devices/system/cpu" / name
        path.parent.mkdir(parents=True)
        path.write_text(f"{value}\n")
    assert read_processor(tmp_path, tmp_path) == expected


def test_the_annotation_is_koordinators():
    assert CpuInfo("X", True).annotation == '{"cpuModel":"X","hyperThreadEnabled":true,"turboEnabled":false}'
