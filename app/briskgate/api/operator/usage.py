"""/v1/usage"""

import datetime
from collections.abc import AsyncIterator
from typing import Annotated

import msgspec
from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field

from briskgate.api.access.caller import caller_of
from briskgate.api.state import fronts_of, gateway_of
from briskgate.errors import InvalidRequestError
from briskgate.gateway.accounts.report import Row
from briskgate.settings.types import TENANT_PATTERN
from briskgate.store.ledger import Split

router = APIRouter()


class UsageQuery(BaseModel, extra="forbid"):  # or a misspelt filter would give another sum
    tenant: str | None = Field(default=None, pattern=f"^{TENANT_PATTERN}$")
    start: datetime.date = datetime.date.min
    end: datetime.date = datetime.date.max
    group_by: Split | None = None


@router.get("/v1/usage")
async def usage(request: Request, query: Annotated[UsageQuery, Query()]) -> Response:
    """By day in UTC, tenant and model: the caller's own, or with an admin key anyone's."""
    caller = caller_of(request)
    tenant = caller.tenant_to_act_on(query.tenant)
    if query.start > query.end:
        raise InvalidRequestError("start is after end.", param="start")
    gateway = gateway_of(request)
    await gateway.limiter.count_history_call(caller.tenant)
    await fronts_of(request).ask("flush_usage")
    pages = gateway.accounts.report(tenant, str(query.start), str(query.end), query.group_by)
    first: list[Row] = await anext(pages, [])  # so that a store that is down gets a 503
    return StreamingResponse(_as_json_list(first, pages), media_type="application/json")


async def _as_json_list(first: list[Row], pages: AsyncIterator[list[Row]]) -> AsyncIterator[bytes]:
    """A year of a thousand tenants' rows is too much to build or encode at once."""
    yield b'{"object":"list","data":' + msgspec.json.encode(first)[:-1]
    async for rows in pages:
        yield b"," + msgspec.json.encode(rows)[1:-1]
    yield b"]}"
