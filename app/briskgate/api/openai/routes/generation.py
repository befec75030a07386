"""Chat and text completions, and prefill."""

import time
from functools import partial

from fastapi import APIRouter, Request, Response

from briskgate.api.access.caller import caller_of
from briskgate.api.body import documented, read_body
from briskgate.api.common_fields import cache_policy
from briskgate.api.delivery import Delivery
from briskgate.api.direct_route import DirectRoute
from briskgate.api.disconnect import unless_abandoned
from briskgate.api.json_response import json_response
from briskgate.api.openai.chat import ChatBody, ChatFormat
from briskgate.api.openai.choices import ChoicesFormat
from briskgate.api.openai.completions import CompletionBody, CompletionFormat
from briskgate.api.openai.fields import GenerationBody, Translated
from briskgate.api.state import gateway_of
from briskgate.gateway.gateway import Call
from briskgate.gateway.offload import offload

BODIES = (ChatBody, CompletionBody)
router = APIRouter(prefix="/v1", route_class=DirectRoute)


@router.post("/chat/completions", openapi_extra=documented(ChatBody))
async def chat_completions(request: Request) -> Response:
    return await _deliver(request, await read_body(request, ChatBody), ChatFormat)


@router.post("/completions", openapi_extra=documented(CompletionBody))
async def completions(request: Request) -> Response:
    return await _deliver(request, await read_body(request, CompletionBody), CompletionFormat)


@router.post("/prefill", openapi_extra=documented(ChatBody))
async def prefill(request: Request) -> Response:
    """Compute a chat's prompt at idle priority. Nothing is generated, and no turn is stored."""
    body = await read_body(request, ChatBody)
    call = make_call(request, body, await offload(body.translate))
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


def make_call(http: Request, body: GenerationBody, translated: Translated) -> Call:
    caller = caller_of(http)
    users = caller.users(body.users)
    request, continuation = translated
    return Call(
        tenant=caller.tenant,
        model=body.model,
        request=request,
        arrived=time.perf_counter(),
        policy=cache_policy(http),
        priority=body.priority,
        continuation=continuation and continuation._replace(users=users),
        users=users,
        key=caller.key,
        person=caller.person,
    )


async def _deliver(
    http: Request, body: ChatBody | CompletionBody, wire_format: type[ChoicesFormat]
) -> Response:
    call = make_call(http, body, await offload(body.translate))
    make_wire = partial(wire_format, request=call.request, options=body.stream_options)
    return Delivery(gateway_of(http), call, make_wire, stream=body.stream)
