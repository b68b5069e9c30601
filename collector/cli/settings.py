"""Settings as a command's options."""

import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import click

from collector.cli.decorators import Command, Decorator, with_options
from collector.config import (
    CONFIG_VARIABLE,
    CONTROLLER_SETTINGS,
    SETTINGS,
    SWITCH,
    ControllerSettings,
    Setting,
    load,
    load_settings,
)


def _option(setting: Setting) -> Decorator:
    """Yields the text as typed, or None. `load` parses it, as it does the other sources."""
    help = f"{setting.help}  [default: {setting.default_text}]" if setting.default_text else setting.help
    if setting.syntax is SWITCH:
        return click.option(f"{setting.flag}/--no-{setting.flag[2:]}", default=None, help=help)
    return click.option(setting.flag, metavar=setting.syntax.metavar, help=help)


def with_settings(*keys: str) -> Decorator:
    """Adds --config and the flags of these settings of the agent, and passes the command its `settings`."""
    return _with({key: SETTINGS[key] for key in keys}, load_settings)


def with_controller_settings() -> Decorator:
    return _with(CONTROLLER_SETTINGS, functools.partial(load, ControllerSettings))


def _with(offered: Mapping[str, Setting], loader: Callable[..., object]) -> Decorator:
    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def configured(config: str | None, **given: Any) -> None:
            flags = {key: str(value) for key in offered if (value := given.pop(key)) is not None}
            command(settings=loader(flags, os.environ, None if config is None else Path(config)), **given)

        file = click.option("--config", envvar=CONFIG_VARIABLE, metavar="FILE", help="A YAML file of settings.")
        return with_options(configured, [*map(_option, offered.values()), file])

    return decorate
