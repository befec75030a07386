"""One call to one upstream."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Generic, Protocol, TypeVar

import aiohttp

from briskgate import sse
from briskgate.gateway.models.remote.connection import Connection
from briskgate.gateway.models.remote.errors import AttemptError
from briskgate.gateway.models.remote.provider import Chunk, Provider, StreamReader
from briskgate.gateway.offload import INLINE_BYTES, on_thread

MAX_STREAM_BYTES = 2**30  # with its framing, and whatever in it is not kept
MAX_PREAMBLE_BYTES = 2**20  # of chunks before the first output
MAX_JSON_BYTES = 2**28  # 2,048 vectors of 4,096 numbers fit
MAX_ERROR_BYTES = 2**16
DRAIN_SECONDS = 0.1  # after [DONE], for the body's end, which lets the connection be used again
Result = TypeVar("Result")


class Sink(Protocol):
    @property
    def is_whole(self) -> bool: ...

    def on_chunk(self, chunk: Chunk, size: int) -> None: ...


class Attempt(ABC):
    """Nothing of it is used before its first output, so until then another can replace it."""

    _connection: Connection  # once it runs

    def __init__(self, silence_seconds: float, on_output: "OnOutput") -> None:
        self.started = time.monotonic()
        self.has_output = False
        self.first_seconds = silence_seconds  # that it may take to its first output
        self._silence_seconds = silence_seconds
        self._on_output = on_output

    @property
    def is_whole(self) -> bool:
        return self.has_output

    async def run(
        self,
        provider: Provider,
        connection: Connection,
        path: str,
        body: bytes,
        headers: Mapping[str, str],
    ) -> None:
        """Raises AttemptError unless it gets a whole reply."""
        cause = "no whole reply"
        self._connection = connection
        silence = asyncio.timeout(self.first_seconds)
        try:
            async with silence, connection.post(path, body, headers) as response:
                if not 200 <= response.status < 300:
                    text = await read_up_to(response, MAX_ERROR_BYTES)
                    raise provider.read_error(response.status, response.headers, text)
                await self._read(response, silence)
        except (aiohttp.ClientError, OSError) as error:  # whose text can quote the address
            cause = type(error).__name__
        except sse.EventTooLargeError as error:
            raise AttemptError(str(error)) from None
        if not self.is_whole:
            failure = AttemptError(
                f"its stream ended early ({cause})" if self.has_output else cause
            )
            failure.is_silence = silence.expired()
            raise failure

    @abstractmethod
    async def _read(self, response: aiohttp.ClientResponse, silence: asyncio.Timeout) -> None: ...

    def _begin_output(self) -> None:
        self.has_output = True
        self._connection.output_at = time.monotonic()
        self._on_output(self)


OnOutput = Callable[[Attempt], None]


class JsonAttempt(Attempt, Generic[Result]):
    """For a reply that comes whole. `parse` raises ValueError if it is not what was asked for."""

    result: Result  # once it has output

    def __init__(
        self,
        parse: Callable[[bytes], Result],
        silence_seconds: float,
        on_output: OnOutput = lambda _: None,
    ) -> None:
        super().__init__(silence_seconds, on_output)
        self._parse = parse

    async def _read(self, response: aiohttp.ClientResponse, silence: asyncio.Timeout) -> None:
        body = await read_up_to(response, MAX_JSON_BYTES + 1)
        if len(body) > MAX_JSON_BYTES:
            raise AttemptError(f"its reply is over {MAX_JSON_BYTES // 2**20} MB")
        silence.reschedule(None)
        try:
            is_large = len(body) > INLINE_BYTES
            self.result = await on_thread(self._parse, body) if is_large else self._parse(body)
        except (ValueError, OverflowError, RecursionError):
            raise AttemptError("its reply is not an answer to the request") from None
        self._begin_output()


class StreamAttempt(Attempt):
    def __init__(
        self,
        reader: StreamReader,
        sink: Sink,
        silence_seconds: float,
        on_output: OnOutput = lambda _: None,
        on_taken: Callable[[Mapping[str, str]], None] = lambda _: None,
    ) -> None:
        super().__init__(silence_seconds, on_output)
        self.reader = reader
        self._sink = sink
        self._on_taken = on_taken
        self._preamble: list[tuple[Chunk, int]] = []
        self._preamble_bytes = 0
        self._postponed_at = self.started

    @property
    def is_whole(self) -> bool:
        return self.has_output and self._sink.is_whole

    async def _read(self, response: aiohttp.ClientResponse, silence: asyncio.Timeout) -> None:
        self._on_taken(response.headers)
        events = sse.EventReader()
        size = 0
        while data := await response.content.readany():
            size += len(data)
            if size > MAX_STREAM_BYTES:
                raise AttemptError(f"its stream is over {MAX_STREAM_BYTES // 2**30} GB")
            for event in events.feed(data):  # a comment is no event, nor a sign of progress
                if not self.reader.is_done:
                    self._take(self.reader.read(event), len(event), silence)
            if self.reader.is_done and not response.content.is_eof():
                drained_by = asyncio.get_running_loop().time() + DRAIN_SECONDS
                silence.reschedule(min(drained_by, silence.when() or drained_by))

    def _take(self, chunk: Chunk, size: int, silence: asyncio.Timeout) -> None:
        if self.has_output:
            self._sink.on_chunk(chunk, size)
            # At most once a second, since a timer for each chunk is much of the cost of one.
            if time.monotonic() > self._postponed_at + 1 and any(s.has_output for s in chunk.steps):
                self._postpone(silence)
            return
        self._preamble.append((chunk, size))
        if any(step.has_output or step.reason for step in chunk.steps):
            self._begin_output()
            if self.first_seconds < self._silence_seconds or time.monotonic() > self.started + 1:
                self._postpone(silence)
            for each in self._preamble:
                self._sink.on_chunk(*each)
            self._preamble = []
        else:
            self._preamble_bytes += size
            if self._preamble_bytes > MAX_PREAMBLE_BYTES:
                raise AttemptError("it sent only empty chunks")

    def _postpone(self, silence: asyncio.Timeout) -> None:
        self._postponed_at = self._connection.output_at = time.monotonic()
        silence.reschedule(asyncio.get_running_loop().time() + self._silence_seconds + 1)


async def read_up_to(response: aiohttp.ClientResponse, size: int) -> bytes:
    try:
        return await response.content.readexactly(size)
    except asyncio.IncompleteReadError as shorter:
        return shorter.partial
