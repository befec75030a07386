"""/v1/responses"""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from briskgate.api.access import caller_of
from briskgate.api.body import documented, read_body
from briskgate.api.calls import gateway_of, make_call
from briskgate.api.delivery import Delivery
from briskgate.api.json_response import json_response
from briskgate.api.openai.items import ListQuery, item_json, page_json
from briskgate.api.openai.response_events import ResponseFormat
from briskgate.api.openai.responses import ResponseBody
from briskgate.errors import InvalidRequestError, NotFoundError
from briskgate.gateway.history.conversations import StoredConversation
from briskgate.gateway.history.responses import StoredResponse, begin_first_turn, new_response_id
from briskgate.gateway.history.store import Threads
from briskgate.gateway.history.turn import Turn

BODIES = (ResponseBody,)
router = APIRouter(prefix="/v1/responses")


@router.post("", openapi_extra=documented(ResponseBody))
async def create_response(request: Request) -> Response:
    gateway, body = gateway_of(request), await read_body(request, ResponseBody)
    call = make_call(request, body, body.to_request())
    turn = await _begin_turn(gateway.threads, call.tenant, body)
    reply = await gateway.open(call._replace(turn=turn))
    wire = ResponseFormat(reply, new_response_id(turn.thread.id if turn else None), body.echo())
    if turn and (body.store or body.conversation):
        reply.keep = lambda: turn.store(reply, wire.details if body.store else None)
    return Delivery(wire, stream=body.stream)


@router.get("/{response_id}")
async def retrieve_response(request: Request, response_id: str, stream: bool = False) -> Response:
    if stream:  # OpenAI replays only background responses
        raise InvalidRequestError(
            "A stored response cannot be streamed.", param="stream", code="unsupported_parameter"
        )
    stored = await _open(request, response_id)
    output = list(map(item_json, await stored.output()))
    return json_response(stored.record.details | {"output": output})


@router.delete("/{response_id}")
async def delete_response(request: Request, response_id: str) -> Response:
    await (await _open(request, response_id)).delete()
    return json_response({"id": response_id, "object": "response.deleted", "deleted": True})


@router.get("/{response_id}/input_items")
async def list_input_items(
    request: Request, response_id: str, query: Annotated[ListQuery, Query()]
) -> Response:
    stored = await _open(request, response_id)
    return json_response(page_json(await stored.list_inputs(query.to_cursor())))


async def _open(http: Request, id_: str) -> StoredResponse:
    return await StoredResponse.open(gateway_of(http).threads, caller_of(http).tenant, id_)


async def _begin_turn(threads: Threads, tenant: str, body: ResponseBody) -> Turn | None:
    items, instructions = body.to_items(), body.instructions
    if body.conversation:
        conversation = await StoredConversation.open(threads, tenant, body.conversation)
        return conversation.begin_turn(items, instructions)
    if body.previous_response_id:
        try:
            previous = await StoredResponse.open(threads, tenant, body.previous_response_id)
        except NotFoundError as error:
            raise InvalidRequestError(
                str(error), param="previous_response_id", code="previous_response_not_found"
            ) from None
        return previous.begin_turn(items, instructions)
    return await begin_first_turn(threads, tenant, items, instructions) if body.store else None
