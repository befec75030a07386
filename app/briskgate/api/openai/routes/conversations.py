"""/v1/conversations. An id that a client chose may hold slashes, so longer routes come first."""

import re
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request, Response
from pydantic import Field

from briskgate.api.access.caller import caller_of
from briskgate.api.body import documented, read_body
from briskgate.api.json_response import json_response
from briskgate.api.openai.fields import MAX_METADATA, Metadata
from briskgate.api.openai.items import InputItems
from briskgate.api.openai.listed_items import ListQuery, item_json
from briskgate.api.openai.routes.history import count_call, histories_of, page_response, read_items
from briskgate.api.users import stored_name, users_among
from briskgate.chat.messages import Json
from briskgate.errors import InvalidRequestError
from briskgate.gateway.history import directory
from briskgate.gateway.history.conversations import StoredConversation
from briskgate.gateway.history.listing import Page
from briskgate.gateway.history.records import Conversation, Head, new_id
from briskgate.gateway.offload import offload
from briskgate.store.contracts import Found
from briskgate.validation import Schema


class MetadataBody(Schema):
    metadata: Metadata = Field(default={})


class ConversationBody(MetadataBody):
    items: InputItems = Field(default=[])
    user: str | None = None
    safety_identifier: str | None = None


class ConversationsQuery(ListQuery, extra="allow"):
    """Each metadata[KEY]=VALUE is a filter too."""

    user: str | None = Field(default=None, min_length=1)
    cursor: str | None = Field(default=None, pattern=r"^[0-9]{1,20}-[0-9a-f]{32}$")

    def metadata(self) -> dict[str, str]:
        """Any other parameter is refused, or a misspelt filter would list everyone's."""
        filters: dict[str, str] = {}
        for name, value in (self.model_extra or {}).items():
            match = re.fullmatch(r"metadata(?:\[(.*)\]|\.(.+))", name, re.DOTALL)
            if not (match and isinstance(value, str)) or len(filters) == MAX_METADATA:
                message = f"{name[:100]} is not a filter. Use user=NAME, or metadata[KEY]=VALUE."
                raise InvalidRequestError(message, param=name[:100])
            filters[match[2] or match[1]] = value
        return filters


class ItemsBody(Schema):
    items: InputItems


BODIES = (ConversationBody, MetadataBody, ItemsBody)
router = APIRouter(prefix="/v1/conversations", dependencies=[Depends(count_call)])


@router.post("", openapi_extra=documented(ConversationBody))
async def create_conversation(request: Request) -> Response:
    body = await read_body(request, ConversationBody)
    conversation = await _open(request, new_id("conv"))
    users = caller_of(request).users(users_among(body.user, body.safety_identifier))
    await conversation.create(body.metadata, await read_items(request, body.items), users)
    return _describe(conversation)


@router.get("")
async def list_conversations(
    request: Request, query: Annotated[ConversationsQuery, Query()]
) -> Response:
    histories = histories_of(request)
    after = Found(*query.cursor.split("-")) if query.cursor else None
    if query.after and not after:
        after = await directory.locate(histories, query.after)
    user = query.user and stored_name(query.user)
    wanted = directory.Query(user, query.metadata(), after, query.limit, query.order == "desc")
    heads, last = await directory.list_conversations(histories, wanted)
    data = [_conversation_json(head.conversation, head) for head in heads if head.conversation]
    ids = {"first_id": data[0]["id"] if data else None, "last_id": data[-1]["id"] if data else None}
    more = {"has_more": last is not None, "next_cursor": "-".join(last) if last else None}
    return json_response({"object": "list", "data": data, **ids, **more})


@router.get("/{conversation_id:path}/items/{item_id}")
async def retrieve_item(request: Request, conversation_id: str, item_id: str) -> Response:
    item = await (await _open(request, conversation_id)).item(item_id)
    return await offload(lambda: json_response(item_json(item)))


@router.delete("/{conversation_id:path}/items/{item_id}")
async def delete_item(request: Request, conversation_id: str, item_id: str) -> Response:
    conversation = await _open(request, conversation_id)
    await conversation.remove(item_id)
    return _describe(conversation)


@router.post("/{conversation_id:path}/items", openapi_extra=documented(ItemsBody))
async def create_items(request: Request, conversation_id: str) -> Response:
    body = await read_body(request, ItemsBody)
    items = await read_items(request, body.items, conversation_id)
    await (await _open(request, conversation_id)).add(items)
    return await page_response(Page(items, has_more=False))


@router.get("/{conversation_id:path}/items")
async def list_items(
    request: Request, conversation_id: str, query: Annotated[ListQuery, Query()]
) -> Response:
    conversation = await _open(request, conversation_id)
    return await page_response(await conversation.list_items(query.to_cursor()))


@router.get("/{conversation_id:path}")
async def retrieve_conversation(request: Request, conversation_id: str) -> Response:
    return _describe(await _open(request, conversation_id))


@router.post("/{conversation_id:path}", openapi_extra=documented(MetadataBody))
async def update_conversation(request: Request, conversation_id: str) -> Response:
    body = await read_body(request, MetadataBody)
    conversation = await _open(request, conversation_id)
    await conversation.set_metadata(body.metadata)
    return _describe(conversation)


@router.delete("/{conversation_id:path}")
async def delete_conversation(request: Request, conversation_id: str) -> Response:
    await (await _open(request, conversation_id)).delete()
    return json_response({"id": conversation_id, "object": "conversation.deleted", "deleted": True})


async def _open(http: Request, id_: str) -> StoredConversation:
    return await StoredConversation.open(histories_of(http), id_)


def _describe(conversation: StoredConversation) -> Response:
    return json_response(_conversation_json(conversation.record, conversation.history.head))


def _conversation_json(record: Conversation, head: Head | None) -> Json:
    fields = {"id": record.id, "created_at": record.created_at, "metadata": record.metadata}
    owner = {"user": next(iter(head.users))} if head and head.users else {}
    return {"object": "conversation", **fields, **owner}
