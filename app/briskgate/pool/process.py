"""The gateway's handle on one worker process."""

import asyncio
import contextlib
import os
import signal
import socket
import sys
from collections.abc import AsyncIterator, Callable
from typing import Literal, Protocol, TypeVar

from briskgate import protocol
from briskgate.errors import (
    GenerationError,
    InvalidRequestError,
    RequestError,
    StartupError,
    TooLateError,
)
from briskgate.protocol import (
    Cancel,
    Counters,
    Failure,
    Frame,
    Generate,
    Load,
    Loaded,
    LoadFailed,
    ModelFacts,
    Planned,
    Token,
)

COMMAND = [sys.executable, "-P", "-m", "briskgate.worker"]  # -P: not from the working folder
EXIT_SECONDS = 3.0
Answer = TypeVar("Answer", Planned, Loaded)


class Listener(Protocol):
    """Hears a sequence's tokens up to the last, or one failure, unless it cancels first."""

    def on_token(self, token: Token) -> None: ...

    def on_failure(self, error: RequestError) -> None: ...


class Waiter:
    """Listens for one token."""

    def __init__(self) -> None:
        self.outcome: asyncio.Queue[Token | RequestError] = asyncio.Queue()

    def on_token(self, token: Token) -> None:
        self.outcome.put_nowait(token)

    def on_failure(self, error: RequestError) -> None:
        self.outcome.put_nowait(error)


class WorkerProcess:
    def __init__(self) -> None:
        self.state: Literal["loading", "ready", "stopped"] = "loading"
        self.facts: ModelFacts | None = None
        self.counters = Counters()
        self.listeners: dict[int, Listener] = {}
        self.spare = 0  # how many of those wait for work that gives way to all other
        self._process: asyncio.subprocess.Process | None = None

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    @property
    def load(self) -> int:
        return len(self.listeners) - self.spare

    async def make_plan(self, load: Load) -> Planned:
        return await self._ask(load, Planned)

    async def start(self, load: Load) -> Loaded:
        loaded = await self._ask(load, Loaded)
        self.facts, self.state = loaded.facts, "ready"
        return loaded

    async def _ask(self, load: Load, expected: type[Answer]) -> Answer:
        if not self._process:
            await self._spawn(may_download=load.source is None)
        self._writer.write(protocol.encode(load))
        answer = await anext(self._messages, None)
        if isinstance(answer, expected):
            return answer
        if isinstance(answer, LoadFailed):
            raise StartupError(answer.reason)
        ending = await self.stop()
        was_killed = self._process and self._process.returncode == -signal.SIGKILL
        advice = (
            " It may have run out of memory: try a smaller --quantization." if was_killed else ""
        )
        raise StartupError(f"The worker {ending} while loading {load.model}.{advice}")

    async def _spawn(self, *, may_download: bool) -> None:
        env = {"OPENBLAS_NUM_THREADS": "1", **os.environ}  # NumPy's pool would sit unused
        if not may_download:  # not even what transformers or a model's own code would fetch
            env["HF_HUB_OFFLINE"] = "1"
        ours, theirs = socket.socketpair()
        with theirs:
            reader, self._writer = await asyncio.open_connection(sock=ours)
            self._process = await asyncio.create_subprocess_exec(
                *COMMAND,
                str(theirs.fileno()),
                pass_fds=[theirs.fileno()],
                stdin=asyncio.subprocess.PIPE,  # the worker exits when this closes
                start_new_session=True,  # Ctrl-C is for the gateway, which lets streams finish
                env=env,
            )
        self._messages = _read_messages(reader)

    async def serve(self, count_blocks: Callable[[str, int], None]) -> None:
        """Pass tokens on until the worker is gone."""
        async for frame in self._messages:
            if isinstance(frame, Frame):
                self._deliver(frame)
                for event, blocks in frame.context_blocks.items():
                    count_blocks(event, blocks)

    def submit(self, request: Generate, listener: Listener) -> None:
        self.listeners[request.id] = listener
        self._send(request)

    async def compute(self, request: Generate) -> Token:
        """For a request of one token, made for the KV that it leaves."""
        self.submit(request, waiter := Waiter())
        self.spare += request.is_spare
        try:
            outcome = await waiter.outcome.get()
        finally:
            self.spare -= request.is_spare
            self.cancel(request.id)
        if isinstance(outcome, RequestError):
            raise outcome
        return outcome

    def cancel(self, id_: int) -> None:
        if self.listeners.pop(id_, None):
            self._send(Cancel(id_))

    def fail_all(self, error: RequestError) -> None:
        self.state, self.counters = "stopped", Counters()
        while self.listeners:
            self.listeners.popitem()[1].on_failure(error)

    async def stop(self) -> str:
        """End the process, and say how it ended."""
        self.state = "stopped"
        if not (process := self._process) or not process.stdin:
            return "never started"
        process.stdin.close()
        self._writer.close()
        try:
            await asyncio.wait_for(process.wait(), EXIT_SECONDS)
        except TimeoutError:
            process.kill()
        code = await process.wait()
        return f"ended ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"

    def _send(self, message: Generate | Cancel) -> None:
        if not self._writer.is_closing():  # else `serve` is about to return
            self._writer.write(protocol.encode(message))

    def _deliver(self, frame: Frame) -> None:
        self.counters = frame.counters
        for token in frame.tokens:
            if listener := self.listeners.get(token.id):
                if token.last:
                    del self.listeners[token.id]
                listener.on_token(token)
        for failure in frame.failures:
            if listener := self.listeners.pop(failure.id, None):
                listener.on_failure(_error(failure))


def _error(failure: Failure) -> RequestError:
    if failure.kind == "grammar":
        message = f"The schema cannot be used: {failure.reason}."
        return InvalidRequestError(message, code="invalid_json_schema")
    if failure.kind == "late":
        return TooLateError(failure.reason)
    return GenerationError(failure.reason, code="generation_failed")


async def _read_messages(reader: asyncio.StreamReader) -> AsyncIterator[protocol.ToGateway]:
    decoder = protocol.Decoder[protocol.ToGateway](protocol.ToGateway)
    with contextlib.suppress(ConnectionError):
        while data := await reader.read(1 << 16):
            for message in decoder.feed(data):
                yield message
