"""The routes that probes, Prometheus and operators call."""

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST

from briskgate import __version__
from briskgate.api.access.caller import caller_of
from briskgate.api.access.keys import Keys, offered_keys
from briskgate.api.json_response import json_response
from briskgate.api.state import fronts_of, gateway_of
from briskgate.chat.messages import Json

router = APIRouter()


@router.get("/health")
@router.head("/health", include_in_schema=False)
async def health() -> Response:
    """The gateway is running."""
    return json_response({"status": "ok"})


@router.get("/ready")
@router.head("/ready", include_in_schema=False)
async def ready(request: Request) -> Response:
    """Every model that is not lazy has a worker that can answer."""
    if gateway_of(request).catalog.is_ready and await fronts_of(request).are_ready():
        return json_response({"status": "ready"})
    return json_response({"status": "not ready"}, 503, {"Retry-After": "1"})


@router.get("/status")
async def status(request: Request) -> Response:
    """What each worker has loaded, and what it is doing."""
    gateway = gateway_of(request)
    caller = caller_of(request)
    catalog = gateway.catalog
    statuses = [each.status() for each in catalog.backends if catalog.allows(caller.viewer, each)]
    fronts = fronts_of(request)
    theirs = [row for rows in await fronts.ask("upstreams") for row in rows]
    upstreams = [_as_fronts_see(row, theirs) for each in statuses for row in each.upstreams]
    if not caller.is_admin:
        upstreams = [row | {"url": "[hidden]"} for row in upstreams]
    reloader = request.app.state.reloader
    histories = gateway.histories
    cache = gateway.cache.stored
    return json_response(
        {
            "version": __version__,
            "models": [row for each in statuses for row in each.models],
            "workers": [row for each in statuses for row in each.workers],
            "upstreams": upstreams,
            "processes": [{"pid": f.pid, "connections": f.connections} for f in fronts.members],
            "store": {"kind": histories.archive.kind, "healthy": histories.is_healthy},
            "cache": cache and {"kind": cache.kind, "healthy": cache.is_healthy},
            "bytes_in_flight": {"held": gateway.in_flight.total, "limit": gateway.in_flight.limit},
            "reload": reloader and reloader.status(shows_cause=caller.is_admin),
        }
    )


@router.get("/metrics", response_class=Response)
async def metrics(request: Request) -> Response:
    """Only an admin key gets the series that name tenants or upstreams."""
    keys: Keys = request.app.state.keys
    scope = request.scope
    is_admin = bool(keys.is_open or offered_keys(scope)) and (await keys.identify(scope)).is_admin
    others = await fronts_of(request).readings()
    text = await gateway_of(request).metrics.render(others, is_whole=is_admin)
    return Response(text, media_type=CONTENT_TYPE_LATEST)


def _as_fronts_see(own: Json, theirs: list[Json]) -> Json:
    """Each process has its own dealings with an upstream."""
    names = ("model", "place")
    rows = [row for row in theirs if all(row[name] == own[name] for name in names)] or [own]
    return own | {
        "healthy": all(row["healthy"] for row in rows),
        "latency_ms": max(row["latency_ms"] for row in rows),
        "streams": sum(row["streams"] for row in rows),
    }
