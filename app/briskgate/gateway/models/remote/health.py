"""Whether an upstream is in use. Only our own checks can put it out of use, so no client can."""

import asyncio
import logging
import time

import aiohttp
import msgspec

from briskgate.chat.messages import Chat, Json, Message
from briskgate.gateway.models.remote.attempt import Attempt, JsonAttempt, StreamAttempt, read_up_to
from briskgate.gateway.models.remote.connection import Connection
from briskgate.gateway.models.remote.errors import AttemptError
from briskgate.gateway.models.remote.listing import Listing
from briskgate.gateway.models.remote.provider import Chunk, Provider
from briskgate.gateway.request import Prompt, Request
from briskgate.protocol import Task
from briskgate.tasks import cancel_all

log = logging.getLogger(__name__)

PROBE_TIMEOUT_SECONDS = 5  # for the whole of a probe
MAX_LIST_BYTES = 4 * 2**20
PROBE_SECONDS = 5
SICK_PROBE_SECONDS = 1
MAX_FAILURES = 3  # in a row
COOLING_SECONDS = 3
CHECK_SECONDS = 30
CHECK_VALID_SECONDS = 1
DOUBT_SECONDS = 5  # after a health check, long waits bring no other for so long
PROMPTS: dict[str, Prompt] = {"chat": Chat([Message.of("user", "Hi")]), "text": "Hi"}
POOLING_BODIES: dict[str, Json] = {
    "embeddings": {"input": ["Hi"]},
    "rerank": {"query": "Hi", "documents": ["Hi"]},
}
CHECK_KINDS: dict[Task | None, list[str]] = {
    "generate": list(PROMPTS),  # it may have no template
    "embed": ["embeddings"],
    "rerank": ["rerank"],
    None: [*PROMPTS, *POOLING_BODIES],
}


class _Discard:
    is_whole = True

    def on_chunk(self, chunk: Chunk, size: int) -> None:
        """Any output is all that a health check asks for."""


def _require_json(reply: bytes) -> None:
    if not reply.lstrip().startswith((b"{", b"[")):
        raise ValueError("it is not JSON")


class Health:
    """A probe lists the upstream's models, which is free. A health check asks it for one token."""

    def __init__(
        self,
        provider: Provider,
        connection: Connection,
        silence_seconds: float,
        task: Task | None,
    ) -> None:
        self.is_up = True
        self.round_trip = 0.0
        self.listing = Listing()  # the last that named the model
        self.cause = ""  # of its being out of use
        self._connection = connection
        self._provider = provider
        self._url = provider.entry.url
        self._check_kinds = CHECK_KINDS[task]
        self._silence_seconds = silence_seconds
        self._failed_requests = 0
        self._failed_probes = 0
        self._has_failed_check = False  # then only a health check brings it back
        self._cooled_at = 0.0
        self._check: asyncio.Task[None] | None = None
        self._check_started = 0.0
        self._checked_at = 0.0
        self._watcher: asyncio.Task[None] | None = None

    async def start(self) -> None:
        await self._probe(weight=MAX_FAILURES)
        if self.is_up:  # the first one's timing includes imports and handshakes
            await self._probe()
        self._watcher = asyncio.create_task(self._watch())

    async def close(self) -> None:
        await cancel_all([self._watcher, self._check])

    def note_success(self, task: Task) -> None:
        """It shows what kind of model this is, and so how to check it."""
        self._check_kinds = CHECK_KINDS[task]
        self._failed_requests = 0

    def note_failure(self) -> None:
        self._failed_requests += 1
        if self.is_up and self._failed_requests >= MAX_FAILURES:
            self._start_check()

    def note_wait(self, since: float) -> None:
        """A request has waited long. That proves nothing, since its prompt may be long too.

        The check has all the time that a busy upstream may be silent for, since on a server that
        takes one request at a time it waits behind that prompt.
        """
        is_watched = self._watcher and not self._watcher.done()
        is_due = time.monotonic() > self._checked_at + DOUBT_SECONDS
        if self.is_up and is_watched and is_due and self._connection.output_at < since:
            self._start_check(self._silence_seconds)

    @property
    def silent_seconds(self) -> float:
        """For how long a check has been under way with no output to it or to any request."""
        is_waiting = self._check and not self._check.done()
        if is_waiting and self._connection.output_at < self._check_started:
            return time.monotonic() - self._check_started
        return 0

    async def is_sound(self) -> bool:
        """Whether it answers a plain request just now."""
        done, _ = await asyncio.wait([self._start_check()], timeout=CHECK_SECONDS)
        return bool(done) and self.is_up

    def _start_check(self, seconds: float = CHECK_SECONDS) -> asyncio.Task[None]:
        is_stale = time.monotonic() > self._checked_at + CHECK_VALID_SECONDS
        if not self._check or (self._check.done() and is_stale):
            self._check_started = time.monotonic()
            self._check = asyncio.create_task(self._run_check(seconds))
        return self._check

    async def find_fault(self, seconds: float = CHECK_SECONDS) -> AttemptError | None:
        """Makes a health check."""
        seconds = min(seconds, self._silence_seconds)
        first, *others = self._check_kinds
        failure = await self._ask(first, seconds)
        if not failure or failure.is_requests_fault or failure.status == 429:
            return None
        for kind in others if failure.may_be_requests_fault else ():
            if not await self._ask(kind, seconds):
                return None
        return failure

    async def _run_check(self, seconds: float) -> None:
        failure = await self.find_fault(seconds)
        if failure and failure.is_silence and not self.silent_seconds:
            failure = None  # it is busy with other requests, which it answers
        self._checked_at = time.monotonic()
        self._has_failed_check = failure is not None
        self._failed_requests = 0
        if failure:
            self._take_out(f"a health check got {failure}")

    async def _ask(self, kind: str, seconds: float) -> AttemptError | None:
        provider = self._provider
        attempt: Attempt = JsonAttempt(_require_json, seconds)
        if kind in POOLING_BODIES:
            call = provider.pooling(kind, POOLING_BODIES[kind])
        else:
            request = Request(prompts=[PROMPTS[kind]], max_tokens=provider.fewest_tokens)
            call = (
                None if any(provider.unmet(request)) else provider.build(request, self.listing)[:2]
            )
            attempt = StreamAttempt(provider.reader(request, ""), _Discard(), seconds)
        if not call:
            return AttemptError(f"no route for {kind} in its API")
        try:
            await attempt.run(provider, self._connection, call[0], msgspec.json.encode(call[1]), {})
        except AttemptError as failure:
            return failure
        return None

    async def _watch(self) -> None:
        while True:
            is_suspect = self._failed_probes or not self.is_up
            await asyncio.sleep(SICK_PROBE_SECONDS if is_suspect else PROBE_SECONDS)
            await self._probe()

    async def _probe(self, *, weight: int = 1) -> None:
        started = time.monotonic()
        if cause := await self._list_models():
            self._failed_probes += weight
            if self._failed_probes >= MAX_FAILURES:
                self._take_out(cause)
            return
        self._failed_probes = 0
        seconds = time.monotonic() - started
        # Noise only ever adds to a round trip, so a shorter one is believed at once.
        self.round_trip = min(seconds, 0.7 * (self.round_trip or seconds) + 0.3 * seconds)
        if not self.is_up and time.monotonic() >= self._cooled_at:
            if self._has_failed_check:
                await self._start_check()
            if not self._has_failed_check:
                log.info("The upstream %s is back", self._url)
                self.is_up = True

    async def _list_models(self) -> str | None:
        """Returns what is wrong. A key may be one that can chat, but not list models."""
        try:
            status, listing = await self._provider.probe(self._get)
        except (aiohttp.ClientError, OSError) as error:
            return type(error).__name__
        if listing and listing.server == "ollama" and not listing.context:  # it has been unloaded
            listing = listing._replace(context=self.listing.context)
        self.listing = listing or self.listing
        return f"status {status}" if status >= 500 and status != 501 else None

    async def _get(self, path: str) -> tuple[int, bytes]:
        async with asyncio.timeout(PROBE_TIMEOUT_SECONDS), self._connection.get(path) as response:
            return response.status, await read_up_to(response, MAX_LIST_BYTES)

    def _take_out(self, cause: str) -> None:
        if self.is_up:
            log.warning("The upstream %s is out of use until it is back: %s", self._url, cause)
        self.is_up = False
        self.cause = cause
        self._cooled_at = time.monotonic() + COOLING_SECONDS
