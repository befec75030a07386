"""The items of conversations and responses, on the wire."""

from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, Field

from briskgate.api.schemas import MAX_MESSAGES, Schema
from briskgate.api.wire import Json
from briskgate.gateway.history.listing import Cursor, Page
from briskgate.gateway.history.records import Item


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


def _only_messages(kind: object) -> object:
    if kind != "message":
        raise ValueError(f"only message items are supported, not {str(kind)[:50]}")
    return kind


class InputItem(Schema):
    type: Annotated[Literal["message"], BeforeValidator(_only_messages)] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[
        list[str],
        BeforeValidator(
            lambda content: text_parts(content, ("input_text", "output_text", "text")),
            json_schema_input_type=str | list[dict[str, str]],
        ),
    ]

    def to_item(self) -> Item:
        return Item(role=self.role, parts=self.content)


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
    content = [
        output_text(text) if item.role == "assistant" else {"type": "input_text", "text": text}
        for text in item.parts
    ]
    status = "incomplete" if item.is_cut_short else "completed"
    return {
        "type": "message",
        "id": item.id,
        "status": status,
        "role": item.role,
        "content": content,
    }


def page_json(page: Page) -> Json:
    ids = [item.id for item in page.items] or [""]  # OpenAI's schema has no null here
    return {
        "object": "list",
        "data": list(map(item_json, page.items)),
        "first_id": ids[0],
        "last_id": ids[-1],
        "has_more": page.has_more,
    }
