"""/v1/conversations. An id that a client chose may hold slashes, so longer routes come first."""

from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request, Response
from pydantic import Field

from briskgate.api.access import caller_of
from briskgate.api.body import documented, read_body
from briskgate.api.json_response import json_response
from briskgate.api.openai.fields import Metadata
from briskgate.api.openai.items import InputItems, ListQuery, item_json
from briskgate.api.openai.routes.history import count_call, page_response, read_items
from briskgate.api.state import gateway_of
from briskgate.gateway.history.conversations import StoredConversation
from briskgate.gateway.history.listing import Page
from briskgate.gateway.history.records import new_id
from briskgate.gateway.offload import offload
from briskgate.validation import Schema


class MetadataBody(Schema):
    metadata: Metadata = Field(default={})


class ConversationBody(MetadataBody):
    items: InputItems = Field(default=[])


class ItemsBody(Schema):
    items: InputItems


BODIES = (ConversationBody, MetadataBody, ItemsBody)
router = APIRouter(prefix="/v1/conversations", dependencies=[Depends(count_call)])


@router.post("", openapi_extra=documented(ConversationBody))
async def create_conversation(request: Request) -> Response:
    body = await read_body(request, ConversationBody)
    conversation = await _open(request, new_id("conv"))
    await conversation.create(body.metadata, await read_items(request, body.items))
    return _describe(conversation)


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
    return await StoredConversation.open(gateway_of(http).histories, caller_of(http).tenant, id_)


def _describe(conversation: StoredConversation) -> Response:
    record = conversation.record
    fields = {"id": record.id, "created_at": record.created_at, "metadata": record.metadata}
    return json_response({"object": "conversation", **fields})
