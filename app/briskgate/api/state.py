"""What the application holds for its routes."""

from fastapi import Request

from briskgate.gateway.gateway import Gateway


def gateway_of(http: Request) -> Gateway:
    gateway: Gateway = http.app.state.gateway
    return gateway
