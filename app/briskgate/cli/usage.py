"""briskgate usage"""

import argparse
import csv
import datetime
import sys
from typing import Any

from briskgate.cli.archive import add_store_flags, with_archive
from briskgate.errors import StartupError
from briskgate.progress import say

NAMES = ("day", "tenant", "model")
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def register(parser: argparse.ArgumentParser) -> None:
    parser.description = "Prints usage by day in UTC, tenant and model, from the server's store."
    add = parser.add_argument
    add("--tenant", help="Only this one.")
    add("--start", type=_day, default=datetime.date.min, help="The first day, as 2027-01-31.")
    add("--end", type=_day, default=datetime.date.max, help="The last day.")
    add("--format", choices=["table", "csv"], default="table", help="Default: %(default)s")
    add("--csv", dest="format", action="store_const", const="csv", help="The same as --format csv.")
    add_store_flags(parser)
    parser.set_defaults(run=run)


def run(flags: dict[str, Any]) -> None:
    from briskgate.bench.presentation import table
    from briskgate.gateway.accounts.counts import COUNTS, DETAILS, MONEY, Row, to_rows
    from briskgate.store.contracts import Archive

    if flags["start"] > flags["end"]:
        raise StartupError("--start is after --end.")

    async def read(archive: Archive) -> list[Row]:
        pages = archive.ledger.pages(flags["tenant"], str(flags["start"]), str(flags["end"]))
        return [row async for page in pages for row in to_rows(page)]

    rows = with_archive(flags, read)
    columns = [*NAMES, *COUNTS, *MONEY]
    if flags["format"] == "csv":
        columns += DETAILS
        writer = csv.writer(sys.stdout, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
        writer.writerows([columns, *([_as_cell(row[name]) for name in columns] for row in rows)])
    elif rows:
        totals = {name: sum(float(row[name]) for row in rows) for name in (*COUNTS, *MONEY)}
        rows.append(dict.fromkeys(NAMES, "") | {"day": "total"} | totals)
        forms = dict.fromkeys(COUNTS, ",.0f") | dict.fromkeys(MONEY, ",.6f")
        cells = [[format(row[name], forms.get(name, "")) for name in columns] for row in rows]
        print(table([columns, *cells]))
    else:
        say("There is no usage for that.")


def _day(text: str) -> datetime.date:
    try:
        return datetime.date.fromisoformat(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a day such as 2027-01-31") from None


def _as_cell(value: str | float) -> str | float:
    """A spreadsheet would run a name as a formula, or make 007 a number, quoted or not."""
    if not isinstance(value, str):
        return value
    is_number = value.lower().replace("e", "", 1).replace(".", "", 1).isdecimal()
    return f"'{value}" if is_number or value.startswith(FORMULA_STARTS) else value
