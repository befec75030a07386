"""/debug/profile"""

import asyncio
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, Field

from briskgate.api.access.audit import audited
from briskgate.api.access.caller import caller_of
from briskgate.api.disconnect import unless_abandoned
from briskgate.api.state import gateway_of
from briskgate.errors import ConflictError, ForbiddenError, NotFoundError
from briskgate.gateway.gateway import Gateway
from briskgate.pool.process import WorkerProcess
from briskgate.protocol import Profile
from briskgate.telemetry import flame_graph
from briskgate.telemetry.profiler import start_profiler

MAX_SECONDS = 120
router = APIRouter()


class ProfileQuery(BaseModel, extra="forbid", allow_inf_nan=False):
    seconds: float = Field(default=10, gt=0, le=MAX_SECONDS)
    worker: int | None = Field(default=None, ge=0, description="Its index in /status, or its pid.")
    format: Literal["svg", "folded"] = "svg"


@router.get("/debug/profile", response_class=Response)
async def profile(request: Request, query: Annotated[ProfileQuery, Query()]) -> Response:
    """Sample the gateway or a worker, and return a flame graph."""
    with audited("profile", request.scope, worker=query.worker, seconds=query.seconds):
        if not caller_of(request).is_admin:
            raise ForbiddenError("Profiling needs a key that was given with --admin-key.")
        return await _profile(request, query)


async def _profile(request: Request, query: ProfileQuery) -> Response:
    worker = None if query.worker is None else _find_worker(gateway_of(request), query.worker)
    profiled = request.app.state.profiled
    if worker in profiled:
        raise ConflictError("That process is being profiled already.", forbid_retry=True)
    profiled.add(worker)
    try:
        sampling = worker.profile(query.seconds) if worker else _profile_gateway(query.seconds)
        result = await unless_abandoned(sampling, request.receive)
    finally:
        profiled.remove(worker)
    if not result:
        return Response(status_code=204)  # to nobody
    if query.format == "folded":
        return Response(
            await asyncio.to_thread(flame_graph.folded, result), media_type="text/plain"
        )
    title = f"{f'Worker {worker.pid}' if worker else 'The gateway'}, for {query.seconds:g} s"
    picture = await asyncio.to_thread(flame_graph.svg, result, title)
    return Response(picture, media_type="image/svg+xml")


async def _profile_gateway(seconds: float) -> Profile:
    stop = start_profiler()
    try:
        await asyncio.sleep(seconds)
    finally:
        add_up = stop()
    return await asyncio.to_thread(add_up)


def _find_worker(gateway: Gateway, number: int) -> WorkerProcess:
    """In a container a pid can be as small as an index, which then wins."""
    workers = [each for backend in gateway.catalog.backends for each in backend.workers]
    named = {each.pid: each for each in workers} | dict(enumerate(workers))
    if (worker := named.get(number)) and worker.state == "ready":
        return worker
    ready = [f"{i} (pid {each.pid})" for i, each in enumerate(workers) if each.state == "ready"]
    raise NotFoundError(
        f"No worker {number} is ready. Ready: {', '.join(ready) or 'none'}.", param="worker"
    )
