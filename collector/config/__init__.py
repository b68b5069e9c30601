"""Settings. Each is declared once, as a field of a struct, which gives its flag, variable, YAML key and docs."""

from collector.config.agent import Settings
from collector.config.colocation import Colocation, Writer
from collector.config.common import CommonSettings
from collector.config.controller import ControllerSettings
from collector.config.loading import CONFIG_VARIABLE, CONTROLLER_SETTINGS, SETTINGS, Setting, load, load_settings
from collector.config.syntax import (
    ADDRESS,
    SWITCH,
    Address,
    Mode,
    Syntax,
    duration_between,
    suggest,
)
from collector.errors import BadValue
from collector.policy.durations import format_duration, parse_duration

__all__ = [
    "ADDRESS",
    "CONFIG_VARIABLE",
    "CONTROLLER_SETTINGS",
    "SETTINGS",
    "SWITCH",
    "Address",
    "BadValue",
    "Colocation",
    "CommonSettings",
    "ControllerSettings",
    "Mode",
    "Setting",
    "Settings",
    "Syntax",
    "Writer",
    "duration_between",
    "format_duration",
    "load",
    "load_settings",
    "parse_duration",
    "suggest",
]
