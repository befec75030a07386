"""One OpenAI-compatible server: connections to it, its health and its latency."""

import asyncio
import logging
import math
import os
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from http.cookiejar import CookieJar, DefaultCookiePolicy

import httpx
import msgspec

from briskgate.errors import StartupError
from briskgate.settings import UpstreamEntry

log = logging.getLogger(__name__)

CONNECT_SECONDS = 5
CHECK_SECONDS = 5  # for the whole of a probe
MAX_CHECK_BYTES = 4 * 2**20
PROBE_SECONDS = 5
SICK_PROBE_SECONDS = 1
MAX_FAILURES = 3  # in a row
COOLING_SECONDS = 3  # since a server can list its models and still fail every request
FADING_SECONDS = 30
# httpcore looks through all its connections at each request, so one large pool is quadratic.
STREAMS_PER_CLIENT = 16


class _ListedModel(msgspec.Struct):
    id: str
    max_model_len: int | None = None


class _ModelList(msgspec.Struct):
    data: list[_ListedModel]


class Upstream:
    def __init__(self, entry: UpstreamEntry, model: str) -> None:
        self.url = entry.url
        self.model = entry.model or model
        self.max_model_len: int | None = None
        self._key = _read_key(entry)
        self._tls = httpx.create_ssl_context()  # slow to make, so the clients share it
        self._streams: Counter[httpx.AsyncClient] = Counter()
        self._failures = 0
        self.is_healthy = True
        self._round_trip = 0.0
        self._first_byte = 0.0
        self._timed_at = 0.0
        self._cooled_at = 0.0
        self._failed_at = 0.0
        self.rests_until = 0.0  # as its Retry-After asked

    @property
    def streams(self) -> int:
        return self._streams.total()

    @property
    def latency(self) -> float:
        """Its distance, plus how slow it has lately been to answer. That fades while it is not
        used, so that a server that was slow once is tried again."""
        age = time.monotonic() - self._timed_at
        return self._round_trip + self._first_byte * math.exp(-age / FADING_SECONDS)

    @asynccontextmanager
    async def post(
        self, path: str, body: bytes, headers: dict[str, str]
    ) -> AsyncIterator[httpx.Response]:
        client = self._client()
        self._streams[client] += 1
        try:
            async with client.stream("POST", path, content=body, headers=headers) as response:
                yield response
        finally:
            self._streams[client] -= 1

    def note_first_byte(self, seconds: float) -> None:
        self._first_byte = 0.7 * ((self.latency - self._round_trip) or seconds) + 0.3 * seconds
        self._timed_at = time.monotonic()

    def note_success(self) -> None:
        self._failures = 0

    def note_failure(self, cause: str, weight: int = 1) -> None:
        is_recent = time.monotonic() - self._failed_at < FADING_SECONDS
        self._failures = self._failures * is_recent + weight
        self._failed_at = time.monotonic()
        if self.is_healthy and self._failures >= MAX_FAILURES:
            log.warning("The upstream %s is out of use until it is back: %s", self.url, cause)
            self.is_healthy = False
            self._cooled_at = time.monotonic() + COOLING_SECONDS

    def without_key(self, text: str) -> str:
        return text.replace(self._key, "[key]") if self._key else text

    async def probe(self, *, weight: int = 1) -> None:
        started = time.monotonic()
        try:
            async with asyncio.timeout(CHECK_SECONDS):
                status = await self._list_models()
        except (httpx.HTTPError, TimeoutError) as error:
            return self.note_failure(type(error).__name__, weight)
        if status >= 500 or status in (401, 403):
            return self.note_failure(f"status {status}", weight)
        seconds = time.monotonic() - started
        # Noise only ever adds to a round trip, so a shorter one is believed at once.
        self._round_trip = min(seconds, 0.7 * (self._round_trip or seconds) + 0.3 * seconds)
        if not self.is_healthy and time.monotonic() >= self._cooled_at:
            log.info("The upstream %s is back", self.url)
            self.is_healthy = True
            self._failures = MAX_FAILURES - 1  # one more, and it is out
        return None

    async def watch(self) -> None:
        while True:
            is_suspect = self._failures and time.monotonic() - self._failed_at < FADING_SECONDS
            await asyncio.sleep(SICK_PROBE_SECONDS if is_suspect else PROBE_SECONDS)
            await self.probe()

    async def close(self) -> None:
        await asyncio.gather(*(client.aclose() for client in self._streams))

    async def _list_models(self) -> int:
        """Returns the status, and notes the model's context length if the list has it."""
        body = b""
        async with (
            self._client().stream("GET", "models") as response,
            aclosing(response.aiter_bytes(MAX_CHECK_BYTES)) as reads,  # type: ignore[type-var]
        ):
            async for body in reads:
                if len(body) == MAX_CHECK_BYTES:
                    break
        with suppress(ValueError, RecursionError):
            for listed in msgspec.json.decode(body, type=_ModelList).data:
                if listed.id == self.model:
                    self.max_model_len = listed.max_model_len
        return response.status_code

    def _client(self) -> httpx.AsyncClient:
        for client, streams in self._streams.items():
            if streams < STREAMS_PER_CLIENT:
                return client
        headers = {"Accept-Encoding": "identity"}  # one compressed read can expand a thousandfold
        if self._key:
            headers["Authorization"] = f"Bearer {self._key}"
        client = httpx.AsyncClient(
            base_url=f"{self.url}/",
            headers=headers,
            timeout=httpx.Timeout(None, connect=CONNECT_SECONDS),  # callers time the rest
            limits=httpx.Limits(max_connections=None, keepalive_expiry=30),
            verify=self._tls,
            cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[])),  # tenants would share them
        )
        self._streams[client] = 0
        return client


def _read_key(entry: UpstreamEntry) -> str:
    if not entry.api_key_env:
        return ""
    key = os.environ.get(entry.api_key_env, "").strip()
    if not (key and key.isascii() and key.isprintable()):
        raise StartupError(f"The variable {entry.api_key_env} should hold the key for {entry.url}.")
    return key
