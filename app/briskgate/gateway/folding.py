"""Adds up a reply's pieces: to fewer deltas, and to the message that they make."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

from msgspec.structs import replace

from briskgate.chat.messages import (
    Json,
    Message,
    Native,
    Opaque,
    Part,
    Reasoning,
    Refusal,
    Text,
    ToolCall,
)
from briskgate.gateway.events import LEVELS, Delta, Level, Piece

# A stream repeats these. Any other text of a message comes a piece at a time.
LABELS = frozenset({"type", "id", "format", "role", "name", "channel", "status"})


def merge(deltas: list[Delta]) -> list[Delta]:
    """One delta per choice, in order of index."""
    if len(deltas) == 1:
        return deltas[:]
    by_index: dict[int, list[Delta]] = {}
    for delta in deltas:
        by_index.setdefault(delta.index, []).append(delta)
    return [
        replace(
            run[-1],
            pieces=_coalesce(piece for delta in run for piece in delta.pieces),
            logprobs=[entry for delta in run for entry in delta.logprobs],
        )
        for _, run in sorted(by_index.items())
    ]


def _coalesce(pieces: Iterable[Piece]) -> list[Piece]:
    """Joins the pieces that only add text, and skips fields of the reply that are only repeated."""
    runs: list[tuple[Piece, list[str]]] = []
    texts: list[str] | None = None
    repeated = None
    for piece in pieces:
        if piece.kind == "reply" and piece.native and not piece.native.event:
            if piece != repeated:
                runs.append((piece, []))
            repeated = piece
        elif texts is None or piece.is_first or piece.native:
            runs.append((piece, [piece.text]))
            texts = None if piece.native else runs[-1][1]
        else:
            texts.append(piece.text)
    return [replace(piece, text="".join(run)) if run[1:] else piece for piece, run in runs]


def to_message(pieces: Iterable[Piece]) -> Message:
    """A call that has no id of an upstream's gets an empty one."""
    runs: list[list[Piece]] = []
    of_message = []
    for piece in pieces:
        if piece.is_first:
            runs.append([piece])
        elif piece.kind not in LEVELS:
            runs[-1].append(piece)
        elif piece.kind == "message":
            of_message.append(piece)
    return Message("assistant", list(map(to_part, runs)), native=_to_native(of_message))


def to_part(pieces: Sequence[Piece]) -> Part:
    first = pieces[0]
    text = "".join([piece.text for piece in pieces])
    native = _to_native(pieces)
    match first.kind:
        case "reasoning":
            return Reasoning(text, native=native)
        case "refusal":
            return Refusal(text, native=native)
        case "call":
            return ToolCall(first.id or "", first.name, text, native=native)
        case "opaque":
            return Opaque(first.name, is_optional=True, native=native)
    return Text(text, native=native)


def fields_at(level: Level, dialect: str, pieces: Iterable[Piece]) -> Json:
    found = (piece.fragment_in(dialect) for piece in pieces if piece.kind == level)
    fields = [fragment.fields for fragment in found if fragment]
    if level == "reply":  # they describe all of it, as a list of citations does
        return dict(chain.from_iterable(each.items() for each in fields))
    return added_up(fields, joins_text=level == "message")


def _to_native(pieces: Sequence[Piece]) -> Native | None:
    if not (fragments := [piece.native for piece in pieces if piece.native]):
        return None
    start = max((at for at, each in enumerate(fragments) if each.replaces), default=0)
    fields = added_up([each.fields for each in fragments[start:]], joins_text=True)
    issuer = next((each.issuer for each in fragments if each.issuer is not None), None)
    return Native.of(fragments[0].dialect, fields, issuer)


def added_up(objects: Sequence[Json], *, joins_text: bool) -> Json:
    """Texts and lists grow, and objects do so member by member."""
    by_name: dict[str, list[Any]] = {}
    for fields in objects:
        for name, value in fields.items():
            by_name.setdefault(name, []).append(value)
    return {
        name: _added_values(values, joins_text=joins_text and name not in LABELS)
        for name, values in by_name.items()
    }


def _added_values(given: list[Any], *, joins_text: bool) -> Any:
    values = [value for value in given if value is not None] or given
    if len(values) == 1 or len(set(map(type, values))) > 1:
        return values[-1]
    if isinstance(values[0], dict):
        return added_up(values, joins_text=joins_text)
    if isinstance(values[0], list):
        return _added_entries(list(chain.from_iterable(values)))
    return "".join(values) if joins_text and isinstance(values[0], str) else values[-1]


def _added_entries(entries: list[Any]) -> list[Any]:
    """Those with the same index and type are pieces of one."""
    groups: dict[object, list[Any]] = {}
    for at, entry in enumerate(entries):
        is_piece = isinstance(entry, dict) and type(entry.get("index")) is int
        key = (entry["index"], str(entry.get("type"))) if is_piece else at
        groups.setdefault(key, []).append(entry)
    return [added_up(run, joins_text=True) if run[1:] else run[0] for run in groups.values()]
