"""The answer of each dialect's route for counting a prompt's tokens."""

from fastapi import Request, Response

from briskgate.api.json_response import json_response
from briskgate.api.state import gateway_of
from briskgate.gateway.gateway import Call


async def token_count(http: Request, call: Call, **fields: object) -> Response:
    gateway = gateway_of(http)
    await gateway.limiter.count_history_call(call.tenant)
    tokens, is_exact = await gateway.count_tokens(call)
    headers = {"x-token-count": "exact" if is_exact else "estimate"}
    return json_response({"input_tokens": tokens, **fields}, headers=headers)
