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
    add("--group-by", choices=["key", "user"], help="Split each row by this.")
    add("--format", choices=["table", "csv"], default="table", help="Default: %(default)s")
    add("--csv", dest="format", action="store_const", const="csv", help="The same as --format csv.")
    add_store_flags(parser)
    parser.set_defaults(run=run)


def run(flags: dict[str, Any]) -> None:
    from briskgate.bench.presentation import table
    from briskgate.gateway.accounts.counts import COUNTS, DETAILS, MONEY
    from briskgate.gateway.accounts.report import Row, read_rows
    from briskgate.store.contracts import Archive

    if flags["start"] > flags["end"]:
        raise StartupError("--start is after --end.")

    async def read(archive: Archive) -> list[Row]:
        days = str(flags["start"]), str(flags["end"])
        pages = read_rows(archive.ledger, flags["tenant"], *days, flags["group_by"])
        return [row async for page in pages for row in page]

    rows = with_archive(flags, read)
    names = [*NAMES, *filter(None, [flags["group_by"]])]
    columns = [*names, *COUNTS, *MONEY]
    if flags["format"] == "csv":
        columns += DETAILS
        writer = csv.writer(sys.stdout, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
        writer.writerows([columns, *([_as_cell(row[name]) for name in columns] for row in rows)])
    elif rows:
        totals = {name: sum(float(row[name] or 0) for row in rows) for name in (*COUNTS, *MONEY)}
        rows.append({**dict.fromkeys(names, ""), "day": "total", **totals})
        forms = dict.fromkeys(COUNTS, ",.0f") | dict.fromkeys(MONEY, ",.6f")
        cells = [[_as_text(row[name], forms.get(name, "")) for name in columns] for row in rows]
        print(table([columns, *cells]))
    else:
        say("There is no usage for that.")


def _day(text: str) -> datetime.date:
    try:
        return datetime.date.fromisoformat(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a day such as 2027-01-31") from None


def _as_text(value: str | float | None, form: str) -> str:
    """A user's name may hold what a terminal would act on."""
    text = "-" if value is None else format(value, form)
    return text if text.isprintable() else ascii(text)


def _as_cell(value: str | float | None) -> str | float | None:
    """A spreadsheet would run a name as a formula, or make 007 a number, quoted or not."""
    if not isinstance(value, str):
        return value
    is_number = value.lower().replace("e", "", 1).replace(".", "", 1).isdecimal()
    return f"'{value}" if is_number or value.startswith(FORMULA_STARTS) else value
