"""Joins the scheduler, a runner and the samplers into one step."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from briskgate.engine.blocks import BlockPool
from briskgate.engine.scheduler import Scheduler
from briskgate.engine.sequence import Sequence
from briskgate.protocol import ContextStore, Counters, Failure, Frame, Generate, Token
from briskgate.runners.runner import Runner
from briskgate.runners.sampling import NonFiniteLogitsError, Sampler

if TYPE_CHECKING:
    from briskgate.worker.context_cache import ContextCache


class Job(NamedTuple):
    request: Generate
    sequence: Sequence
    sampler: Sampler


class Worker:
    def __init__(self, runner: Runner, step_tokens: int, max_batch: int) -> None:
        facts, self._runner = runner.facts, runner
        pool = BlockPool(facts.kv_blocks, facts.block_tokens, reuse=facts.batching)
        self._scheduler = Scheduler(pool, step_tokens, max_batch if facts.batching else 1)
        self._jobs: dict[int, Job] = {}
        self._context: ContextCache | None = None
        self._steps = self._computed_tokens = 0

    @property
    def is_idle(self) -> bool:
        """There is nothing to do until a message comes, or `wake` is called."""
        return self._scheduler.is_idle

    def share_context(self, store: ContextStore, wake: Callable[[], None]) -> None:
        from briskgate.worker.context_cache import ContextCache  # Redis's client is slow to import

        self._context = ContextCache(store, self._runner, self._scheduler, wake)

    def start(self, request: Generate) -> None:
        public_blocks = request.public_tokens // self._runner.facts.block_tokens
        sequence = Sequence(
            request.id, list(request.prompt), request.scope, public_blocks, request.is_spare
        )
        self._jobs[request.id] = Job(request, sequence, Sampler(request))
        if not (self._context and self._context.restore(sequence)):
            self._scheduler.add(sequence)

    def stop(self, id_: int) -> None:
        if not (job := self._jobs.pop(id_, None)):  # a cancel can cross with the last token
            return
        if self._context:
            if self._context.abandon(job.sequence):
                return
            self._context.save(job.sequence)
        self._scheduler.remove(job.sequence)

    def close(self) -> None:
        if self._context:
            self._context.close()

    def step(self) -> Frame:
        outcomes: list[Token | Failure] = []
        if self._context:
            self._context.catch_up()
        batch = self._scheduler.schedule()
        if batch.spans:
            started = time.perf_counter()
            try:
                logits = self._runner.forward(batch)
            except MemoryError as error:  # nothing is committed, so the others just try again
                longest = max(self._scheduler.running, key=lambda sequence: len(sequence.tokens))
                outcomes.append(self._fail(longest.id, str(error) or "Out of memory."))
            else:
                tokens = sum(len(span.tokens) for span in batch.spans)
                self._steps += 1
                self._computed_tokens += tokens
                if self._context:
                    self._context.pace.note_step(tokens, time.perf_counter() - started)
                due = zip(self._scheduler.commit(batch), logits, strict=True)
                outcomes = [self._advance(self._jobs[sequence.id], row) for sequence, row in due]
        return Frame(
            [each for each in outcomes if isinstance(each, Token)],
            [each for each in outcomes if isinstance(each, Failure)],
            self._counters(),
            self._context.take_events() if self._context else {},
        )

    def _advance(self, job: Job, logits: np.ndarray) -> Token | Failure:
        request, sequence, sampler = job
        try:
            token, logprobs = sampler.choose(logits)
        except NonFiniteLogitsError:
            advice = (
                " Serve it with a wider --dtype." if self._runner.facts.dtype == "float16" else ""
            )
            return self._fail(request.id, f"The model produced NaN or infinite logits.{advice}")
        sequence.tokens.append(token)
        last = token in request.end_tokens or sampler.generated == request.max_tokens
        if last:
            self.stop(request.id)
        elif self._context and sampler.generated == 1:  # the prompt need not wait for the reply
            self._context.save(sequence)
        return Token(request.id, token, logprobs, sequence.cached_tokens or 0, last)

    def _fail(self, id_: int, reason: str) -> Failure:
        self.stop(id_)
        return Failure(id_, reason)

    def _counters(self) -> Counters:
        return Counters(
            running=len(self._scheduler.running),
            waiting=len(self._jobs) - len(self._scheduler.running) - len(self._scheduler.spare),
            kv_blocks_used=self._scheduler.pool.used,
            steps=self._steps,
            computed_tokens=self._computed_tokens,
            preemptions=self._scheduler.preemptions,
        )
