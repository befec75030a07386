"""Loads a checkpoint onto the integer kernels and runs batches through them."""

import logging
from collections import Counter
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from briskgate.engine.batch import Batch, Span
from briskgate.hashing import digest, source_digest
from briskgate.protocol import Load, ModelFacts, Plan
from briskgate.runners.checkpoint import Checkpoint
from briskgate.runners.context import fit_context
from briskgate.runners.cpu import families
from briskgate.runners.cpu.compiler import kernel_version, load_kernels
from briskgate.runners.cpu.kernels import jit
from briskgate.runners.cpu.kernels.groups import PAIRS
from briskgate.runners.cpu.kernels.kv_cache import BLOCK_TOKENS
from briskgate.runners.cpu.network import Capacity, Machine, Network, block_bytes
from briskgate.runners.cpu.preparation import prepare_weights
from briskgate.runners.cpu.rounding import bits_of
from briskgate.runners.cpu.weight_file import WeightFile

log = logging.getLogger(__name__)


class CpuRunner:
    def __init__(self, folder: Path, load: Load, plan: Plan) -> None:
        cache_dir = Path(load.cache_dir)
        checkpoint = Checkpoint(folder)
        decoder = families.describe(checkpoint)
        if decoder.context < checkpoint.config.get("max_position_embeddings", 0):
            log.warning("Past %d tokens this model needs --quantization none", decoder.context)
        context = fit_context(
            load.max_context, plan.kv_bytes, decoder.context, BLOCK_TOKENS, block_bytes(decoder)
        )
        capacity = Capacity(plan.kv_bytes // block_bytes(decoder), context, load.step_tokens)

        machine = Machine(load_kernels(cache_dir), load.threads)
        packed = prepare_weights(
            checkpoint, decoder, machine, cache_dir, plan.quantization, load.activations
        )
        self.weights = packed.arrays
        self._network = Network(decoder, self.weights, machine, capacity)
        self._cache = self._network.cache
        facts = describe_packed(checkpoint, packed, load, decoder.vocab_size, context)
        self.facts = replace(facts, kv_blocks=len(self._cache), kv_bytes=self._cache.nbytes)
        self.forward(Batch([Span([0], 0, [0], 1)]))  # pages the weights in before any request

    def forward(self, batch: Batch) -> np.ndarray:
        return self._network.forward(batch)

    def read_blocks(self, blocks: list[int]) -> list[bytes]:
        return [self._cache[block].tobytes() for block in blocks]

    def write_block(self, block: int, contents: memoryview) -> None:
        self._cache[block] = np.frombuffer(contents, np.int16).reshape(self._cache.shape[1:])


def describe_packed(
    checkpoint: Checkpoint, packed: WeightFile, load: Load, vocab_size: int, context: int
) -> ModelFacts:
    """All but those of a KV cache."""
    weights = packed.arrays
    weight_types: Counter[str] = Counter()
    for array in weights.values():
        kind = f"int{bits_of(array)}" if array.dtype.names else array.dtype.name
        weight_types[kind] += array.nbytes
    return ModelFacts(
        fingerprint=digest(
            checkpoint.digest(Path(load.cache_dir)),
            packed.digest,
            kernel_version(),
            source_digest(Path(__file__).parent),
            jit.target(),
        ),
        runner="cpu",
        device="cpu",
        kernels=jit.instruction_set(),
        threads=load.threads,
        dtype=weights["final_norm"].dtype.name,
        quantization="4bit" if "int4" in weight_types else "8bit",
        activations="int16" if weights["0.up"].dtype == PAIRS else "int8",
        weight_bytes=weight_types.total(),
        weight_types=dict(weight_types),
        batch_invariant=True,
        vocab_size=vocab_size,
        context=context,
        block_tokens=BLOCK_TOKENS,
        kv_blocks=0,
        kv_bytes=0,
    )
