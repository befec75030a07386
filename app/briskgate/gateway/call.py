"""What an API hands to the gateway."""

from collections.abc import Sequence
from typing import NamedTuple

from briskgate.errors import InvalidRequestError
from briskgate.gateway.history.continuation import Continuation
from briskgate.gateway.request import CachePolicy, Request


class Call(NamedTuple):
    """A request, with who sent it and how to serve it. Only `request` goes into the cache key."""

    tenant: str
    model: str | None  # as the client named it
    request: Request
    arrived: float  # by perf_counter
    policy: CachePolicy = CachePolicy()
    priority: int = 0
    users: Sequence[str] = ()  # the person who asked, by each name that the client gave
    continuation: Continuation | None = None  # if set, its items stand for the chat's messages
    local_refusal: InvalidRequestError | None = None  # if only an upstream can honour it
