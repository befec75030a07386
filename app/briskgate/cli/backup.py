"""briskgate backup"""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from briskgate.cli.archive import add_store_flags, with_archive
from briskgate.errors import StartupError
from briskgate.outputs import Output

if TYPE_CHECKING:
    from briskgate.store.contracts import Archive


def register(parser: argparse.ArgumentParser) -> None:
    parser.description = "Writes all history and usage to a file. The server may be running."
    parser.add_argument("file", metavar="FILE")
    parser.add_argument(
        "--overwrite", action="store_true", help="Replace an older backup of the same store."
    )
    add_store_flags(parser)
    parser.set_defaults(run=run)


def run(flags: dict[str, Any]) -> None:
    from briskgate.store.backup import back_up, require_successor

    if ".sqlite3" in Path(flags["file"]).name:
        raise StartupError(
            "A backup is not an SQLite file, and must not replace one. Name another."
        )
    output = Output(flags["file"], overwrite=flags["overwrite"], argument="FILE")

    async def write(archive: "Archive") -> str:
        with output.writing() as partial:
            partial.touch(mode=0o600)  # it holds users' conversations
            with partial.open("wb") as file:
                tally = await back_up(archive, file)
            if output.path.exists():
                with output.path.open("rb") as older:
                    await require_successor(archive, older, tally["histories"])
        if not tally.total():
            print("The store is empty. Is it the one that the server uses?", file=sys.stderr)
        return f"{tally['histories']:,} histories and {tally['usage']:,} rows of usage"

    print(f"Wrote {with_archive(flags, write)} to {output}")
