"""The outermost layer: gives each request an id and a trace, and reports the trace at its end."""

import random
import re
import time
from typing import TYPE_CHECKING

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from briskgate.api.access.guard import OPEN_PATHS
from briskgate.api.state import route_path
from briskgate.errors import StartupError
from briskgate.extras import how_to_add
from briskgate.gateway.gateway import Gateway
from briskgate.telemetry.request_log import log_request
from briskgate.telemetry.trace import Trace, active

if TYPE_CHECKING:
    from briskgate.telemetry.spans import Spans

CLIENTS_ID = re.compile(rb"[\w.:=+/-]{1,128}")  # any other is replaced
TRACE_PARENT = re.compile(rb"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")
TRACE_STATE = re.compile(rb"[ -~]{1,512}")


class Observer:
    def __init__(
        self, app: ASGIApp, gateway: Gateway, spans: "Spans | None", *, logs_text: bool
    ) -> None:
        self._app = app
        self._metrics = gateway.metrics
        self._in_flight = gateway.in_flight
        self._logs_text = logs_text
        self._spans = spans

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        headers = dict(scope["headers"])
        method = scope["method"]
        path = route_path(scope)
        given = CLIENTS_ID.fullmatch(headers.get(b"x-request-id", b""))
        trace = Trace(given[0].decode() if given else f"req_{random.getrandbits(96):024x}")
        trace.onward_headers["x-request-id"] = trace.id
        if TRACE_PARENT.fullmatch(parent := headers.get(b"traceparent", b"")):
            trace.onward_headers["traceparent"] = parent.decode()  # a span of ours replaces it
            if TRACE_STATE.fullmatch(state := headers.get(b"tracestate", b"")):
                trace.onward_headers["tracestate"] = state.decode()
        trace.texts = {} if self._logs_text else None
        is_routine = path in OPEN_PATHS
        span = None
        if self._spans and not is_routine:
            names = (b"traceparent", b"tracestate")
            context = {name.decode(): headers.get(name, b"").decode("latin-1") for name in names}
            span = self._spans.begin(trace, context)

        async def send_with_timing(message: Message) -> None:
            if message["type"] == "http.response.start":
                trace.status = message["status"]
                ours = [(b"x-request-id", trace.id.encode()), (b"server-timing", _timing(trace))]
                message["headers"] = [*message["headers"], *ours]
            await send(message)

        active.set(trace)  # each request runs in a task, and so a context, of its own
        try:
            await self._app(scope, receive, send_with_timing)
        finally:
            trace.ended = time.perf_counter()
            self._in_flight.release(trace)
            self._metrics.count_request(trace, is_api=path.startswith(("/v1/", "/v2/")))
            log_request(trace, method, path, is_routine=is_routine)
            if self._spans and span:
                self._spans.end(span, trace, method, getattr(scope.get("route"), "path", ""))


def _timing(trace: Trace) -> bytes:
    parts = [*trace.seconds_by_stage().items(), ("total", time.perf_counter() - trace.started)]
    return ", ".join([f"{name};dur={seconds * 1e3:.2f}" for name, seconds in parts]).encode()


def open_spans(endpoint: str) -> "Spans":
    try:
        from briskgate.telemetry.spans import Spans
    except ImportError:
        message = f"--otlp-endpoint needs OpenTelemetry's SDK. {how_to_add('otel')}"
        raise StartupError(message) from None
    return Spans(endpoint)
