"""One streamed call to one upstream."""

import asyncio
import contextlib
import time
from email.utils import parsedate_to_datetime
from typing import Literal, Protocol

import httpx
import msgspec

from briskgate import sse
from briskgate.errors import GenerationError, InvalidRequestError, UnavailableError
from briskgate.gateway.models.remote.upstream import Upstream

REQUEST_FAULTS = (400, 413, 422)
LONGEST_REST_SECONDS = 600
MAX_STREAM_BYTES = 2**30  # with its framing, and whatever in it is not kept
DRAIN_SECONDS = 0.1  # after [DONE], for the body's end, which lets the connection be used again


class Reader(Protocol):
    @property
    def is_whole(self) -> bool: ...

    def on_event(self, data: bytes) -> None: ...


class Attempt:
    def __init__(self, upstream: Upstream, reader: Reader, silence_seconds: float) -> None:
        self._upstream = upstream
        self._reader = reader
        self._silence_seconds = silence_seconds
        self.outcome: Literal["ok", "refused", "failed"] = "ok"  # only the last is its fault
        self.cause = ""
        self.has_answered = False
        self._is_done = False

    async def run(self, path: str, content: bytes, headers: dict[str, str]) -> bool:
        """False if it is worth asking again."""
        started = time.monotonic()
        try:
            async with (
                asyncio.timeout(self._silence_seconds) as silence,
                self._upstream.post(path, content, headers) as response,
            ):
                if not response.is_success:
                    await self._heed_refusal(response)
                    return False
                await self._read(response, silence, started)
        except (httpx.HTTPError, TimeoutError) as error:
            self.cause = type(error).__name__
        except GenerationError as error:
            self.outcome = "failed"
            self.cause = "a stream that is not valid"
            message = self._upstream.without_key(str(error))[:1000]
            raise GenerationError(message, code=error.code) from None
        if self._reader.is_whole:
            return True
        self.outcome = "failed"
        self.cause = self.cause or "no whole reply"
        if self.has_answered:
            raise upstream_failure(f"its stream ended early ({self.cause})")
        return False

    async def _read(
        self, response: httpx.Response, silence: asyncio.Timeout, started: float
    ) -> None:
        events = sse.EventReader()
        size = 0
        async with contextlib.aclosing(response.aiter_bytes()) as reads:  # type: ignore[type-var]
            async for data in reads:
                size += len(data)
                if size > MAX_STREAM_BYTES:
                    raise upstream_failure(f"its stream is over {MAX_STREAM_BYTES // 2**30} GB")
                try:
                    complete = events.feed(data)  # a comment is no event, nor a sign of progress
                except sse.EventTooLargeError as error:
                    raise upstream_failure(str(error)) from None
                for event in complete:
                    self._take(event, silence, started)

    def _take(self, event: bytes, silence: asyncio.Timeout, started: float) -> None:
        if self._is_done:
            return
        if event == sse.DONE:
            self._is_done = True
            silence.reschedule(asyncio.get_running_loop().time() + DRAIN_SECONDS)
            return
        if not self.has_answered:
            self._upstream.note_first_byte(time.monotonic() - started)
            self.has_answered = True
        _postpone(silence, self._silence_seconds)
        self._reader.on_event(event)

    async def _heed_refusal(self, response: httpx.Response) -> None:
        """Raises if no other attempt would do better. Most bodies are not passed on, as one may
        quote the key."""
        status = response.status_code
        rest = _retry_after(response)
        is_final = response.headers.get("x-should-retry") == "false"
        is_sound = is_final or status in (*REQUEST_FAULTS, 404, 405, 429)
        self.outcome = "refused" if is_sound else "failed"
        self.cause = f"status {status}"
        if status in REQUEST_FAULTS:
            message, code = _describe(await anext(response.aiter_bytes(2**16), b""))
            message = self._upstream.without_key(message)[:1000]
            raise InvalidRequestError(f"The upstream refused the request: {message}", code=code)
        if is_final:
            raise UnavailableError(
                f"The upstream answered {status}.", code="upstream_failed", forbid_retry=True
            )
        if status == 429 or rest is not None:
            rest = min(1 if rest is None else rest, LONGEST_REST_SECONDS)
            self._upstream.rests_until = time.monotonic() + rest


def upstream_failure(cause: str) -> GenerationError:
    return GenerationError(f"The upstream failed: {cause}.", code="upstream_failed")


def _postpone(timeout: asyncio.Timeout, seconds: float) -> None:
    """At most once a second. httpx's own read timeout sets a timer for every chunk, which is a
    large part of the cost of relaying one."""
    if (when := asyncio.get_running_loop().time() + seconds) > (timeout.when() or 0):
        timeout.reschedule(when + 1)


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
    with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
        text = str(msgspec.json.decode(body)["error"]["message"])
    return text, "context_length_exceeded" if b"context_length_exceeded" in body else None
