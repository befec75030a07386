"""The HTTP client for one upstream: its address, its secrets, and any proxy on the way."""

import os
import ssl
import urllib.request
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager, suppress
from functools import cache, cached_property

import aiohttp
from yarl import URL

from briskgate.errors import StartupError
from briskgate.hashing import digest
from briskgate.settings import UpstreamEntry

CONNECT_SECONDS = 5
IDLE_SECONDS = 30
SHORTEST_SECRET = 8
Request = AbstractAsyncContextManager[aiohttp.ClientResponse]


class Connection:
    def __init__(
        self, entry: UpstreamEntry, credentials: Callable[[str], Mapping[str, str]]
    ) -> None:
        key = _read_key(entry)
        headers = {name.lower(): value.get_secret_value() for name, value in entry.headers.items()}
        query = {name: value.get_secret_value() for name, value in entry.query.items()}
        self._url = cache(lambda path: URL(f"{entry.url}/{path}").update_query(query))
        self._proxy = find_proxy(URL(entry.url))
        is_secure = "https" in (URL(entry.url).scheme, self._proxy and self._proxy.scheme)
        self._tls = _tls() if is_secure else None
        self._headers = {
            "content-type": "application/json",
            "accept-encoding": "identity",  # one compressed read can expand a thousandfold
            **credentials(key),
            **headers,
        }
        # A key, header or query can choose the deployment, just as the address does.
        self.fingerprint = digest(entry.url, sorted(self._headers.items()), sorted(query.items()))
        self.output_at = 0.0  # when it last gave output to any request, by time.monotonic
        given = (
            key,
            *(word for each in (*headers.values(), *query.values()) for word in each.split()),
        )
        self._secrets = [each for each in given if each == key or len(each) >= SHORTEST_SECRET]

    def post(self, path: str, body: bytes, headers: Mapping[str, str]) -> Request:
        """Its own headers win, but a list of betas is added to, and a client may pin a version."""
        joined = {**headers, **self._headers}
        for name in headers.keys() & self._headers.keys():
            if name.endswith("-beta"):
                joined[name] += f",{headers[name]}"
            elif name.endswith("-version"):
                joined[name] = headers[name]
        return self._request("POST", path, body, joined)

    def get(self, path: str) -> Request:
        return self._request("GET", path, None, self._headers)

    def without_secrets(self, text: str) -> str:
        for secret in filter(None, self._secrets):
            text = text.replace(secret, "[key]")
        return text

    async def close(self) -> None:
        await self._session.close()

    def _request(
        self, method: str, path: str, body: bytes | None, headers: Mapping[str, str]
    ) -> Request:
        """Headers go with each request: aiohttp would show a session's own to the proxy too."""
        return self._session.request(
            method,
            self._url(path),
            data=body,
            headers=headers,
            proxy=self._proxy,
            allow_redirects=False,  # or the secrets would follow
        )

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        """It needs the running loop."""
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                limit=0, keepalive_timeout=IDLE_SECONDS, ssl=self._tls or True
            ),
            timeout=aiohttp.ClientTimeout(connect=CONNECT_SECONDS),  # callers time the rest
            cookie_jar=aiohttp.DummyCookieJar(),  # tenants would share them
        )


def find_proxy(url: URL) -> URL | None:
    """From the usual variables. aiohttp would read them again for each request, on a thread."""
    proxies = urllib.request.getproxies_environment()
    scheme = url.scheme if url.scheme in proxies else "all"
    if scheme not in proxies or _is_exempt(url, proxies.get("no", "")):
        return None
    given = proxies[scheme].strip()
    with suppress(ValueError):
        proxy = URL(given if "://" in given else f"http://{given}")
        if proxy.scheme in ("http", "https") and proxy.host:
            return proxy
    raise StartupError(
        f"{scheme.upper()}_PROXY should be an http:// or https:// address, as no other kind of "
        f"proxy is supported. Change it, or add {url.host} to NO_PROXY."
    )


def _is_exempt(url: URL, no_proxy: str) -> bool:
    from requests.utils import should_bypass_proxies  # which, unlike urllib, knows networks

    return should_bypass_proxies(str(url), no_proxy)


def _tls() -> ssl.SSLContext:
    import httpx  # which knows certifi's authorities, and SSL_CERT_FILE and SSL_CERT_DIR

    try:
        return httpx.create_ssl_context()
    except OSError as error:
        raise StartupError(f"Cannot read the certificates of SSL_CERT_FILE: {error}") from None


def _read_key(entry: UpstreamEntry) -> str:
    if not entry.api_key_env:
        return entry.filed_key or ""
    key = os.environ.get(entry.api_key_env, "").strip()
    if not (key and key.isascii() and key.isprintable()):
        raise StartupError(f"The variable {entry.api_key_env} should hold the key for {entry.url}.")
    return key
