"""Errors, in OpenAI's form unless a dialect has its own for the path."""

import math
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import Scope

from briskgate import errors
from briskgate.api.body import invalid_field
from briskgate.api.json_response import json_response
from briskgate.api.rate_headers import rate_headers
from briskgate.api.state import route_path
from briskgate.gateway.limits import RateLimitedError
from briskgate.telemetry.trace import Fault, current_trace

STATUSES: dict[type[Exception], int] = {
    errors.InvalidRequestError: 400,
    errors.UnknownKeyError: 401,
    errors.ForbiddenError: 403,
    errors.NotFoundError: 404,
    errors.ConflictError: 409,
    errors.TooLargeError: 413,
    errors.OverloadedError: 429,
    RateLimitedError: 429,
    errors.DamagedError: 500,
    errors.GenerationError: 500,
    errors.UnavailableError: 503,
    errors.TooLateError: 503,
}


def report(error: Exception) -> tuple[int, dict[str, Any]]:
    """Note an error in the request's trace, and return its status and body."""
    message = "Internal error. The server's log has the cause."
    status = 500
    param = None
    code = None
    if isinstance(error, errors.RequestError):
        message = str(error)
        status = error.status if isinstance(error, errors.UpstreamError) else STATUSES[type(error)]
        param = error.param
        code = error.code
    elif isinstance(error, HTTPException):
        message = error.detail
        status = error.status_code
    current_trace().fault = Fault(status, code, message, isinstance(error, errors.UpstreamError))
    kind = "invalid_request_error" if status < 500 else "server_error"
    kind = "rate_limit_error" if status == 429 else kind
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


def error_response(error: Exception, scope: Scope) -> Response:
    status, body = report(error)
    for prefix, reword in scope["app"].state.error_forms.items():
        if route_path(scope).startswith(prefix):
            body = reword(status, body)
    headers = dict(error.headers or {}) if isinstance(error, HTTPException) else {}
    if isinstance(error, errors.RequestError):
        if error.forbid_retry:
            headers["x-should-retry"] = "false"
        if status in (429, 503) and (not error.forbid_retry or error.retry_seconds > 1):
            headers["Retry-After"] = str(math.ceil(error.retry_seconds))
        elif status == 401 and not error.forbid_retry:
            headers["WWW-Authenticate"] = "Bearer"
    if isinstance(error, RateLimitedError):
        headers |= rate_headers(error.allowances)
    return json_response(body, status, headers)


async def handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):  # "Not Found" alone does not point to a wrong base URL
        error.detail = f"{error.detail}: {request.method} {request.scope['path'][:200]}"
    elif isinstance(error, RequestValidationError):  # of the query
        error = invalid_field(error.errors()[0]["loc"][1:], error.errors()[0]["msg"])
    return error_response(error, request.scope)
