"""OpenTelemetry spans: one for a request, and under it one for each interval of its trace."""

import time
from collections.abc import Mapping

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Span, SpanKind, StatusCode, format_trace_id, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from briskgate import __version__
from briskgate.telemetry.trace import Trace

EXPORT_SECONDS = 2  # which is also how long a dead collector can delay the exit
STANDARD_NAMES = {
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "completion_tokens": "gen_ai.usage.output_tokens",
}


class Spans:
    """The SDK reads the OTEL_* variables for sampling, headers and the service's name."""

    def __init__(self, endpoint: str) -> None:
        ours = Resource.create({"service.name": "briskgate", "service.version": __version__})
        resource = ours.merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        url = f"{endpoint.removesuffix('/v1/traces')}/v1/traces"
        exporter = OTLPSpanExporter(url, timeout=EXPORT_SECONDS)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("briskgate")
        self._propagator = TraceContextTextMapPropagator()

    def begin(self, trace: Trace, headers: Mapping[str, str]) -> Span:
        span = self._tracer.start_span("", self._propagator.extract(headers), SpanKind.SERVER)
        self._propagator.inject(trace.onward_headers, set_span_in_context(span))
        trace.facts["trace_id"] = format_trace_id(span.get_span_context().trace_id)
        return span

    def end(self, span: Span, trace: Trace, method: str, route: str) -> None:
        if not span.is_recording():
            return
        span.update_name(f"{method} {route}" if route else "HTTP")
        facts = trace.facts | {"request_id": trace.id, "outcome": trace.outcome}
        del facts["trace_id"]
        attributes = {
            "http.request.method": method,
            "http.route": route,
            "http.response.status_code": trace.status,
            "gen_ai.response.model": trace.model,
            "error.type": trace.fault and (trace.fault.code or str(trace.fault.status)),
        } | {STANDARD_NAMES.get(name, f"briskgate.{name}"): each for name, each in facts.items()}
        span.set_attributes({k: v for k, v in attributes.items() if v is not None and v != ""})
        if trace.outcome == "failed":
            span.set_status(StatusCode.ERROR)
        parent = set_span_in_context(span)
        epoch = time.time_ns() - time.perf_counter_ns()
        for stage, start, end in trace.intervals:
            child = self._tracer.start_span(stage, parent, start_time=epoch + int(start * 1e9))
            child.end(epoch + int(end * 1e9))
        span.end()

    def close(self) -> None:
        self._provider.shutdown()
