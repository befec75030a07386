"""Reads messages that are made of content blocks."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from briskgate.api.wire import Json
from briskgate.chat.messages import Media, Message, Part, Text, Thought, ToolCall, to_json
from briskgate.chat.reading import MAX_TOOLS, CallId, ToolName
from briskgate.errors import InvalidRequestError
from briskgate.validation import Schema


class TextBlock(Schema):
    type: Literal["text"]
    text: str


class MediaSource(Schema):
    type: Literal["base64", "url", "text"]
    media_type: str = "application/octet-stream"
    data: str = ""
    url: str = ""


class MediaBlock(Schema):
    type: Literal["image", "document"]
    source: MediaSource
    title: str = ""

    def to_part(self) -> Json:
        """In OpenAI's form, which upstreams take."""
        source = self.source
        if source.type == "text":
            return {"type": "text", "text": "\n".join(filter(None, (self.title, source.data)))}
        url = (
            source.url if source.type == "url" else f"data:{source.media_type};base64,{source.data}"
        )
        if self.type == "image":
            return {"type": "image_url", "image_url": {"url": url}}
        return {
            "type": "file",
            "file": {"filename": self.title or "document.pdf", "file_data": url},
        }


class ThinkingBlock(Schema):
    type: Literal["thinking", "redacted_thinking"]  # of which no model here could read the second
    thinking: str = ""


class ToolUseBlock(Schema):
    type: Literal["tool_use"]
    id: CallId
    name: ToolName
    input: dict[str, Any]


def _as_blocks(given: object) -> object:
    return [{"type": "text", "text": given}] if isinstance(given, str) else given


def blocks_or_text(kind: Any) -> BeforeValidator:
    return BeforeValidator(_as_blocks, json_schema_input_type=str | list[kind])


Shown = Annotated[TextBlock | MediaBlock, Field(discriminator="type")]


class ToolResultBlock(Schema):
    type: Literal["tool_result"]
    tool_use_id: CallId
    content: Annotated[list[Shown], Field(fail_fast=True), blocks_or_text(Shown)] = Field(
        default=[]
    )
    is_error: bool = False


Block = Annotated[
    TextBlock | MediaBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock,
    Field(discriminator="type"),
]


class BlockMessage(Schema):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[Block], Field(fail_fast=True), blocks_or_text(Block)]

    def to_messages(self, where: str) -> Iterator[Message]:
        """Each tool result becomes a message of its own, before whatever else was said."""
        if self.role == "assistant":
            yield self._to_assistants(where)
            return
        said: list[Json] = []
        for block in self.content:
            if isinstance(block, ToolResultBlock):
                parts = list(map(_to_part, block.content))
                text = "\n".join(part["text"] for part in parts if part["type"] == "text")
                result = Text(f"Error: {text}" if block.is_error else text)
                yield Message("tool", [result], call_id=block.tool_use_id)
                said += [
                    part for part in parts if part["type"] != "text"
                ]  # a result cannot hold these
            elif isinstance(block, TextBlock | MediaBlock):
                said.append(_to_part(block))
            else:
                raise _misplaced(where, block.type, self.role)
        if said or not self.content:
            read: list[Part] = [
                Text(p["text"]) if p["type"] == "text" else Media(p["type"]) for p in said
            ]
            has_media = any(isinstance(part, Media) for part in read)
            yield Message(
                self.role, read, written=to_json({"content": said}) if has_media else None
            )

    def _to_assistants(self, where: str) -> Message:
        parts: list[Part] = []
        for block in self.content:
            if isinstance(block, ThinkingBlock):
                parts += [Thought(block.thinking)] if block.thinking else []
            elif isinstance(block, TextBlock):
                parts.append(Text(block.text))
            elif isinstance(block, ToolUseBlock):
                parts.append(
                    ToolCall(block.id, block.name, json.dumps(block.input, ensure_ascii=False))
                )
            else:
                raise _misplaced(where, block.type, self.role)
        message = Message("assistant", parts)
        if len(message.calls) > MAX_TOOLS:
            raise InvalidRequestError(f"{where} has over {MAX_TOOLS} tool_use blocks.", param=where)
        return message


def _to_part(block: TextBlock | MediaBlock) -> Json:
    return {"type": "text", "text": block.text} if isinstance(block, TextBlock) else block.to_part()


def _misplaced(where: str, kind: str, role: str) -> InvalidRequestError:
    return InvalidRequestError(f"{where}: the role {role} takes no {kind} block.", param=where)
