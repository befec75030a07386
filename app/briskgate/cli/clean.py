"""briskgate clean"""

import argparse
import math
from pathlib import Path
from typing import Any

from briskgate.cli.arguments import within
from briskgate.cli.pull import UNUSED
from briskgate.cli.setting_flags import add_setting_flags, configured
from briskgate.errors import StartupError
from briskgate.settings import Settings
from briskgate.settings.schema import MEGABYTE


def register(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Lists the disk in use, and removes derived files whose model has changed or gone, or that "
        "another version made. It never removes history or downloads."
    )
    add = parser.add_argument
    add("--dry-run", action="store_true", help="Only say what would be removed.")
    add(
        "--unused-days",
        type=within(float, 0),
        default=math.inf,
        metavar="DAYS",
        help="Also remove what no server has loaded for so long.",
    )
    add_setting_flags(parser, ("config", "cache_dir", "data_dir"))
    parser.set_defaults(run=run)


def run(flags: dict[str, Any]) -> None:
    with configured(flags, UNUSED) as configuration:
        try:
            _clean(configuration.settings, flags["unused_days"] * 86400, is_dry=flags["dry_run"])
        except OSError as error:
            raise StartupError(f"Cannot clean {error.filename}: {error.strerror}.") from None


def _clean(settings: Settings, unused_seconds: float, *, is_dry: bool) -> None:
    from huggingface_hub.constants import HF_HUB_CACHE

    from briskgate.bench.presentation import table
    from briskgate.runners.cleaning import KINDS, find_stale, remove_unless_being_made, size_of

    rows = [["What", "Where", "MB", "To remove" if is_dry else "Removed"]]
    for kind, title in KINDS.items():
        folder = settings.cache_dir / kind
        total = size_of(folder)
        freed = 0
        for path, reason in find_stale(folder, unused_seconds):
            size = size_of(path)
            if is_dry or remove_unless_being_made(path):
                print(f"{'Would remove' if is_dry else 'Removed'} {path}: {reason}")
                freed += size
        rows.append([title, str(folder), *(f"{each / MEGABYTE:,.1f}" for each in (total, freed))])
    others = {"History and cached replies": settings.data_dir, "Downloads": Path(HF_HUB_CACHE)}
    for title, folder in others.items():
        rows.append([title, str(folder), f"{size_of(folder) / MEGABYTE:,.1f}", "-"])
    print(table(rows))
