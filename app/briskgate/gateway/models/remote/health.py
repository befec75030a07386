"""Whether an upstream is in use. Only our own checks can put it out of use, so no client can."""

import asyncio
import logging
import time
from contextlib import suppress

import aiohttp
import msgspec

from briskgate.gateway.models.remote.attempt import Attempt, JsonAttempt, StreamAttempt, read_up_to
from briskgate.gateway.models.remote.chunks import Chunk
from briskgate.gateway.models.remote.connection import Connection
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


class _ListedModel(msgspec.Struct):
    id: str
    max_model_len: int | None = None


class _ModelList(msgspec.Struct):
    data: list[_ListedModel]


class _Discard:
    is_whole = True

    def on_chunk(self, chunk: Chunk) -> None:
        """That the upstream speaks is all that a trial asks."""


async def _require_json(reply: bytes) -> None:
    if not reply.lstrip().startswith((b"{", b"[")):
        raise RefusalError("its reply is not JSON")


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
        self.max_model_len: int | None = None
        self._connection = connection
        self._url = url
        self._model = model
        self._trial_paths = TRIAL_PATHS[task]
        self._trial_seconds = min(silence_seconds, TRIAL_SECONDS)
        self._failed_requests = 0
        self._failed_probes = 0
        self._has_failed_trial = False  # then only a trial brings it back
        self._cooled_at = 0.0
        self._trial: asyncio.Task[None] | None = None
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

    async def is_sound(self) -> bool:
        """Whether it answers a plain request just now."""
        await asyncio.wait([self._start_trial()])
        return self.is_up

    def _start_trial(self) -> asyncio.Task[None]:
        is_stale = time.monotonic() > self._tried_at + TRIAL_VALID_SECONDS
        if not self._trial or (self._trial.done() and is_stale):
            self._trial = asyncio.create_task(self._try())
        return self._trial

    async def find_fault(self) -> RefusalError | None:
        """Makes a trial."""
        first, *others = self._trial_paths
        refusal = await self._ask(first)
        if not refusal or refusal.is_requests_fault or refusal.status == 429:
            return None
        for path in others if refusal.may_be_requests_fault else ():
            if not await self._ask(path):
                return None
        return refusal

    async def _try(self) -> None:
        refusal = await self.find_fault()
        self._tried_at = time.monotonic()
        self._has_failed_trial = refusal is not None
        self._failed_requests = 0
        if refusal:
            self._take_out(f"a trial request got {refusal}")

    async def _ask(self, path: str) -> RefusalError | None:
        body = {"model": self._model, **TRIALS[path]}
        attempt: Attempt = JsonAttempt(_require_json, self._trial_seconds)
        if "stream" in body:
            attempt = StreamAttempt(_Discard(), self._trial_seconds)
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
            async with asyncio.timeout(CHECK_SECONDS), self._connection.get("models") as response:
                body = await read_up_to(response, MAX_LIST_BYTES)
        except (aiohttp.ClientError, OSError) as error:
            return type(error).__name__
        with suppress(ValueError, RecursionError):
            for listed in msgspec.json.decode(body, type=_ModelList).data:
                if listed.id == self._model:
                    self.max_model_len = listed.max_model_len
        is_failing = response.status >= 500 and response.status != 501
        return f"status {response.status}" if is_failing else None

    def _take_out(self, cause: str) -> None:
        if self.is_up:
            log.warning("The upstream %s is out of use until it is back: %s", self._url, cause)
        self.is_up = False
        self._cooled_at = time.monotonic() + COOLING_SECONDS
