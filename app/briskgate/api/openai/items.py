"""The items of conversations and responses, on the wire."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field, PlainValidator

from briskgate.api.openai.fields import MAX_MESSAGES
from briskgate.api.wire import Json
from briskgate.chat.reading import CallId, ToolName, text_parts
from briskgate.gateway.history.listing import Cursor, Page
from briskgate.gateway.history.records import Item, StoredCall, new_id
from briskgate.validation import Schema

Texts = Annotated[list[str], text_parts("input_text", "output_text", "text")]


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
        call = StoredCall(self.call_id, self.name, self.arguments)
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
