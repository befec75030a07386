"""/v1/usage"""

import datetime
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, Field

from briskgate.api.access import caller_of
from briskgate.api.json_response import json_response
from briskgate.api.state import gateway_of
from briskgate.errors import InvalidRequestError
from briskgate.settings.types import TENANT_PATTERN

router = APIRouter()


class UsageQuery(BaseModel, extra="forbid"):  # or a misspelt filter would give another sum
    tenant: str | None = Field(default=None, pattern=f"^{TENANT_PATTERN}$")
    start: datetime.date = datetime.date.min
    end: datetime.date = datetime.date.max


@router.get("/v1/usage")
async def usage(request: Request, query: Annotated[UsageQuery, Query()]) -> Response:
    """By day in UTC, tenant and model: the caller's own, or with an admin key anyone's."""
    caller = caller_of(request)
    tenant = caller.tenant_to_act_on(query.tenant)
    if query.start > query.end:
        raise InvalidRequestError("start is after end.", param="start")
    gateway = gateway_of(request)
    await gateway.limiter.count_history_call(caller.tenant)
    rows = await gateway.accounts.report(tenant, query.start.isoformat(), query.end.isoformat())
    return json_response({"object": "list", "data": rows})
