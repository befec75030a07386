"""Errors in OpenAI's form."""

from typing import Any

from fastapi import Request, Response
from starlette.exceptions import HTTPException

from briskgate import errors
from briskgate.api.json_response import json_response
from briskgate.telemetry.metrics import Metrics

STATUSES: dict[type[Exception], int] = {
    errors.InvalidRequestError: 400,
    errors.UnknownModelError: 404,
    errors.TooLargeError: 413,
    errors.OverloadedError: 429,
    errors.GenerationError: 500,
    errors.UnavailableError: 503,
}
RETRY_AFTER = {"Retry-After": "1"}


def report(error: Exception, metrics: Metrics) -> tuple[int, dict[str, Any]]:
    """Count an error, and return its status and body."""
    message, status, param, code = (
        "Internal error. The server's log has the cause.",
        500,
        None,
        None,
    )
    if isinstance(error, errors.RequestError):
        message, status, param, code = str(error), STATUSES[type(error)], error.param, error.code
    elif isinstance(error, HTTPException):
        message, status = error.detail, error.status_code
    metrics.errors.labels(status).inc()
    kind = "invalid_request_error" if status < 500 else "server_error"
    kind = "rate_limit_error" if status == 429 else kind
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


def error_response(error: Exception, metrics: Metrics) -> Response:
    status, body = report(error, metrics)
    headers = error.headers if isinstance(error, HTTPException) else None
    return json_response(body, status, RETRY_AFTER if status in (429, 503) else headers)


async def handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):  # "Not Found" alone does not point to a wrong base URL
        error.detail = f"{error.detail}: {request.method} {request.scope['path'][:200]}"
    return error_response(error, request.app.state.gateway.metrics)
