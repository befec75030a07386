"""Passes a request on to a model's fallback, if the model is down or busy."""

import logging
from collections.abc import Awaitable
from typing import Protocol, TypeVar

from briskgate.errors import InvalidRequestError, OverloadedError, UnavailableError
from briskgate.gateway.models.backend import Backend
from briskgate.telemetry.metrics import Metrics
from briskgate.telemetry.trace import current_trace

log = logging.getLogger(__name__)

REASONS_TO_FALL_BACK = {
    *("no_worker", "load_failed", "model_loading", "no_upstream"),
    *("queue_full", "latency_target", "upstream_busy"),
}
Result = TypeVar("Result")
Started_co = TypeVar("Started_co", covariant=True)


class Start(Protocol[Started_co]):
    def __call__(self, backend: Backend, /, *, may_wait: bool) -> Awaitable[Started_co]: ...


async def start_or_fall_back(
    start: Start[Result], backend: Backend, fallback: Backend | None, metrics: Metrics
) -> Result:
    if not fallback:
        return await start(backend, may_wait=True)
    try:
        return await start(backend, may_wait=False)
    except (OverloadedError, UnavailableError) as error:
        if error.code not in REASONS_TO_FALL_BACK:
            raise
        cause = error
    log.warning("%s falls back on %s. %s", backend.name, fallback.name, cause)
    metrics.fallbacks.labels(backend.name).inc()
    trace = current_trace()
    trace.model = fallback.name
    trace.facts |= {"fallback_from": backend.name, "fallback_cause": str(cause.code)}
    try:
        return await start(fallback, may_wait=True)
    except InvalidRequestError as error:
        if error.code == "unsupported_parameter":  # an image in its stored history
            raise cause from None
        raise
