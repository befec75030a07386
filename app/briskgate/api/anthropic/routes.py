"""/v1/messages"""

import time
from functools import partial

from fastapi import APIRouter, Request, Response

from briskgate.api.access.caller import caller_of
from briskgate.api.anthropic.bodies import CountTokensBody, MessagesBody
from briskgate.api.anthropic.replies import EmptyMessageFormat, MessageFormat, error_body
from briskgate.api.body import documented, read_body
from briskgate.api.common_fields import cache_policy, passed_headers
from briskgate.api.delivery import Delivery
from briskgate.api.direct_route import DirectRoute
from briskgate.api.state import gateway_of
from briskgate.api.token_count import token_count
from briskgate.api.users import users_among
from briskgate.gateway.gateway import Call
from briskgate.gateway.offload import offload

PATH = "/v1/messages"
BODIES = (MessagesBody, CountTokensBody)
ERROR_FORMS = {PATH: error_body}
router = APIRouter(prefix=PATH, route_class=DirectRoute)


@router.post("", openapi_extra=documented(MessagesBody))
async def create_message(request: Request) -> Response:
    body = await read_body(request, MessagesBody)
    call = await offload(_make_call, request, body, users_among(body.metadata.user_id))
    make_wire = partial(
        MessageFormat if body.max_tokens else EmptyMessageFormat, request=call.request
    )
    return Delivery(gateway_of(request), call, make_wire, stream=body.stream)


@router.post("/count_tokens", openapi_extra=documented(CountTokensBody))
async def count_tokens(request: Request) -> Response:
    call = await offload(_make_call, request, await read_body(request, CountTokensBody), [])
    return await token_count(request, call)


def _make_call(http: Request, body: CountTokensBody, users: list[str]) -> Call:
    caller = caller_of(http)
    return Call(
        tenant=caller.tenant,
        model=body.model,
        request=body.translate(passed_headers(http, "anthropic-beta", "anthropic-version")),
        arrived=time.perf_counter(),
        policy=cache_policy(http),
        users=caller.users(users),
        key=caller.key,
        person=caller.person,
    )
