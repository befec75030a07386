"""What a reload changed, by name. Values are left out, since some are secret."""

from collections.abc import Hashable, Mapping
from typing import TypeVar

from briskgate.configuration import Configuration

Key = TypeVar("Key", bound=Hashable)


def list_changes(
    keys_before: Mapping[Key, str],
    keys: Mapping[Key, str],
    before: Configuration,
    now: Configuration,
) -> dict[str, list[str]]:
    models_before = {each.served_name: each for each in before.models}
    models = {each.served_name: each for each in now.models}
    changes = {
        "keys_added": [keys[each] for each in keys.keys() - keys_before.keys()],
        "keys_removed": [keys_before[each] for each in keys_before.keys() - keys.keys()],
        "settings": [name for name, each in now.settings if each != getattr(before.settings, name)],
        "models": [n for n in models | models_before if models.get(n) != models_before.get(n)],
    }
    return {kind: sorted(names) for kind, names in changes.items() if names}
