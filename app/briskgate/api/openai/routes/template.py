"""/apply-template, as llama.cpp's server has it."""

from fastapi import APIRouter, Request, Response

from briskgate.api.access.caller import caller_of
from briskgate.api.body import documented, read_body
from briskgate.api.json_response import json_response
from briskgate.api.openai.chat import ChatBody
from briskgate.api.openai.routes.generation import make_call
from briskgate.api.state import gateway_of
from briskgate.errors import ForbiddenError
from briskgate.gateway.offload import offload

router = APIRouter()


@router.post("/apply-template", openapi_extra=documented(ChatBody))
async def apply_template(request: Request) -> Response:
    """What a chat's model would read. Nothing is generated or stored."""
    if caller_of(request).person:
        raise ForbiddenError(
            "This shows the model's system prompt, so it needs a key, not a token."
        )
    body = await read_body(request, ChatBody)
    call = make_call(request, body, await offload(body.translate))
    gateway = gateway_of(request)
    await gateway.limiter.count_history_call(call.tenant)
    preview = await gateway.preview(call)
    headers = {"x-token-count": "estimate" if preview.prompt is None else "exact"}
    fields = {name: value for name, value in preview._asdict().items() if value is not None}
    return await offload(lambda: json_response(fields, headers=headers))
