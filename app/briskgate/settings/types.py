"""The forms that the values of settings take."""

import json
import re
from decimal import Decimal
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, SecretStr

from briskgate.settings.early_stop import EarlyStop
from briskgate.settings.sampling import DefaultSampling

DEFAULT_TENANT = "default"
BILLIONTHS = 10**9  # money is counted in these, so that sums are exact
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


def is_template_text(given: str) -> bool:
    return "{{" in given or "{%" in given


def _read_template(given: str) -> str:
    if is_template_text(given):
        return given
    try:
        text = Path(given).expanduser().read_text("utf-8-sig")
    except OSError as error:
        raise ValueError(f"it is neither Jinja text nor a file: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError("the file is not in UTF-8") from None
    if not is_template_text(text) or given.lower().endswith(".json"):
        raise ValueError("the file should hold a Jinja template, and nothing else")
    return text


def _not_reserved(variables: dict[str, JsonValue]) -> dict[str, JsonValue]:
    for name in variables.keys() & {"messages", "tools", "add_generation_prompt"}:
        raise ValueError(f"{name} is a field of the request itself")
    return variables


def _origin(origin: str) -> str:
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s]+", origin := origin.strip().rstrip("/")):
        raise ValueError("an origin is * or looks like https://chat.example.com")
    return origin


def split_draft(given: str) -> tuple[str, str | None]:
    """NAME[:PRECISION] as (name, precision)."""
    name, _, precision = given.rpartition(":")
    return (name, precision) if name and precision in ("8bit", "4bit") else (given, None)


def _http_url(url: str) -> str:
    """It is shown in logs and metrics, so it may hold no secret."""
    if not re.fullmatch(r"https?://([\w.-]+|\[[0-9a-fA-F:]+\])(:\d{1,5})?(/[^\s?#]*)?", url):
        raise ValueError("a URL looks like https://host/v1, with no password or query")
    return url.rstrip("/")


def trusted_url(url: str) -> str:
    """Keys are fetched from it, so nobody on the way may be able to change them."""
    if not re.fullmatch(
        r"(https://[^/@\s]+|http://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?)(/\S*)?", url
    ):
        raise ValueError("an issuer's URLs start with https://, or with http:// on localhost")
    return url


def _base_url(url: str) -> str:
    return url if url.count("/") > 2 else f"{url}/v1"


def _header_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_-]+", name):
        raise ValueError("a header's name is letters, digits and dashes")
    if name.lower() in ("content-length", "content-type", "transfer-encoding", "accept-encoding"):
        raise ValueError("Briskgate sets this header itself")
    return name


def _printable(given: object) -> str:
    """YAML reads an API version such as 2024-10-21 as a date."""
    text = str(given).strip()
    if (
        given is None
        or isinstance(given, dict | list)
        or not (text.isascii() and text.isprintable())
    ):
        raise ValueError("a value is one line of ASCII text")
    return text.lower() if isinstance(given, bool) else text


def _rate(given: str) -> str:
    if not re.fullmatch(rf"(?:{TENANT_PATTERN}:)?[1-9][0-9]{{0,14}}", given.strip()):
        raise ValueError("a limit is a whole number, or TENANT:number")
    return given.strip()


def _amount(given: object) -> str:
    text = f"{Decimal(repr(given)):f}" if isinstance(given, float) else str(given).strip()
    match = re.fullmatch(rf"(?:{TENANT_PATTERN}:)?([0-9]{{0,9}}(\.[0-9]{{1,9}})?)", text)
    if not (match and match[1].strip("0.")):
        raise ValueError("an amount is a number above 0 such as 12.50, or TENANT:number")
    return text


def _grant(given: str) -> str:
    if not re.fullmatch(rf"{TENANT_PATTERN}:\S.*", given.strip()):
        raise ValueError("it should be TENANT:NAME, where NAME is a model's")
    return given.strip()


def models_by_tenant(grants: list[str]) -> dict[str, set[str]]:
    models: dict[str, set[str]] = {}
    for tenant, _, name in (grant.partition(":") for grant in grants):
        models.setdefault(tenant, set()).add(name)
    return models


def by_tenant(limits: list[str], scale: int = 1) -> dict[str, int]:
    """Any tenant that is not named is under ""."""
    parts = (limit.rpartition(":") for limit in limits)
    return {tenant: int(Decimal(number) * scale) for tenant, _, number in parts}


Rate = Annotated[str, AfterValidator(_rate)]
Amount = Annotated[str, BeforeValidator(_amount)]
Grant = Annotated[str, AfterValidator(_grant)]
HeaderName = Annotated[str, AfterValidator(_header_name)]
SecretText = Annotated[SecretStr, BeforeValidator(_printable)]
Seconds = Annotated[float, Field(le=100 * 365 * 86400)]
Folder = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]
File = Folder  # not resolved, since Kubernetes changes a secret by moving a link
Name = Annotated[str, AfterValidator(_name)]
Device = Annotated[str, AfterValidator(_device)]
Origin = Annotated[str, AfterValidator(_origin)]
HttpUrl = Annotated[str, AfterValidator(_http_url)]
TrustedUrl = Annotated[Name, AfterValidator(trusted_url)]
BaseUrl = Annotated[HttpUrl, AfterValidator(_base_url)]
DefaultRules = Annotated[EarlyStop | None, BeforeValidator(_from_json)]
SamplingSetting = Annotated[DefaultSampling, BeforeValidator(_from_json)]
TemplateText = Annotated[str, AfterValidator(_read_template)]
TemplateVariables = Annotated[dict[str, JsonValue], AfterValidator(_not_reserved)]
VariablesSetting = Annotated[TemplateVariables, BeforeValidator(_from_json)]
