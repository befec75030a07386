"""The gateway's handle on one worker process."""

import asyncio
import contextlib
import os
import signal
import socket
import sys
from collections import deque
from collections.abc import AsyncIterator, Callable
from typing import Literal, TypeVar

import psutil

from briskgate import protocol
from briskgate.errors import (
    GenerationError,
    InvalidRequestError,
    RequestError,
    StartupError,
    TooLateError,
    UnavailableError,
)
from briskgate.pool.in_flight import InFlight
from briskgate.protocol import (
    Cancel,
    Counters,
    Failure,
    Forget,
    Frame,
    Generate,
    Load,
    Loaded,
    LoadFailed,
    ModelFacts,
    Ping,
    Planned,
    Profile,
    Profiling,
    Sibling,
    Working,
)

COMMAND = [sys.executable, "-P", "-m", "briskgate.worker"]  # -P: not from the working folder
EXIT_SECONDS = 3.0
Answer = TypeVar("Answer", Planned, Loaded)


class WorkerProcess:
    def __init__(self) -> None:
        self.state: Literal["loading", "ready", "stopped"] = "loading"
        self.facts: ModelFacts | None = None
        self.counters = Counters()
        self.in_flight: dict[int, InFlight] = {}
        self.frames = 0
        self.reply_tokens = 0.0  # the length of its recent replies
        self._profiles: deque[asyncio.Future[Profile]] = deque()  # asked for, in order
        self._last_generate: Generate | None = None
        self._process: asyncio.subprocess.Process | None = None

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    @property
    def load(self) -> int:
        return sum(not sequence.request.is_spare for sequence in self.in_flight.values())

    async def make_plan(self, load: Load) -> Planned:
        return await self._ask(load, Planned)

    async def start(self, load: Load) -> Loaded:
        loaded = await self._ask(load, Loaded)
        self.facts = loaded.facts
        self.state = "ready"
        self.frames = 1
        return loaded

    async def _ask(self, load: Load, expected: type[Answer]) -> Answer:
        if not self._process:
            await self._spawn(may_download=load.source is None or bool(load.lora))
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

    async def serve(self, on_frame: Callable[[Frame, Counters], None]) -> None:
        """Pass tokens on until the worker is gone. `on_frame` also gets the counters before."""
        async for message in self._messages:
            if isinstance(message, Frame):
                before = self.counters
                self._deliver(message)
                on_frame(message, before)
            elif isinstance(message, Working):
                self.frames += 1
                for id_ in self.in_flight.keys() & message.started:
                    self.in_flight[id_].listener.on_start(message.at)
            elif isinstance(message, Profile) and not (asked := self._profiles.popleft()).done():
                asked.set_result(message)

    async def profile(self, seconds: float) -> Profile:
        self._profiles.append(result := asyncio.Future[Profile]())
        self._send(Profiling(is_on=True))
        try:
            await asyncio.wait([result], timeout=seconds)  # early only if the worker is lost
        except asyncio.CancelledError:
            result.cancel()
            raise
        finally:
            self._send(Profiling(is_on=False))
        return await result

    def submit(self, request: Generate, sequence: InFlight) -> None:
        self.in_flight[request.id] = sequence
        last = self._last_generate
        sibling = Sibling(request.id, request.seed, request.start_by)
        if last and last.prompt is request.prompt and sibling.of(last) == request:
            self._send(sibling)
        else:
            self._last_generate = request
            self._send(request)

    def cancel(self, id_: int) -> None:
        if self.in_flight.pop(id_, None):
            self._send(Cancel(id_))

    def forget(self, pattern: str) -> None:
        if self.state == "ready":  # before that it has written no reply
            self._send(Forget(pattern))

    def ping(self) -> None:
        self._send(Ping())

    def cpu_seconds(self) -> float:
        try:
            times = psutil.Process(self.pid).cpu_times()
        except psutil.Error:
            return 0.0
        return times.user + times.system

    def resident_bytes(self) -> int:
        try:
            return psutil.Process(self.pid).memory_info().rss if self.pid else 0
        except psutil.Error:
            return 0

    def kill(self) -> None:
        if self._process and self._process.returncode is None:
            self._process.kill()

    def abandon(self) -> list[InFlight]:
        """Take it out of use, and return what it was running."""
        sequences = list(self.in_flight.values())
        self.in_flight = {}
        self.state = "stopped"
        self.counters = Counters()
        for asked in self._profiles:
            if not asked.done():
                asked.set_exception(UnavailableError("The worker ended while it was profiled."))
        return sequences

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

    def _send(self, message: Generate | Sibling | Cancel | Forget | Ping | Profiling) -> None:
        if not self._writer.is_closing():  # else `serve` is about to return
            self._writer.write(protocol.encode(message))

    def _deliver(self, frame: Frame) -> None:
        self.counters = frame.counters
        self.frames = self.frames + 1
        for scores in frame.scores:
            if sequence := self.in_flight.get(scores.id):
                sequence.listener.on_scores(scores)
        for token in frame.tokens:
            if sequence := self.in_flight.get(token.id):
                if token.last:
                    del self.in_flight[token.id]
                sequence.on_token(token)
                if token.id not in self.in_flight and len(sequence.tokens) > 1:  # a reply has ended
                    length = len(sequence.tokens)
                    self.reply_tokens = 0.9 * (self.reply_tokens or length) + 0.1 * length
        for failure in frame.failures:
            if sequence := self.in_flight.pop(failure.id, None):
                sequence.listener.on_failure(_error(failure))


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
