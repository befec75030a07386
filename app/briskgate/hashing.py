"""Digests that name cached things by what they were made from."""

import hashlib
import re
from pathlib import Path

import msgspec

PACKAGE = Path(__file__).parent
_LONG_STRING = r'"""(?:[^"\\]++|\\.|"(?!""))*+"""'
_COMMENT = r"[ ]*+\#[^\n]*+"
PROSE = re.compile(
    rf"""
      (?<=:) (?:{_COMMENT}|\s)*+ (?<=[\n ]) {_LONG_STRING} (?=\n)    # a docstring
    | (?P<string> {_LONG_STRING} | "(?:[^"\\\n]++|\\.)*+" | '(?:[^'\\\n]++|\\.)*+' )
    | \n (?:{_COMMENT})? (?=\n) | {_COMMENT}
    """,
    re.VERBOSE | re.DOTALL,
)


def digest(*parts: object) -> str:
    """128 bits, as hex, of anything that msgpack can hold. The order of a dict counts."""
    return hashlib.sha256(msgspec.msgpack.encode(parts)).hexdigest()[:32]


def source_digest(*paths: Path) -> str:
    """Of the code of these Python files, and of all those below these folders."""
    files = [file for path in paths for file in sorted(path.rglob("*.py")) or [path]]
    return digest([bare_code(file.read_text("utf-8")) for file in files])


def package_digest(*names: str) -> str:
    """The same, for paths within this package."""
    return source_digest(*(PACKAGE / name for name in names))


def bare_code(source: str) -> str:
    """Less its comments, docstrings and empty lines. Parsing it would slow every start."""
    return PROSE.sub(lambda match: match["string"] or "", f":\n{source}")[1:].strip()
