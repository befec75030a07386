"""/v1/cache"""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, Field

from briskgate.api.access import caller_of
from briskgate.api.json_response import json_response
from briskgate.api.state import gateway_of
from briskgate.errors import ForbiddenError
from briskgate.settings.types import TENANT_PATTERN

router = APIRouter()


class PurgeQuery(BaseModel, extra="forbid"):  # or a misspelt filter would purge everything
    model: str | None = Field(default=None, min_length=1)
    tenant: str | None = Field(default=None, pattern=f"^{TENANT_PATTERN}$")


@router.delete("/v1/cache")
async def purge_cache(request: Request, query: Annotated[PurgeQuery, Query()]) -> Response:
    """Drop cached replies and stored KV: the caller's own, or with an admin key anyone's."""
    caller = caller_of(request)
    if not caller.is_admin and query.tenant not in (None, caller.tenant):
        raise ForbiddenError("Purging another tenant needs an admin key.", param="tenant")
    tenant = query.tenant if caller.is_admin else caller.tenant
    replies, blocks = await gateway_of(request).purge(tenant, query.model)
    return json_response({"object": "cache.purged", "responses": replies, "context_blocks": blocks})
