"""Embeddings and reranking."""

import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from fastapi import APIRouter, Request, Response

from briskgate.api.access.caller import caller_of
from briskgate.api.body import documented, read_body
from briskgate.api.common_fields import cache_policy
from briskgate.api.direct_route import DirectRoute
from briskgate.api.disconnect import unless_abandoned
from briskgate.api.json_response import json_response
from briskgate.api.openai.pooling import EmbeddingsBody, PoolingBody, RerankBody
from briskgate.api.rate_headers import rate_headers
from briskgate.api.state import gateway_of
from briskgate.api.users import users_among
from briskgate.gateway.offload import offload, on_thread
from briskgate.gateway.retrieval import Pooled, PoolingCall
from briskgate.telemetry.trace import current_trace

BODIES = (EmbeddingsBody, RerankBody)
INLINE_TEXTS = 32  # more are formatted on a thread, so that streams keep flowing
Result = TypeVar("Result")
router = APIRouter(route_class=DirectRoute)


@router.post("/v1/embeddings", openapi_extra=documented(EmbeddingsBody))
async def embeddings(request: Request) -> Response:
    body = await read_body(request, EmbeddingsBody)
    call = _call(request, body)
    work = gateway_of(request).retrieval.embed(call, await offload(body.translate))
    return await _respond(request, work, body.answer)


@router.post("/v1/rerank", openapi_extra=documented(RerankBody))
@router.post("/v2/rerank", include_in_schema=False)  # where Cohere's newer client sends it
async def rerank(request: Request) -> Response:
    body = await read_body(request, RerankBody)
    call = _call(request, body)
    work = gateway_of(request).retrieval.rerank(call, await offload(body.translate))
    return await _respond(request, work, body.answer)


def _call(http: Request, body: PoolingBody) -> PoolingCall:
    caller = caller_of(http)
    user = next(iter(caller.users(users_among(body.user))), "")
    arrived = time.perf_counter()
    return PoolingCall(caller.tenant, body.model, arrived, cache_policy(http), caller.key, user)


async def _respond(
    http: Request, work: Awaitable[Pooled[Result]], answer: Callable[[Pooled[Result]], object]
) -> Response:
    if not (pooled := await unless_abandoned(work, http.receive)):
        return Response(status_code=204)  # to nobody
    body = await on_thread(answer, pooled) if pooled.work.texts > INLINE_TEXTS else answer(pooled)
    headers = {"x-cache": pooled.work.cache.upper(), **rate_headers(pooled.allowances)}
    if dropped := current_trace().facts.get("dropped_fields"):
        headers["x-dropped-fields"] = str(dropped)
    return json_response(body, headers=headers)
