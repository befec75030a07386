"""Whether an upstream is in use. Only our own checks can put it out of use, so no client can."""

import asyncio
import logging
import time

import aiohttp
import msgspec

from briskgate.gateway.models.remote.attempt import Attempt, JsonAttempt, StreamAttempt, read_up_to
from briskgate.gateway.models.remote.chunks import Chunk
from briskgate.gateway.models.remote.connection import OLLAMAS_LOADED, Connection
from briskgate.gateway.models.remote.listing import Listing, read_listing, read_loaded_context
from briskgate.gateway.models.remote.refusals import RefusalError
from briskgate.protocol import Task
from briskgate.tasks import cancel_all

log = logging.getLogger(__name__)

CHECK_SECONDS = 5  # for the whole of a check
MAX_LIST_BYTES = 4 * 2**20
PROBE_SECONDS = 5
SICK_PROBE_SECONDS = 1
MAX_FAILURES = 3  # in a row
COOLING_SECONDS = 3
TRIAL_SECONDS = 30
TRIAL_VALID_SECONDS = 1
DOUBT_SECONDS = 5  # after a trial, long waits bring no other for so long
ONE_TOKEN = {"max_tokens": 1, "stream": True}
TRIALS: dict[str, dict[str, object]] = {
    "chat/completions": {"messages": [{"role": "user", "content": "Hi"}], **ONE_TOKEN},
    "completions": {"prompt": "Hi", **ONE_TOKEN},
    "embeddings": {"input": ["Hi"]},
    "rerank": {"query": "Hi", "documents": ["Hi"]},
}
TRIAL_PATHS: dict[Task | None, list[str]] = {
    "generate": ["chat/completions", "completions"],  # it may have no template
    "embed": ["embeddings"],
    "rerank": ["rerank"],
    None: list(TRIALS),
}


class _Discard:
    is_whole = True

    def on_chunk(self, chunk: Chunk) -> None:
        """That the upstream speaks is all that a trial asks."""


def _require_json(reply: bytes) -> None:
    if not reply.lstrip().startswith((b"{", b"[")):
        raise ValueError("it is not JSON")


class Health:
    """A probe lists the upstream's models, which is free. A trial asks it for one token."""

    def __init__(
        self,
        connection: Connection,
        url: str,
        model: str,
        silence_seconds: float,
        task: Task | None,
    ) -> None:
        self.is_up = True
        self.round_trip = 0.0
        self.listing = Listing()  # the last that named the model
        self.cause = ""  # of its being out of use
        self._connection = connection
        self._url = url
        self._model = model
        self._trial_paths = TRIAL_PATHS[task]
        self._silence_seconds = silence_seconds
        self._failed_requests = 0
        self._failed_probes = 0
        self._has_failed_trial = False  # then only a trial brings it back
        self._cooled_at = 0.0
        self._trial: asyncio.Task[None] | None = None
        self._trial_started = 0.0
        self._tried_at = 0.0
        self._watcher: asyncio.Task[None] | None = None

    async def start(self) -> None:
        await self._probe(weight=MAX_FAILURES)
        if self.is_up:  # the first one's timing includes imports and handshakes
            await self._probe()
        self._watcher = asyncio.create_task(self._watch())

    async def close(self) -> None:
        await cancel_all([self._watcher, self._trial])

    def note_success(self, path: str) -> None:
        """It shows what kind of model this is, and so how to try it."""
        self._trial_paths = next(paths for paths in TRIAL_PATHS.values() if path in paths)
        self._failed_requests = 0

    def note_failure(self) -> None:
        self._failed_requests += 1
        if self.is_up and self._failed_requests >= MAX_FAILURES:
            self._start_trial()

    def note_wait(self, since: float) -> None:
        """A request has waited long. That proves nothing, since its prompt may be long too.

        The trial has all the time that a busy upstream may be silent for, since on a server that
        takes one request at a time it waits behind that prompt.
        """
        is_watched = self._watcher and not self._watcher.done()
        is_due = time.monotonic() > self._tried_at + DOUBT_SECONDS
        if self.is_up and is_watched and is_due and self._connection.output_at < since:
            self._start_trial(self._silence_seconds)

    @property
    def silent_seconds(self) -> float:
        """For how long a trial has been under way with no output to it or to any other request."""
        is_waiting = self._trial and not self._trial.done()
        if is_waiting and self._connection.output_at < self._trial_started:
            return time.monotonic() - self._trial_started
        return 0

    async def is_sound(self) -> bool:
        """Whether it answers a plain request just now."""
        done, _ = await asyncio.wait([self._start_trial()], timeout=TRIAL_SECONDS)
        return bool(done) and self.is_up

    def _start_trial(self, seconds: float = TRIAL_SECONDS) -> asyncio.Task[None]:
        is_stale = time.monotonic() > self._tried_at + TRIAL_VALID_SECONDS
        if not self._trial or (self._trial.done() and is_stale):
            self._trial_started = time.monotonic()
            self._trial = asyncio.create_task(self._try(seconds))
        return self._trial

    async def find_fault(self, seconds: float = TRIAL_SECONDS) -> RefusalError | None:
        """Makes a trial."""
        seconds = min(seconds, self._silence_seconds)
        first, *others = self._trial_paths
        refusal = await self._ask(first, seconds)
        if not refusal or refusal.is_requests_fault or refusal.status == 429:
            return None
        for path in others if refusal.may_be_requests_fault else ():
            if not await self._ask(path, seconds):
                return None
        return refusal

    async def _try(self, seconds: float) -> None:
        refusal = await self.find_fault(seconds)
        if refusal and refusal.is_silence and not self.silent_seconds:
            refusal = None  # it is busy with other requests, which it answers
        self._tried_at = time.monotonic()
        self._has_failed_trial = refusal is not None
        self._failed_requests = 0
        if refusal:
            self._take_out(f"a trial request got {refusal}")

    async def _ask(self, path: str, seconds: float) -> RefusalError | None:
        body = {"model": self._model, **TRIALS[path]}
        attempt: Attempt = JsonAttempt(_require_json, seconds)
        if "stream" in body:
            attempt = StreamAttempt(_Discard(), seconds)
        try:
            await attempt.run(self._connection, path, msgspec.json.encode(body), {})
        except RefusalError as refusal:
            return refusal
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
            if self._has_failed_trial:
                await self._start_trial()
            if not self._has_failed_trial:
                log.info("The upstream %s is back", self._url)
                self.is_up = True

    async def _list_models(self) -> str | None:
        """Returns what is wrong. A key may be one that can chat, but not list models."""
        try:
            status, body = await self._get("models")
        except (aiohttp.ClientError, OSError) as error:
            return type(error).__name__
        listing = read_listing(body, self._model) or self.listing
        if listing.server == "ollama":
            listing = listing._replace(context=await self._loaded_context() or self.listing.context)
        self.listing = listing
        return f"status {status}" if status >= 500 and status != 501 else None

    async def _loaded_context(self) -> int | None:
        """A proxy before Ollama may not pass this path on, which is no sign of ill health."""
        try:
            _, body = await self._get(OLLAMAS_LOADED)
        except (aiohttp.ClientError, OSError):
            return None
        return read_loaded_context(body, self._model)

    async def _get(self, path: str) -> tuple[int, bytes]:
        async with asyncio.timeout(CHECK_SECONDS), self._connection.get(path) as response:
            return response.status, await read_up_to(response, MAX_LIST_BYTES)

    def _take_out(self, cause: str) -> None:
        if self.is_up:
            log.warning("The upstream %s is out of use until it is back: %s", self._url, cause)
        self.is_up = False
        self.cause = cause
        self._cooled_at = time.monotonic() + COOLING_SECONDS
