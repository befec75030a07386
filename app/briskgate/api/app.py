"""The FastAPI application."""

import functools
import time
from typing import Any

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from briskgate import __version__
from briskgate.api.access.guard import Guard
from briskgate.api.access.keys import Keys
from briskgate.api.anthropic import routes as messages
from briskgate.api.direct_route import DirectDispatch
from briskgate.api.errors import handle_error
from briskgate.api.fronts import Fronts
from briskgate.api.observer import Observer, open_spans
from briskgate.api.openai.routes import (
    conversations,
    generation,
    models,
    responses,
    retrieval,
    template,
)
from briskgate.api.operator import cache, profile, status, usage, users
from briskgate.api.playground import routes as playground
from briskgate.errors import RequestError
from briskgate.gateway.gateway import Gateway
from briskgate.settings import Settings


class _ObservedApp(FastAPI):
    def build_middleware_stack(self) -> ASGIApp:
        """`add_middleware` would put the Observer inside the layer that turns a bug into a 500."""
        state = self.state
        stack = super().build_middleware_stack()
        return Observer(stack, state.gateway, state.spans, logs_text=state.logs_text)


def create_app(gateway: Gateway, settings: Settings) -> FastAPI:
    app = _ObservedApp(
        title="Briskgate",
        version=__version__,
        docs_url=None,
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False},  # the Observer does that
    )
    app.state.spans = open_spans(settings.otlp_endpoint) if settings.otlp_endpoint else None
    app.state.logs_text = settings.log_text
    app.state.gateway = gateway
    app.state.error_forms = messages.ERROR_FORMS
    app.state.keys = Keys(settings)
    app.state.fronts = Fronts(settings)
    app.state.reloader = None  # only a Server has one
    app.state.started = int(time.time())
    app.state.profiled = set()  # workers, and None for the gateway
    modules = (
        generation,
        template,
        responses,
        conversations,
        retrieval,
        messages,
        models,
        status,
        cache,
        usage,
        users,
        profile,
        playground,
    )
    for module in modules:
        app.include_router(module.router)
    app.add_middleware(DirectDispatch, routes=[r for each in modules for r in each.router.routes])
    app.add_middleware(Guard, keys=app.state.keys, settings=settings)
    if settings.cors_origin:  # outside the Guard, since a preflight has no key
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.cors_origin,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=["*"],
        )
    for kind in (RequestError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, handle_error)

    app.openapi().setdefault("components", {}).setdefault("schemas", {}).update(body_schemas())
    return app


@functools.cache
def body_schemas() -> dict[str, Any]:
    _, bodies = models_json_schema(
        [
            (body, "validation")
            for body in (
                *generation.BODIES,
                *responses.BODIES,
                *conversations.BODIES,
                *retrieval.BODIES,
                *messages.BODIES,
            )
        ],
        ref_template="#/components/schemas/{model}",
    )
    return dict(bodies["$defs"])
