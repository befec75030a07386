"""Every setting: its type, its default and its help, and the config file that can hold it."""

from briskgate.settings.schema import (
    DEFAULT_MODEL,
    MEGABYTE,
    SECRETS,
    ModelEntry,
    ModelOptions,
    Settings,
    UpstreamEntry,
)

__all__ = [
    "DEFAULT_MODEL",
    "MEGABYTE",
    "SECRETS",
    "ModelEntry",
    "ModelOptions",
    "Settings",
    "UpstreamEntry",
]
