"""Joins a request's body and headers into the one thing that the gateway takes."""

import time

from fastapi import Request

from briskgate.api.access import caller_of
from briskgate.api.common_fields import cache_policy
from briskgate.api.openai.fields import GenerationBody, Translated
from briskgate.gateway.call import Call


def make_call(http: Request, body: GenerationBody, translated: Translated) -> Call:
    users = body.users
    continuation = translated.continuation
    return Call(
        tenant=caller_of(http).tenant,
        model=body.model,
        request=translated.request,
        arrived=time.perf_counter(),
        policy=cache_policy(http),
        priority=body.priority,
        continuation=continuation and continuation._replace(users=users),
        users=users,
        local_refusal=translated.local_refusal,
    )
