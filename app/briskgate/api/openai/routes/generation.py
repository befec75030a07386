"""Chat and text completions, and prefill."""

from functools import partial

from fastapi import APIRouter, Request, Response

from briskgate.api.body import documented, read_body
from briskgate.api.calls import gateway_of, make_call
from briskgate.api.delivery import Delivery, unless_abandoned
from briskgate.api.json_response import json_response
from briskgate.api.openai.chat import ChatBody, ChatFormat
from briskgate.api.openai.choices import ChoicesFormat
from briskgate.api.openai.completions import CompletionBody, CompletionFormat
from briskgate.api.openai.fields import GenerationBody
from briskgate.gateway.answering import Call
from briskgate.gateway.history.conversations import StoredConversation

BODIES = (ChatBody, CompletionBody)
router = APIRouter(prefix="/v1")


@router.post("/chat/completions", openapi_extra=documented(ChatBody))
async def chat_completions(request: Request) -> Response:
    body = await read_body(request, ChatBody)
    return await _generate(request, body, await _chat_call(request, body), ChatFormat)


@router.post("/completions", openapi_extra=documented(CompletionBody))
async def completions(request: Request) -> Response:
    body = await read_body(request, CompletionBody)
    call = make_call(request, body, body.to_request())
    return await _generate(request, body, call, CompletionFormat)


@router.post("/prefill", openapi_extra=documented(ChatBody))
async def prefill(request: Request) -> Response:
    """Compute a chat's prompt at idle priority. Nothing is generated, and no turn is stored."""
    call = await _chat_call(request, await read_body(request, ChatBody))
    if not (done := await unless_abandoned(gateway_of(request).prefill(call), request.receive)):
        return Response(status_code=204)  # to nobody
    usage = {
        "prompt_tokens": done.prompt_tokens,
        "prompt_tokens_details": {"cached_tokens": done.cached_tokens},
    }
    status = "completed" if done.is_complete else "incomplete"
    return json_response(
        {"object": "prefill", "model": done.model, "status": status, "usage": usage},
        headers={"X-Dropped-Turns": str(done.dropped_turns)},
    )


async def _chat_call(http: Request, body: ChatBody) -> Call:
    call = make_call(http, body, body.to_request())
    if not body.conversation:
        return call
    threads = gateway_of(http).threads
    conversation = await StoredConversation.open(threads, call.tenant, body.conversation)
    return call._replace(turn=conversation.begin_chat_turn(body.to_items()))


async def _generate(
    http: Request, body: GenerationBody, call: Call, wire_format: type[ChoicesFormat]
) -> Response:
    gateway = gateway_of(http)
    reply = await gateway.open(call)
    if call.turn:
        reply.keep = partial(call.turn.store, reply)
    wire = wire_format(reply, call.request, with_usage=body.stream_options.include_usage)
    return Delivery(wire, stream=body.stream)
