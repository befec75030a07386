"""JSON replies, encoded by msgspec."""

from collections.abc import Mapping

import msgspec
from fastapi import Response


def json_response(
    body: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(msgspec.json.encode(body), status, headers, "application/json")
