"""Keeps what one API or provider wrote from any other, as a chat goes out to an upstream."""

import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from cachetools import LRUCache
from msgspec.structs import replace

from briskgate.chat.messages import Chat, Message, Native, Opaque, Part
from briskgate.errors import InvalidRequestError
from briskgate.gateway.models.remote.provider import Provider

REMEMBERED_SIGNATURES = 100_000
# Native fields that only label a part, and that nobody need be told of.
UNREPORTED = {"id", "item", "type", "status", "content", "annotations", "logprobs", "is_error"}
# The neutral request says what these do.
UNREPORTED |= {"additional_tools", "compaction_trigger", "configuration_update"}

# A client of the provider's own API sends a signature back with no word of who made it.
_recent_issuers: LRUCache[int, str] = LRUCache(REMEMBERED_SIGNATURES)
_lock = threading.Lock()  # long chats are prepared on threads


def note_issuers(reply: Message) -> None:
    for native in (reply.native, *(part.native for part in reply.parts)):
        if native and native.issuer:
            key = _signature_hash(native)
            with _lock:
                _recent_issuers[key] = native.issuer


def issued_by(
    own: Mapping[str, Sequence[str]], requested: Mapping[str, Sequence[str]]
) -> Callable[[Native], bool]:
    """Whether one of a model's `own` upstreams signed it. One of unknown origin is taken to be from
    the model that was asked for, if that has `requested` upstreams of its dialect."""

    def is_own(native: Native) -> bool:
        ours = own.get(native.dialect, ())
        if not (issuer := native.issuer):
            key = _signature_hash(native)
            with _lock:
                issuer = _recent_issuers.get(key)
        return any(
            each in ours for each in ([issuer] if issuer else requested.get(native.dialect, ours))
        )

    return is_own


def for_provider(
    chat: Chat, provider: Provider, is_own: Callable[[Native], bool], *, keeps_form: bool
) -> tuple[Chat, Collection[str]]:
    """With only the native fields that are its to read, and the names of the others.

    Raises InvalidRequestError if that would lose a part that is needed.
    """
    dropped: set[str] = set()

    def filtered(native: Native | None, kind: str = "") -> Native | None:
        if not native:
            return None
        if native.dialect == provider.dialect and (native.issuer is None or is_own(native)):
            return native
        fields = native.fields
        dropped.update(({kind} if kind else fields.keys() - provider.borrowed) - UNREPORTED)
        borrowed = {} if kind else {k: v for k, v in fields.items() if k in provider.borrowed}
        return Native.of(provider.dialect, borrowed)

    def kept(parts: list[Part]) -> Iterator[Part]:
        for part in parts:
            if not isinstance(part, Opaque):
                yield replace(part, native=filtered(part.native)) if part.native else part
            elif filtered(part.native, part.kind):
                yield part
            elif not part.is_optional:
                message = f"{part.kind} cannot be sent to this model's {provider.dialect} API."
                raise InvalidRequestError(message, param=part.kind, code="unsupported_parameter")

    def own(message: Message) -> Message:
        if message.is_plain and not message.native:
            return message
        parts = list(kept(message.parts))
        is_list = message.is_list and keeps_form
        return replace(message, parts=parts, is_list=is_list, native=filtered(message.native))

    def sent(messages: list[Message]) -> list[Message]:
        return [each for each in map(own, messages) if keeps_form or not each.is_blank_system]

    return replace(chat, system=sent(chat.system), messages=sent(chat.messages)), dropped


def _signature_hash(native: Native) -> int:
    """Clients reorder fields and add their own, so only the longest text that may be it counts."""
    return hash(max(_texts(native.fields), key=len, default=""))


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for each in value:
            yield from _texts(each)
    elif isinstance(value, dict):
        yield from _texts([each for name, each in value.items() if name not in ("text", "type")])
