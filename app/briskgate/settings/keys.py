"""A key's line: [TENANT:]KEY or [TENANT:]sha256:HEX, and then any label=NAME and expires=DATE."""

import hashlib
import math
import re
from datetime import UTC, datetime
from typing import Annotated, NamedTuple

from pydantic import AfterValidator, SecretStr

from briskgate.settings.types import DEFAULT_TENANT, TENANT_PATTERN

HASHED = re.compile(r"sha256:([0-9a-f]{64})", re.IGNORECASE)
SHOWN_DIGITS = 8


class GivenKey(NamedTuple):
    tenant: str
    digest: bytes
    name: str  # for usage and logs: its label, or the start of its digest
    expires: float
    length: int  # of the key as it is written


def key_digest(key: bytes) -> bytes:
    """Digests are what is compared, so the time that takes says nothing about a key."""
    return hashlib.sha256(key).digest()


def short_name(digest: bytes) -> str:
    return digest.hex()[:SHOWN_DIGITS]


def parse_key(line: SecretStr | str) -> GivenKey:
    """Raises ValueError, which never quotes the line."""
    text = line if isinstance(line, str) else line.get_secret_value()
    first, *words = text.split() or [""]
    has_tenant = ":" in first and not HASHED.fullmatch(first)
    tenant, key = first.split(":", 1) if has_tenant else (DEFAULT_TENANT, first)
    options = {name: value for name, _, value in (word.partition("=") for word in words)}
    if not re.fullmatch(TENANT_PATTERN, tenant):
        raise ValueError("a tenant's name is 1 to 64 letters, digits, dots, dashes or underscores")
    if not re.fullmatch(r"[!-~]+", key) or len(options.keys() & {"label", "expires"}) < len(words):
        raise ValueError(
            "a key is printable ASCII, not empty and without spaces. Only label=NAME and "
            "expires=DATE may follow it"
        )
    if not (hashed := HASHED.fullmatch(key)) and key.lower().startswith("sha256:"):
        raise ValueError("sha256: is followed by 64 hex digits")
    digest = bytes.fromhex(hashed[1]) if hashed else key_digest(key.encode())
    name = options.get("label", short_name(digest))
    if not re.fullmatch(r"[A-Za-z0-9._@-]{1,64}", name):
        raise ValueError("a label is 1 to 64 letters, digits, dots, dashes, underscores or @")
    expires = _moment(options["expires"]) if "expires" in options else math.inf
    return GivenKey(tenant, digest, name, expires, len(key))


def _moment(text: str) -> float:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError("an expiry looks like 2027-06-30, or 2027-06-30T18:00Z") from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _checked(line: SecretStr) -> SecretStr:
    parse_key(line)
    return line


Key = Annotated[SecretStr, AfterValidator(_checked)]
