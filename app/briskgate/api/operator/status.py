"""The routes that probes, Prometheus and operators call."""

from typing import Annotated

import msgspec
from fastapi import APIRouter, Query, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel, Field

from briskgate import __version__
from briskgate.api.access import caller_of
from briskgate.api.calls import gateway_of
from briskgate.api.json_response import json_response
from briskgate.api.wire import Json
from briskgate.errors import ForbiddenError
from briskgate.gateway.models.local.slot import Served
from briskgate.pool.process import WorkerProcess
from briskgate.protocol import ModelFacts
from briskgate.settings.types import TENANT_PATTERN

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
    if gateway_of(request).catalog.is_ready:
        return json_response({"status": "ready"})
    return json_response({"status": "not ready"}, 503, {"Retry-After": "1"})


@router.get("/status")
async def status(request: Request) -> Response:
    """What each worker has loaded, and what it is doing."""
    gateway = gateway_of(request)
    models = gateway.catalog.models
    workers = [_worker(served, each) for served in models for each in served.pool.workers]
    upstreams = [
        {
            "model": remote.name,
            "url": each.url,
            "healthy": each.is_healthy,
            "latency_ms": round(each.latency * 1e3, 1),
            "streams": each.streams,
        }
        for remote in gateway.catalog.remotes
        for each in remote.upstreams.members
    ]
    cache, threads = gateway.cache, gateway.threads
    return json_response(
        {
            "version": __version__,
            "models": list(map(_model, models)),
            "workers": workers,
            "upstreams": upstreams,
            "store": {"kind": threads.archive.kind, "healthy": threads.is_healthy},
            "cache": cache and {"kind": cache.store.kind, "healthy": cache.breaker.is_healthy},
        }
    )


@router.get("/metrics", response_class=Response)
async def metrics(request: Request) -> Response:
    return Response(await gateway_of(request).metrics.render(), media_type=CONTENT_TYPE_LATEST)


class PurgeQuery(BaseModel, extra="forbid"):  # or a misspelt filter would purge everything
    model: str | None = Field(default=None, min_length=1)
    tenant: str | None = Field(default=None, pattern=f"^{TENANT_PATTERN}$")


@router.delete("/v1/cache")
async def purge_cache(request: Request, query: Annotated[PurgeQuery, Query()]) -> Response:
    """Drop cached replies and stored KV: the caller's own, or with an admin key anyone's."""
    caller = caller_of(request)
    if not caller.is_admin and query.tenant not in (None, caller.tenant):
        raise ForbiddenError("Purging another tenant needs an admin key.", param="tenant")
    tenant = query.tenant if caller.is_admin else caller.tenant
    replies, blocks = await gateway_of(request).purge(tenant, query.model)
    return json_response({"object": "cache.purged", "responses": replies, "context_blocks": blocks})


def _model(served: Served) -> Json:
    entry = served.entry
    return {
        "name": served.name,
        "aliases": entry.aliases,
        "adapter": entry.adapter,
        "lazy": entry.lazy,
        "state": served.state,
        "memory_bytes": served.memory_bytes,
    }


def _worker(served: Served, worker: WorkerProcess) -> Json:
    facts = dict.fromkeys(ModelFacts.__struct_fields__)
    if worker.facts:
        facts = msgspec.structs.asdict(worker.facts)
    reason = served.pool.plan.reason if served.pool.plan else None
    identity = {"model": served.name, "pid": worker.pid, "state": worker.state, "reason": reason}
    return identity | facts | msgspec.structs.asdict(worker.counters)
