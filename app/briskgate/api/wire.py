"""How a reply is written as JSON. Each API has a format of its own."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar, Self

import msgspec
from msgspec.structs import replace

from briskgate.chat.messages import Json, Part, ToolCall
from briskgate.gateway.events import LEVELS, Delta, Piece
from briskgate.gateway.folding import to_part
from briskgate.gateway.reply import Reply

LINE_ENDS = {char.encode(): rb"\u%04x" % ord(char) for char in "\x85\u2028\u2029"}


class WireFormat(ABC):
    terminator: ClassVar[bytes] = b""  # of a stream that did not fail

    def __init__(self, reply: Reply) -> None:
        self.reply = reply

    @abstractmethod
    def whole(self, deltas: list[Delta]) -> Json: ...

    @abstractmethod
    def opening_chunks(self) -> list[Json]: ...

    @abstractmethod
    def chunks(self, deltas: list[Delta]) -> list[Json]: ...

    @abstractmethod
    def closing_chunks(self) -> list[Json]: ...

    @abstractmethod
    def failure_chunks(self, status: int, error: Json) -> list[Json]:
        """These are what an error reply would have had, in OpenAI's form."""

    def keep_alive(self) -> bytes:
        """Where its API has an event for that, since some clients time the gaps between events."""
        return b": keep-alive\n\n"

    def take_over(self, earlier: Self) -> None:  # noqa: B027  (most have nothing to take)
        """From the format of a reply that was only kept alive, and then given up."""

    def events(self, chunks: list[Json]) -> bytes:
        return b"".join([b"data: %b\n\n" % event_data(chunk) for chunk in chunks])


class PartsFormat(WireFormat):
    """For an API whose stream opens each part of its one choice, fills it, and closes it."""

    dialect: ClassVar[str]

    def __init__(self, reply: Reply) -> None:
        super().__init__(reply)
        self._pieces: list[Piece] = []  # of the open part
        self._calls = 0  # before that

    def events(self, chunks: list[Json]) -> bytes:
        return b"".join(map(named_event, chunks))

    def _part_events(self, delta: Delta) -> Iterator[Json]:
        for piece in delta.pieces:
            if piece.is_first:
                yield from self._end_part()
                self._pieces = [piece]
                yield from self._open(self._part([replace(piece, text="")]))
            elif piece.kind not in LEVELS:
                self._pieces.append(piece)
            fragment = piece.fragment_in(self.dialect)
            yield from self._add(piece, fragment.event if fragment else None)

    def _end_part(self) -> Iterator[Json]:
        if self._pieces:
            part = self._part(self._pieces)
            self._calls += isinstance(part, ToolCall)
            self._pieces = []
            yield from self._close(part)

    def _part(self, pieces: list[Piece]) -> Part:
        part = to_part(pieces)
        return self.reply.named(part, 0, self._calls) if isinstance(part, ToolCall) else part

    @abstractmethod
    def _open(self, part: Part) -> Iterator[Json]:
        """The part has no text yet."""

    @abstractmethod
    def _add(self, piece: Piece, event: Json | None) -> Iterator[Json]:
        """`event` is the one that it came in, if that is to be passed on."""

    @abstractmethod
    def _close(self, part: Part) -> Iterator[Json]: ...


def named_event(chunk: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (chunk["type"].encode(), event_data(chunk))


def event_data(chunk: Json) -> bytes:
    """On one line for any reader: some also end a line at these, which JSON leaves as they are."""
    data = msgspec.json.encode(chunk)
    if not data.isascii():
        for char, escape in LINE_ENDS.items():
            data = data.replace(char, escape)
    return data


def token_text(piece: bytes) -> str:
    """Part of a character is spelled out, as `\\xf0\\x9f`, so that tokens stay distinct."""
    return piece.decode(errors="backslashreplace")
