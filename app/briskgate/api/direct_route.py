"""Routes whose endpoint takes only the request, and returns a response."""

from collections.abc import Iterable

from fastapi import Request
from fastapi.routing import APIRoute
from starlette.routing import BaseRoute
from starlette.types import ASGIApp, Receive, Scope, Send

from briskgate.api.errors import error_response
from briskgate.api.state import route_path
from briskgate.errors import RequestError


class DirectRoute(APIRoute):
    """It is documented like any other, but `DirectDispatch` calls it."""


class DirectDispatch:
    """Goes round FastAPI's router, whose ten frames a stream would resume for every chunk."""

    def __init__(self, app: ASGIApp, routes: Iterable[BaseRoute]) -> None:
        self._app = app
        direct = (route for route in routes if isinstance(route, DirectRoute))
        self._routes = {(verb, each.path): each for each in direct for verb in each.methods or ()}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_http = scope["type"] == "http"
        if not (is_http and (route := self._routes.get((scope["method"], route_path(scope))))):
            return await self._app(scope, receive, send)
        scope["route"] = route
        try:
            response: ASGIApp = await route.endpoint(Request(scope, receive))
        except RequestError as error:
            response = error_response(error, scope)
        return await response(scope, receive, send)
