"""The routes that probes, Prometheus and operators call."""

import msgspec
from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST

from briskgate import __version__
from briskgate.api.json_response import json_response
from briskgate.api.wire import Json
from briskgate.gateway.gateway import Gateway
from briskgate.gateway.served import Served
from briskgate.pool.process import WorkerProcess
from briskgate.protocol import ModelFacts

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
    if request.app.state.gateway.catalog.is_ready:
        return json_response({"status": "ready"})
    return json_response({"status": "not ready"}, 503, {"Retry-After": "1"})


@router.get("/status")
async def status(request: Request) -> Response:
    """What each worker has loaded, and what it is doing."""
    gateway: Gateway = request.app.state.gateway
    models = gateway.catalog.models
    workers = [_worker(served, each) for served in models for each in served.pool.workers]
    cache = gateway.cache
    store = {"kind": cache.store.kind, "healthy": cache.is_healthy} if cache else None
    return json_response(
        {
            "version": __version__,
            "models": list(map(_model, models)),
            "workers": workers,
            "store": store,
        }
    )


@router.get("/metrics", response_class=Response)
async def metrics(request: Request) -> Response:
    return Response(request.app.state.gateway.metrics.render(), media_type=CONTENT_TYPE_LATEST)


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
