"""The worker of a pooling model: each step takes whatever has come, with no wait for more."""

import time
from collections.abc import Callable, Iterator
from itertools import accumulate, pairwise
from typing import cast

import numpy as np

from briskgate.protocol import (
    Counters,
    Failure,
    Frame,
    Generate,
    PoolingFacts,
    Texts,
    Token,
    Working,
)
from briskgate.runners.pooling.runner import PoolingRunner, Text


class PoolingWorker:
    """The gateway cuts a request into batches, each a step's tokens or a single text."""

    def __init__(
        self, runner: PoolingRunner, send: Callable[[Working], None] = lambda _: None
    ) -> None:
        self._runner = runner
        self._send = send
        self._step_tokens = cast(PoolingFacts, runner.facts.pooling).step_tokens
        self._waiting: dict[int, Generate] = {}  # oldest first
        self._was_passed_over = False  # the oldest, in the last step
        self._steps = 0
        self._computed_tokens = 0

    @property
    def is_idle(self) -> bool:
        return not self._waiting

    def start(self, request: Generate) -> None:
        self._waiting[request.id] = request

    def stop(self, id_: int) -> None:
        self._waiting.pop(id_, None)

    def step(self, _has_mail: Callable[[], bool]) -> Frame:
        if not (chosen := self._schedule()):
            return Frame([], [], self._counters())
        self._send(Working([request.id for request in chosen], time.perf_counter()))
        texts = [list(_split(request)) for request in chosen]
        try:
            results = self._runner.forward([text for each in texts for text in each])
        except MemoryError as error:
            failed = [Failure(request.id, str(error), "fault") for request in chosen]
            return Frame([], failed, self._counters())
        self._steps += 1
        self._computed_tokens += sum(len(request.prompt) for request in chosen)

        tokens = []
        failures = []
        for request, (start, stop) in zip(chosen, _bounds(list(map(len, texts))), strict=True):
            if np.isfinite(rows := results[start:stop]).all():
                tokens.append(Token(request.id, 0, None, 0, 0, True, False, pooled=rows.tobytes()))
            else:
                failures.append(Failure(request.id, "The model gave NaN or infinity.", "fault"))
        return Frame(tokens, failures, self._counters(), batch_size=len(results))

    def close(self) -> None:
        """It holds nothing that would outlast the process."""

    def _schedule(self) -> list[Generate]:
        """The shortest go first, so that a query passes a bulk job. But the oldest is never passed
        over twice running, so that a bulk job still moves under a flood of queries."""
        if not (oldest := next(iter(self._waiting.values()), None)):
            return []
        order = sorted(self._waiting.values(), key=lambda request: len(request.prompt))
        if self._was_passed_over:
            order.sort(key=lambda request: request is not oldest)
        totals = accumulate(len(request.prompt) for request in order)
        chosen = order[: max(1, sum(total <= self._step_tokens for total in totals))]
        for request in chosen:
            del self._waiting[request.id]
        self._was_passed_over = oldest.id in self._waiting
        return chosen

    def _counters(self) -> Counters:
        return Counters(
            waiting=len(self._waiting), steps=self._steps, computed_tokens=self._computed_tokens
        )


def _split(request: Generate) -> Iterator[Text]:
    texts = cast(Texts, request.texts)
    for start, stop in _bounds(texts.lengths):
        yield Text(request.prompt[start:stop], texts.types[start:stop])


def _bounds(lengths: list[int]) -> Iterator[tuple[int, int]]:
    return pairwise(accumulate(lengths, initial=0))
