"""/v1/users"""

from fastapi import APIRouter, Request, Response

from briskgate.api.access import caller_of
from briskgate.api.json_response import json_response
from briskgate.api.state import gateway_of
from briskgate.api.users import stored_name
from briskgate.errors import InvalidRequestError

router = APIRouter()


@router.delete("/v1/users/{user:path}")
async def erase_user(request: Request, user: str) -> Response:
    """Erase a person's history, cached replies, drafts and KV, within the tenant."""
    if not user:
        raise InvalidRequestError("Name a user: /v1/users/NAME.", param="user")
    for name in request.query_params:  # or an admin who names a tenant would erase in its own
        raise InvalidRequestError(
            "This takes no query. Use a key of the user's tenant.", param=name[:100]
        )
    tenant = caller_of(request).tenant
    gateway = gateway_of(request)
    await gateway.limiter.count_history_call(tenant)
    erased = await gateway.eraser.erase(tenant, stored_name(user))
    return json_response(
        {"id": user, "object": "user.deleted", "deleted": True, **erased._asdict()}
    )
