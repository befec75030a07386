"""What an HTTP request says to the gateway, besides its body."""

import time

from fastapi import Request as HttpRequest

from briskgate.api.access import caller_of
from briskgate.api.openai.fields import GenerationBody
from briskgate.gateway.answering import Call
from briskgate.gateway.gateway import Gateway
from briskgate.gateway.request import CachePolicy, Request


def gateway_of(http: HttpRequest) -> Gateway:
    gateway: Gateway = http.app.state.gateway
    return gateway


def make_call(http: HttpRequest, body: GenerationBody, request: Request) -> Call:
    directives = ",".join(http.headers.getlist("cache-control")).lower().replace(" ", "").split(",")
    policy = CachePolicy(read="no-cache" not in directives, write="no-store" not in directives)
    return Call(
        caller_of(http).tenant, body.model, request, policy, time.perf_counter(), body.priority
    )
