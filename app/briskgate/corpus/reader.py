"""The one reader of data files."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path

import chardet

from briskgate.corpus.json_records import read_json_records
from briskgate.corpus.prose import read_prose
from briskgate.corpus.record import BadRecordError, Record
from briskgate.corpus.tables import looks_like_a_table, read_table
from briskgate.errors import StartupError
from briskgate.progress import say

SAMPLE = Path(__file__).with_name("sample.jsonl")
MAX_BYTES = 2**30
# Other one-byte code pages are left out, since a few accented letters cannot tell them apart.
ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
BINARY_FORMATS = (b"PK\3\4", b"PAR1", b"\x1f\x8b", b"\xd0\xcf\x11\xe0", b"%PDF")
LOOKS_LIKE_JSON = re.compile(r'\s*(\[\s*)*\{\s*"')


def read_records(
    name: str | Path,
    *,
    need_answers: bool = False,
    allow_text: bool = True,
    is_labelled: bool = False,
) -> list[Record]:
    """Never empty. A bad record is refused by its line, and none is skipped.

    With `is_labelled`, a question's label stands as its response.
    """
    path = Path(name).expanduser()
    records = []
    try:
        text = _decode(path)
        for record in _read(path, text, is_labelled):
            if record.text and not allow_text:
                raise BadRecordError(record.line, "this is plain text, and chats are needed here")
            if need_answers and not (record.text or record.answers):
                lack = "no label" if is_labelled else "no response, or no assistant message"
                raise BadRecordError(record.line, f"it has {lack}")
            records.append(record)
    except BadRecordError as error:
        raise StartupError(f"{name}, line {error.line}: {error}.") from None
    except OSError as error:
        raise StartupError(f"Cannot read {name}: {error.strerror}.") from None
    if not records:
        raise StartupError(f"{name} has no records.")
    if ignored := dict.fromkeys(key for each in records for key in each.ignored if key.strip()):
        say(f"In {name}, these are not used: {', '.join(map(repr, list(ignored)[:20]))}")
    return records


def _decode(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise StartupError(f"{path} is over {MAX_BYTES >> 30} GB. Give a sample of it.")
    encoding = chardet.detect(data, include_encodings=ENCODINGS, max_bytes=MAX_BYTES)["encoding"]
    if not encoding or data.startswith(BINARY_FORMATS):
        raise StartupError(f"{path} is not a text file. Save it as CSV or JSON Lines.")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise BadRecordError(line, f"it is not valid {encoding}. Save the file as UTF-8") from None
    if codecs.lookup(encoding).name == "cp1252":
        say(f"{path} is read as Windows-1252. If it is in another code page, save it as UTF-8.")
    return re.sub(r"\r\r?\n?", "\n", text)


def _read(path: Path, text: str, is_labelled: bool) -> Iterator[Record]:
    suffix = path.suffix.lower()
    if suffix in (".json", ".jsonl", ".ndjson") or LOOKS_LIKE_JSON.match(text):
        return read_json_records(text, is_labelled)
    if suffix in (".csv", ".tsv") or looks_like_a_table(text, is_labelled):
        return read_table(text, is_labelled)
    return read_prose(text)
