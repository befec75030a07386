"""Reads the items of history formats 1 and 2, whose messages were in OpenAI's chat form."""

from typing import Literal

import msgspec

from briskgate.chat.messages import (
    OPENAI,
    Json,
    Message,
    Native,
    Opaque,
    Part,
    Reasoning,
    Refusal,
    Text,
    ToolCall,
    ToolKind,
)
from briskgate.chat.reading import OPAQUE_FIELDS, ROLES, native_of, read_part
from briskgate.gateway.history.records import Item


class _Call(msgspec.Struct):
    id: str
    name: str
    arguments: str
    namespace: str | None = None
    written: str = "{}"


class _OlderItem(msgspec.Struct):
    id: str
    role: Literal["system", "developer", "user", "assistant", "tool"]
    parts: list[str]
    name: str | None = None
    call: _Call | None = None
    call_id: str | None = None
    is_cut_short: bool = False
    is_system_prompt: bool = False
    cache_key: str | None = None
    thought: str | None = None
    tool_kind: ToolKind = "function"
    is_open: bool = False
    written: str = "{}"  # the message's other fields, and its content unless that was plain text


def read_older_item(stored: bytes) -> Item:
    """Raises ValueError."""
    old = msgspec.json.decode(stored, type=_OlderItem)
    fields = msgspec.json.decode(old.written, type=Json)
    role = fields.pop("role", old.role)
    is_list = isinstance(fields.get("content"), list)
    parts: list[Part] = [Text(text) for text in old.parts]
    if is_list:
        parts = list(map(read_part, fields.pop("content")))
    if fields.get("refusal"):
        parts = [*(part for part in parts if part != Text("")), Refusal(str(fields.pop("refusal")))]
    opaque = {name: {name: fields.pop(name)} for name in OPAQUE_FIELDS if name in fields}
    if role == "function":
        opaque[role] = {"role": role}
    parts += [Opaque(kind, native=Native.of(OPENAI, each)) for kind, each in opaque.items()]
    if old.thought is not None:
        parts.append(Reasoning(old.thought, native=native_of(fields)))
        fields = {}
    if call := old.call:
        native = native_of(msgspec.json.decode(call.written, type=Json))
        said = (call.id, call.name, call.arguments, old.tool_kind, call.namespace)
        parts.append(ToolCall(*said, native=native))
    message = Message(
        ROLES[old.role],
        parts,
        old.name,
        old.call_id,
        call_kind=old.tool_kind if old.call_id else "function",
        is_open=old.is_open,
        is_developers=role == "developer",
        is_list=is_list,
        native=native_of(fields),
    )
    return Item(message, old.id, old.is_cut_short, old.is_system_prompt, old.cache_key)
