"""Every setting: its type, its default and its help, and the config file that can hold it."""

from briskgate.settings.schema import ModelEntry, Settings, UpstreamEntry

__all__ = ["ModelEntry", "Settings", "UpstreamEntry"]
