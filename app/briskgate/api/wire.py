"""How a reply is written as JSON. Each API has a format of its own."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import msgspec

from briskgate.gateway.events import Delta
from briskgate.gateway.reply import Reply

Json = dict[str, Any]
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

    def events(self, chunks: list[Json]) -> bytes:
        return b"".join(b"data: %b\n\n" % event_data(chunk) for chunk in chunks)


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
