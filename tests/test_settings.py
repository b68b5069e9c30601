"""Flags, variables and the YAML file are one set of settings."""

import re
from fractions import Fraction
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from collector.config import (
    CONTROLLER_SETTINGS,
    SETTINGS,
    Address,
    ControllerSettings,
    Settings,
    format_duration,
    load_settings,
    parse_duration,
)
from collector.config import load as load_program
from collector.errors import UserError

MANUAL = Path(__file__).parent.parent / "docs/configuration.md"


@pytest.fixture
def load(tmp_path):
    def load(content=None, *, flags=None, **environ):
        file = None if content is None else tmp_path / "settings.yaml"
        if file:
            file.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_settings(flags or {}, environ, file)

    return load


def test_with_nothing_set_the_agent_samples_at_10_hz_and_listens_on_loopback(load):
    found = load()
    assert (str(found.http), str(found.grpc)) == ("127.0.0.1:9810", "127.0.0.1:9811")
    assert (found.interval, found.detail_interval, found.allow_anonymous) == (0.1, 1.0, False)


def test_a_flag_beats_a_variable_which_beats_the_file(load):
    file = "node_name: file"
    assert load(file).node_name == "file"
    assert load(file, CGPULSE_NODE_NAME="variable").node_name == "variable"
    assert load(file, CGPULSE_NODE_NAME="variable", flags={"node_name": "flag"}).node_name == "flag"


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("grpc", "[::1]:0", Address("::1", 0)),
        ("http", ":80", Address("0.0.0.0", 80)),
        ("interval", "0.25s", 0.25),
        ("cgroup_root", "/host/cgroup", Path("/host/cgroup")),
        ("host_network_series", "False", False),
        ("pod_labels", "app, example.com/tier,app", ("app", "example.com/tier")),
        ("log_level", "DEBUG", "debug"),
    ],
)
def test_a_value_is_written_the_same_way_everywhere(load, key, text, value):
    expected = Settings(**{key: value})
    assert load(f"{key}: '{text}'") == load(**{f"CGPULSE_{key.upper()}": text}) == load(flags={key: text}) == expected


def test_an_empty_variable_or_key_is_unset_but_an_empty_flag_is_refused(load):
    assert load("interval:\nnode_name: ''\nkubeconfig: null", CGPULSE_TOKEN_FILE="") == Settings()
    with pytest.raises(UserError, match="--token-file"):
        load(flags={"token_file": ""})


def test_a_section_is_put_together_from_all_three_sources(load):
    file = "colocation:\n  mode: active\n  reserve: 7.5%\n  profile: crane"
    found = load(file, CGPULSE_COLOCATION_MODE="dry-run", flags={"colocation_cpu_grace": "1m"}).colocation
    assert (found.mode, found.for_eviction.cpu_grace) == ("dry-run", 60)
    assert (found.for_lending.memory_reserve, found.for_lending.profile.cpu_name) == (Fraction(3, 40), "gocrane.io/cpu")
    assert load("colocation:").colocation.mode == "disabled"


def test_details_are_never_read_more_often_than_the_fast_metrics(load):
    assert load("interval: 5s").detail_interval == 5


def test_without_root_the_state_is_kept_in_the_users_own_directory(monkeypatch):
    monkeypatch.setattr("os.geteuid", lambda: 1000)
    monkeypatch.setenv("HOME", "/home/user")
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    assert Settings().state_dir == Path("/home/user/.local/state/cgpulse")


@pytest.mark.parametrize(
    ("variable", "text", "message"),
    [
        ("CGPULSE_INTERVALL", "1s", "Unknown variable CGPULSE_INTERVALL. The nearest valid one is CGPULSE_INTERVAL"),
        ("CGPULSE_HTTP_PORT", "9810", "Unknown variable CGPULSE_HTTP_PORT. The nearest valid one is CGPULSE_HTTP"),
        ("CGPULSE_INTERVAL", "100", "CGPULSE_INTERVAL: '100' is not a duration"),
        ("CGPULSE_INTERVAL", "1ms", "Choose from 10ms to 10s"),
        ("CGPULSE_INTERVAL", "100m", "Choose from 10ms to 10s"),
        ("CGPULSE_GRPC", "9811", "Write HOST:PORT"),
        ("CGPULSE_GRPC", "::1:9811", "Write HOST:PORT"),
        ("CGPULSE_GRPC", "localhost:65536", "Write HOST:PORT"),
        ("CGPULSE_GRPC", "[node]:1", "no IPv6 address"),
        ("CGPULSE_SOURCE", "cadviser", "The nearest valid one is cadvisor"),
        ("CGPULSE_SOURCE", "cadvisor", "--cadvisor-url"),
        ("CGPULSE_CADVISOR_URL", "node:10250", "not an HTTP URL"),
        ("CGPULSE_ALLOW_ANONYMOUS", "maybe", "neither true nor false"),
        ("CGPULSE_TLS_CERT_FILE", "cert.pem", "--tls-key-file"),
        ("CGPULSE_COLOCATION_MODE", "dryrun", "The nearest valid one is dry-run"),
        ("CGPULSE_COLOCATION_RESERVE", "0.1", "with its sign, such as 10%"),
        ("CGPULSE_COLOCATION_RESERVE", "101%", "from 0% to 100%"),
        ("CGPULSE_COLOCATION_MAX_EVICTIONS", "2.5", "a whole number from 1 to 1000"),
    ],
)
def test_a_bad_variable_is_named_with_its_cure(load, variable, text, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load(**{variable: text})


@pytest.mark.parametrize("service", ["CGPULSE", "CGPULSE_GRPC"])
def test_the_variables_that_kubernetes_injects_for_a_service_are_ignored(load, service):
    links = {
        "SERVICE_HOST": "10.0.0.1",
        "SERVICE_PORT": "9810",
        "SERVICE_PORT_HTTP": "9810",
        "PORT": "tcp://10.0.0.1:9810",
        "PORT_9810_TCP": "tcp://10.0.0.1:9810",
        "PORT_9810_TCP_PROTO": "tcp",
        "PORT_9810_TCP_PORT": "9810",
        "PORT_9810_TCP_ADDR": "10.0.0.1",
    }
    assert load(**{f"{service}_{name}": value for name, value in links.items()}) == Settings()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(load, encoding):
    content = "---\r\n# Réglages\r\ninterval: 50ms \r\npod_labels:\r\n  - app\r\n  - tier\r\n".encode(encoding)
    assert load(content) == Settings(interval=0.05, pod_labels=("app", "tier"))


@pytest.mark.parametrize("name", ["no", "1.10", "007", "12:30"])
def test_text_in_the_file_is_not_taken_for_a_number_or_a_switch(load, name):
    assert load(f"node_name: {name}").node_name == name


def alias_bomb():
    return "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


BAD_FILES = {
    "The nearest valid one is detail_interval": "detail-interval: 1s",
    "line 2, sets 'interval' a second time": "interval: 1s\ninterval: 2s",
    "line 2, is not valid YAML": "interval: 1s\n\tnode_name: a",
    "a space after each colon": "interval:1s",
    "no-break spaces": "interval:\xa01s\nnode_name: a",
    "line 2, merges a mapping": "sharing:\n  <<: {mode: active}",
    "one YAML document": "interval: 1s\n---\ninterval: 2s",
    "Bad value for interval": "interval: [1s]",
    "colocation.mode in .*'off' is not a mode": "colocation:\n  mode: off",
    "it is a section": "colocation: active",
    "'colocation.mood' in .* is mode": "colocation:\n  mood: active",
    "The nearest valid one is colocation": "colocation_mode: active",
    "needs the whole node": "pod_uid: a\ncolocation: {mode: active}",
    "cri needs the runtime": "cri_socket: none\ncolocation: {mode: active, writer: cri}",
    "holds a NUL": 'state_dir: "a\\0"',
    "Save it as UTF-8": b"node_name: caf\xe9\n",
    "larger than 256 KiB": "#" * 300_000,
    "nests more than 16 levels": "a: " + "[" * 5000,
    "once its aliases are expanded": alias_bomb(),
    "16 levels once": "a: &a [*a]",
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_is_refused_with_the_reason(load, message):
    with pytest.raises(UserError, match=message):
        load(BAD_FILES[message])


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(UserError, match=r"absent\.yaml: No such file"):
        load_settings({}, {}, tmp_path / "absent.yaml")


@pytest.mark.parametrize(
    ("text", "loopback"),
    [
        ("127.8.0.1:1", True),
        ("[::1]:1", True),
        ("localhost:1", True),
        ("0.0.0.0:1", False),
        ("[::]:1", False),
        ("localhost.example.com:1", False),
        ("127.0.0.1.example.com:1", False),
    ],
)
def test_only_an_address_that_cannot_leave_the_host_is_loopback(text, loopback):
    assert Address.parse(text).is_loopback == loopback
    assert str(Address.parse(text)) == text


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 10**10))
def test_a_formatted_duration_parses_back(milliseconds):
    assert parse_duration(format_duration(milliseconds / 1000)) == milliseconds / 1000


def test_one_file_serves_the_agent_and_the_controller(load, tmp_path):
    sections = ("colocation", "sharing", "rightsizing", "amplification")
    agent = load("interval: 1s\nwrite_rate: 5\n" + "".join(f"{name}:\n  mode: disabled\n" for name in sections))
    controller = load_program(
        ControllerSettings, {}, {"CGPULSE_AMPLIFICATION_MODE": "active"}, tmp_path / "settings.yaml"
    )
    assert (agent.interval, controller.write_rate, controller.amplification.mode) == (1, 5, "active")
    assert load("amplification: {mode: dry-run}").amplification.mode == "dry-run"


@pytest.mark.parametrize("program", [Settings, ControllerSettings])
@pytest.mark.parametrize("text", ["sharing: {mood: active}", "colocation: {reserve: 1}", "sharng: {}", "name: A_"])
def test_a_mistake_in_the_file_stops_both_programs(program, text, tmp_path):
    (tmp_path / "file").write_text(text)
    with pytest.raises(UserError, match=r"Unknown key|Bad value"):
        load_program(program, {}, {}, tmp_path / "file")


TABLES = {
    "agent": list(SETTINGS.values()),
    "controller": [
        each for each in CONTROLLER_SETTINGS.values() if not each.section and each != SETTINGS.get(each.key)
    ],
    **{
        section: [each for each in CONTROLLER_SETTINGS.values() if each.section == section]
        for section in ("sharing", "rightsizing", "amplification")
    },
}


@pytest.mark.parametrize("part", TABLES)
def test_the_manual_lists_every_setting_as_declared(part):
    def row(setting):
        flag = f"{setting.flag} {setting.syntax.metavar}".strip().replace("|", r"\|")
        return f"| `{flag}` | {setting.default_text} | {setting.help} |\n"

    table = "| Flag | Default | Meaning |\n|---|---|---|\n" + "".join(map(row, TABLES[part]))
    assert table in MANUAL.read_text(), f"Put this table in {MANUAL.name}:\n\n{table}"


def test_the_manuals_file_is_valid(load):
    (example,) = re.findall(r"```yaml\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    assert load(example).interval == 0.25
