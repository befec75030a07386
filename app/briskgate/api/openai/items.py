"""The items of conversations and responses, on the wire."""

from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, Field, PlainValidator

from briskgate.api.openai.fields import MAX_MESSAGES
from briskgate.api.openai.tools import CallId, ToolName
from briskgate.api.wire import Json
from briskgate.gateway.history.listing import Cursor, Page
from briskgate.gateway.history.records import Item, new_id
from briskgate.gateway.request import ToolCall
from briskgate.validation import Schema


def text_parts(content: object, kinds: tuple[str, ...]) -> object:
    """A message's content as a list of strings."""
    if not isinstance(content, list):
        return [content] if isinstance(content, str) else content
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind not in kinds:
            raise ValueError(f"only text parts are supported, not {str(kind)[:50]}")
        if not isinstance(part.get("text"), str):
            raise ValueError("a text part needs a string in `text`")
    return [part["text"] for part in content]


Texts = Annotated[
    list[str],
    BeforeValidator(
        lambda content: text_parts(content, ("input_text", "output_text", "text")),
        json_schema_input_type=str | list[dict[str, str]],
    ),
]


class MessageItem(Schema):
    type: Literal["message", "function_call", "function_call_output"] = "message"  # for its error
    role: Literal["system", "developer", "user", "assistant"]
    content: Texts

    def to_item(self) -> Item:
        return Item(role=self.role, parts=self.content)


class CallItem(Schema):
    type: Literal["function_call"]
    call_id: CallId
    name: ToolName
    arguments: str

    def to_item(self) -> Item:
        call = ToolCall(self.call_id, self.name, self.arguments)
        return Item(id=new_id("fc"), role="assistant", parts=[], call=call)


class ResultItem(Schema):
    type: Literal["function_call_output"]
    call_id: CallId
    output: Texts

    def to_item(self) -> Item:
        return Item(id=new_id("fco"), role="tool", parts=self.output, call_id=self.call_id)


AnyItem = MessageItem | CallItem | ResultItem


def _read_item(given: object) -> AnyItem:
    """A union would put its own branch names into the paths of errors."""
    kind = given.get("type") if isinstance(given, dict) else None
    if kind == "function_call":
        return CallItem.model_validate(given)
    if kind == "function_call_output":
        return ResultItem.model_validate(given)
    return MessageItem.model_validate(given)


InputItem = Annotated[AnyItem, PlainValidator(_read_item, json_schema_input_type=AnyItem)]
InputItems = Annotated[list[InputItem], Field(max_length=MAX_MESSAGES, fail_fast=True)]


class ListQuery(BaseModel):
    after: str | None = None
    limit: int = Field(default=20, ge=1, le=100)
    order: Literal["asc", "desc"] = "desc"

    def to_cursor(self) -> Cursor:
        return Cursor(self.after, self.limit, newest_first=self.order == "desc")


def output_text(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def item_json(item: Item) -> Json:
    common = {"id": item.id, "status": "incomplete" if item.is_cut_short else "completed"}
    if call := item.call:
        fields = {"call_id": call.id, "name": call.name, "arguments": call.arguments}
        return {"type": "function_call", **common, **fields}
    if item.call_id:
        fields = {"call_id": item.call_id, "output": item.message.content}
        return {"type": "function_call_output", **common, **fields}
    content = [
        output_text(text) if item.role == "assistant" else {"type": "input_text", "text": text}
        for text in item.parts
    ]
    return {"type": "message", **common, "role": item.role, "content": content}


def page_json(page: Page) -> Json:
    ids = [item.id for item in page.items] or [""]  # OpenAI's schema has no null here
    return {
        "object": "list",
        "data": list(map(item_json, page.items)),
        "first_id": ids[0],
        "last_id": ids[-1],
        "has_more": page.has_more,
    }
