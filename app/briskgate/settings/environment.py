"""Finds variables that look like settings, and that have no effect."""

import contextlib
import difflib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from briskgate.settings.schema import Settings

PREFIX = "BRISKGATE_"
SETTINGS = [name.upper() for name in Settings.model_fields]
OF_OTHER_COMMANDS = ("BENCH_KEY", "CHAT_KEY")
# What Kubernetes sets for each service whose name starts with ours.
OF_KUBERNETES = re.compile(r"(.*_)?(SERVICE_(HOST|PORT(_.+)?)|PORT_\d+_(TCP|UDP|SCTP)(_.+)?)")
SERVICE_ADDRESS = re.compile(r"(tcp|udp|sctp)://.*")
ASSIGNED = re.compile(rf"^[ \t]*(?:export\s+)?({PREFIX}\w+)\s*=", re.MULTILINE)
MOST_READ = 2**20


def find_mistakes(config: Path | None) -> Iterator[str]:
    """A variable that the config file names is its user's own."""
    in_config = _read(config.expanduser()) if config else ""
    for variable, value in sorted(os.environ.items()):
        name = variable.upper().removeprefix(PREFIX)
        if name == variable.upper() or re.search(rf"\b{re.escape(variable)}\b", in_config):
            continue
        if name in ("API_KEY", "ADMIN_KEY", "API_KEY_FILE", "ADMIN_KEY_FILE") and not value:
            yield f"{variable} is empty, so it sets no key."
        if name == "CONFIG" and not (value or config):
            yield f"{variable} is empty, so no config file is read."
        is_of_service = OF_KUBERNETES.fullmatch(name) or SERVICE_ADDRESS.fullmatch(value)
        if not (name in SETTINGS or name in OF_OTHER_COMMANDS or is_of_service):
            (nearest,) = difflib.get_close_matches(name, SETTINGS, n=1, cutoff=0)
            yield f"{variable} is not a setting, and has no effect. Did you mean {PREFIX}{nearest}?"

    if unread := sorted(set(ASSIGNED.findall(_read(Path(".env")))) - os.environ.keys()):
        yield (
            f".env sets {', '.join(unread)}, but only docker compose reads that file. Export them "
            "first: set -a; . ./.env; set +a"
        )


def find_lost_keys(config: Path | None) -> list[str]:
    """The mistakes that may have been meant to set a key, or to name a file that does."""
    of_keys = re.compile(rf"{PREFIX}((API|ADMIN)_KEY|CONFIG is empty)")
    return list(filter(of_keys.search, find_mistakes(config)))


def _read(path: Path) -> str:
    """Only ASCII names are sought, so dropping all else reads UTF-16 too."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(MOST_READ).replace(b"\0", b"").decode("ascii", "ignore")
    return ""
