"""The exchange for embeddings or a ranking, and the reading of what upstreams answer."""

import math
from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise
from typing import Generic, TypeVar

import msgspec

from briskgate.chat.messages import Json
from briskgate.gateway.models.remote.attempt import JsonAttempt, OnOutput
from briskgate.gateway.models.remote.exchange import Exchange, Sender
from briskgate.gateway.models.remote.provider import Outgoing, Provider, to_vector
from briskgate.gateway.models.remote.upstream import Upstream
from briskgate.gateway.models.remote.upstreams import Upstreams
from briskgate.gateway.pooling import Embedding, Input, Ranking, RerankRequest, Vector
from briskgate.gateway.request import Need, guess_tokens
from briskgate.telemetry.trace import current_trace

Result = TypeVar("Result")


class PoolingExchange(Exchange[JsonAttempt[Result]], Generic[Result]):
    def __init__(
        self,
        upstreams: Upstreams,
        eligible: list[Upstream],
        sender: Sender,
        path: str,
        body: Callable[[], Json],
        read: Callable[[Provider, bytes], Result],
    ) -> None:
        """`read` raises ValueError for a reply that does not answer the request."""
        super().__init__(upstreams, eligible, sender, "embed" if path == "embeddings" else "rerank")
        self._path = path
        self._body = body
        self._read = read
        self._attempts: list[tuple[JsonAttempt[Result], Outgoing]] = []

    async def result(self) -> Result:
        await self.run()
        attempt, outgoing = next(each for each in self._attempts if each[0].has_output)
        if outgoing.dropped_fields:
            current_trace().facts["dropped_fields"] = ", ".join(outgoing.dropped_fields)
        return attempt.result

    def _request_for(self, upstream: Upstream) -> Outgoing:
        given = self._body()
        body = {k: v for k, v in given.items() if k.casefold() not in upstream.drop}
        if not (call := upstream.provider.pooling(self._path, body)):
            problem = f"The {upstream.provider.dialect} API has no route for {self._path}."
            raise Need("model", problem=problem).refusal("")
        return Outgoing(*call, [name.casefold() for name in given.keys() - body.keys()])

    def _new_attempt(
        self, upstream: Upstream, outgoing: Outgoing, on_output: OnOutput
    ) -> JsonAttempt[Result]:
        read = partial(self._read, upstream.provider)
        attempt = JsonAttempt(read, self._upstreams.silence_seconds, on_output)
        self._attempts.append((attempt, outgoing))
        return attempt


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    total_tokens: int | None = None

    def tokens_or(self, guess: int) -> int:
        return max(0, self.prompt_tokens or self.total_tokens or guess)


class _Vector(msgspec.Struct):
    embedding: msgspec.Raw  # each is decoded alone, which lets other threads run between them
    index: int = 0  # Gemini leaves out a zero


class _Vectors(msgspec.Struct):
    data: list[_Vector]
    usage: _Usage | None = None


class _Score(msgspec.Struct):
    index: int
    relevance_score: float | None = None
    score: float | None = None  # in SGLang's bare list


class _Scores(msgspec.Struct):
    results: list[_Score] | None = None
    data: list[_Score] | None = None  # Voyage's name for them
    usage: _Usage | None = None


def read_embeddings(inputs: list[Input], provider: Provider, reply: bytes) -> list[Embedding]:
    """An upstream counts a request's tokens as a whole, so they are shared out by length."""
    vectors, stated = provider.read_vectors(reply) or _read_vectors(reply)
    if len(vectors) != len(inputs) or len(set(map(len, vectors))) != 1:
        raise ValueError("a vector is missing, or has another length")
    ends = list(accumulate(map(guess_tokens, inputs), initial=0))
    total = stated or ends[-1]
    shares = (
        total * stop // ends[-1] - total * start // ends[-1] for start, stop in pairwise(ends)
    )
    return list(map(Embedding, vectors, shares))


def _read_vectors(reply: bytes) -> tuple[list[Vector], int]:
    answer = msgspec.json.decode(reply, type=_Vectors)
    indexes = sorted(each.index for each in answer.data)
    if any(indexes) and indexes != list(range(len(indexes))):  # some servers give no indexes
        raise ValueError("the indexes are not those of the inputs")
    vectors = [to_vector(each.embedding) for each in sorted(answer.data, key=lambda v: v.index)]
    return vectors, (answer.usage or _Usage()).tokens_or(0)


def read_ranking(request: RerankRequest, _: Provider, reply: bytes) -> Ranking:
    answer: _Scores | list[_Score] = msgspec.json.decode(reply, type=_Scores | list[_Score])
    if isinstance(answer, list):
        answer = _Scores(answer)
    scores = {}
    for each in answer.results or answer.data or ():
        score = each.score if each.relevance_score is None else each.relevance_score
        if score is None or each.index not in range(len(request.documents)):
            raise ValueError("a result has no score, or no document")
        scores[each.index] = score
    if len(scores) < min(request.top_n or math.inf, len(request.documents)):
        raise ValueError("a result is missing")
    return Ranking(scores, (answer.usage or _Usage()).tokens_or(request.guess_prompt_tokens()))
