"""Packed weights, a KV cache and the kernels, joined into something that runs batches."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from briskgate.engine.batch import Batch, Fork, Span
from briskgate.runners.cpu.builder import Builder, Limits, Phase, Weights
from briskgate.runners.cpu.cache_layout import Cache
from briskgate.runners.cpu.compiler import Execute, load_kernels, load_matmul
from briskgate.runners.cpu.kernels.attention import BUNDLE, segment_length
from briskgate.runners.cpu.kernels.kv_cache import BLOCK_TOKENS
from briskgate.runners.cpu.kernels.step import TILE_FIELDS, Step
from briskgate.runners.cpu.model import Model
from briskgate.runners.cpu.program import Program
from briskgate.runners.cpu.shortlist import Shortlist
from briskgate.runners.cpu.team import Team


class Machine(NamedTuple):
    execute: Execute
    threads: int
    routine_for: Callable[[np.dtype], int]  # the address of the matmul for a layout of weights

    @classmethod
    def load(cls, cache_dir: Path, threads: int) -> Self:
        return cls(load_kernels(cache_dir), threads, partial(load_matmul, cache_dir))


class Capacity(NamedTuple):
    blocks: int
    context: int
    rows: int  # in a step


class Network:
    def __init__(
        self,
        model: Model,
        weights: Weights,
        machine: Machine,
        capacity: Capacity,
        *,
        keeps_inputs: bool = False,
    ) -> None:
        cache = Cache(model.cache_layout, capacity.blocks)
        limits = Limits(capacity.rows, capacity.context, segment_length(model.context))
        self._clear_gaps = cache.clear_gaps
        self.cache = cache.blocks
        self.state_blocks = cache.layout.state_blocks
        self.ops = Builder(
            weights,
            model.hidden_size,
            model.eps,
            cache,
            limits,
            machine.routine_for,
            keeps_inputs=keeps_inputs,
        )
        self._model = model
        self._execute = machine.execute
        self._team = Team(machine.threads)
        self._programs: dict[tuple[tuple[Phase, ...], bool], Program] = {}
        self._heads: dict[tuple[int, str], Phase] = {}
        model.add_ops(self.ops)
        self._body = tuple(self.ops.phases)
        self._logits = model.head.logits(self.ops)
        self.phases = (*self._body, self._head(model.vocab_size))  # of a plain pass
        self._shortlist = Shortlist(model.head, self.ops) if "shortlist" in weights else None
        if model.mtp:
            self._draft_body = self.ops.start_phase()
            self._hidden = model.mtp.hidden(self.ops)
            model.mtp.add_draft_ops(self.ops, model.embedding, len(model.blocks))

    def forward(self, batch: Batch) -> np.ndarray:
        for source, target, *_ in (*batch.copies, *batch.forks):
            self.cache[target] = self.cache[source]
        groups = self.ops.groups
        max_rows, _, segment = self.ops.limits
        all_rows = make_step(batch.spans, groups, segment, batch.forks)
        if all_rows.rows > max_rows:  # the kernels check no bounds
            raise ValueError(f"{all_rows.rows} tokens in a step made for {max_rows}")
        if any(len(span.state) != self.state_blocks for span in batch.spans):
            raise ValueError(f"Each span needs a state of {self.state_blocks} blocks")
        for span in batch.spans:
            for tokens, state in span.later_states.items():
                if tokens % BLOCK_TOKENS == 0:  # only there can it become a snapshot
                    self._clear_gaps(state)
        output_rows = all_rows
        if any(span.outputs < len(span.tokens) for span in batch.spans):
            output_rows = make_step(batch.spans, groups, segment, only_outputs=True)
        adapters = [span.adapter for span in batch.spans if span.adapter]
        program = partial(self._program, *self._body, has_adapters=bool(adapters))
        shortlist = None if any(each.changes_head for each in adapters) else self._shortlist
        if shortlist and shortlist.takes(batch.top_logits, output_rows.rows):
            program(shortlist.phase).run(all_rows, output_rows)
            shortlist.learn(output_rows.rows)
        else:
            program(self._head(batch.vocab_size)).run(all_rows, output_rows)
        return self._read_logits(batch, output_rows)

    def draft(self, batch: Batch, hidden: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        step = make_step(batch.spans, self.ops.groups, self.ops.limits.segment)
        self._hidden[: step.rows] = hidden
        self._program(self._draft_body, self._head(batch.vocab_size, "mtp.norm")).run(step, step)
        return self._read_logits(batch, step), self._hidden[: step.rows].copy()

    def last_hidden(self, state: list[int]) -> np.ndarray:
        return self.ops.cache.read_state(len(self._model.blocks), state)

    def _head(self, vocab_size: int | None, norm: str = "head.norm") -> Phase:
        whole = self._model.vocab_size
        key = (min(vocab_size or whole, whole), norm)
        if key not in self._heads:
            self._heads[key] = self.ops.start_phase()
            self._model.head.add_ops(self.ops, *key)
        return self._heads[key]

    def _program(self, *phases: Phase, has_adapters: bool = False) -> Program:
        if (key := (phases, has_adapters)) not in self._programs:
            self._programs[key] = Program(
                self._execute,
                phases,
                self._team,
                self.ops.scratch_length,
                has_adapters=has_adapters,
            )
        return self._programs[key]

    def _read_logits(self, batch: Batch, step: Step) -> np.ndarray:
        return self._model.head.read_logits(self._logits[: step.rows])[:, : batch.vocab_size]


def make_step(
    spans: Sequence[Span],
    groups: Sequence[int],
    segment: int,
    forks: Sequence[Fork] = (),
    *,
    only_outputs: bool = False,
) -> Step:
    """`groups` are the sizes of GQA group to make tilings for."""
    tokens: list[int] = []
    positions: list[int] = []
    adapters: list[int] = []
    source_rows: list[int] = []
    table_starts: list[int] = []
    tables: list[int] = []
    state_sources: list[int] = []
    state_targets: list[int] = []
    tilings: list[list[int]] = [[] for _ in groups]
    rows_so_far = 0
    for span in spans:
        rows_so_far += len(span.tokens)
        count = span.outputs if only_outputs else len(span.tokens)
        if not count:
            continue
        first = len(tokens)
        stop = span.start + len(span.tokens)
        tokens += span.tokens[-count:]
        positions += range(stop - count, stop)
        adapters += [span.adapter.address if span.adapter else 0] * count
        source_rows += range(rows_so_far - count, rows_so_far)
        table_starts += [len(tables)] * count
        tables += span.blocks
        if span.state and not only_outputs:
            starts = _add_state_tables(span, tables)
            state_sources += starts[:-1]
            state_targets += starts[1:]
        for group, tiles in zip(groups, tilings, strict=True):
            end = (first + count) * group
            for index in range((stop - 1) // segment + 1):
                for query in range(first * group, end, BUNDLE):
                    tiles += query, min(BUNDLE, end - query), index
    places = np.array(positions, np.int64)
    return Step(
        rows=len(tokens),
        tokens=np.array(tokens, np.int64),
        positions=places,
        horizons=places,
        types=np.zeros(len(tokens), np.int64),
        adapters=np.array(adapters, np.int64),
        source_rows=np.array(source_rows, np.int64),
        table_starts=np.array(table_starts, np.int64),
        tables=np.array(tables, np.int64),
        state_sources=np.array(state_sources, np.int64),
        state_targets=np.array(state_targets, np.int64),
        tile_starts=np.cumsum([0, *(len(tiles) // TILE_FIELDS for tiles in tilings)]),
        tiles=np.array([field for tiles in tilings for field in tiles], np.int64),
        forks=len(forks),
        fork_list=np.array(forks, np.int64),
    )


def _add_state_tables(span: Span, tables: list[int]) -> list[int]:
    """Returns where the table starts of its state before the span, and after each of its tokens."""
    starts = [len(tables)]
    tables += span.state
    for count, state in sorted(span.later_states.items()):
        starts += [len(tables)] * (count - span.start + 1 - len(starts))
        tables += state
    return starts + starts[:1] * (len(span.tokens) + 1 - len(starts))
