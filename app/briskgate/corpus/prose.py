"""Plain text, cut into pieces that any model's context holds."""

import textwrap
from collections.abc import Iterator

from briskgate.corpus.record import Record

PIECE_BYTES = 1000  # so never more tokens than GPT-2's 1,024


def read_prose(text: str) -> Iterator[Record]:
    """A piece is as many whole lines as fit. Runs of blank lines count as one."""
    first = 0
    piece = ""
    for line, gap, part in _parts(text):
        if piece and len((piece + gap + part).encode()) > PIECE_BYTES:
            yield Record(first, text=piece)
            piece = ""
        first, piece = (first, piece + gap + part) if piece else (line, part)
    if piece:
        yield Record(first, text=piece)


def _parts(text: str) -> Iterator[tuple[int, str, str]]:
    """Each with its line, and what joins it to the one before."""
    gap = ""
    for line, content in enumerate(map(str.rstrip, text.split("\n")), 1):
        if not content:
            gap = "\n\n"
            continue
        width = PIECE_BYTES // len(max(content).encode())
        for part in textwrap.wrap(content, width) if len(content) > width else [content]:
            yield line, gap, part
            gap = " "
        gap = "\n"
