"""The agent's settings."""

import os
import socket
from pathlib import Path
from typing import Annotated, Literal, get_args

import msgspec

from collector.config.amplification import AmplificationSwitch
from collector.config.colocation import Colocation
from collector.config.common import CommonSettings
from collector.config.syntax import (
    ADDRESS,
    DIRECTORY,
    FILE,
    NAMES,
    SIZE,
    SWITCH,
    URL,
    About,
    Address,
    Mode,
    Syntax,
    duration_between,
    one_of,
    parse_path,
)
from collector.errors import UserError

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")

Source = Literal["cgroupfs", "cadvisor"]


def _default_state_dir() -> Path:
    if os.geteuid() == 0:
        return Path("/var/lib/cgpulse")
    return parse_path(os.environ.get("XDG_STATE_HOME") or "~/.local/state") / "cgpulse"


class Settings(CommonSettings, frozen=True, kw_only=True):
    """Durations are in seconds."""

    http: Annotated[Address, About(ADDRESS, "Where to serve Prometheus metrics and health.")] = Address(
        "127.0.0.1", 9810
    )
    grpc: Annotated[Address, About(ADDRESS, "Where to serve the gRPC API.")] = Address("127.0.0.1", 9811)
    interval: Annotated[
        float, About(duration_between("10ms", "10s"), "How often CPU and memory use are read, from 10ms to 10s.")
    ] = 0.1
    detail_interval: Annotated[
        float,
        About(
            duration_between("10ms", "1m"),
            "How often the other cgroup files are read, up to 1m. It is raised to the interval if that is longer.",
        ),
    ] = 1.0
    cgroup_root: Annotated[Path, About(DIRECTORY, "The host's cgroup mount, or a copy.")] = Path("/sys/fs/cgroup")
    pod_uid: Annotated[
        str | None, About(Syntax("UID", str), "Measure only this pod's cgroups, as a sidecar in it.")
    ] = None
    proc_root: Annotated[Path, About(DIRECTORY, "The host's /proc.")] = Path("/proc")
    sys_root: Annotated[Path, About(DIRECTORY, "The host's /sys.")] = Path("/sys")
    cri_socket: Annotated[
        str | None, About(Syntax("PATH", str), "The container runtime's socket, or 'none'.", "found by itself")
    ] = None
    state_dir: Annotated[
        Path,
        About(DIRECTORY, "Where the agent keeps its files.", "/var/lib/cgpulse for root, else ~/.local/state/cgpulse"),
    ] = msgspec.field(default_factory=_default_state_dir)
    history_size: Annotated[
        int, About(SIZE, "The most disk space that the history may take. Its oldest hours make room.")
    ] = 256 << 20
    memory_limit: Annotated[
        int | None, About(SIZE, "The agent's own memory limit. It takes on no more cgroups and open files than fit.")
    ] = None
    node_name: Annotated[str, About(Syntax("NAME", str), "This node's name in Kubernetes.", "the host name")] = (
        msgspec.field(default_factory=lambda: socket.gethostname().lower())
    )
    watch_pods: Annotated[
        bool, About(SWITCH, "In a cluster or with --kubeconfig, watch this node and its pods through the API.")
    ] = True
    source: Annotated[Source, About(one_of(*get_args(Source)), "Where samples come from.")] = "cgroupfs"
    cadvisor_url: Annotated[str | None, About(URL, "The metrics page to read when the source is cadvisor.")] = None
    cadvisor_token_file: Annotated[
        Path | None, About(FILE, "A bearer token for that page.", "the pod's, for a kubelet")
    ] = None
    cadvisor_ca_file: Annotated[
        Path | None,
        About(FILE, "The PEM authority of its certificate.", "the cluster's for a kubelet, else the system's"),
    ] = None
    pod_labels: Annotated[tuple[str, ...], About(NAMES, "Pod labels to add to Prometheus series.")] = ()
    host_network_series: Annotated[
        bool, About(SWITCH, "Repeat the node's network series for each host-network pod, as cAdvisor does.")
    ] = True
    colocation: Colocation = Colocation()
    amplification: AmplificationSwitch = AmplificationSwitch()

    def __post_init__(self) -> None:
        msgspec.structs.force_setattr(self, "detail_interval", max(self.interval, self.detail_interval))
        super().__post_init__()
        if (self.source == "cadvisor") != (self.cadvisor_url is not None):
            raise UserError("--source cadvisor and --cadvisor-url go together. Set the two, or neither.")
        for name in self.switches:
            self._check_switch(name)

    @property
    def switches(self) -> dict[str, Mode]:
        """Those that are on."""
        modes = {"colocation": self.colocation.mode, "amplification": self.amplification.mode}
        return {name: mode for name, mode in modes.items() if mode != "disabled"}

    @property
    def served_node(self) -> str:
        return self.node_name

    @property
    def checkpoint_file(self) -> Path:
        return self.state_dir / "borrowers.json"

    def _check_switch(self, name: str) -> None:
        if self.source != "cgroupfs" or self.pod_uid or not self.watch_pods:
            raise UserError(
                f"{name.capitalize()} needs the whole node's cgroups and pods. Leave out --source cadvisor, --pod-uid "
                f"and --no-watch-pods, or set --{name}-mode disabled."
            )
        if (self.cri_socket or "").lower() == "none" and self.colocation.writer == "cri":
            raise UserError("--colocation-writer cri needs the runtime. Leave out --cri-socket none.")
