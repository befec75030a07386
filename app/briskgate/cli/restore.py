"""briskgate restore"""

import argparse
from pathlib import Path
from typing import Any

from briskgate.cli.archive import add_store_flags, with_archive
from briskgate.errors import StartupError


def register(parser: argparse.ArgumentParser) -> None:
    parser.description = "Adds a backup's history and usage to a store, in SQLite or Redis."
    parser.add_argument("file", metavar="FILE")
    add = parser.add_mutually_exclusive_group().add_argument
    choice: dict[str, Any] = {"dest": "if_present", "action": "store_const"}
    add("--overwrite", const="overwrite", help="Replace what the store has already.", **choice)
    add("--keep-existing", const="keep", help="Leave that as it is, and add the rest.", **choice)
    add_store_flags(parser)
    parser.set_defaults(run=run, if_present="refuse")


def run(flags: dict[str, Any]) -> None:
    from briskgate.store.backup import restore

    try:
        with Path(flags["file"]).expanduser().open("rb") as file:
            tally = with_archive(
                flags, lambda archive: restore(archive, file, flags["if_present"]), may_create=True
            )
    except OSError as error:
        raise StartupError(f"Cannot read {flags['file']}: {error.strerror or error}.") from None
    print(f"Restored {tally['histories']:,} histories and {tally['usage']:,} rows of usage")
    if tally["expired"] or tally["kept"]:
        print(f"Left out {tally['expired']:,} that have expired, and {tally['kept']:,} that it had")
