"""A model that this gateway's own workers run."""

import asyncio
import contextlib
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, NamedTuple

from msgspec.structs import asdict

from briskgate.errors import StartupError
from briskgate.gateway.events import Usage
from briskgate.gateway.generation import Generation
from briskgate.gateway.models.backend import Checked, Job, PoolingJob, Prefill, Preview, Status
from briskgate.gateway.models.local.decoding import TokenDecoder
from briskgate.gateway.models.local.memory import MemoryBudget, memory_needed
from briskgate.gateway.models.local.pooling import LocalPooling
from briskgate.gateway.models.local.sequences import prefill_sequence, reply_sequences
from briskgate.gateway.models.local.slot import ModelSlot
from briskgate.gateway.models.local.triage import needs_triage, triage, with_prose_tool
from briskgate.gateway.models.on_workers import OnWorkers
from briskgate.gateway.models.running import RunningGenerations
from briskgate.gateway.offload import offload, on_thread
from briskgate.gateway.output.detokenizer import Detokenizer
from briskgate.gateway.output.pipeline import Pipeline
from briskgate.gateway.output.sections import SectionReader
from briskgate.gateway.pooling import Embedding, EmbedRequest, Ranking, RerankRequest
from briskgate.gateway.prompt.encoder import EncodedPrompt, Encoder
from briskgate.gateway.prompt.structure.checker import SchemaChecker
from briskgate.gateway.prompt.structure.grammar import Structure
from briskgate.gateway.request import Request
from briskgate.pool.dispatch import Dispatcher
from briskgate.pool.pool import Pool
from briskgate.pool.process import WorkerProcess
from briskgate.protocol import Generate, Load, ModelFacts, Sampling, Task
from briskgate.settings import ModelEntry
from briskgate.telemetry.metrics import Metrics
from briskgate.telemetry.trace import Timed, current_trace

PREFILL_SECONDS = 30  # by then its user has long stopped typing


class EncodedRequest(NamedTuple):
    prompts: list[EncodedPrompt]
    sequences: list[Generate]  # one for each choice
    structure: Structure | None


class LocalBackend(OnWorkers[EncodedRequest]):
    def __init__(
        self,
        entry: ModelEntry,
        load: Load,
        budget: MemoryBudget,
        checker: SchemaChecker,
        metrics: Metrics,
    ) -> None:
        """All local models share the `budget` and the `checker`."""
        super().__init__(entry)
        self._pool = Pool(entry, load, metrics, self.gauges)
        self._checker = checker
        self._slot = ModelSlot(entry, self._pool, budget, metrics)
        self._metrics = metrics
        self._context_store = load.context_store
        self._running = RunningGenerations(self.name, metrics, "worker", load.context_store)
        self.has_started = asyncio.Event()
        self.gauges.add(metrics.model_memory, lambda: self._slot.memory_bytes, self.name)

    def _share(self, entry: ModelEntry, base: "LocalBackend") -> None:
        """In place of `__init__`, for a model that runs in another's workers."""
        super().__init__(entry)
        self._pool = base._pool
        self._checker = base._checker
        self._slot = base._slot
        self._running = RunningGenerations(self.name, base._metrics, "worker", base._context_store)
        self.has_started = asyncio.Event()

    def can_take(self, entry: ModelEntry) -> bool:
        if super().can_take(entry):
            return True
        plan = self._pool.plan
        if plan and set(plan.devices) != {"cpu"} and not (entry.upstreams or self.base):
            # A second copy would be planned on what the first leaves, and so could be a worse one.
            raise StartupError(f"{self.name} is on a GPU, so changing how it runs needs a restart.")
        return False

    @property
    def is_busy(self) -> bool:
        return super().is_busy or len(self._running) > 0

    async def check(self) -> Checked:
        plan = (await self._slot.check()).plan
        form = plan.dtype if plan.quantization == "none" else plan.quantization
        runner = "the CPU kernels" if plan.runner == "cpu" else "torch"
        summary = (
            f"to {plan.task}, on {', '.join(plan.devices)} with {runner} as {form} ({plan.reason})"
        )
        return Checked(summary, memory_needed(plan))

    async def pull(self) -> None:
        await self._slot.pull()

    async def start(self) -> None:
        await self._slot.start()
        self.has_started.set()

    async def close(self) -> None:
        await self._slot.close()
        await self._running.close()

    @property
    def is_ready(self) -> bool:
        return self.entry.lazy or self._pool.is_ready

    @property
    def workers(self) -> Sequence[WorkerProcess]:
        return self._pool.workers

    @property
    def task(self) -> Task | None:
        return self._slot.task

    @property
    def stated_context(self) -> int | None:
        return self._slot.context

    def status(self) -> Status:
        model = {
            "name": self.name,
            "task": self.task,
            "aliases": self.entry.aliases,
            "adapter": self.entry.adapter,
            "lazy": self.entry.lazy,
            "state": self._slot.state,
            "memory_bytes": self._slot.memory_bytes,
        }
        return Status(models=[model], workers=list(map(self._worker_status, self.workers)))

    def use(self) -> AbstractAsyncContextManager[None]:
        return self._slot.use()

    @property
    def fingerprint(self) -> str:
        return self._slot.loaded.fingerprint

    @property
    def context(self) -> int:
        return self._slot.loaded.facts.context

    @property
    def template_date(self) -> str | None:
        return self._encoder.template.date

    @property
    def default_sampling(self) -> Sampling | None:
        return self._encoder.sampling(Request(prompts=[""])) if self.task == "generate" else None

    def is_greedy(self, request: Request) -> bool:
        return self._encoder.sampling(request).is_greedy

    async def triage(self, job: Job) -> Job:
        encoder = self._encoder
        if not (self.entry.tool_triage and needs_triage(encoder, job.request)):
            return job
        self._check_room(job)
        await self._checked_structure(job.request)  # a bad schema is refused before any work
        return await triage(
            encoder, self._pool.dispatcher, job, self.prompt_budget(job.request), self._for_workers
        )

    async def encode(self, job: Job) -> EncodedRequest:
        encoder = self._encoder
        request = job.request
        self._check_room(job)  # before the work of tokenizing is done, and again after it
        budget = self.prompt_budget(request)
        structure = await self._checked_structure(request)
        with Timed("tokenize"):
            prompts = await encoder.encode(request, budget)
            prediction = await encoder.encode_prediction(request)
        grammar = structure.grammar if structure else None
        sequences = await offload(reply_sequences, encoder, job, prompts, grammar, prediction)
        return EncodedRequest(prompts, list(map(self._for_workers, sequences)), structure)

    def submit(self, job: Job, encoded: EncodedRequest) -> Generation:
        encoder = self._encoder
        dispatcher = self._pool.dispatcher
        prompts, sequences, structure = encoded
        request = job.request
        patience = self.first_token_seconds(job)
        self._check_room(job)
        if target_ms := self.entry.latency_target_ms:
            dispatcher.check_latency(sequences[0], target_ms / 1000)

        generation = Generation(
            request.choices,
            prompts[0].dropped_turns,
            prompt_tokens=sum(len(prompt.ids) for prompt in prompts),
            due=job.due,
            may_be_refused=bool(job.due or structure or patience),
        )
        triaged = job.triaged
        if triaged.is_apart:
            generation.emit(
                Usage(len(triaged.tokens), triaged.cached_tokens, triaged.restored_tokens)
            )
        echoes = [prompt.echo for prompt in prompts]
        spelled = structure.spelled_tokens if structure else frozenset()
        thought = None
        if (syntax := encoder.template.thoughts.syntax) and (start := prompts[0].thought):
            thought = (syntax, start)
            added = encoder.tokenizer.added_tokens
            spelled |= {added[each] for each in (syntax.opening, syntax.closing) if each in added}
        with_stops = encoder.with_template_stops(request)
        outline = sequences[0].outline  # with one, calls are read from the tokens and not the text
        pipeline = Pipeline(with_stops, generation, None if outline else structure, echoes, thought)
        for index, sequence in enumerate(sequences):
            at_start = prompts[index // request.n].is_blank
            detokenizer = Detokenizer(encoder.tokenizer.pieces, at_start=at_start, spelled=spelled)
            sections = SectionReader(outline, detokenizer, structure) if outline else None
            decoder = TokenDecoder(
                request, index, sequence, detokenizer, sections, pipeline, dispatcher, triaged
            )
            dispatcher.submit(sequence, decoder)
        self._slot.hold()
        self._running.add(
            job.scope, generation, self._run(pipeline, dispatcher, sequences, patience)
        )
        return generation

    async def preview(self, job: Job) -> Preview:
        prompt = await self._first_prompt(job.request)
        text = await offload(self._encoder.tokenizer.decode, prompt.ids)
        return Preview(self.name, len(prompt.ids), prompt.dropped_turns, text)

    async def _first_prompt(self, request: Request) -> EncodedPrompt:
        """That of triage, if there is to be any."""
        if self.entry.tool_triage and needs_triage(self._encoder, request):
            request = with_prose_tool(self._encoder, request)
        (prompt,) = await self._encoder.encode(request, self.prompt_budget(request))
        return prompt

    async def count_tokens(self, request: Request) -> int:
        return await offload(self._encoder.count, request)

    async def prefill(self, job: Job) -> Prefill:
        """The worker computes the prompt while it has nothing else to do."""
        encoder = self._encoder
        prompt = await self._first_prompt(job.request)
        token = None
        if encoder.facts.batching:
            sequence = self._for_workers(prefill_sequence(encoder, prompt.ids, job))
            with contextlib.suppress(TimeoutError):
                token = await asyncio.wait_for(self._pool.prefill(sequence), PREFILL_SECONDS)
        cached = token.cached_tokens if token else 0
        return Prefill(self.name, token is not None, len(prompt.ids), cached, prompt.dropped_turns)

    async def embed(
        self, request: EmbedRequest, places: list[int], job: PoolingJob
    ) -> list[Embedding]:
        return await self._pooling().embed(request, places, job)

    async def rerank(self, request: RerankRequest, job: PoolingJob) -> Ranking:
        return await self._pooling().rerank(request, job)

    @property
    def _encoder(self) -> Encoder:
        return self._slot.encoder

    def _for_workers(self, sequence: Generate) -> Generate:
        return sequence

    def _check_room(self, job: Job) -> None:
        choices = job.request.choices
        self._pool.dispatcher.check_room(job.scope, choices, may_wait=not job.has_fallback)

    def _pooling(self) -> LocalPooling:
        return LocalPooling(self._slot.pooling_encoder, self._pool.dispatcher, self.entry.workers)

    async def _checked_structure(self, request: Request) -> Structure | None:
        with Timed("tokenize"):
            run = on_thread if request.output.grammar else offload  # GBNF is slow to convert
            if structure := await run(self._encoder.structure, request):
                await self._checker.check(current_trace().tenant, structure.to_check)
        return structure

    async def _run(
        self,
        pipeline: Pipeline,
        dispatcher: Dispatcher,
        sequences: list[Generate],
        patience: float | None,
    ) -> None:
        try:
            await pipeline.wait(patience)
        finally:
            for sequence in sequences:
                dispatcher.cancel(sequence.id)
            self._slot.release()

    def _worker_status(self, worker: WorkerProcess) -> dict[str, Any]:
        plan = self._pool.plan
        identity = {
            "model": self.name,
            "pid": worker.pid,
            "state": worker.state,
            "reason": plan.reason if plan else None,
        }
        blank = dict.fromkeys(ModelFacts.__struct_fields__)
        facts = asdict(worker.facts) if worker.facts else blank
        return identity | facts | asdict(worker.counters)
