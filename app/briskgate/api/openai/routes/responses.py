"""/v1/responses"""

from functools import partial
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request, Response

from briskgate.api.access import caller_of
from briskgate.api.body import documented, read_body
from briskgate.api.common_fields import passed_headers
from briskgate.api.delivery import Delivery
from briskgate.api.json_response import json_response
from briskgate.api.openai.listed_items import ListQuery, item_json
from briskgate.api.openai.response_events import ResponseFormat
from briskgate.api.openai.responses import ResponseBody
from briskgate.api.openai.routes.generation import make_call
from briskgate.api.openai.routes.history import count_call, page_response, read_items
from briskgate.api.state import gateway_of
from briskgate.errors import InvalidRequestError
from briskgate.gateway.history import responses
from briskgate.gateway.history.responses import StoredResponse
from briskgate.gateway.offload import offload

BODIES = (ResponseBody,)
COUNTED = [Depends(count_call)]
router = APIRouter(prefix="/v1/responses")


@router.post("", openapi_extra=documented(ResponseBody))
async def create_response(request: Request) -> Response:
    body = await read_body(request, ResponseBody)
    items = await read_items(request, body.input, body.conversation, body.previous_response_id)
    translated = await offload(body.translate, items, passed_headers(request, "openai-beta"))
    call = make_call(request, body, translated)
    make_wire = partial(ResponseFormat, echo=await offload(body.echo))
    return Delivery(gateway_of(request), call, make_wire, stream=body.stream)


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
    await responses.delete_response(
        gateway_of(request).histories, caller_of(request).tenant, response_id
    )
    return json_response({"id": response_id, "object": "response.deleted", "deleted": True})


@router.get("/{response_id}/input_items", dependencies=COUNTED)
async def list_input_items(
    request: Request, response_id: str, query: Annotated[ListQuery, Query()]
) -> Response:
    stored = await _open(request, response_id)
    return await page_response(await stored.list_inputs(query.to_cursor()))


async def _open(http: Request, id_: str) -> StoredResponse:
    return await StoredResponse.open(gateway_of(http).histories, caller_of(http).tenant, id_)
