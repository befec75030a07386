"""Joins the scheduler, a runner and the samplers into one step."""

from typing import NamedTuple

from briskgate.engine.blocks import BlockPool
from briskgate.engine.scheduler import Scheduler
from briskgate.engine.sequence import Sequence
from briskgate.protocol import Counters, Failure, Frame, Generate, Token
from briskgate.runners.runner import Runner
from briskgate.runners.sampling import NonFiniteLogitsError, Sampler


class Job(NamedTuple):
    request: Generate
    sequence: Sequence
    sampler: Sampler


class Worker:
    def __init__(self, runner: Runner, step_tokens: int, max_batch: int) -> None:
        pool = BlockPool(runner.facts.kv_blocks, runner.facts.block_tokens)
        self._runner, self._scheduler = runner, Scheduler(pool, step_tokens, max_batch)
        self._jobs: dict[int, Job] = {}
        self._steps = self._computed_tokens = 0

    @property
    def is_idle(self) -> bool:
        return not self._jobs

    def start(self, request: Generate) -> None:
        sequence = Sequence(request.id, list(request.prompt))
        self._jobs[request.id] = Job(request, sequence, Sampler(request))
        self._scheduler.add(sequence)

    def stop(self, id_: int) -> None:
        if job := self._jobs.pop(id_, None):  # a cancel can cross with the last token
            self._scheduler.remove(job.sequence)

    def step(self) -> Frame:
        tokens: list[Token] = []
        failures: list[Failure] = []
        batch = self._scheduler.schedule()
        if batch.spans:
            logits = self._runner.forward(batch)
            self._steps += 1
            self._computed_tokens += sum(len(span.tokens) for span in batch.spans)
            for sequence, row in zip(self._scheduler.commit(batch), logits, strict=True):
                request, _, sampler = self._jobs[sequence.id]
                try:
                    token, logprobs = sampler.choose(row)
                except NonFiniteLogitsError:
                    failures.append(
                        Failure(request.id, "The model produced NaN or infinite logits.")
                    )
                    self.stop(request.id)
                    continue
                sequence.tokens.append(token)
                last = token in request.end_tokens or sampler.generated == request.max_tokens
                tokens.append(Token(request.id, token, logprobs, sequence.cached_tokens or 0, last))
                if last:
                    self.stop(request.id)
        return Frame(tokens, failures, self._counters())

    def _counters(self) -> Counters:
        return Counters(
            running=len(self._scheduler.running),
            waiting=len(self._scheduler.waiting),
            kv_blocks_used=self._scheduler.pool.used,
            steps=self._steps,
            computed_tokens=self._computed_tokens,
            preemptions=self._scheduler.preemptions,
        )
