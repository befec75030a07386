"""The flags that stand for settings, for `serve` and for each command that takes some of them."""

import argparse
import contextlib
import logging
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from briskgate.configuration import Configuration, configure, find_idle_limits, flag
from briskgate.settings import Settings
from briskgate.settings.environment import find_mistakes
from briskgate.settings.schema import ModelOptions
from briskgate.telemetry import logs

log = logging.getLogger(__name__)


def add_setting_flags(parser: argparse.ArgumentParser, names: Iterable[str]) -> None:
    parser.allow_abbrev = False  # or a new flag could break a command line that works today
    for_each = parser.add_argument_group("for each model")
    for name in names:
        field = Settings.model_fields[name]
        default = ", ".join(field.default) if isinstance(field.default, list) else field.default
        default = default if isinstance(default, str | int | float | Path) else None
        form: dict[str, Any] = {"metavar": name.rpartition("_")[2].upper()}
        if isinstance(field.default, list):
            form["action"] = "append"
        elif isinstance(field.default, bool):
            form = {"action": argparse.BooleanOptionalAction}
        (for_each if name in ModelOptions.model_fields else parser).add_argument(
            flag(name),
            default=argparse.SUPPRESS,
            help=f"{field.description}{'' if default in (None, '') else f' Default: {default}'}",
            **form,
        )


@contextlib.contextmanager
def configured(flags: dict[str, Any], ignored: Collection[str] = ()) -> Iterator[Configuration]:
    """Reads the settings among the flags, and logs as they say."""
    given = {name: value for name, value in flags.items() if name in Settings.model_fields}
    configuration = configure(given, ignored=ignored)
    settings = configuration.settings
    logs.configure_logging(settings.log_format, settings.log_level)
    try:
        for mistake in (*find_mistakes(settings.config), *find_idle_limits(settings)):
            log.warning("%s", mistake)
        yield configuration
    finally:
        logs.writer.flush()  # so that the reason for a failure is the last line
