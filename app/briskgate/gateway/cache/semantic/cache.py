"""The semantic cache. It holds questions, each under the key of its reply in the response cache."""

import asyncio
import contextvars
import json
import logging
from typing import NamedTuple

from msgspec.structs import replace

from briskgate.chat.messages import Chat, Text, to_json
from briskgate.errors import InvalidRequestError, RequestError, StartupError
from briskgate.gateway.cache import keys
from briskgate.gateway.cache.semantic.index import QuestionIndex
from briskgate.gateway.cache.semantic.question import Match, Question, rank_matches
from briskgate.gateway.cache.stored import StoredValues
from briskgate.gateway.models.backend import Backend, Job, PoolingJob
from briskgate.gateway.offload import offload
from briskgate.gateway.pooling import EmbedRequest
from briskgate.hashing import digest
from briskgate.telemetry.metrics import LookupOutcome, Metrics
from briskgate.telemetry.trace import Timed, current_trace

log = logging.getLogger(__name__)

MAX_CHARACTERS = 4000  # of a question. Encoders take fewer
ENCODER_SECONDS = 0.1
UPSTREAM_ENCODER_SECONDS = 0.5
FOLLOW_SECONDS = 1
PAGE = 128  # questions read from the store at once: about a millisecond of work


class Asked(NamedTuple):
    question: Question | None  # None if the request cannot be matched by its meaning
    matches: list[Match] = []  # noqa: RUF012  (that passed the guards, the nearest first)


class SemanticCache:
    """Each replica has its own index, which follows the questions that all of them store."""

    def __init__(
        self,
        encoder: Backend,
        stored: StoredValues[Question],
        index: QuestionIndex,
        metrics: Metrics,
    ) -> None:
        self.stored = stored
        self._encoder = encoder
        self._index = index
        self._lookups = metrics.semantic_lookups
        self._unstored: dict[str, Question] = {}  # whose replies are still being made
        self._cursor = 0.0
        self._reading: asyncio.Task[bool] | None = None
        self._following: asyncio.Task[None] | None = None
        self._is_encoder_failing = False
        metrics.semantic_entries.set_function(index.__len__)

    def start(self) -> None:
        """Call it once the encoder has started."""
        if not self._encoder.can("embed"):
            raise StartupError(
                f"--semantic-model is {self._encoder.name}, which gives no embeddings."
            )
        self._following = asyncio.create_task(self._follow())

    async def close(self) -> None:
        tasks = [task for task in (self._following, self._reading) if task]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self.stored.close()

    async def ask(self, job: Job, backend: Backend) -> Asked:
        if backend.entry.cache_matching != "semantic" or not (text := _last_question(job)):
            return Asked(None)
        with Timed("match"):
            news = self._read_news()  # while the encoder works
            question = await self._encode(text, job, backend)
            if not (question and job.policy.read):
                return Asked(question)
            await asyncio.shield(news)
            threshold = backend.entry.semantic_threshold
            earlier = await self._fetch(self._index.candidates(question, threshold))
            near = rank_matches(question, earlier, threshold)
        matches = [match for match in near if not match.objection]
        if near and not matches:
            current_trace().facts["semantic_guard"] = str(near[0].objection)
        if not matches:
            self.count(backend, "guarded" if near else "distant")
        return Asked(question, matches)

    def count(self, backend: Backend, outcome: LookupOutcome) -> None:
        self._lookups.labels(backend.name, outcome).inc()

    def expect(self, key: str, question: Question) -> None:
        """Lets it be found from now on, so that it is known by the time its reply ends."""
        self._unstored[key] = question
        self._index.add(key, question)

    async def settle(self, key: str, *, is_kept: bool) -> None:
        """Ends what `expect` began."""
        question = self._unstored.get(key)
        try:
            if question and is_kept:
                await self.stored.put(key, question)
            else:
                self._index.discard(key)
        finally:
            self._unstored.pop(key, None)

    async def _encode(self, text: str, job: Job, backend: Backend) -> Question | None:
        if len(text) > MAX_CHARACTERS:
            self.count(backend, "too_long")
            return None
        encoder = self._encoder
        seconds = UPSTREAM_ENCODER_SECONDS if encoder.entry.upstreams else ENCODER_SECONDS
        own_job = PoolingJob(job.scope, job.policy, may_wait=False)

        async def embed() -> tuple[str, bytes]:
            async with asyncio.timeout(seconds), encoder.use():
                (embedding,) = await encoder.embed(EmbedRequest(inputs=[text]), [0], own_job)
                return encoder.fingerprint, embedding.vector

        try:  # in a context of its own, or its stages would pass for the request's
            fingerprint, vector = await asyncio.create_task(embed(), context=contextvars.Context())
        except (RequestError, TimeoutError) as error:
            self._note_failure(error, backend)
            return None
        self._is_encoder_failing = False
        return Question.of(await offload(_context, job, backend, fingerprint), text, vector)

    def _note_failure(self, error: Exception, backend: Backend) -> None:
        code = error.code if isinstance(error, RequestError) else None
        if code == "context_length_exceeded" or isinstance(error, InvalidRequestError):
            self.count(backend, "too_long")
            return
        self.count(backend, "encoder_failed")
        if not self._is_encoder_failing:
            cause = code or ("it was slow" if isinstance(error, TimeoutError) else "it refused")
            log.warning("The semantic cache misses while %s fails: %s", self._encoder.name, cause)
        self._is_encoder_failing = True

    async def _fetch(self, candidates: list[str]) -> dict[str, Question]:
        found = {key: self._unstored[key] for key in candidates if key in self._unstored}
        wanted = [key for key in candidates if key not in found]
        if wanted and (stored := await self.stored.get_many(wanted)) is not None:
            found |= stored
            for key in set(wanted) - stored.keys() - self._unstored.keys():  # they were deleted
                self._index.discard(key)
        return found

    async def _follow(self) -> None:
        while True:
            self._index.discard_expired(8 * PAGE)
            has_more = await asyncio.shield(self._read_news())
            await asyncio.sleep(0 if has_more else FOLLOW_SECONDS)

    def _read_news(self) -> asyncio.Task[bool]:
        """One read at a time, of what has been stored since the last. It says if there is more."""

        async def read() -> bool:
            page = await self.stored.scan(self._cursor, PAGE)
            for key, question in page.values.items():
                self._index.add(key, question)
            self._cursor = page.cursor
            return page.is_full

        if not self._reading or self._reading.done():
            self._reading = asyncio.create_task(read(), context=contextvars.Context())
        return self._reading


def _last_question(job: Job) -> str | None:
    if not ((chat := job.request.chat) and chat.messages and chat.opens_reply):
        return None
    last = chat.messages[-1]
    is_text = all(isinstance(part, Text) for part in last.parts)
    return last.content.strip() if last.role == "user" and is_text else None


def _context(job: Job, backend: Backend, encoder_fingerprint: str) -> str:
    """A digest of all but the text of the question."""
    chat = job.request.chat or Chat([])
    *earlier, last = chat.messages
    written = {k: v for k, v in json.loads(last.written or "{}").items() if k != "content"}
    blank = replace(last, parts=[], written=to_json(written))
    request = replace(job.request, prompts=[replace(chat, messages=[*earlier, blank])])
    return digest(encoder_fingerprint, keys.reply_key(job._replace(request=request), backend))
