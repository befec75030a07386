"""Carries what a provider signed through a client of another API, which sends it back unread.

An envelope is text, so it fits wherever that API has room for something opaque. It is not secret
and not signed: a client can put in it only what it could send in the provider's own API.
"""

import base64
from collections.abc import Sequence

import msgspec

from briskgate.chat.messages import Opaque, Part, Reasoning, ToolCall

PREFIX = "bg1_"  # with the version of its form
Sealed = Reasoning | Opaque | ToolCall

_decoder = msgspec.json.Decoder(list[Sealed])


def needs_envelope(part: Part, dialect: str) -> bool:
    """For a client of this dialect."""
    if not (part.native and part.native.dialect != dialect):
        return False
    return isinstance(part, Opaque) or (isinstance(part, Sealed) and part.native.issuer is not None)


def seal(parts: Sequence[Part]) -> str:
    return PREFIX + base64.urlsafe_b64encode(msgspec.json.encode(parts)).decode().rstrip("=")


def unseal(text: object) -> list[Sealed]:
    """Empty for anything but an envelope. Raises ValueError for one that has been changed."""
    if not (isinstance(text, str) and text.startswith(PREFIX)):
        return []
    try:
        parts = _decoder.decode(base64.urlsafe_b64decode(text.removeprefix(PREFIX) + "=="))
        if all(part.native and isinstance(part.native.fields, dict) for part in parts):
            return parts
    except ValueError:
        pass
    raise ValueError("a signature was cut or changed on its way back. Send it as it came")
