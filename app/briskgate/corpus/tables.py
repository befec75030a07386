"""CSV, as spreadsheets save it."""

import csv
import io
import sys
from collections.abc import Iterator
from itertools import islice

from briskgate.corpus.columns import Columns, tidy
from briskgate.corpus.record import BadRecordError, Record

DELIMITERS = ",;\t|"
TITLE_LINES = 30  # that may stand above the header


def read_table(text: str, is_labelled: bool) -> Iterator[Record]:
    if not (found := find_header(text, is_labelled)):
        raise BadRecordError(1, "no header row names a prompt column and a response column")
    skipped, delimiter, header = found
    if (columns := Columns(header, is_labelled=is_labelled)).repeated:
        raise BadRecordError(skipped + 1, f"two columns are called {columns.repeated[0]}")
    width = max(index for index, name in enumerate(header, 1) if name.strip())
    most_cells = 0  # the first row may show that all have a delimiter more than the header
    csv.field_size_limit(sys.maxsize)
    lines = islice(io.StringIO(text), skipped + 1, None)
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        line = skipped + rows.line_num + 2
        try:
            cells = next(rows, None)
        except csv.Error:
            raise BadRecordError(line, 'a quote is not closed, or not doubled ("")') from None
        if cells is None:
            return
        if not "".join(cells).strip() or list(map(tidy, cells)) == list(map(tidy, header)):
            continue
        most_cells = most_cells or max(len(header), len(cells))
        if len(cells) > most_cells or any(cell.strip() for cell in cells[width:]):
            problem = f"it has more cells than the header; quote text that holds {delimiter!r}"
            raise BadRecordError(line, problem)
        yield columns.to_record(line, list(map(str.rstrip, cells)))


def looks_like_a_table(text: str, is_labelled: bool) -> bool:
    found = find_header(text[: 2**16], is_labelled)
    return found is not None and Columns(found[2], is_labelled=is_labelled).has_response


def find_header(text: str, is_labelled: bool) -> tuple[int, str, list[str]] | None:
    """How many lines stand above it, its delimiter and its names. The first row that names both
    columns wins, since a title might hold the word for one."""
    partial = None
    for index, line in enumerate(islice(io.StringIO(text), TITLE_LINES)):
        for delimiter in DELIMITERS:
            names = next(csv.reader([line[:4096]], delimiter=delimiter, skipinitialspace=True), [])
            columns = Columns(names, is_labelled=is_labelled)
            if columns.has_prompt and columns.has_response:
                return index, delimiter, names
            if columns.has_prompt and not partial:
                partial = index, delimiter, names
    return partial
