"""What the routes of stored history share."""

from fastapi import Request, Response

from briskgate.api.access.caller import caller_of
from briskgate.api.json_response import json_response
from briskgate.api.openai.items import AnyItem, referred_ids, to_items
from briskgate.api.openai.listed_items import page_json
from briskgate.api.state import gateway_of
from briskgate.gateway.history.listing import Page
from briskgate.gateway.history.records import Item
from briskgate.gateway.history.references import find_items
from briskgate.gateway.history.store import Histories
from briskgate.gateway.offload import offload


async def count_call(request: Request) -> None:
    """A dependency, which holds the route to the tenant's rate limit."""
    await gateway_of(request).limiter.count_history_call(caller_of(request).tenant)


def histories_of(request: Request) -> Histories:
    caller = caller_of(request)
    return gateway_of(request).histories.of(caller.tenant, caller.person)


async def page_response(page: Page) -> Response:
    return await offload(lambda: json_response(page_json(page)))


async def read_items(
    request: Request,
    given: list[AnyItem],
    conversation_id: str | None = None,
    previous_response_id: str | None = None,
) -> list[Item]:
    """With the stored item in place of each reference."""
    referred = []
    if ids := referred_ids(given):
        await count_call(request)
        referred = await find_items(
            histories_of(request), ids, conversation_id, previous_response_id
        )
    return await offload(to_items, given, referred)
