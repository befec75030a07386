"""One call to one upstream."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Generic, Protocol, TypeVar

import aiohttp

from briskgate import sse
from briskgate.gateway.models.remote.chunks import Chunk, read_chunk
from briskgate.gateway.models.remote.connection import Connection
from briskgate.gateway.models.remote.refusals import RefusalError, read_status
from briskgate.gateway.offload import INLINE_BYTES, on_thread

MAX_STREAM_BYTES = 2**30  # with its framing, and whatever in it is not kept
MAX_PREAMBLE_BYTES = 2**20  # of chunks before the first that speaks
MAX_JSON_BYTES = 2**28  # 2,048 vectors of 4,096 numbers fit
MAX_ERROR_BYTES = 2**16
DRAIN_SECONDS = 0.1  # after [DONE], for the body's end, which lets the connection be used again
Result = TypeVar("Result")


class Reader(Protocol):
    @property
    def is_whole(self) -> bool: ...

    def on_chunk(self, chunk: Chunk) -> None: ...


class Attempt(ABC):
    """Nothing of it is used until it speaks, so until then another attempt can replace it."""

    _connection: Connection  # once it runs

    def __init__(self, silence_seconds: float, on_speaking: "OnSpeaking") -> None:
        self.started = time.monotonic()
        self.has_spoken = False
        self._silence_seconds = silence_seconds
        self._on_speaking = on_speaking

    @property
    def is_whole(self) -> bool:
        return self.has_spoken

    async def run(
        self, connection: Connection, path: str, body: bytes, headers: Mapping[str, str]
    ) -> None:
        """Raises RefusalError unless it gets a whole reply."""
        cause = "no whole reply"
        self._connection = connection
        silence = asyncio.timeout(self._silence_seconds)
        try:
            async with silence, connection.post(path, body, headers) as response:
                if not 200 <= response.status < 300:
                    text = await read_up_to(response, MAX_ERROR_BYTES)
                    raise read_status(response.status, response.headers, text)
                await self._read(response, silence)
        except (aiohttp.ClientError, OSError) as error:  # whose text can quote the address
            cause = type(error).__name__
        except sse.EventTooLargeError as error:
            raise RefusalError(str(error)) from None
        if not self.is_whole:
            refusal = RefusalError(
                f"its stream ended early ({cause})" if self.has_spoken else cause
            )
            refusal.is_silence = silence.expired()
            raise refusal

    @abstractmethod
    async def _read(self, response: aiohttp.ClientResponse, silence: asyncio.Timeout) -> None: ...

    def _speak(self) -> None:
        self.has_spoken = True
        self._connection.output_at = time.monotonic()
        self._on_speaking(self)


OnSpeaking = Callable[[Attempt], None]


class JsonAttempt(Attempt, Generic[Result]):
    """For a reply that comes whole. `parse` raises ValueError if it is not what was asked for."""

    result: Result  # once it has spoken

    def __init__(
        self,
        parse: Callable[[bytes], Result],
        silence_seconds: float,
        on_speaking: OnSpeaking = lambda _: None,
    ) -> None:
        super().__init__(silence_seconds, on_speaking)
        self._parse = parse

    async def _read(self, response: aiohttp.ClientResponse, silence: asyncio.Timeout) -> None:
        body = await read_up_to(response, MAX_JSON_BYTES + 1)
        if len(body) > MAX_JSON_BYTES:
            raise RefusalError(f"its reply is over {MAX_JSON_BYTES // 2**20} MB")
        silence.reschedule(None)
        try:
            is_large = len(body) > INLINE_BYTES
            self.result = await on_thread(self._parse, body) if is_large else self._parse(body)
        except (ValueError, OverflowError, RecursionError):
            raise RefusalError("its reply is not an answer to the request") from None
        self._speak()


class StreamAttempt(Attempt):
    def __init__(
        self,
        reader: Reader,
        silence_seconds: float,
        on_speaking: OnSpeaking = lambda _: None,
        on_taken: Callable[[Mapping[str, str]], None] = lambda _: None,
    ) -> None:
        super().__init__(silence_seconds, on_speaking)
        self.is_done = False  # the upstream has said that its stream is complete
        self._reader = reader
        self._on_taken = on_taken
        self._preamble: list[Chunk] = []
        self._preamble_bytes = 0
        self._postponed_at = self.started

    @property
    def is_whole(self) -> bool:
        return self.has_spoken and self._reader.is_whole

    async def _read(self, response: aiohttp.ClientResponse, silence: asyncio.Timeout) -> None:
        self._on_taken(response.headers)
        events = sse.EventReader()
        size = 0
        while data := await response.content.readany():
            size += len(data)
            if size > MAX_STREAM_BYTES:
                raise RefusalError(f"its stream is over {MAX_STREAM_BYTES // 2**30} GB")
            for event in events.feed(data):  # a comment is no event, nor a sign of progress
                if event == sse.DONE:
                    self.is_done = True
                elif not self.is_done:
                    chunk = read_chunk(event)
                    self._take(chunk)
                    if any(piece.has_output for piece in chunk.pieces):
                        self._postpone(silence)
            if self.is_done and not response.content.is_eof():
                drained_by = asyncio.get_running_loop().time() + DRAIN_SECONDS
                silence.reschedule(min(drained_by, silence.when() or drained_by))

    def _take(self, chunk: Chunk) -> None:
        if self.has_spoken:
            self._reader.on_chunk(chunk)
            return
        self._preamble.append(chunk)
        if chunk.speaks:
            self._speak()
            for each in self._preamble:
                self._reader.on_chunk(each)
            self._preamble = []
        else:
            self._preamble_bytes += chunk.size
            if self._preamble_bytes > MAX_PREAMBLE_BYTES:
                raise RefusalError("it sent only empty chunks")

    def _postpone(self, silence: asyncio.Timeout) -> None:
        """At most once a second, since a timer for each chunk is much of the cost of one."""
        if (now := time.monotonic()) > self._postponed_at + 1:
            self._postponed_at = now
            self._connection.output_at = now
            silence.reschedule(asyncio.get_running_loop().time() + self._silence_seconds + 1)


async def read_up_to(response: aiohttp.ClientResponse, size: int) -> bytes:
    try:
        return await response.content.readexactly(size)
    except asyncio.IncompleteReadError as shorter:
        return shorter.partial
