"""What the routes of stored history share."""

from fastapi import Request, Response

from briskgate.api.access import caller_of
from briskgate.api.json_response import json_response
from briskgate.api.openai.items import page_json
from briskgate.api.state import gateway_of
from briskgate.gateway.history.listing import Page
from briskgate.gateway.offload import offload


async def count_call(request: Request) -> None:
    """A dependency, which holds the route to the tenant's rate limit."""
    await gateway_of(request).limiter.count_history_call(caller_of(request).tenant)


async def page_response(page: Page) -> Response:
    return await offload(lambda: json_response(page_json(page)))
