"""The FastAPI application."""

import time

from fastapi import FastAPI
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException

from briskgate import __version__
from briskgate.api import openai_routes, operator_routes
from briskgate.api.errors import handle_error
from briskgate.errors import RequestError
from briskgate.gateway.gateway import Gateway


def create_app(gateway: Gateway, max_body_bytes: int) -> FastAPI:
    app = FastAPI(title="Briskgate", version=__version__, docs_url=None, redoc_url=None)
    app.state.gateway, app.state.max_body_bytes = gateway, max_body_bytes
    app.state.started = int(time.time())
    app.include_router(openai_routes.router)
    app.include_router(operator_routes.router)
    for kind in (RequestError, HTTPException, Exception):
        app.add_exception_handler(kind, handle_error)

    _, bodies = models_json_schema(
        [(body, "validation") for body in openai_routes.BODIES],
        ref_template="#/components/schemas/{model}",
    )
    app.openapi().setdefault("components", {}).setdefault("schemas", {}).update(bodies["$defs"])
    return app
