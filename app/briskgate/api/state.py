"""What the application holds for its routes."""

from fastapi import Request
from starlette.types import Scope

from briskgate.api.fronts import Fronts
from briskgate.gateway.gateway import Gateway


def gateway_of(http: Request) -> Gateway:
    gateway: Gateway = http.app.state.gateway
    return gateway


def route_path(scope: Scope) -> str:
    """The path less any prefix under which another program has mounted the application."""
    path: str = scope["path"]
    return path.removeprefix(scope.get("root_path", ""))


def fronts_of(request: Request) -> Fronts:
    fronts: Fronts = request.app.state.fronts
    return fronts
