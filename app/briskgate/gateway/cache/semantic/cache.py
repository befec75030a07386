"""The semantic cache. It holds questions, each under the key of its reply in the response cache."""

import asyncio
import contextvars
import logging
from collections.abc import Callable, Collection
from typing import NamedTuple

from msgspec.structs import replace

from briskgate.chat.messages import Chat, Text
from briskgate.errors import RequestError, StartupError
from briskgate.gateway.cache import keys
from briskgate.gateway.cache.semantic.index import (
    QuestionIndex,
    Tags,
    are_related,
    nearest,
    tags_of,
)
from briskgate.gateway.cache.semantic.question import Match, Question, rank_matches
from briskgate.gateway.cache.semantic.wording import Wording, read_wording
from briskgate.gateway.cache.stored import StoredValues
from briskgate.gateway.models.backend import Backend, Job, PoolingJob
from briskgate.gateway.offload import offload
from briskgate.gateway.pooling import EmbedRequest
from briskgate.hashing import digest
from briskgate.tasks import cancel_all
from briskgate.telemetry.metrics import LookupOutcome, Metrics
from briskgate.telemetry.trace import Timed, current_trace

log = logging.getLogger(__name__)

MAX_CHARACTERS = 4000  # of a question. Encoders take fewer
ENCODER_SECONDS = 0.1
UPSTREAM_ENCODER_SECONDS = 0.5
KEEPING_SECONDS = 2  # no request waits for that
FOLLOW_SECONDS = 1
PAGE = 128  # questions read from the store at once: about a millisecond of work


class Asked(NamedTuple):
    """A request's last message, which could be matched by its meaning."""

    text: str
    context: str
    wording: Wording
    tags: Tags
    job: PoolingJob
    question: Question | None = None  # if it has been encoded


class SemanticCache:
    """Each replica has its own index, which follows the questions that all of them store."""

    def __init__(
        self,
        find_encoder: Callable[[], Backend],
        stored: StoredValues[Question],
        index: QuestionIndex,
        metrics: Metrics,
    ) -> None:
        self.stored = stored
        self._find_encoder = find_encoder  # a reload may replace it
        self._index = index
        self._lookups = metrics.semantic_lookups
        self._keeping: dict[asyncio.Task[None], Tags] = {}
        self._cursor = 0.0
        self._reading: asyncio.Task[bool] | None = None
        self._following: asyncio.Task[None] | None = None
        self._is_encoder_failing = False
        metrics.semantic_entries.set_function(index.__len__)

    @property
    def _encoder(self) -> Backend:
        return self._find_encoder()

    def start(self) -> None:
        """Call it once the encoder has started."""
        if not self._encoder.can("embed"):
            raise StartupError(
                f"--semantic-model is {self._encoder.name}, which gives no embeddings."
            )
        self._following = asyncio.create_task(self._follow())

    async def close(self) -> None:
        await cancel_all([self._following, self._reading])
        await self.stored.close()

    async def find(self, job: Job, backend: Backend) -> tuple[Asked | None, list[Match]]:
        """The question, unless it cannot be kept, and the matches that pass, the nearest first.

        The encoder runs now only if an earlier question has enough of the same words.
        """
        if backend.entry.cache_matching != "semantic" or not (text := _last_question(job)):
            return None, []
        if len(text) > MAX_CHARACTERS:
            self.count(backend, "too_long")
            return None, []
        with Timed("match"):
            context = await offload(_context, job, backend)
            wording = read_wording(text)
            own_job = PoolingJob(job.scope, job.policy, has_fallback=True)
            asked = Asked(text, context, wording, tags_of(context, wording), own_job)
            return await self._search(asked, backend) if job.policy.read else (asked, [])

    def keep(
        self, key: str, asked: Asked, backend: Backend, user_tags: Collection[str]
    ) -> asyncio.Task[None]:
        """Stores the question of a finished reply. A related one that comes now waits for that."""

        async def store() -> None:
            if question := asked.question or await self._encode(asked, backend, KEEPING_SECONDS):
                await self.stored.put(key, question, user_tags)
                self._index.add(key, question)

        task = asyncio.create_task(store(), context=contextvars.Context())
        self._keeping[task] = asked.tags
        task.add_done_callback(self._keeping.pop)
        return task

    def count(self, backend: Backend, outcome: LookupOutcome) -> None:
        self._lookups.labels(backend.name, outcome).inc()

    async def _search(self, asked: Asked, backend: Backend) -> tuple[Asked | None, list[Match]]:
        seconds = ENCODER_SECONDS if self._encoder.is_local else UPSTREAM_ENCODER_SECONDS
        arriving = [task for task, tags in self._keeping.items() if are_related(asked.tags, tags)]
        await asyncio.wait([self._read_news(), *arriving], timeout=seconds)
        if not (related := self._index.related(asked.tags)):
            self.count(backend, "distant")
            current_trace().facts["semantic_miss"] = "unrelated"
            return asked, []
        # In a context of its own, or the encoder's stages would pass for the request's.
        encoding = self._encode(asked, backend, seconds)
        if not (question := await asyncio.create_task(encoding, context=contextvars.Context())):
            return asked, []
        earlier = await self._fetch(nearest(related, question))
        crowding = self._index.crowding(question)
        near = rank_matches(question, earlier, backend.entry.semantic_threshold, crowding)
        matches = [match for match in near if not match.objection]
        if not matches:
            self.count(backend, "guarded" if near else "distant")
            current_trace().facts["semantic_miss"] = str(near[0].objection) if near else "threshold"
        return asked._replace(question=question), matches

    async def _encode(self, asked: Asked, backend: Backend, seconds: float) -> Question | None:
        encoder = self._encoder
        request = EmbedRequest(inputs=[asked.text])
        try:
            async with asyncio.timeout(seconds), encoder.use():
                (embedding,) = await encoder.embed(request, [0], asked.job)
                self._is_encoder_failing = False
                return Question.of(
                    asked.context, asked.wording, encoder.fingerprint, embedding.vector
                )
        except TimeoutError:
            cause = "it is slow, or is loading"
        except RequestError as error:
            cause = error.code or "it refuses"
        if cause == "context_length_exceeded":
            self.count(backend, "too_long")
            return None
        self.count(backend, "encoder_failed")
        if not self._is_encoder_failing:
            log.warning("The semantic cache misses while %s fails: %s", encoder.name, cause)
        self._is_encoder_failing = True
        return None

    async def _fetch(self, candidates: list[str]) -> dict[str, Question]:
        if (found := await self.stored.get_many(candidates)) is None:
            return {}
        for key in set(candidates) - found.keys():  # they have been deleted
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


def _context(job: Job, backend: Backend) -> str:
    """A digest of all but the text of the question."""
    chat = job.request.chat or Chat([])
    *earlier, last = chat.messages
    blank = replace(last, parts=[], is_list=False)
    request = replace(job.request, prompts=[replace(chat, messages=[*earlier, blank])])
    return digest(keys.reply_key(job._replace(request=request), backend))
