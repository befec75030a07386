"""The items of conversations and responses, on the wire."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field, PlainValidator

from briskgate.api.common_fields import MAX_MESSAGES
from briskgate.api.openai.call_items import (
    CALL_TYPES,
    RESULT_TYPES,
    AnyCallItem,
    call_json,
    read_call_item,
    result_json,
)
from briskgate.api.openai.content import InputContent, content_json
from briskgate.api.wire import Json
from briskgate.chat.reading import text_parts
from briskgate.gateway.history.listing import Cursor, Page
from briskgate.gateway.history.records import Item, new_id
from briskgate.validation import Schema


class MessageItem(Schema):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: InputContent

    def to_item(self) -> Item:
        return self.content.to_item(role=self.role)


class ReasoningItem(Schema):
    """One with only `encrypted_content` is another server's, and has nothing to read."""

    type: Literal["reasoning"]
    content: Annotated[list[str], text_parts("reasoning_text", "text")] = Field(default=[])
    summary: Annotated[list[str], text_parts("summary_text")] = Field(default=[])

    def to_item(self) -> Item:
        return Item.of_thought(new_id("rs"), "\n\n".join(self.content or self.summary))


class ItemReference(Schema):
    type: Literal["item_reference"] = "item_reference"
    id: str = Field(max_length=256)


AnyItem = MessageItem | ReasoningItem | ItemReference | AnyCallItem


def _read_item(given: object) -> AnyItem:
    """A union would put its own branch names into the paths of errors."""
    fields = given if isinstance(given, dict) else {}
    kind = fields.get("type")
    if kind == "item_reference" or (kind is None and "id" in fields and "role" not in fields):
        return ItemReference.model_validate(given)
    if kind == "reasoning":
        return ReasoningItem.model_validate(given)
    if isinstance(kind, str) and (kind in CALL_TYPES or kind in RESULT_TYPES):
        return read_call_item(fields)
    return MessageItem.model_validate(given)


InputItem = Annotated[AnyItem, PlainValidator(_read_item, json_schema_input_type=AnyItem)]
InputItems = Annotated[list[InputItem], Field(max_length=MAX_MESSAGES, fail_fast=True)]


def referred_ids(given: list[AnyItem]) -> list[str]:
    return [each.id for each in given if isinstance(each, ItemReference)]


def to_items(given: list[AnyItem], referred: list[Item]) -> list[Item]:
    """`referred` has the item for each of `referred_ids`."""
    found = iter(referred)
    return [next(found) if isinstance(each, ItemReference) else each.to_item() for each in given]


class ListQuery(BaseModel):
    after: str | None = None
    limit: int = Field(default=20, ge=1, le=100)
    order: Literal["asc", "desc"] = "desc"

    def to_cursor(self) -> Cursor:
        return Cursor(self.after, self.limit, newest_first=self.order == "desc")


def reasoning_text(text: str) -> Json:
    return {"type": "reasoning_text", "text": text}


def item_json(item: Item) -> Json:
    common: Json = {"id": item.id, "status": "incomplete" if item.is_cut_short else "completed"}
    if item.call:
        return common | call_json(item.call, item.tool_kind)
    if item.call_id:
        return common | result_json(item)
    if item.thought is not None:
        content = [reasoning_text(item.thought)]
        return {"type": "reasoning", **common, "summary": [], "content": content}
    return {"type": "message", **common, "role": item.role, "content": content_json(item)}


def page_json(page: Page) -> Json:
    ids = [item.id for item in page.items] or [""]  # OpenAI's schema has no null here
    return {
        "object": "list",
        "data": list(map(item_json, page.items)),
        "first_id": ids[0],
        "last_id": ids[-1],
        "has_more": page.has_more,
    }
