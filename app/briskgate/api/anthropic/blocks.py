"""Reads messages that are made of content blocks. A block's other fields stay on its part."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from msgspec.structs import replace
from pydantic import ConfigDict, PlainValidator

from briskgate.chat.envelopes import unseal
from briskgate.chat.messages import (
    ANTHROPIC,
    UNKNOWN_ISSUER,
    Json,
    Media,
    Message,
    Native,
    Opaque,
    Part,
    Reasoning,
    Text,
    ToolCall,
)
from briskgate.chat.reading import MAX_CALLS, CallId, ToolName
from briskgate.errors import InvalidRequestError
from briskgate.validation import Schema

UNSIGNED = "unsigned"  # a thinking block needs a signature, and most models make none
# Claude Code opens its system prompt with this. It changes, and only Anthropic's API reads it.
BILLING_LINE = "x-anthropic-billing-header:"


class Block(Schema):
    model_config = ConfigDict(extra="allow")

    type: str

    @property
    def native(self) -> Native | None:
        return Native.of(ANTHROPIC, self.model_extra or {})


class TextBlock(Block):
    text: str


class SearchResultBlock(Block):
    title: str
    source: str
    content: list[TextBlock]


class ThinkingBlock(Block):
    thinking: str = ""


class ToolUseBlock(Block):
    id: CallId
    name: ToolName
    input: Json


def _read_block(given: Any) -> list[Part | Message]:
    """A tool's result is a message. One of our envelopes gives the parts that it holds."""
    match given.get("type") if isinstance(given, dict) else None:
        case "text":
            text = TextBlock.model_validate(given)
            if text.text.startswith(BILLING_LINE) and "\n" not in text.text.strip():
                return [Opaque("billing_header", True, native=Native.of(ANTHROPIC, given))]
            return [Text(text.text, native=text.native)]
        case "thinking" | "redacted_thinking":
            return list(_read_thinking(ThinkingBlock.model_validate(given)))
        case "tool_use":
            use = ToolUseBlock.model_validate(given)
            arguments = json.dumps(use.input, ensure_ascii=False)
            return [ToolCall(use.id, use.name, arguments, native=use.native)]
        case "search_result":
            result = SearchResultBlock.model_validate(given)
            lines = (result.title, result.source, *(each.text for each in result.content))
            return [Text("\n".join(lines), native=Native.of(ANTHROPIC, given))]
        case "tool_result":
            return [ToolResultBlock.model_validate(given).to_message(given)]
    return [_read_other(Block.model_validate(given))]


def _read_thinking(block: ThinkingBlock) -> list[Part]:
    fields = block.model_extra or {}
    signature = fields.get("signature", fields.get("data"))
    if sealed := unseal(signature):
        return list(sealed)
    if signature in (None, UNSIGNED):
        return [Reasoning(block.thinking)] if block.thinking else []
    whole = fields if block.type == "thinking" else {"type": block.type} | fields
    return [Reasoning(block.thinking, native=Native.of(ANTHROPIC, whole, UNKNOWN_ISSUER))]


def _read_other(block: Block) -> Part:
    fields = dict(block.model_extra or {})
    whole = {"type": block.type} | fields
    source = fields.pop("source", None) if block.type in ("image", "document") else None
    title = fields.pop("title") if isinstance(fields.get("title"), str) else ""
    match source:
        case {"type": "text", "data": str(data)}:
            return Text("\n".join(filter(None, (title, data))), native=Native.of(ANTHROPIC, whole))
        case {"type": "base64", "media_type": str(media_type), "data": str(data)}:
            url = f"data:{media_type};base64,{data}"
        case {"type": "url", "url": str(url)}:
            pass
        case _:
            return Opaque(block.type[:50], native=Native.of(ANTHROPIC, whole))
    kind: Literal["image", "document"] = "image" if block.type == "image" else "document"
    return Media(kind, url, name=title, native=Native.of(ANTHROPIC, fields))


def _read_blocks(given: object) -> list[Part | Message]:
    if isinstance(given, str):
        return [Text(given)]
    if not isinstance(given, list):
        raise ValueError("Input should be a valid string, or a list of content blocks")
    return [each for block in given for each in _read_block(block)]


def _read_shown(given: object) -> list[Part | Message]:
    """What a system prompt or a tool's result holds."""
    kinds = (
        (each.get("type") for each in given if isinstance(each, dict))
        if isinstance(given, list)
        else ()
    )
    if any(kind in ("tool_use", "tool_result", "thinking", "redacted_thinking") for kind in kinds):
        raise ValueError("only a message takes thinking, tool_use and tool_result blocks")
    return _read_blocks(given)


class TextContent(Schema):
    """The usual block, for the OpenAPI document."""

    type: Literal["text"]
    text: str


Content = Annotated[
    Any, PlainValidator(_read_shown, json_schema_input_type=str | list[TextContent | Json])
]
Blocks = Annotated[Any, PlainValidator(_read_blocks, json_schema_input_type=str | list[Json])]


class ToolResultBlock(Block):
    tool_use_id: CallId
    content: Content = ()
    is_error: bool = False

    def to_message(self, given: Json) -> Message:
        fields = (self.model_extra or {}) | (
            {"is_error": False} if given.get("is_error") is False else {}
        )
        return Message(
            "tool",
            list(self.content),
            call_id=self.tool_use_id,
            is_error=self.is_error,
            is_list=isinstance(given.get("content"), list),
            native=Native.of(ANTHROPIC, fields),
        )


class BlockMessage(Schema):
    model_config = ConfigDict(extra="allow")

    role: Literal["user", "assistant", "system"]
    content: Blocks

    def to_messages(self, where: str, given: Json) -> Iterator[Message]:
        """Each tool result becomes a message of its own, before whatever else was said."""
        misplaced = (Message, Media) if self.role == "assistant" else (Reasoning, ToolCall)
        if any(isinstance(each, misplaced) for each in self.content):
            kinds = "tool_result or image" if self.role == "assistant" else "thinking or tool_use"
            message = f"{where}: the role {self.role} takes no {kinds} block."
            raise InvalidRequestError(message, param=where)
        yield from (each for each in self.content if isinstance(each, Message))
        parts = [each for each in self.content if not isinstance(each, Message)]
        if self.role == "assistant":
            parts = _as_assistants(parts)
        said = Message(
            self.role,
            parts,
            is_list=isinstance(given["content"], list),
            native=Native.of(ANTHROPIC, self.model_extra or {}),
        )
        if len(said.calls) > MAX_CALLS:
            raise InvalidRequestError(f"{where} has over {MAX_CALLS} tool_use blocks.", param=where)
        if parts or said.native or self.role == "assistant" or not self.content:
            yield said


def _as_assistants(parts: list[Part]) -> list[Part]:
    """The blocks of Anthropic's own tools are its to read. A call with no arguments at all came in
    an envelope, and has the signature of the call of the same id."""
    signatures = {p.id: p.native for p in parts if isinstance(p, ToolCall) and not p.arguments}
    kept: list[Part] = []
    for part in parts:
        if isinstance(part, Opaque) and not part.is_optional and part.native:
            native = replace(part.native, issuer=UNKNOWN_ISSUER)
            kept.append(replace(part, is_optional=True, native=native))
        elif not isinstance(part, ToolCall):
            kept.append(part)
        elif part.arguments:
            kept.append(replace(part, native=signatures.get(part.id, part.native)))
    return kept
