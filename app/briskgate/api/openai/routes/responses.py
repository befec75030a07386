"""/v1/responses"""

from functools import partial
from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response

from briskgate.api.body import documented, read_body
from briskgate.api.common_fields import passed_headers
from briskgate.api.delivery import Delivery
from briskgate.api.direct_route import DirectRoute
from briskgate.api.json_response import json_response
from briskgate.api.openai.compaction import (
    TRIGGER,
    CompactedFormat,
    CompactionFormat,
    asks_to_compact,
    trigger,
)
from briskgate.api.openai.listed_items import ListQuery, item_json
from briskgate.api.openai.response_events import ResponseFormat
from briskgate.api.openai.responses import ResponseBody
from briskgate.api.openai.routes.generation import make_call
from briskgate.api.openai.routes.history import count_call, histories_of, page_response, read_items
from briskgate.api.state import gateway_of
from briskgate.api.token_count import token_count
from briskgate.errors import InvalidRequestError
from briskgate.gateway.gateway import Call
from briskgate.gateway.history import responses
from briskgate.gateway.history.records import Item
from briskgate.gateway.history.responses import StoredResponse
from briskgate.gateway.offload import offload

BODIES = (ResponseBody,)
COUNTED = [Depends(count_call)]
router = APIRouter(prefix="/v1/responses")


async def create_response(request: Request) -> Response:
    body, items = await _read(request)
    call = await _make_call(request, body, items)
    wire_format = CompactionFormat if asks_to_compact(items) else ResponseFormat
    make_wire = partial(wire_format, echo=await offload(body.echo))
    return Delivery(gateway_of(request), call, make_wire, stream=body.stream)


router.add_api_route(
    "",
    create_response,
    methods=["POST"],
    openapi_extra=documented(ResponseBody),
    route_class_override=DirectRoute,
)


@router.get("", include_in_schema=False)
async def refuse_websocket() -> Response:
    """On this status Codex turns to HTTP at once. On any other it tries again for seconds."""
    raise HTTPException(426, "Responses are served by POST, and not over a WebSocket")


@router.post("/compact", openapi_extra=documented(ResponseBody))
async def compact(request: Request) -> Response:
    body, items = await _read(request)
    call = await _make_call(request, body, [*items, Item.of(trigger({"type": TRIGGER}))])
    return Delivery(gateway_of(request), call, partial(CompactedFormat, given=items), stream=False)


@router.post("/input_tokens", openapi_extra=documented(ResponseBody))
async def count_input_tokens(request: Request) -> Response:
    body, items = await _read(request)
    body.store = False
    call = await _make_call(request, body, items)
    return await token_count(request, call, object="response.input_tokens")


@router.get("/{response_id}", dependencies=COUNTED)
async def retrieve_response(request: Request, response_id: str, stream: bool = False) -> Response:
    if stream:  # OpenAI replays only background responses
        raise InvalidRequestError(
            "A stored response cannot be streamed.", param="stream", code="unsupported_parameter"
        )
    stored = await _open(request, response_id)
    output = list(map(item_json, await stored.output()))
    return await offload(json_response, stored.record.details | {"output": output})


@router.delete("/{response_id}", dependencies=COUNTED)
async def delete_response(request: Request, response_id: str) -> Response:
    await responses.delete_response(histories_of(request), response_id)
    return json_response({"id": response_id, "object": "response.deleted", "deleted": True})


@router.get("/{response_id}/input_items", dependencies=COUNTED)
async def list_input_items(
    request: Request, response_id: str, query: Annotated[ListQuery, Query()]
) -> Response:
    stored = await _open(request, response_id)
    return await page_response(await stored.list_inputs(query.to_cursor()))


async def _read(http: Request) -> tuple[ResponseBody, list[Item]]:
    body = await read_body(http, ResponseBody)
    return body, await read_items(http, body.input, body.conversation, body.previous_response_id)


async def _make_call(http: Request, body: ResponseBody, items: list[Item]) -> Call:
    translated = await offload(body.translate, items, passed_headers(http, "openai-beta"))
    return make_call(http, body, translated)


async def _open(http: Request, id_: str) -> StoredResponse:
    return await StoredResponse.open(histories_of(http), id_)
