"""Reads a request body within its limits, and says exactly what is wrong with a bad one."""

import re
from collections.abc import Sequence
from typing import Any, TypeVar

import pydantic
import pydantic_core
from fastapi import Request
from starlette.requests import ClientDisconnect

from briskgate.errors import InvalidRequestError, TooLargeError
from briskgate.gateway.in_flight import BytesInFlight
from briskgate.gateway.offload import offload
from briskgate.telemetry.trace import current_trace
from briskgate.validation import field_path

Body = TypeVar("Body", bound=pydantic.BaseModel)
MAX_NESTING = 200  # the parser's own limit
# The parser holds the GIL throughout, so building more than these would hold up every stream.
MAX_CONTAINERS = 200_000
MAX_KEYS = 20_000  # of one object
STRUCTURE = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|([{}[:])', re.DOTALL)  # a string is passed over


async def read_body(request: Request, schema: type[Body]) -> Body:
    raw = await _read(request, request.app.state.gateway.in_flight)
    trace = current_trace()
    trace.input_bytes += len(raw)
    if trace.texts is not None:
        trace.texts["request"] = raw.decode(errors="replace")
    return await offload(parse_body, raw, schema, request.scope["caller"].person)


def parse_body(raw: bytes, schema: type[Body], person: str | None = None) -> Body:
    try:
        return schema.model_validate(_spoken_by(person, _parse(raw), schema))
    except pydantic.ValidationError as error:
        first = error.errors(include_input=False, include_url=False)[0]
        raise invalid_field(first["loc"], first["msg"]) from None


def invalid_field(location: Sequence[int | str], problem: str) -> InvalidRequestError:
    path = field_path(location)
    return InvalidRequestError(f"{path}: {problem.removeprefix('Value error, ')}", param=path)


def documented(body: type[pydantic.BaseModel]) -> dict[str, Any]:
    """For a route's `openapi_extra`, since FastAPI cannot see a body that `read_body` reads."""
    schema = {"$ref": f"#/components/schemas/{body.__name__}"}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


async def _read(request: Request, in_flight: BytesInFlight) -> bytes:
    taken = 0

    def make_room(size: int) -> None:
        nonlocal taken
        if size > (limit := in_flight.max_body_bytes):
            raise TooLargeError(
                f"The body is over the limit of {limit:,} bytes.", code="body_too_large"
            )
        if size > taken:
            in_flight.take(size - taken)
            taken = size

    make_room(int(request.headers.get("content-length", 0)))
    chunks = []
    received = 0
    try:
        async for chunk in request.stream():
            received += len(chunk)
            make_room(received)
            chunks.append(chunk)
    except ClientDisconnect:
        raise InvalidRequestError("The connection closed before the body ended.") from None
    return b"".join(chunks)


def _spoken_by(person: str | None, body: dict[str, Any], schema: type[Body]) -> dict[str, Any]:
    """One who has signed in cannot give another's name, even to an upstream."""
    if not person:
        return body
    body |= dict.fromkeys(body.keys() & {"user", "safety_identifier"}, person)
    metadata = body.get("metadata")
    is_anthropics = "messages" in body and "user" not in schema.model_fields
    if is_anthropics and isinstance(metadata, dict) and "user_id" in metadata:
        metadata["user_id"] = person
    return body


def _parse(raw: bytes) -> dict[str, Any]:
    """Refuses NaN, and half a surrogate pair, which could be neither hashed nor tokenized."""
    containers = raw.count(b"[") + raw.count(b"{")  # at most, since some are in strings
    keys = raw.count(b":")
    if containers > MAX_CONTAINERS or keys > MAX_KEYS:
        _check_counts(raw)
    do_keys_repeat = keys < 8 * containers  # caching halves the time if so, and else doubles it
    try:
        text = raw.removeprefix(b"\xef\xbb\xbf") or b"{}"
        body = pydantic_core.from_json(text, allow_inf_nan=False, cache_strings=do_keys_repeat)
    except ValueError as error:
        if "recursion" in str(error):
            raise InvalidRequestError(f"The body nests over {MAX_NESTING} levels deep.") from None
        raise InvalidRequestError(f"The body is not valid JSON: {error}.") from None
    if not isinstance(body, dict):
        raise InvalidRequestError("The body must be a JSON object.")
    return body


def _check_counts(raw: bytes) -> None:
    containers = 0
    keys = [0]  # of each object that is open
    for match in STRUCTURE.finditer(raw):
        mark = match[1]
        if mark == b":":
            keys[-1] += 1
            if keys[-1] > MAX_KEYS:
                raise InvalidRequestError(f"An object in the body has over {MAX_KEYS:,} keys.")
        elif mark == b"}" and len(keys) > 1:
            keys.pop()
        elif mark in (b"{", b"["):
            containers += 1
            if containers > MAX_CONTAINERS:
                raise InvalidRequestError(f"The body has over {MAX_CONTAINERS:,} opening brackets.")
            if mark == b"{":
                keys.append(0)
