"""/v1/cache"""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, Field

from briskgate.api.access.audit import audited
from briskgate.api.access.caller import caller_of
from briskgate.api.json_response import json_response
from briskgate.api.state import fronts_of, gateway_of
from briskgate.gateway.cache import keys
from briskgate.settings.types import TENANT_PATTERN

router = APIRouter()


class PurgeQuery(BaseModel, extra="forbid"):  # or a misspelt filter would purge everything
    model: str | None = Field(default=None, min_length=1)
    tenant: str | None = Field(default=None, pattern=f"^{TENANT_PATTERN}$")


@router.delete("/v1/cache")
async def purge_cache(request: Request, query: Annotated[PurgeQuery, Query()]) -> Response:
    """Drop cached replies and stored KV: the caller's own, or with an admin key anyone's."""
    caller = caller_of(request)
    gateway = gateway_of(request)
    with audited("purge", request.scope, of_tenant=query.tenant or caller.viewer or "*") as what:
        tenant = caller.tenant_to_act_on(query.tenant)
        model = query.model and gateway.catalog.resolve(query.model, tenant=caller.viewer).name
        what["model"] = model or "*"
        await fronts_of(request).ask("withdraw", keys.pattern(tenant, model))
        replies, blocks = await gateway.purge(tenant, model)
        what |= (counts := {"responses": replies, "context_blocks": blocks})
    return json_response({"object": "cache.purged", **counts})
