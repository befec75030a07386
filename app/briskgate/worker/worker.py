"""Joins the scheduler, a runner and the samplers into one step."""

import math
import time
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
from cachetools import TTLCache
from msgspec.structs import replace

from briskgate.engine.batch import Batch
from briskgate.engine.blocks import ROOT, BlockPool, salted
from briskgate.engine.scheduler import Scheduler
from briskgate.engine.sequence import Sequence
from briskgate.engine.states import return_points
from briskgate.errors import StartupError
from briskgate.protocol import (
    Adapter,
    ContextStore,
    Counters,
    Failure,
    FailureKind,
    Frame,
    Generate,
    Load,
    Scores,
    Sibling,
    Token,
    Working,
)
from briskgate.runners.constraint import Constraint, GrammarError, GrammarFaultError, Grammars
from briskgate.runners.runner import DeviceRunner, MtpRunner, Runner
from briskgate.runners.sampling import Drawn, NonFiniteLogitsError, Sampler, score
from briskgate.runners.sections import SectionGuard
from briskgate.runners.thinking import ThoughtGuard
from briskgate.worker.background import Background
from briskgate.worker.compilations import Compilations, Compiled
from briskgate.worker.context_cache import ContextCache
from briskgate.worker.drafts.drafter import Drafter
from briskgate.worker.drafts.passes import DraftRunner, MtpHead, SeparateModel
from briskgate.worker.lateness import seconds_to_first_token
from briskgate.worker.pace import Pace

Outputs = np.ndarray | list[Drawn]
ADAPTER_SECONDS = 600  # for which one that is unused stays loaded


class ActiveRequest(NamedTuple):
    request: Generate
    sequence: Sequence
    sampler: Sampler


class Worker:
    """A request waits for its grammar, then for stored KV, and then joins the scheduler."""

    def __init__(
        self,
        runner: Runner,
        load: Load,
        grammars: Grammars,
        background: Background,
        draft_runner: Runner | None = None,
        send: Callable[[Working], None] = lambda _: None,
    ) -> None:
        facts = runner.facts
        self._runner = runner
        self._send = send
        self._device_runner: DeviceRunner | None = None
        if isinstance(runner, DeviceRunner) and runner.samples_on_device:
            self._device_runner = runner
        pool = BlockPool(
            facts.kv_blocks,
            facts.block_tokens,
            reuse=facts.batching,
            state_blocks=facts.state_blocks,
        )
        self._scheduler = Scheduler(pool, load.step_tokens, load.max_batch if facts.batching else 1)
        self._step_seconds = load.step_seconds
        self._drafter: Drafter | None = None
        if load.speculation and facts.batch_invariant:  # else a guess could change the reply
            draft: DraftRunner | None = SeparateModel(draft_runner) if draft_runner else None
            if facts.has_mtp:
                draft = MtpHead(cast(MtpRunner, runner), self._scheduler)
            self._drafter = Drafter(load, facts, draft)
        self._grammars = grammars
        self._compilations = Compilations(grammars, background)
        self._background = background
        self._pace = Pace()
        self._context: ContextCache | None = None
        self._active: dict[int, ActiveRequest] = {}
        self._adapters = TTLCache[Adapter, object](math.inf, ADAPTER_SECONDS)
        self._last_started: ActiveRequest | None = None
        self._started: set[int] = set()  # the sequences that have had a step
        self._failures: list[Failure] = []
        self._scores: list[Scores] = []
        self._steps = 0
        self._computed_tokens = 0
        self._drafted = 0
        self._accepted = 0

    @property
    def is_idle(self) -> bool:
        """There is nothing to do until a message comes, or the background wakes it."""
        return self._scheduler.is_idle

    def share_context(self, store: ContextStore) -> None:
        self._context = ContextCache(
            store, self._runner, self._scheduler, self._background, self._pace
        )

    def start(self, request: Generate) -> None:
        self._last_started = self._new_request(request)
        self._activate(self._last_started)

    def start_sibling(self, sibling: Sibling) -> None:
        first = cast(ActiveRequest, self._last_started)
        active = self._new_request(sibling.of(first.request))
        size = self._runner.facts.block_tokens
        active.sequence.share_names(first.sequence, len(first.request.prompt) // size, size)
        self._activate(active)

    def stop(self, id_: int) -> None:
        if not (active := self._active.pop(id_, None)):  # a cancel can cross with the last token
            return
        self._started.discard(id_)
        if self._drafter:
            self._drafter.remove(active.sequence)
        request = active.request
        is_guarded = request.grammar or request.thinking or request.outline
        if is_guarded and not active.sampler.constraint:
            return  # it has not got as far as the scheduler
        if self._context:
            if self._context.abandon(active.sequence):
                return
            self._context.save(active.sequence)
        self._scheduler.remove(active.sequence)

    def forget(self, pattern: str) -> None:
        if self._drafter:
            self._drafter.forget(pattern)
        if self._context:
            self._context.forget(pattern)
        for _, sequence, _ in self._active.values():
            sequence.may_store &= not fnmatchcase(sequence.cache_salt, pattern)

    def step(self, has_mail: Callable[[], bool] = lambda: False) -> Frame:
        """Drafting gives way once `has_mail`, since that may be a prompt."""
        self._background.run_calls()
        self._refuse_the_late()
        is_short = self._scheduler.has_short_prompt
        tokens_in_time = self._pace.tokens_in(self._step_seconds, is_short=is_short)
        make_drafts = partial(self._drafter.draft, has_mail) if self._drafter else None
        batch = self._scheduler.schedule(tokens_in_time, make_drafts)
        batch_size = len(batch.spans) - sum(len(each.forks) for each in self._scheduler.due)
        tokens = self._run(batch) if batch.spans else []
        drafts = self._drafter.settle() if self._drafter else {}
        for proposed, accepted in drafts.values():
            self._drafted += proposed
            self._accepted += accepted
        failures = self._failures
        self._failures = []
        scores = self._scores
        self._scores = []
        events = self._context.take_events() if self._context else {}
        return Frame(tokens, failures, self._counters(), batch_size, events, drafts, scores)

    def close(self) -> None:
        self._background.drain()

    def _new_request(self, request: Generate) -> ActiveRequest:
        size = self._runner.facts.block_tokens
        sequence = Sequence(
            request.id,
            request.prompt + request.resumed,
            request.scope,
            request.public_tokens // size,
            request.is_spare,
            request.priority,
            request.epoch,
            may_store=request.may_store,
            root=salted(ROOT, Path(request.adapter.folder).name) if request.adapter else ROOT,
            limit=len(request.prompt) + request.max_tokens,
            unscored=range(len(request.prompt) - 1 if request.scores_prompt else 0),
        )
        if self._runner.facts.state_blocks:
            points = return_points(request.prompt, request.end_tokens, size, request.tool_steps)
            sequence.snapshot_points = points | {sequence.public_blocks}
        return ActiveRequest(request, sequence, Sampler(request))

    def _activate(self, active: ActiveRequest) -> None:
        request = active.request
        if adapter := request.adapter:
            try:
                loaded = self._adapters.get(adapter) or self._runner.load_adapter(adapter)
            except (StartupError, MemoryError) as error:
                self._failures.append(Failure(request.id, str(error), "fault"))
                return
            active.sequence.adapter = self._adapters[adapter] = loaded
        self._adapters.expire()
        self._active[request.id] = active
        if self._drafter and request.max_tokens > 1:
            self._drafter.add(*active)
        if grammar := request.grammar:
            self._compilations.ask(request.scope, grammar.lark, partial(self._constrain, active))
        elif request.thinking or request.outline:
            self._constrain(active, None)
        else:
            self._enqueue(active)

    def _constrain(self, active: ActiveRequest, compiled: Compiled | None) -> None:
        request = active.request
        if request.id not in self._active:
            return
        try:
            if isinstance(compiled, GrammarError):
                raise compiled
            tokenizer = self._grammars.tokenizer
            answer = Constraint(request, compiled, tokenizer) if compiled else None
            if request.outline:
                active.sampler.constrain(SectionGuard(request, request.outline, answer, tokenizer))
            elif request.thinking:
                active.sampler.constrain(ThoughtGuard(request, request.thinking, answer, tokenizer))
            elif answer:
                active.sampler.constrain(answer)
        except GrammarError as error:
            self._fail_grammar(request.id, error)
        else:
            self._enqueue(active)

    def _enqueue(self, active: ActiveRequest) -> None:
        if not (self._context and self._context.restore(active.sequence)):
            self._scheduler.add(active.sequence)

    def _refuse_the_late(self) -> None:
        for sequence in [*self._scheduler.running, *self._scheduler.waiting]:
            request, _, sampler = self._active[sequence.id]
            if request.start_by and not sampler.generated:
                wait = seconds_to_first_token(sequence, self._scheduler, self._pace, self._left)
                if time.perf_counter() + wait > request.start_by:
                    self._fail(request.id, f"It would wait {wait * 1e3:.0f} ms more.", "late")

    def _left(self, sequence: Sequence) -> int:
        """For want of better knowledge, a reply is taken to be half done."""
        request, _, sampler = self._active[sequence.id]
        total = max(2 * sampler.generated, request.sampling.min_tokens)
        return min(total, request.max_tokens) - sampler.generated

    def _run(self, batch: Batch) -> list[Token]:
        started = time.perf_counter()
        due = self._scheduler.due
        if new := [each.id for each in self._scheduler.running if each.id not in self._started]:
            self._started.update(new)
            self._send(Working(new, started))  # now, since its client may not outlast the step
        try:
            outputs = self._forward(batch, due)
        except MemoryError as error:  # nothing is committed, so the others just try again
            longest = max(self._scheduler.running, key=lambda sequence: len(sequence.tokens))
            self._fail(longest.id, str(error) or "Out of memory.")
            return []
        seconds = time.perf_counter() - started
        rows = sum(len(span.tokens) for span in batch.spans)
        self._scheduler.commit()
        guessed = sum(sequence.draft.rows for sequence in due)
        self._pace.note_step(rows, rows - guessed - len(due), seconds)
        if self._drafter:
            self._drafter.cost.note(rows, seconds)
        self._steps += 1
        self._computed_tokens += rows - guessed
        tokens = list[Token]()
        for sequence, to_score, to_choose in list(self._scheduler.outputs()):
            if positions := self._scheduler.scored.get(sequence):
                self._score(sequence, positions, cast(np.ndarray, outputs[to_score]))
            if not sequence.unread and (active := self._active.get(sequence.id)):
                tokens += self._follow_draft(active, outputs[to_choose])
        return tokens

    def _score(self, sequence: Sequence, positions: range, logits: np.ndarray) -> None:
        alternatives = self._active[sequence.id].request.sampling.logprobs or 0
        following = sequence.tokens[positions.start + 1 : positions.stop + 1]
        try:
            found = [score(*each, alternatives) for each in zip(logits, following, strict=True)]
        except NonFiniteLogitsError:
            self._fail_non_finite(sequence.id)
        else:
            self._scores.append(Scores(sequence.id, positions.start + 1, found))

    def _forward(self, batch: Batch, due: list[Sequence]) -> Outputs:
        if self._scheduler.scored:
            return self._runner.forward(batch)
        samplers = [self._active[each.id].sampler for each in due]
        if self._device_runner:
            return self._device_runner.sample(batch, samplers)
        wanted = [sampler.top_logits for sampler in samplers]
        batch.top_logits = max(wanted, default=0) if all(wanted) else 0
        return self._runner.forward(batch)

    def _follow_draft(self, active: ActiveRequest, outputs: Outputs) -> Iterator[Token]:
        """Choose tokens for as long as the draft has guessed them, and so computed what follows."""
        row: int | None = 0
        depth = 0
        while row is not None and (token := self._advance(active, outputs[row])):
            yield replace(token, is_drafted=True) if depth else token
            row = None if token.last else self._scheduler.accept(active.sequence, depth)
            self._computed_tokens += row is not None
            depth += 1

    def _advance(self, active: ActiveRequest, logits: np.ndarray | Drawn) -> Token | None:
        request, sequence, sampler = active
        try:
            token, logprobs = sampler.choose(logits)
        except NonFiniteLogitsError:
            self._fail_non_finite(request.id)
            return None
        except GrammarError as error:
            self._fail_grammar(request.id, error)
            return None
        sequence.tokens.append(token)
        is_predicted = bool(self._drafter and self._drafter.observe(sequence))
        is_closing = bool(sampler.constraint and sampler.constraint.is_closed)
        last = is_closing or token in request.end_tokens or sampler.generated == request.max_tokens
        cached = sequence.cached_tokens or 0
        restored = min(cached, sequence.restored_tokens)
        if last:
            self.stop(request.id)
        elif self._context and sampler.generated == 1:  # the prompt need not wait for the reply
            self._context.save(sequence)
        return Token(
            request.id,
            token,
            logprobs,
            cached,
            restored,
            last,
            is_closing,
            is_predicted,
            is_hurried=isinstance(sampler.constraint, ThoughtGuard | SectionGuard)
            and sampler.constraint.is_hurried,
        )

    def _fail(self, id_: int, reason: str, kind: FailureKind = "fault") -> None:
        self.stop(id_)
        self._failures.append(Failure(id_, reason, kind))

    def _fail_non_finite(self, id_: int) -> None:
        is_half = self._runner.facts.dtype == "float16"
        advice = " Serve it with a wider --dtype." if is_half else ""
        self._fail(id_, f"The model produced NaN or infinite logits.{advice}")

    def _fail_grammar(self, id_: int, error: GrammarError) -> None:
        self._fail(id_, str(error), "fault" if isinstance(error, GrammarFaultError) else "grammar")

    def _counters(self) -> Counters:
        running = len(self._scheduler.running)
        return Counters(
            running=running,
            waiting=len(self._active) - running - len(self._scheduler.spare),
            kv_blocks_used=self._scheduler.pool.used,
            steps=self._steps,
            computed_tokens=self._computed_tokens,
            preemptions=self._scheduler.preemptions,
            drafted_tokens=self._drafted,
            accepted_tokens=self._accepted,
            seconds_per_step=self._pace.seconds_per_step,
            seconds_per_token=self._pace.seconds_per_token or 0.0,
        )
