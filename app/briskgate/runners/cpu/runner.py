"""Loads a checkpoint onto the integer kernels and runs batches through them."""

import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from briskgate.engine.batch import Batch, Span
from briskgate.hashing import digest, source_digest
from briskgate.protocol import Adapter, ExpertFacts, Load, ModelFacts, Plan
from briskgate.runners.adapters.preparation import read_arrays
from briskgate.runners.checkpoint import Checkpoint
from briskgate.runners.context import fit_context
from briskgate.runners.cpu import families
from briskgate.runners.cpu.adapters import LoadedAdapter
from briskgate.runners.cpu.builder import Phase
from briskgate.runners.cpu.compiler import kernel_version
from briskgate.runners.cpu.kernels import jit
from briskgate.runners.cpu.kernels.blocks import BLOCK_LAYOUTS
from briskgate.runners.cpu.kernels.groups import FP4, NIBBLES, PAIRS, QUADS
from briskgate.runners.cpu.kernels.kv_cache import BLOCK_TOKENS
from briskgate.runners.cpu.kernels.matmul import Matmul
from briskgate.runners.cpu.network import Capacity, Machine, Network
from briskgate.runners.cpu.preparation import prepare_extras, prepare_weights
from briskgate.runners.cpu.weight_file import WeightFile
from briskgate.runners.plan import QUANTIZATIONS

log = logging.getLogger(__name__)

WEIGHT_TYPES = {PAIRS: "int8", QUADS: "int8", NIBBLES: "int4", FP4: "mxfp4"} | BLOCK_LAYOUTS


class CpuRunner:
    def __init__(self, folder: Path, load: Load, plan: Plan) -> None:
        cache_dir = Path(load.cache_dir)
        checkpoint = Checkpoint(folder)
        model = families.describe(checkpoint, with_mtp=load.wants_mtp)
        if model.context < checkpoint.config.get("max_position_embeddings", 0):
            log.warning("Past %d tokens this model needs --quantization none", model.context)
        layout = model.cache_layout
        size = layout.block_bytes
        context = fit_context(
            load.max_context, plan.kv_bytes, model.context, BLOCK_TOKENS, size, layout.state_blocks
        )
        capacity = Capacity(plan.kv_bytes // size, context, load.step_tokens)

        machine = Machine.load(cache_dir, load.threads)
        packed = prepare_weights(
            checkpoint, model, machine, cache_dir, plan.quantization, load.activations
        )
        self.weights = packed.arrays
        weights = dict(packed.arrays)
        facts = describe_packed(checkpoint, packed, load, model.vocab_size, context)
        if plan.quantization not in QUANTIZATIONS:  # so it is a GGUF file's own type
            _log_unpacked(checkpoint, packed)
            facts = replace(facts, quantization=plan.quantization)
        weight_types = dict(facts.weight_types)
        for kind, file in prepare_extras(
            checkpoint, model, packed, load, plan.quantization
        ).items():
            weights |= file.arrays
            weight_types[kind] = sum(array.nbytes for array in file.arrays.values())
        self._network = Network(model, weights, machine, capacity)
        self._cache = self._network.cache
        self.facts = replace(
            facts,
            # An MTP head changes no logits, but it does change what a block holds.
            fingerprint=digest(facts.fingerprint, bool(model.mtp)),
            weight_bytes=sum(weight_types.values()),
            weight_types=weight_types,
            has_mtp=bool(model.mtp),
            kv_blocks=len(self._cache),
            kv_bytes=self._cache.nbytes,
            state_blocks=layout.state_blocks,
            experts=_describe_experts(self._network.phases),
        )
        state = list(range(1, 1 + layout.state_blocks))
        self.forward(Batch([Span([0], 0, [0], 1, state)]))  # to page the weights in

    def forward(self, batch: Batch) -> np.ndarray:
        return self._network.forward(batch)

    def load_adapter(self, adapter: Adapter) -> LoadedAdapter:
        return LoadedAdapter(read_arrays(adapter, "cpu"), self._network.ops.sites)

    def draft(self, batch: Batch, hidden: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._network.draft(batch, hidden)

    def last_hidden(self, state: list[int]) -> np.ndarray:
        return self._network.last_hidden(state)

    def read_blocks(self, blocks: list[int]) -> list[bytes]:
        return [self._cache[block].tobytes() for block in blocks]

    def write_block(self, block: int, contents: memoryview) -> None:
        self._cache[block] = np.frombuffer(contents, np.int16)


def _log_unpacked(checkpoint: Checkpoint, packed: WeightFile) -> None:
    stored = (checkpoint[name] for name in checkpoint.shapes)
    types = {each.stored_as for each in stored if each.is_quantized}
    if others := types - {*BLOCK_LAYOUTS.values(), "MXFP4"}:
        size = sum(array.nbytes for array in packed.arrays.values())
        log.warning(
            "The kernels lack %s, which is unpacked to 8bit. So a file of %d MB takes %d MB",
            *(", ".join(sorted(others)), checkpoint.file_bytes >> 20, size >> 20),
        )


def _describe_experts(phases: Sequence[Phase]) -> ExpertFacts | None:
    matmuls = [op for phase in phases for op in phase.ops if isinstance(op, Matmul)]
    routed = [op for op in matmuls if op.top_k]
    if not routed:
        return None
    chosen_bytes = sum(op.top_k * op.weights[0].nbytes for op in routed)
    dense_bytes = sum(op.weights.nbytes for op in matmuls if not op.top_k)
    return ExpertFacts(
        count=len(routed[0].weights),
        per_token=routed[0].top_k,
        share_of_reading=chosen_bytes / (chosen_bytes + dense_bytes),
    )


def describe_packed(
    checkpoint: Checkpoint, packed: WeightFile, load: Load, vocab_size: int, context: int
) -> ModelFacts:
    """All but those of a KV cache."""
    weights = packed.arrays
    weight_types: Counter[str] = Counter()
    for array in weights.values():
        weight_types[WEIGHT_TYPES.get(array.dtype, array.dtype.name)] += array.nbytes
    has_int8_inputs = any(
        array.dtype in (QUADS, NIBBLES, *BLOCK_LAYOUTS) for array in weights.values()
    )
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
        dtype=weights["head.norm"].dtype.name,
        quantization="4bit" if "int4" in weight_types else "8bit",
        activations="int8" if has_int8_inputs else "int16",
        weight_bytes=weight_types.total(),
        weight_types=dict(weight_types),
        batch_invariant=True,
        vocab_size=vocab_size,
        context=context,
        block_tokens=BLOCK_TOKENS,
        kv_blocks=0,
        kv_bytes=0,
    )
