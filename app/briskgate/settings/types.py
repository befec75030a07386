"""The forms that the values of settings take."""

import json
import re
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr

from briskgate.settings.early_stop import EarlyStop

DEFAULT_TENANT = "default"
TENANT_PATTERN = r"[A-Za-z0-9._-]{1,64}"  # safe in a store's keys and key patterns


def _name(name: str) -> str:
    if not name.strip():
        raise ValueError("a name is empty")
    return name.strip()


def _device(device: str) -> str:
    kind, _, index = device.partition(":")
    if kind == "cuda" and index.isdecimal():
        return f"cuda:{int(index)}"
    if device not in ("auto", "cpu", "cuda", "mps"):
        raise ValueError("Input should be 'auto', 'cpu', 'cuda', 'cuda:N' or 'mps'")
    return device


def _from_json(value: object) -> object:
    return json.loads(value) if isinstance(value, str) else value


def _origin(origin: str) -> str:
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s]+", origin := origin.strip().rstrip("/")):
        raise ValueError("an origin is * or looks like https://chat.example.com")
    return origin


def split_key(given: SecretStr) -> tuple[str, str]:
    """[TENANT:]KEY as (tenant, key)."""
    tenant, colon, key = given.get_secret_value().strip().partition(":")
    return (tenant, key) if colon else (DEFAULT_TENANT, tenant)


def _key(given: SecretStr) -> SecretStr:
    tenant, key = split_key(given)
    if not re.fullmatch(TENANT_PATTERN, tenant):
        raise ValueError("a tenant's name is 1 to 64 letters, digits, dots, dashes or underscores")
    if not re.fullmatch(r"[!-~]+", key):
        raise ValueError("a key is printable ASCII, not empty and without spaces")
    return given


def split_draft(given: str) -> tuple[str, str | None]:
    """NAME[:PRECISION] as (name, precision)."""
    name, _, precision = given.rpartition(":")
    return (name, precision) if name and precision in ("8bit", "4bit") else (given, None)


def _http_url(url: str) -> str:
    """It is shown in logs and metrics, so it may hold no secret."""
    if not re.fullmatch(r"https?://([\w.-]+|\[[0-9a-fA-F:]+\])(:\d{1,5})?(/[^\s?#]*)?", url):
        raise ValueError("a URL looks like https://host/v1, with no password or query")
    return url.rstrip("/")


def _base_url(url: str) -> str:
    return url if url.count("/") > 2 else f"{url}/v1"


def _rate(given: str) -> str:
    if not re.fullmatch(rf"(?:{TENANT_PATTERN}:)?[1-9][0-9]{{0,14}}", given.strip()):
        raise ValueError("a limit is a whole number, or TENANT:number")
    return given.strip()


def by_tenant(rates: list[str]) -> dict[str, int]:
    """Any tenant that is not named is under ""."""
    return {rate.rpartition(":")[0]: int(rate.rpartition(":")[2]) for rate in rates}


Rate = Annotated[str, AfterValidator(_rate)]
Key = Annotated[SecretStr, AfterValidator(_key)]
Seconds = Annotated[float, Field(le=100 * 365 * 86400)]
Folder = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]
Name = Annotated[str, AfterValidator(_name)]
Device = Annotated[str, AfterValidator(_device)]
Origin = Annotated[str, AfterValidator(_origin)]
HttpUrl = Annotated[str, AfterValidator(_http_url)]
BaseUrl = Annotated[HttpUrl, AfterValidator(_base_url)]
DefaultRules = Annotated[EarlyStop | None, BeforeValidator(_from_json)]
