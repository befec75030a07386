"""One log line for each request."""

import logging
import time
from functools import partial

from briskgate.telemetry.logs import writer
from briskgate.telemetry.trace import MAX_TEXT, Trace

log = logging.getLogger("briskgate.requests")


def log_request(trace: Trace, method: str, path: str, *, is_routine: bool) -> None:
    """Probes and scrapes are routine."""
    level = logging.DEBUG if is_routine else logging.INFO
    if log.isEnabledFor(level := logging.WARNING if trace.outcome == "failed" else level):
        size = trace.input_bytes + len(str(trace.texts.get("reply"))) if trace.texts else 0
        writer.defer(partial(_record, trace, method, path[:200], level, time.time()), size)


def _record(trace: Trace, method: str, path: str, level: int, ended: float) -> logging.LogRecord:
    fields: dict[str, object] = {
        "request_id": trace.id,
        "method": method,
        "path": path,
        "status": trace.status,
        "outcome": trace.outcome,
        "total_ms": round(((trace.ended or trace.started) - trace.started) * 1e3, 2),
    }
    if trace.model:
        fields["model"] = trace.model
    fields |= trace.facts
    for stage, seconds in trace.seconds_by_stage().items():
        fields[f"{stage}_ms"] = round(seconds * 1e3, 2)
    if fault := trace.fault:
        fields |= {"error_status": fault.status, "error_code": fault.code}
        may_quote = fault.status < 500 or fault.is_upstreams or fault.code == "upstream_failed"
        if trace.texts is not None or not may_quote:
            fields["error"] = fault.message[:MAX_TEXT]
    record = logging.LogRecord(log.name, level, "", 0, "Request", None, None)
    record.created = ended
    record.fields = fields | (trace.texts or {})
    return record
