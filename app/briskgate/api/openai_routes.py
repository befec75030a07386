"""The routes that OpenAI clients call."""

import time
from typing import Any

from fastapi import APIRouter, Request, Response

from briskgate.api.body import read_body
from briskgate.api.chat import ChatBody, ChatFormat
from briskgate.api.completions import CompletionBody, CompletionFormat
from briskgate.api.delivery import Delivery
from briskgate.api.json_response import json_response
from briskgate.api.wire import Json, WireFormat
from briskgate.gateway.gateway import Gateway
from briskgate.gateway.request import CachePolicy

BODIES = (ChatBody, CompletionBody)
router = APIRouter(prefix="/v1")


def _documented(body: type) -> dict[str, Any]:
    """FastAPI cannot see a body that `read_body` reads."""
    schema = {"$ref": f"#/components/schemas/{body.__name__}"}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


@router.post("/chat/completions", openapi_extra=_documented(ChatBody))
async def chat_completions(request: Request) -> Response:
    return await _generate(request, await read_body(request, ChatBody), ChatFormat)


@router.post("/completions", openapi_extra=_documented(CompletionBody))
async def completions(request: Request) -> Response:
    return await _generate(request, await read_body(request, CompletionBody), CompletionFormat)


@router.get("/models")
@router.get("/models/", include_in_schema=False)
async def list_models(request: Request) -> Response:
    models = [_model(request, name) for name in request.app.state.gateway.catalog.by_name]
    return json_response({"object": "list", "data": models})


@router.get("/models/{name:path}")
async def retrieve_model(request: Request, name: str) -> Response:
    request.app.state.gateway.catalog.resolve(name)
    return json_response(_model(request, name))


async def _generate(
    http: Request, body: ChatBody | CompletionBody, wire_format: type[WireFormat]
) -> Response:
    arrived = time.perf_counter()
    gateway: Gateway = http.app.state.gateway
    directives = ",".join(http.headers.getlist("cache-control")).lower().replace(" ", "").split(",")
    policy = CachePolicy(read="no-cache" not in directives, write="no-store" not in directives)
    request = body.to_request()
    wire = wire_format(
        await gateway.open(body.model, request, policy, arrived),
        with_logprobs="logprobs" in request.sampling,
        with_usage=body.stream_options.include_usage,
    )
    return Delivery(wire, gateway.metrics, stream=body.stream)


def _model(request: Request, name: str) -> Json:
    created = request.app.state.started
    return {"id": name, "object": "model", "created": created, "owned_by": "briskgate"}
