"""Reads an upstream's error, whichever of the usual shapes it has."""

import contextlib
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from typing import Any

import pydantic_core

from briskgate.gateway.overflow import Overflow, read_overflow

LONGEST_COOLDOWN_SECONDS = 600
MAX_MESSAGE = 1000
REQUEST_FAULTS = (400, 413, 422)
NO_CREDIT = 402
EVENT_STATUSES = {  # by the type or the code of an error that comes with no status
    **dict.fromkeys(("invalid_request_error", "BadRequestError", "invalid_prompt"), 400),
    **dict.fromkeys(("rate_limit_error", "rate_limit_exceeded"), 429),
    "overloaded_error": 529,
}
KEY_FAULTS = (401, NO_CREDIT, 407)  # of this upstream's account, so another may well answer
UPSTREAM_FAULTS = (*KEY_FAULTS, 408, 502, 503, 504, 529)


class AttemptError(Exception):
    """One attempt's failure. It is not for a client, since it may quote the upstream's key."""

    def __init__(
        self,
        cause: str,
        *,
        status: int | None = None,
        message: str = "",
        code: str | None = None,
        param: str | None = None,
    ) -> None:
        """`cause` is safe to log. `status` is None if the upstream sent no error of its own."""
        super().__init__(cause)
        self.status = status
        self.message = message
        self.code = code
        self.param = param
        self.is_final = False  # the upstream said that asking again is no use
        self.is_silence = False  # it said nothing for all the time that it had
        self.cooldown_seconds: float | None = None
        self.overflow: Overflow | None = None  # if the request is too long for its context

    def bare(self) -> "AttemptError":
        """A copy to keep, without the frames that hold its request."""
        return AttemptError(str(self), message=self.message, code=self.code, param=self.param)

    @property
    def is_requests_fault(self) -> bool:
        """OpenAI answers 429 to a request that is larger than the whole limit."""
        is_too_large = self.status == 429 and self.message.startswith("Request too large")
        return self.status in REQUEST_FAULTS or is_too_large

    @property
    def reason(self) -> str:
        """One of a few, for headers and metrics."""
        if self.is_silence:
            return "timeout"
        if self.overflow:
            return "context_length_exceeded"
        return {None: "broken", 429: "rate_limited"}.get(self.status, "error")

    @property
    def may_be_requests_fault(self) -> bool:
        """As a 500 from a chat template is, or a 403 from moderation."""
        return (
            self.status is not None
            and self.status >= 400
            and self.status not in (429, *UPSTREAM_FAULTS)
        )


def read_status(status: int, headers: Mapping[str, str], body: bytes) -> AttemptError:
    try:
        error = pydantic_core.from_json(body)
    except ValueError:
        error = body.decode(errors="replace")
    failure = _read(error, status, f"status {status}")
    status = failure.status or status
    failure.is_final = headers.get("x-should-retry") == "false" and status not in KEY_FAULTS
    if status in (429, 503) and not failure.is_requests_fault:
        seconds = _retry_after(headers.get("retry-after", ""))
        if seconds is not None or status == 429:
            failure.cooldown_seconds = min(
                1 if seconds is None else seconds, LONGEST_COOLDOWN_SECONDS
            )
    return failure


def read_error_event(event: dict[str, Any]) -> AttemptError:
    """vLLM, SGLang, llama.cpp and OpenRouter give the status as its code."""
    error = event["error"] if isinstance(event.get("error"), dict) else event
    numbers = (error.get(name) for name in ("code", "status", "status_code"))
    stated = (int(each) for each in map(str, numbers) if len(each) == 3 and each.isdecimal())
    labels = (str(error.get(name)) for name in ("code", "type"))
    usual = next((EVENT_STATUSES[each] for each in labels if each in EVENT_STATUSES), 500)
    status = next((each for each in stated if 400 <= each < 600), usual)
    failure = _read(event, status, f"an error event of status {status}")
    failure.cooldown_seconds = (
        1 if failure.status == 429 and not failure.is_requests_fault else None
    )
    return failure


def _read(body: Any, status: int, cause: str) -> AttemptError:
    body = body[0] if isinstance(body, list) and body else body  # as Gemini has it
    error = body.get("error") or body if isinstance(body, dict) else body
    fields = error if isinstance(error, dict) else {"message": error}
    message = str(fields.get("message") or fields.get("detail") or "")
    labels = (fields.get("code"), fields.get("type"), fields.get("status"))
    code = next((each for each in labels if isinstance(each, str) and not each.isdecimal()), None)
    start = message[:MAX_MESSAGE]
    overflow = None
    if "insufficient_quota" in labels:  # OpenAI sends it as a 429, but no wait will mend it
        status = NO_CREDIT
        cause += ", insufficient_quota"
    elif status in (*REQUEST_FAULTS, 500) and (overflow := read_overflow(start, code, fields)):
        status = 400 if status == 500 else status  # as llama.cpp once sent it
        code = "context_length_exceeded"  # the one code that clients act on
    param = fields.get("param")
    failure = AttemptError(
        cause,
        status=status,
        message=message,
        code=code and code[:100],
        param=param[:200] if isinstance(param, str) else None,
    )
    failure.overflow = overflow
    return failure


def _retry_after(value: str) -> float | None:
    with contextlib.suppress(ValueError):
        return max(0.0, float(value))
    with contextlib.suppress(ValueError):
        return max(0.0, parsedate_to_datetime(value).timestamp() - time.time())
    return None
