"""The agent's settings. Each is declared once, in `Settings`, which gives its flag, variable, YAML key and docs."""

import difflib
import ipaddress
import os
import re
import socket
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_type_hints
from urllib.parse import urlsplit

import msgspec

from collector.durations import format_duration as format_duration
from collector.durations import parse_duration as parse_duration
from collector.errors import BadValue as BadValue
from collector.errors import UserError
from collector.policy import enforcement, eviction, lending, throttle
from collector.policy.resources import PROFILES

VARIABLE_PREFIX = "CGPULSE_"
CONFIG_VARIABLE = VARIABLE_PREFIX + "CONFIG"

_TRUE, _FALSE = ("true", "yes", "on", "1"), ("false", "no", "off", "0")
_ADDRESS = r"(?:\[(?P<ipv6>[^\]]+)\]|(?P<host>[A-Za-z0-9._-]*)):(?P<port>[0-9]{1,5})"
# Kubernetes gives each pod such variables for every Service in its namespace, one named cgpulse included.
_SERVICE_LINK = r"\w+_(SERVICE_(HOST|PORT\w*)=|PORT_\d+_(TCP|UDP|SCTP)\w*=|PORT=(tcp|udp|sctp)://)"


class Address(msgspec.Struct, frozen=True):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        match = re.fullmatch(_ADDRESS, text)
        if not match or int(match["port"]) > 65535:
            raise BadValue(f"{text!r} is not an address. Write HOST:PORT, such as 127.0.0.1:9810 or [::1]:9810.")
        if match["ipv6"]:
            try:
                ipaddress.IPv6Address(match["ipv6"])
            except ValueError:
                raise BadValue(f"{text!r} has no IPv6 address in its brackets. Write one like [::1]:9810.") from None
        return cls(match["ipv6"] or match["host"] or "0.0.0.0", int(match["port"]))

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host.lower() == "localhost"

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def suggest(word: str, known: Collection[str]) -> str:
    """A sentence that offers the valid word nearest to a wrong one."""
    candidates = [name for name in known if name.startswith(word)] or known
    return f"The nearest valid one is {difflib.get_close_matches(word[:100], candidates, n=1, cutoff=0)[0]}."


class Syntax(NamedTuple):
    """How a value is written: the same on the command line, in a variable and in the file."""

    metavar: str
    parse: Callable[[str], Any]
    format: Callable[[Any], str] = str


def duration_between(shortest: str, longest: str) -> Syntax:
    def parse(text: str) -> float:
        seconds = parse_duration(text)
        if not parse_duration(shortest) <= seconds <= parse_duration(longest):
            raise BadValue(f"{text} is out of range. Choose from {shortest} to {longest}.")
        return seconds

    return Syntax("DURATION", parse, format_duration)


def one_of(*choices: str) -> Syntax:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise BadValue(f"{text!r} is not one of {', '.join(choices)}. {suggest(text.lower(), choices)}")
        return text.lower()

    return Syntax("|".join(choices), parse)


def count_between(least: int, most: int) -> Syntax:
    def parse(text: str) -> int:
        if not re.fullmatch("[0-9]{1,9}", text) or not least <= int(text) <= most:
            raise BadValue(f"{text!r} is not a whole number from {least} to {most}. Write one.")
        return int(text)

    return Syntax("N", parse)


def _parse_percent(text: str) -> Fraction:
    """A bare 0.1 could mean a tenth or a thousandth, so it is refused."""
    match = re.fullmatch(r"([0-9]{1,3}(?:\.[0-9]{1,6})?) ?%", text)
    if not match or Fraction(match[1]) > 100:
        raise BadValue(f"{text!r} is not a percentage from 0% to 100%. Write one with its sign, such as 10%.")
    return Fraction(match[1]) / 100


def _parse_object_name(text: str) -> str:
    if not re.fullmatch(r"[a-z0-9-]{1,63}/([a-z0-9.-]|\{node\}){1,253}", text):
        raise BadValue(f"{text!r} is not a namespace and a name. Write one like crane-system/noderesource-{{node}}.")
    return text


def _parse_mode(text: str) -> str:
    if text.lower() in (*_TRUE, *_FALSE):  # Helm turns a bare `on` or `off` into one of these.
        raise BadValue(f"{text!r} is not a mode. Write disabled, dry-run or active.")
    return str(one_of(*get_args(Mode)).parse(text))


def _parse_switch(text: str) -> bool:
    if text.lower() not in (*_TRUE, *_FALSE):
        raise BadValue(f"{text!r} is neither true nor false. Write one of the two.")
    return text.lower() in _TRUE


def _parse_url(text: str) -> str:
    try:
        url = urlsplit(text)
        valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        valid = False
    if not valid:  # A URL may hold a password, so the message does not repeat it.
        raise BadValue("It is not an HTTP URL. Write one like https://127.0.0.1:10250/metrics/cadvisor.")
    return text


def _parse_size(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,6}) ?([MG])(i?)B?", text)
    size = int(match[1]) * (1024 if match[3] else 1000) ** (2 if match[2] == "M" else 3) if match else 0
    if size < 8 << 20:
        raise BadValue(f"{text!r} is not a size of 8Mi or more. Write one like 256Mi or 1Gi.")
    return int(size)


def _parse_names(text: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(text.replace(",", " ").split()))


def _parse_path(text: str) -> Path:
    # Path.expanduser raises for a user with no home, which is usual in a container.
    return Path(os.path.expanduser(text))  # noqa: PTH111


def _default_state_dir() -> Path:
    if os.geteuid() == 0:
        return Path("/var/lib/cgpulse")
    return _parse_path(os.environ.get("XDG_STATE_HOME") or "~/.local/state") / "cgpulse"


SWITCH = Syntax("", _parse_switch, lambda value: str(value).lower())
ADDRESS = Syntax("HOST:PORT", Address.parse)
_NAMES = Syntax("NAME,...", _parse_names, ",".join)
_SIZE = Syntax("SIZE", _parse_size, lambda size: f"{size >> 20}Mi")
_FILE = Syntax("FILE", _parse_path)
_DIRECTORY = Syntax("DIR", _parse_path)

Source = Literal["cgroupfs", "cadvisor"]
LogLevel = Literal["debug", "info", "warning", "error"]
Mode = Literal["disabled", "dry-run", "active"]
Forecast = Literal["history", "prediction", "none"]
Writer = Literal["cgroupfs", "cri"]

_MODE = Syntax("|".join(get_args(Mode)), _parse_mode)
_PERCENT = Syntax("PERCENT", _parse_percent, lambda share: f"{float(share * 100):g}%")
_OBJECT = Syntax("NAMESPACE/NAME", _parse_object_name)
_WAIT = duration_between("0s", "1h")


class About(NamedTuple):
    syntax: Syntax
    help: str
    default_text: str = ""  # Describes a default that depends on the host.


class Colocation(msgspec.Struct, frozen=True, kw_only=True):
    """Durations are in seconds. The defaults are the policies' own."""

    mode: Annotated[Mode, About(_MODE, "Lend idle capacity, enforce it and take it back.")] = "disabled"
    profile: Annotated[str, About(one_of(*PROFILES), "The names under which capacity is lent.")] = "default"
    reserve: Annotated[Fraction, About(_PERCENT, "The share of allocatable CPU and memory that is never lent.")] = (
        lending.DEFAULTS.cpu_reserve
    )
    writer: Annotated[
        Writer, About(one_of(*get_args(Writer)), "Set limits in the cgroup's files, or through the runtime.")
    ] = "cgroupfs"
    dead_band: Annotated[Fraction, About(_PERCENT, "What is advertised stays while it is this close to right.")] = (
        lending.DEFAULTS.min_delta_ratio
    )
    increase_interval: Annotated[float, About(_WAIT, "The least time between two rises of what is advertised.")] = (
        lending.DEFAULTS.increase_interval
    )
    usage_window: Annotated[
        float, About(duration_between("1s", "1m"), "Lending goes by the mean CPU and highest memory of this long.")
    ] = lending.DEFAULTS.usage_window
    state_expiration: Annotated[
        float, About(duration_between("2s", "1h"), "With no newer sample than this, nothing new is lent.")
    ] = lending.DEFAULTS.state_expiration
    forecast: Annotated[
        Forecast,
        About(
            one_of(*get_args(Forecast)), "What lending looks ahead by: the history, a TimeSeriesPrediction or nothing."
        ),
    ] = "history"
    prediction: Annotated[str, About(_OBJECT, "That TimeSeriesPrediction. {node} stands for the node's name.")] = (
        "crane-system/noderesource-{node}"
    )
    serve_predictions: Annotated[
        str | None,
        About(
            Syntax("SELECTOR", str), "Answer TimeSeriesPredictions with these labels, such as cgpulse.io/node={node}."
        ),
    ] = None
    forecast_window: Annotated[float, About(duration_between("1m", "1d"), "How far ahead lending looks.")] = (
        lending.DEFAULTS.forecast_window
    )
    forecast_refresh: Annotated[float, About(duration_between("1s", "1h"), "How often the forecast is renewed.")] = (
        lending.DEFAULTS.forecast_refresh
    )
    throttle_hold: Annotated[float, About(_WAIT, "How long a throttle outlasts the shortage of CPU.")] = (
        throttle.DEFAULTS.hold
    )
    throttle_steps: Annotated[int, About(count_between(1, 100), "The throttle's steps from nothing to all.")] = (
        throttle.DEFAULTS.steps
    )
    cpu_grace: Annotated[float, About(_WAIT, "How long CPU must be short before borrowers are evicted.")] = (
        eviction.DEFAULTS.cpu_grace
    )
    memory_grace: Annotated[float, About(_WAIT, "How long memory must be short before borrowers are evicted.")] = (
        eviction.DEFAULTS.memory_grace
    )
    over_limit_grace: Annotated[float, About(_WAIT, "How long a borrower may stay over its lent memory.")] = (
        eviction.DEFAULTS.over_limit_grace
    )
    max_evictions: Annotated[int, About(count_between(1, 1000), "The most evictions in one eviction window.")] = (
        eviction.DEFAULTS.max_evictions
    )
    eviction_window: Annotated[float, About(duration_between("1s", "1h"), "The time over which they are counted.")] = (
        eviction.DEFAULTS.rate_window
    )
    conflict_pause: Annotated[
        float, About(_WAIT, "How long to leave a container alone whose limits something else keeps changing.")
    ] = enforcement.DEFAULTS.conflict_pause

    @property
    def for_lending(self) -> lending.LendingSettings:
        return lending.LendingSettings(
            profile=PROFILES[self.profile],
            cpu_reserve=self.reserve,
            memory_reserve=self.reserve,
            min_delta_ratio=self.dead_band,
            increase_interval=self.increase_interval,
            state_expiration=self.state_expiration,
            usage_window=self.usage_window,
            forecast_window=self.forecast_window,
            forecast_refresh=self.forecast_refresh,
        )

    @property
    def for_enforcement(self) -> enforcement.EnforcementSettings:
        return replace(enforcement.DEFAULTS, page_size=os.sysconf("SC_PAGE_SIZE"), conflict_pause=self.conflict_pause)

    @property
    def for_throttle(self) -> throttle.ThrottleSettings:
        return replace(throttle.DEFAULTS, steps=self.throttle_steps, hold=self.throttle_hold)

    @property
    def for_eviction(self) -> eviction.EvictionSettings:
        return eviction.EvictionSettings(
            memory_grace=self.memory_grace,
            cpu_grace=self.cpu_grace,
            over_limit_grace=self.over_limit_grace,
            max_evictions=self.max_evictions,
            rate_window=self.eviction_window,
        )


_SECTIONS = {"colocation": Colocation}


class Settings(msgspec.Struct, frozen=True, kw_only=True):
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
    cgroup_root: Annotated[Path, About(_DIRECTORY, "The host's cgroup mount, or a copy.")] = Path("/sys/fs/cgroup")
    pod_uid: Annotated[
        str | None, About(Syntax("UID", str), "Measure only this pod's cgroups, as a sidecar in it.")
    ] = None
    proc_root: Annotated[Path, About(_DIRECTORY, "The host's /proc.")] = Path("/proc")
    sys_root: Annotated[Path, About(_DIRECTORY, "The host's /sys.")] = Path("/sys")
    cri_socket: Annotated[
        str | None, About(Syntax("PATH", str), "The container runtime's socket, or 'none'.", "found by itself")
    ] = None
    state_dir: Annotated[
        Path,
        About(_DIRECTORY, "Where the agent keeps its files.", "/var/lib/cgpulse for root, else ~/.local/state/cgpulse"),
    ] = msgspec.field(default_factory=_default_state_dir)
    history_size: Annotated[
        int, About(_SIZE, "The most disk space that the history may take. Its oldest hours make room.")
    ] = 256 << 20
    node_name: Annotated[str, About(Syntax("NAME", str), "This node's name in Kubernetes.", "the host name")] = (
        msgspec.field(default_factory=lambda: socket.gethostname().lower())
    )
    kubeconfig: Annotated[Path | None, About(_FILE, "How to reach the Kubernetes API from outside a pod.")] = None
    watch_pods: Annotated[
        bool, About(SWITCH, "In a cluster or with --kubeconfig, watch this node and its pods through the API.")
    ] = True
    token_file: Annotated[Path | None, About(_FILE, "Admit callers that present this file's bearer token.")] = None
    tls_cert_file: Annotated[Path | None, About(_FILE, "Serve TLS with this PEM certificate chain.")] = None
    tls_key_file: Annotated[Path | None, About(_FILE, "The certificate's PEM private key.")] = None
    tls_self_signed: Annotated[
        bool, About(SWITCH, "Without --tls-cert-file, serve TLS with a certificate made at start.")
    ] = False
    tls_client_ca_file: Annotated[
        Path | None, About(_FILE, "Admit callers whose certificate one of these PEM authorities signed.")
    ] = None
    kubernetes_auth: Annotated[bool, About(SWITCH, "Admit callers by their Kubernetes tokens and rights.")] = False
    allow_anonymous: Annotated[bool, About(SWITCH, "Admit anyone, even on an address that is not loopback.")] = False
    source: Annotated[Source, About(one_of(*get_args(Source)), "Where samples come from.")] = "cgroupfs"
    cadvisor_url: Annotated[
        str | None, About(Syntax("URL", _parse_url), "The metrics page to read when the source is cadvisor.")
    ] = None
    cadvisor_token_file: Annotated[
        Path | None, About(_FILE, "A bearer token for that page.", "the pod's, for a kubelet")
    ] = None
    cadvisor_ca_file: Annotated[
        Path | None,
        About(_FILE, "The PEM authority of its certificate.", "the cluster's for a kubelet, else the system's"),
    ] = None
    pod_labels: Annotated[tuple[str, ...], About(_NAMES, "Pod labels to add to Prometheus series.")] = ()
    host_network_series: Annotated[
        bool, About(SWITCH, "Repeat the node's network series for each host-network pod, as cAdvisor does.")
    ] = True
    log_level: Annotated[LogLevel, About(one_of(*get_args(LogLevel)), "The least severe messages to log.")] = "info"
    colocation: Colocation = Colocation()

    def __post_init__(self) -> None:
        msgspec.structs.force_setattr(self, "detail_interval", max(self.interval, self.detail_interval))
        if (self.tls_cert_file is None) != (self.tls_key_file is None):
            raise UserError("TLS needs both --tls-cert-file and --tls-key-file. Set the two, or neither.")
        if (self.source == "cadvisor") != (self.cadvisor_url is not None):
            raise UserError("--source cadvisor and --cadvisor-url go together. Set the two, or neither.")
        if self.colocation.mode != "disabled":
            self._check_colocation()

    @property
    def checkpoint_file(self) -> Path:
        return self.state_dir / "borrowers.json"

    def _check_colocation(self) -> None:
        if self.source != "cgroupfs" or self.pod_uid or not self.watch_pods:
            raise UserError(
                "Colocation needs the whole node's cgroups and pods. Leave out --source cadvisor, --pod-uid and "
                "--no-watch-pods, or set --colocation-mode disabled."
            )
        if (self.cri_socket or "").lower() == "none" and self.colocation.writer == "cri":
            raise UserError("--colocation-writer cri needs the runtime. Leave out --cri-socket none.")


class Setting(NamedTuple):
    """One field of `Settings`, with the names that it goes by."""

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
        if field.name in _SECTIONS:
            yield from _declared(_SECTIONS[field.name], field.name)
            continue
        syntax, help, default_text = hints[field.name].__metadata__[0]
        if not default_text and field.default is not None:
            default_text = syntax.format(field.default)
        yield Setting(section, field.name, syntax, help, default_text)


SETTINGS = {setting.key: setting for setting in _declared(Settings)}


class _Given(NamedTuple):
    key: str
    text: str
    origin: str


def _from_file(path: Path) -> Iterator[_Given]:
    from collector.yamlfile import read_mapping

    return _from_mapping(read_mapping(path), "", path)


def _from_mapping(mapping: Mapping[str, Any], section: str, path: Path) -> Iterator[_Given]:
    known = {setting.name: setting for setting in SETTINGS.values() if setting.section == section}
    sections = () if section else _SECTIONS
    for name, value in mapping.items():
        place = f"{section}.{name}" if section else name
        if name in sections:
            if value and not isinstance(value, dict):
                raise UserError(f"Bad value for {name} in {path}: it is a section. Indent `mode: ...` below it.")
            yield from _from_mapping(value or {}, name, path)
            continue
        if name not in known:
            raise UserError(f"Unknown key {place!r} in {path}. {suggest(name.lower(), [*known, *sections])}")
        if known[name].syntax is _NAMES and isinstance(value, list) and all(isinstance(v, str) for v in value):
            value = ",".join(map(str, value))
        if isinstance(value, list | dict):
            raise UserError(f"Bad value for {place} in {path}: write it as plain text, in quotes if it has brackets.")
        if value:
            yield _Given(known[name].key, value, f"{place} in {path}")


def _from_variables(environ: Mapping[str, str]) -> Iterator[_Given]:
    keys = {setting.variable: setting.key for setting in SETTINGS.values()}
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


def load_settings(flags: Mapping[str, str], environ: Mapping[str, str], file: Path | None = None) -> Settings:
    """A flag (given by its key) beats a variable, which beats the file. A value that loses must still be valid."""
    values: dict[str, dict[str, Any]] = {section: {} for section in ("", *_SECTIONS)}
    for key, text, origin in (
        *(_from_file(file) if file else ()),
        *_from_variables(environ),
        *(_Given(key, text, SETTINGS[key].flag) for key, text in flags.items()),
    ):
        try:
            if "\0" in text or not (text.strip() or SETTINGS[key].syntax is _NAMES):
                raise BadValue(f"{text!r} is empty or holds a NUL. Give a value, or leave the setting out.")
            values[SETTINGS[key].section][SETTINGS[key].name] = SETTINGS[key].syntax.parse(text.strip())
        except BadValue as error:
            raise UserError(f"Bad value for {origin}: {error}") from None
    values[""].update({name: section(**values[name]) for name, section in _SECTIONS.items()})
    return Settings(**values[""])
