"""The routes that probes, Prometheus and operators call."""

import msgspec
from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST

from briskgate import __version__
from briskgate.api.json_response import json_response
from briskgate.api.wire import Json
from briskgate.gateway.gateway import Gateway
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
    """Every model has a worker that can answer."""
    if request.app.state.gateway.is_ready:
        return json_response({"status": "ready"})
    return json_response({"status": "not ready"}, 503, {"Retry-After": "1"})


@router.get("/status")
async def status(request: Request) -> Response:
    """What each worker has loaded, and what it is doing."""
    gateway: Gateway = request.app.state.gateway
    workers = [_worker(name, each) for name, pool in gateway.pools.items() for each in pool.workers]
    cache = gateway.cache
    store = {"kind": cache.store.kind, "healthy": cache.is_healthy} if cache else None
    return json_response({"version": __version__, "workers": workers, "store": store})


@router.get("/metrics", response_class=Response)
async def metrics(request: Request) -> Response:
    return Response(request.app.state.gateway.metrics.render(), media_type=CONTENT_TYPE_LATEST)


def _worker(model: str, worker: WorkerProcess) -> Json:
    facts = dict.fromkeys(ModelFacts.__struct_fields__)
    if worker.loaded:
        facts = msgspec.structs.asdict(worker.loaded.facts)
    identity = {"model": model, "pid": worker.pid, "state": worker.state}
    return identity | facts | msgspec.structs.asdict(worker.counters)
