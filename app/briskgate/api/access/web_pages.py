"""Keeps other sites' pages away from a server that has no keys.

A page can POST to any address without a preflight, though it cannot read the answer. It can read
too if its own host name is made to resolve to this machine, which is called DNS rebinding.
"""

import ipaddress
from collections.abc import Mapping
from typing import NamedTuple

from starlette.types import Scope

from briskgate.errors import ForbiddenError
from briskgate.settings import Settings

# No site can take these names. A proxy in a container reaches its host by the last two.
LOCAL_NAMES = ("localhost", "host.docker.internal", "host.containers.internal")
PROXY_HEADERS = ("x-forwarded-for", "x-real-ip", "forwarded", "via")


class Authority(NamedTuple):
    """The `host:port` of a Host header or an origin."""

    name: str
    port: str  # "" for the scheme's own

    @classmethod
    def of(cls, text: str) -> "Authority":
        text = text.strip().lower().rpartition("://")[2]
        name, colon, port = text.rpartition(":")
        if not (colon and port.isdigit()):
            return cls(text.strip("[]"), "")
        return cls(name.strip("[]"), port)

    @property
    def is_local(self) -> bool:
        """An address counts, since only a name can be rebound."""
        name = self.name.removesuffix(".")
        return name in LOCAL_NAMES or name.endswith(".localhost") or _address(name) is not None


class PageGuard:
    def __init__(self, settings: Settings) -> None:
        self._allowed = {origin.lower() for origin in settings.cors_origin}
        address = _address(settings.host)
        self._may_be_loopback = address is None or address.is_loopback
        self._own_name = settings.host.lower()

    def check(self, scope: Scope) -> None:
        """Raises ForbiddenError for a request that another site's page has made."""
        headers = {name.decode(): value.decode("latin-1") for name, value in scope["headers"]}
        if "*" in self._allowed or not _is_from_browser(headers):
            return
        origin = headers.get("origin", "")
        if origin.lower() not in self._allowed and _is_cross_origin(headers, scope):
            raise _refusal("from a page of another origin", origin or "ORIGIN")
        host = headers.get("host", "").lower()
        if self._is_rebound(Authority.of(host), scope):
            own_origins = {f"http://{host}", f"https://{host}"}
            if self._allowed.isdisjoint({*own_origins, origin.lower()}):
                raise _refusal("from a browser, under a name that is not local", f"http://{host}")

    def _is_rebound(self, host: Authority, scope: Scope) -> bool:
        """A proxy that keeps its site's name keeps the site's port too, which is not ours."""
        own_address, own_port = scope.get("server") or ("", None)
        address = _address(own_address)
        is_loopback = self._may_be_loopback and address is not None and address.is_loopback
        names_our_port = (host.port or "80") == str(own_port)
        return is_loopback and names_our_port and not (host.is_local or host.name == self._own_name)


def _is_from_browser(headers: Mapping[str, str]) -> bool:
    """A rebound page's GET has no Origin, and over plain HTTP no Sec-Fetch headers. Firefox lets it
    replace User-Agent, but no page can leave Accept-Language out. Node sends that one too, and is
    told apart by a Sec-Fetch-Mode that stands alone."""
    return (
        "origin" in headers
        or "sec-fetch-site" in headers
        or headers.get("user-agent", "").startswith("Mozilla/")
        or ("accept-language" in headers and "sec-fetch-mode" not in headers)
    )


def _is_cross_origin(headers: Mapping[str, str], scope: Scope) -> bool:
    # The browser's own verdict passes through any proxy, but is sent only to HTTPS and loopback.
    if site := headers.get("sec-fetch-site"):
        is_link = scope["method"] == "GET" and headers.get("sec-fetch-dest") == "document"
        return site not in ("same-origin", "none") and not is_link
    if "origin" not in headers:
        return False

    origin = Authority.of(headers["origin"])
    forwarded = headers.get("x-forwarded-host", "").partition(",")[0]
    host = Authority.of(forwarded or headers.get("host", ""))
    if origin.name == host.name and host.port in (origin.port, ""):  # nginx's $host has no port
        return False
    # A proxy that has replaced Host leaves nothing to compare. But another origin cannot read an
    # answer, and of the calls that change anything only a plain POST needs no preflight.
    is_proxied = scope["http_version"] == "1.0" or any(name in headers for name in PROXY_HEADERS)
    is_host_replaced = is_proxied and not forwarded and (host.port or "." not in host.name)
    is_json = headers.get("content-type", "").startswith("application/json")
    return not (is_host_replaced and (is_json or scope["method"] != "POST"))


def _address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(text)
    except ValueError:
        return None


def _refusal(source: str, origin: str) -> ForbiddenError:
    return ForbiddenError(
        f"This server has no API key, so it refuses requests {source}. To allow this one, start "
        f"it with --cors-origin {origin[:200]}",
        code="origin_not_allowed",
    )
