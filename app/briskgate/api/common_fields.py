"""What a request means by the same field or header in every dialect."""

from typing import Annotated

import msgspec
from fastapi import Request
from pydantic import BeforeValidator, Field

from briskgate.chat.messages import Json
from briskgate.errors import InvalidRequestError
from briskgate.gateway.request import PROSE_RULES, CachePolicy, Output
from briskgate.settings.early_stop import EarlyStop

MAX_MESSAGES = 8192
Stops = Annotated[
    list[Annotated[str, Field(max_length=256)]],
    Field(max_length=32, fail_fast=True),
    BeforeValidator(
        lambda value: [value] if isinstance(value, str) else value,
        json_schema_input_type=str | list[str],
    ),
]


def encode_in_order(fields: Json) -> str:
    return msgspec.json.encode(dict(sorted(fields.items()))).decode()


def passed_headers(http: Request, *names: str) -> dict[str, str]:
    """Those of these that it has, for an upstream of the same API."""
    found = {name: ",".join(http.headers.getlist(name)) for name in names if name in http.headers}
    for name, value in found.items():
        if not (value.isascii() and value.isprintable()):
            raise InvalidRequestError(f"The header {name} should be ASCII text.", param=name)
    return found


def cache_policy(http: Request) -> CachePolicy:
    directives = ",".join(http.headers.getlist("cache-control")).lower().replace(" ", "").split(",")
    return CachePolicy(read="no-cache" not in directives, write="no-store" not in directives)


def require_fitting_rules(early_stop: EarlyStop | None, output: Output) -> None:
    rules = early_stop.rules if early_stop and output.is_constrained else {}
    for rule in (name for name in PROSE_RULES if rules.get(name)):
        raise InvalidRequestError(
            f"early_stop.{rule} is for text, and would break a format or a required call.",
            param=f"early_stop.{rule}",
        )
