"""What an upstream says beyond the fields that Briskgate reads, and how its pieces add up."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import msgspec

Json = dict[str, Any]
# A stream repeats these. Any other text of a message comes a piece at a time.
LABELS = frozenset({"type", "id", "format", "role", "name", "channel", "status"})


class Extras(msgspec.Struct, frozen=True, array_like=True):
    chunk: Json = {}
    choice: Json = {}
    message: Json = {}


def join_extras(pieces: Sequence[Extras]) -> Extras | None:
    if len(pieces) < 2:
        return pieces[0] if pieces else None
    chunk: Json = {}
    for piece in pieces:  # a chunk's fields describe the whole reply, as its citations do
        chunk |= piece.chunk
    choice = joined([piece.choice for piece in pieces], joins_text=False)
    return Extras(chunk, choice, joined([piece.message for piece in pieces]))


def joined(pieces: Sequence[Json], *, joins_text: bool = True) -> Json:
    """As OpenAI's SDK adds up deltas: texts and lists grow, and objects do so member by member."""
    by_name: dict[str, list[Any]] = {}
    for piece in pieces:
        for name, value in piece.items():
            by_name.setdefault(name, []).append(value)
    return {
        name: _joined_values(values, joins_text=joins_text and name not in LABELS)
        for name, values in by_name.items()
    }


def _joined_values(given: list[Any], *, joins_text: bool) -> Any:
    values = [value for value in given if value is not None] or given
    if len(values) == 1 or len(set(map(type, values))) > 1:
        return values[-1]
    if isinstance(values[0], dict):
        return joined(values, joins_text=joins_text)
    if isinstance(values[0], list):
        return _joined_entries(list(chain.from_iterable(values)))
    return "".join(values) if joins_text and isinstance(values[0], str) else values[-1]


def _joined_entries(entries: list[Any]) -> list[Any]:
    """Those with the same index and type are pieces of one."""
    groups: dict[object, list[Any]] = {}
    for at, entry in enumerate(entries):
        is_piece = isinstance(entry, dict) and type(entry.get("index")) is int
        groups.setdefault((entry["index"], str(entry.get("type"))) if is_piece else at, []).append(
            entry
        )
    return [joined(group) if group[1:] else group[0] for group in groups.values()]
