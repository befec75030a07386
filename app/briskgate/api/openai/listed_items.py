"""Items as a client is shown them: in a response's output, and in pages."""

from typing import Literal

from pydantic import BaseModel, Field

from briskgate.chat.envelopes import needs_envelope, seal
from briskgate.chat.items import (
    call_item_json,
    content_json,
    is_content,
    item_fields,
    result_item_json,
)
from briskgate.chat.messages import (
    OPENAI,
    RESPONSES,
    Json,
    Message,
    Part,
    Reasoning,
    ToolCall,
    fields_in,
)
from briskgate.gateway.history.listing import Cursor, Page
from briskgate.gateway.history.records import Item


class ListQuery(BaseModel):
    after: str | None = None
    limit: int = Field(default=20, ge=1, le=100)
    order: Literal["asc", "desc"] = "desc"

    def to_cursor(self) -> Cursor:
        return Cursor(self.after, self.limit, newest_first=self.order == "desc")


def page_json(page: Page) -> Json:
    ids = [item.id for item in page.items] or [""]  # OpenAI's schema has no null here
    return {
        "object": "list",
        "data": list(map(item_json, page.items)),
        "first_id": ids[0],
        "last_id": ids[-1],
        "has_more": page.has_more,
    }


def item_json(item: Item) -> Json:
    message = item.message
    status = {"status": "incomplete" if item.is_cut_short else "completed"}
    first = message.parts[0] if message.parts else None
    if message.call_id:
        fields = status | result_item_json(message)
    elif isinstance(first, ToolCall):
        fields = fields_in(OPENAI, first.native) | call_item_json(first) | status
    elif first and (message.role == "tool" or not is_content(first)) and _own(first):
        fields = _own(first)
    elif first and not is_content(first):
        fields = _reasoning_json(first) | status
    else:
        fields = _message_json(message) | status
    return fields | {"id": item.id}


def shown_content(part: Part, role: str) -> Json:
    fields = content_json(part, role)
    return {"logprobs": []} | fields if fields["type"] == "output_text" else fields


def reasoning_text(text: str) -> Json:
    return {"type": "reasoning_text", "text": text}


def _own(part: Part) -> Json:
    return fields_in(RESPONSES, part.native)


def _reasoning_json(part: Part) -> Json:
    """What another API signed travels in an envelope, as its encrypted content."""
    text = part.text if isinstance(part, Reasoning) else ""
    fields: Json = {
        "type": "reasoning",
        "summary": [],
        "content": [reasoning_text(text)] if text else [],
    }
    if needs_envelope(part, RESPONSES):
        fields["encrypted_content"] = seal([part])
    return fields


def _message_json(message: Message) -> Json:
    content = [shown_content(part, message.role) for part in message.parts]
    annotations = fields_in(OPENAI, message.native).get("annotations")
    if content and isinstance(annotations, list):
        content[0]["annotations"] = [_flat(each) for each in annotations if isinstance(each, dict)]
    own = fields_in(RESPONSES, message.native)
    if message.role == "assistant" and message.parts:
        own = item_fields(message.parts[0])
    role = "developer" if message.is_developers else message.role
    return own | {"type": "message", "role": role, "content": content}


def _flat(nested: Json) -> Json:
    """Chat nests a thing's fields under its type."""
    inner = nested.get(str(nested.get("type")))
    return {"type": nested.get("type"), **inner} if isinstance(inner, dict) else nested
