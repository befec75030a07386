"""/v1/users"""

from fastapi import APIRouter, Request, Response

from briskgate.api.access.audit import audited
from briskgate.api.access.caller import caller_of
from briskgate.api.json_response import json_response
from briskgate.api.state import fronts_of, gateway_of
from briskgate.api.users import stored_name
from briskgate.errors import ForbiddenError, InvalidRequestError

router = APIRouter()


@router.delete("/v1/users/{user:path}")
async def erase_user(request: Request, user: str) -> Response:
    """Erase a person's history, cached replies, drafts, KV and name in usage, within the tenant."""
    if not user:
        raise InvalidRequestError("Name a user: /v1/users/NAME.", param="user")
    for name in request.query_params:  # or an admin who names a tenant would erase in its own
        raise InvalidRequestError(
            "This takes no query. Use a key of the user's tenant.", param=name[:100]
        )
    caller = caller_of(request)
    gateway = gateway_of(request)
    name = stored_name(user)
    await gateway.limiter.count_history_call(caller.tenant)
    with audited("erase", request.scope, of_user=name) as what:
        if caller.person not in (None, name):
            raise ForbiddenError("A token can erase only its own subject.", param="user")
        erased = await gateway.eraser.erase(caller.tenant, name)
        await fronts_of(request).ask("flush_usage")  # which drops the name from what they hold
        what |= erased._asdict()
    return json_response(
        {"id": user, "object": "user.deleted", "deleted": True, **erased._asdict()}
    )
