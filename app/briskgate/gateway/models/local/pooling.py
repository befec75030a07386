"""Embeds and reranks on this gateway's own workers."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from briskgate.errors import InvalidRequestError
from briskgate.gateway.models.backend import PoolingJob
from briskgate.gateway.models.local.sequences import pooling_sequences
from briskgate.gateway.offload import offload, on_thread
from briskgate.gateway.pooling import (
    FLOAT_BYTES,
    Embedding,
    EmbedRequest,
    Ranking,
    RerankRequest,
    Vector,
    floats,
    with_unit_length,
)
from briskgate.gateway.prompt.pooling_encoder import EncodedText, PoolingEncoder
from briskgate.pool.dispatch import Dispatcher
from briskgate.pool.in_flight import TokenQueue
from briskgate.telemetry.trace import Timed

INLINE_TOKENS = 1000  # more are tokenized on a thread, so that streams keep flowing
BATCHES_PER_WORKER = 2  # of one request, in flight: one running, and one ready to follow it


class LocalPooling:
    def __init__(self, encoder: PoolingEncoder, dispatcher: Dispatcher, workers: int) -> None:
        self._encoder = encoder
        self._dispatcher = dispatcher
        self._window = BATCHES_PER_WORKER * workers

    async def embed(
        self, request: EmbedRequest, places: list[int], job: PoolingJob
    ) -> list[Embedding]:
        pooling = self._encoder.pooling
        if (request.dimensions or 0) > pooling.dimensions:
            message = (
                f"dimensions is {request.dimensions}, and this model has {pooling.dimensions}."
            )
            raise InvalidRequestError(message, param="dimensions")
        encode = partial(self._encoder.encode_inputs, request, places)
        texts = await self._encode(request, encode, job)
        vectors = await self._run(texts, job.scope)
        if request.dimensions and request.dimensions < pooling.dimensions:
            run = on_thread if len(vectors) > 16 else offload
            vectors = await run(_shortened, vectors, request.dimensions, pooling.is_normalized)
        return [Embedding(each, len(text.ids)) for each, text in zip(vectors, texts, strict=True)]

    async def rerank(self, request: RerankRequest, job: PoolingJob) -> Ranking:
        texts = await self._encode(request, partial(self._encoder.encode_pairs, request), job)
        logits = await self._run(texts, job.scope)
        scores = {index: _relevance(floats(each)) for index, each in enumerate(logits)}
        truncated = frozenset(index for index, text in enumerate(texts) if text.is_cut)
        return Ranking(scores, sum(len(text.ids) for text in texts), truncated)

    async def _encode(
        self,
        request: EmbedRequest | RerankRequest,
        encode: Callable[[], list[EncodedText]],
        job: PoolingJob,
    ) -> list[EncodedText]:
        """A full queue refuses before the work of tokenizing is done, and again after it."""
        self._dispatcher.check_room(job.scope, 1, may_wait=not job.has_fallback)
        with Timed("tokenize"):
            is_long = await offload(request.guess_prompt_tokens) > INLINE_TOKENS
            texts = await on_thread(encode) if is_long else encode()
        self._dispatcher.check_room(job.scope, 1, may_wait=not job.has_fallback)
        return texts

    async def _run(self, texts: list[EncodedText], scope: str) -> list[Vector]:
        """Only a few of a request's batches are in flight at once, so requests take turns."""
        pooling = self._encoder.pooling
        order = sorted(range(len(texts)), key=lambda index: len(texts[index].ids))  # pads least
        sequences = pooling_sequences([texts[i] for i in order], scope, pooling.step_tokens)
        waiter = TokenQueue()
        results: dict[int, bytes] = {}  # by sequence, in the order of submission
        running = 0
        try:
            while True:
                while running < self._window and (sequence := next(sequences, None)):
                    results[sequence.id] = b""
                    self._dispatcher.submit(sequence, waiter)
                    running += 1
                if not running:
                    break
                token = await waiter.next()
                running -= 1
                results[token.id] = token.pooled
        finally:
            for id_ in [id_ for id_, result in results.items() if not result]:
                self._dispatcher.cancel(id_)
            waiter.note_stages()

        joined = b"".join(results.values())
        size = pooling.dimensions * FLOAT_BYTES
        vectors = [b""] * len(texts)
        for row, index in enumerate(order):
            vectors[index] = joined[row * size : (row + 1) * size]
        return vectors


def _shortened(vectors: list[Vector], dimensions: int, is_normalized: bool) -> list[Vector]:
    cut = [vector[: dimensions * FLOAT_BYTES] for vector in vectors]
    return list(map(with_unit_length, cut)) if is_normalized else cut


def _relevance(logits: Sequence[float]) -> float:
    """From 0 to 1: the sigmoid of one logit, or the second label's share of two."""
    logit = logits[0] if len(logits) == 1 else logits[1] - logits[0]
    return 1 / (1 + math.exp(min(-logit, 700)))
