"""Loads a checkpoint onto the integer kernels and runs batches through them."""

import logging
import math
from collections import Counter
from pathlib import Path

import numpy as np

from briskgate.engine.batch import Batch, Span
from briskgate.hashing import digest, source_digest
from briskgate.protocol import Load, ModelFacts, Plan
from briskgate.runners.checkpoint import Checkpoint
from briskgate.runners.context import fit_context
from briskgate.runners.cpu import families
from briskgate.runners.cpu.bit_widths import choose_bit_widths
from briskgate.runners.cpu.compiler import kernel_version, load_kernels
from briskgate.runners.cpu.forward import ForwardPass
from briskgate.runners.cpu.kernels import jit
from briskgate.runners.cpu.kernels.attention import BUNDLE
from briskgate.runners.cpu.kernels.kv_cache import BLOCK_TOKENS, page_length
from briskgate.runners.cpu.kernels.memory import aligned_zeros
from briskgate.runners.cpu.kernels.step import TILE_FIELDS, Step
from briskgate.runners.cpu.packing import pack_decoder
from briskgate.runners.cpu.padding import head_width
from briskgate.runners.cpu.program import Program
from briskgate.runners.cpu.rounding import bits_of
from briskgate.runners.cpu.weight_file import open_weights

log = logging.getLogger(__name__)

HERE = Path(__file__).parent
PACKING_SOURCES = [
    HERE / name
    for name in ("families", "packing.py", "padding.py", "rounding.py", "kernels/groups.py")
]


class CpuRunner:
    def __init__(self, folder: Path, load: Load, plan: Plan) -> None:
        cache_dir = Path(load.cache_dir)
        checkpoint = Checkpoint(folder)
        decoder = families.describe(checkpoint)
        if decoder.context < checkpoint.config.get("max_position_embeddings", 0):
            log.warning("Past %d tokens this model needs --quantization none", decoder.context)
        self._share = decoder.heads // decoder.kv_heads

        block = (len(decoder.layers), decoder.kv_heads, page_length(head_width(decoder.head_size)))
        block_bytes = math.prod(block) * np.dtype(np.int16).itemsize
        context = fit_context(
            load.max_context, plan.kv_bytes, decoder.context, BLOCK_TOKENS, block_bytes
        )
        self._cache = aligned_zeros((plan.kv_bytes // block_bytes, *block), np.int16)

        widths = choose_bit_widths(decoder, 4 if plan.quantization == "4bit" else 8)
        packing = digest(checkpoint.digest(cache_dir), source_digest(*PACKING_SOURCES), widths)
        path = cache_dir / "weights" / f"{packing}.packed"
        self.weights = open_weights(path, lambda: pack_decoder(decoder, widths))

        forward = ForwardPass(decoder, self.weights, self._cache, context, load.step_tokens)
        self._pass, self._max_rows = forward, load.step_tokens
        self._program = Program(
            load_kernels(cache_dir),
            forward.body,
            forward.head,
            load.threads,
            forward.scratch_length,
        )
        weight_types: Counter[str] = Counter()
        for array in self.weights.values():
            weight_types[f"int{bits_of(array)}" if array.dtype.names else array.dtype.name] += (
                array.nbytes
            )
        self.facts = ModelFacts(
            fingerprint=digest(packing, kernel_version(), source_digest(HERE), jit.target()),
            runner="cpu",
            device="cpu",
            kernels=jit.instruction_set(),
            threads=load.threads,
            dtype=self.weights["final_norm"].dtype.name,
            quantization="4bit" if "int4" in weight_types else "8bit",
            weight_bytes=weight_types.total(),
            weight_types=dict(weight_types),
            vocab_size=decoder.vocab_size,
            context=context,
            block_tokens=BLOCK_TOKENS,
            kv_blocks=len(self._cache),
            kv_bytes=self._cache.nbytes,
        )
        self.forward(Batch([Span([0], 0, [0], 1)]))  # pages the weights in before any request

    def forward(self, batch: Batch) -> np.ndarray:
        for source, target in batch.copies:
            self._cache[target] = self._cache[source]
        step = make_step(batch.spans, self._share, self._pass.segment)
        if step.rows > self._max_rows:  # the kernels check no bounds
            raise ValueError(f"{step.rows} tokens in a step made for {self._max_rows}")
        self._program.run(step)
        return self._pass.take_logits(step.outputs)

    def read_blocks(self, blocks: list[int]) -> list[bytes]:
        return [self._cache[block].tobytes() for block in blocks]

    def write_block(self, block: int, contents: memoryview) -> None:
        self._cache[block] = np.frombuffer(contents, np.int16).reshape(self._cache.shape[1:])


def make_step(spans: list[Span], share: int, segment: int) -> Step:
    tokens: list[int] = []
    positions: list[int] = []
    table_starts: list[int] = []
    tables: list[int] = []
    output_rows: list[int] = []
    tiles: list[int] = []
    for span in spans:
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
    return Step(
        rows=len(tokens),
        tokens=np.array(tokens, np.int64),
        positions=np.array(positions, np.int64),
        table_starts=np.array(table_starts, np.int64),
        tables=np.array(tables, np.int64),
        outputs=len(output_rows),
        output_rows=np.array(output_rows, np.int64),
        tiles=len(tiles) // TILE_FIELDS,
        tile_list=np.array(tiles, np.int64),
    )
