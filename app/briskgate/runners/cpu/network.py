"""Packed weights, a KV cache and the kernels, joined into something that runs batches."""

import math
from typing import NamedTuple

import numpy as np

from briskgate.engine.batch import Batch
from briskgate.runners.cpu.compiler import Execute
from briskgate.runners.cpu.decoder import Decoder
from briskgate.runners.cpu.forward import ForwardPass
from briskgate.runners.cpu.kernels.attention import BUNDLE
from briskgate.runners.cpu.kernels.kv_cache import page_length
from briskgate.runners.cpu.kernels.memory import aligned_zeros
from briskgate.runners.cpu.kernels.step import TILE_FIELDS, Step
from briskgate.runners.cpu.padding import head_width
from briskgate.runners.cpu.program import Program


class Machine(NamedTuple):
    execute: Execute
    threads: int


class Capacity(NamedTuple):
    blocks: int
    context: int
    rows: int  # in a step


class Network:
    def __init__(
        self,
        decoder: Decoder,
        weights: dict[str, np.ndarray],
        machine: Machine,
        capacity: Capacity,
        *,
        keeps_inputs: bool = False,
    ) -> None:
        self.cache = aligned_zeros((capacity.blocks, *_block_shape(decoder)), np.int16)
        self.ops = ops = ForwardPass(
            decoder, weights, self.cache, capacity.context, capacity.rows, keeps_inputs=keeps_inputs
        )
        self._program = Program(
            machine.execute, ops.body, ops.head, machine.threads, ops.scratch_length
        )
        self._share = decoder.heads // decoder.kv_heads
        self._max_rows = capacity.rows

    def forward(self, batch: Batch) -> np.ndarray:
        for source, target, *_ in (*batch.copies, *batch.forks):
            self.cache[target] = self.cache[source]
        step = make_step(batch, self._share, self.ops.segment)
        if step.rows > self._max_rows:  # the kernels check no bounds
            raise ValueError(f"{step.rows} tokens in a step made for {self._max_rows}")
        self._program.run(step)
        return self.ops.take_logits(step.outputs)


def block_bytes(decoder: Decoder) -> int:
    return math.prod(_block_shape(decoder)) * np.dtype(np.int16).itemsize


def _block_shape(decoder: Decoder) -> tuple[int, int, int]:
    return len(decoder.layers), decoder.kv_heads, page_length(head_width(decoder.head_size))


def make_step(batch: Batch, share: int, segment: int) -> Step:
    tokens: list[int] = []
    positions: list[int] = []
    table_starts: list[int] = []
    tables: list[int] = []
    output_rows: list[int] = []
    tiles: list[int] = []
    for span in batch.spans:
        first, count = len(tokens), len(span.tokens)
        tokens += span.tokens
        positions += range(span.start, span.start + count)
        table_starts += [len(tables)] * count
        tables += span.blocks
        end = (first + count) * share
        for index in range((span.start + count - 1) // segment + 1):
            for query in range(first * share, end, BUNDLE):
                tiles += query, min(BUNDLE, end - query), index
        output_rows += range(first + count - span.outputs, first + count)
    places = np.array(positions, np.int64)
    return Step(
        rows=len(tokens),
        tokens=np.array(tokens, np.int64),
        positions=places,
        horizons=places,
        types=np.zeros(len(tokens), np.int64),
        table_starts=np.array(table_starts, np.int64),
        tables=np.array(tables, np.int64),
        outputs=len(output_rows),
        output_rows=np.array(output_rows, np.int64),
        tiles=len(tiles) // TILE_FIELDS,
        tile_list=np.array(tiles, np.int64),
        forks=len(batch.forks),
        fork_list=np.array(batch.forks, np.int64),
    )
