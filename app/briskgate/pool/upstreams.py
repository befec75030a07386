"""The upstreams of one model: which to ask, and when to ask another."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Callable
from email.utils import parsedate_to_datetime
from functools import partial
from typing import Any

import httpx
import msgspec

from briskgate.errors import GenerationError, InvalidRequestError, OverloadedError, UnavailableError
from briskgate.pool.upstream import MAX_FAILURES, Upstream
from briskgate.settings import ModelEntry
from briskgate.telemetry.metrics import Metrics

EXTRA_ATTEMPTS = 1  # beyond one for each upstream
PATIENCE_SECONDS = 2  # a longer Retry-After is passed on to the client
LONGEST_REST_SECONDS = 600
STREAMS_TO_DOUBLE = 32  # so many in flight count as twice the latency, which spreads a burst
MAX_EVENT_BYTES = 16 * 2**20


class Upstreams:
    def __init__(self, entry: ModelEntry, metrics: Metrics) -> None:
        self.name, self._calls = entry.served_name, metrics.upstream_requests
        self.members = [Upstream(each, entry.model) for each in entry.upstreams]
        self._silence_seconds = entry.step_timeout
        self._watchers: list[asyncio.Task[None]] = []
        for each in self.members:
            metrics.upstream_up.labels(self.name, each.url).set_function(
                partial(getattr, each, "is_healthy")
            )

    @property
    def healthy(self) -> list[Upstream]:
        return [each for each in self.members if each.is_healthy]

    async def start(self) -> None:
        await asyncio.gather(*(each.probe(weight=MAX_FAILURES) for each in self.members))
        self._watchers = [asyncio.create_task(each.watch()) for each in self.members]

    async def close(self) -> None:
        for watcher in self._watchers:
            watcher.cancel()
        await asyncio.gather(*self._watchers, return_exceptions=True)
        await asyncio.gather(*(each.close() for each in self.members))

    async def stream(
        self,
        path: str,
        body: dict[str, Any],
        headers: dict[str, str],
        on_event: Callable[[bytes], None],
    ) -> None:
        """Passes on the data of each event. Nothing is tried again once a byte of it has come."""
        tried: list[Upstream] = []
        headers = headers | {"Content-Type": "application/json"}
        for _ in range(len(self.members) + EXTRA_ATTEMPTS):
            tried.append(upstream := await self._choose(tried))
            content = msgspec.json.encode(body | {"model": upstream.model})
            if await self._attempt(upstream, path, content, headers, on_event):
                return
        raise self._refusal()

    async def _attempt(
        self,
        upstream: Upstream,
        path: str,
        content: bytes,
        headers: dict[str, str],
        on_event: Callable[[bytes], None],
    ) -> bool:
        """False if it is worth asking again."""
        started, outcome, has_answered = time.monotonic(), "ok", False
        try:
            async with (
                asyncio.timeout(self._silence_seconds) as silence,
                upstream.post(path, content, headers) as response,
            ):
                if not response.is_success:
                    outcome = "refused" if response.status_code < 500 else "failed"
                    await _heed_refusal(upstream, response)
                    return False
                async with contextlib.aclosing(_events(response)) as batches:
                    async for events in batches:
                        if not has_answered:
                            upstream.note_answer(time.monotonic() - started)
                        has_answered = True
                        _postpone(silence, self._silence_seconds)
                        for event in events:
                            on_event(event)
        except (httpx.HTTPError, TimeoutError) as error:
            outcome = "failed"
            upstream.note_failure(cause := type(error).__name__)
            if has_answered:
                raise upstream_failure(f"its stream broke ({cause})") from None
        except GenerationError as error:
            outcome, message = "failed", upstream.without_key(str(error))
            upstream.note_failure("its stream was not valid")
            raise GenerationError(message[:1000], code=error.code) from None
        finally:
            self._calls.labels(self.name, upstream.url, outcome).inc()
        return has_answered

    async def _choose(self, tried: list[Upstream]) -> Upstream:
        wait = min((each.rests_until for each in self.healthy), default=0) - time.monotonic()
        if 0 < wait <= PATIENCE_SECONDS:
            await asyncio.sleep(wait + 0.005)
        if not (awake := [each for each in self.healthy if each.rests_until <= time.monotonic()]):
            raise self._refusal()
        return min(
            awake, key=lambda u: (u in tried, u.latency * (1 + u.streams / STREAMS_TO_DOUBLE))
        )

    def _refusal(self) -> OverloadedError | UnavailableError:
        wait = min((each.rests_until for each in self.healthy), default=0) - time.monotonic()
        if wait > 0:
            message = f"The upstreams of {self.name} are busy."
            return OverloadedError(message, code="upstream_busy", retry_seconds=wait)
        return UnavailableError(f"No upstream of {self.name} can answer.", code="no_upstream")


def upstream_failure(cause: str) -> GenerationError:
    return GenerationError(f"The upstream failed: {cause}.", code="upstream_failed")


def _postpone(timeout: asyncio.Timeout, seconds: float) -> None:
    """At most once a second. httpx's own read timeout sets a timer for every chunk, which is a
    large part of the cost of relaying one."""
    if (when := asyncio.get_running_loop().time() + seconds) > (timeout.when() or 0):
        timeout.reschedule(when + 1)


async def _heed_refusal(upstream: Upstream, response: httpx.Response) -> None:
    """Raises if the request is at fault. Other bodies are not passed on: one may quote the key."""
    status, rest = response.status_code, _retry_after(response)
    if status in (400, 413, 422):
        message, code = _describe(await anext(response.aiter_bytes(2**16), b""))
        message = upstream.without_key(message)[:1000]
        raise InvalidRequestError(f"The upstream refused the request: {message}", code=code)
    if status == 429 or rest is not None:
        upstream.rests_until = time.monotonic() + min(
            1 if rest is None else rest, LONGEST_REST_SECONDS
        )
    if status != 429:
        upstream.note_failure(f"status {status}")


def _retry_after(response: httpx.Response) -> float | None:
    value = response.headers.get("retry-after", "")
    with contextlib.suppress(ValueError):
        return max(0.0, float(value))
    with contextlib.suppress(ValueError):
        return max(0.0, parsedate_to_datetime(value).timestamp() - time.time())
    return None


def _describe(body: bytes) -> tuple[str, str | None]:
    """The message, and the one code that clients act on."""
    text = body.decode(errors="replace")
    with contextlib.suppress(ValueError, LookupError, TypeError):
        text = str(msgspec.json.decode(body)["error"]["message"])
    return text, "context_length_exceeded" if b"context_length_exceeded" in body else None


async def _events(response: httpx.Response) -> AsyncGenerator[list[bytes], None]:
    """For each read, the data lines that it completes."""
    unfinished = b""
    async for data in response.aiter_bytes():
        *lines, unfinished = (unfinished + data).split(b"\n")
        if len(unfinished) > MAX_EVENT_BYTES:
            raise upstream_failure("an event is too large")
        yield [line[5:].strip() for line in lines if line.startswith(b"data:")]
