"""Loads a model as planned, checks what was loaded, and picks the fastest correct way to run it."""

import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from briskgate.engine.batch import Batch
from briskgate.errors import first_line
from briskgate.protocol import Adapter, Load, Plan
from briskgate.runners.adapters.preparation import read_arrays
from briskgate.runners.checkpoint import Checkpoint
from briskgate.runners.context import CONTEXT_KEYS, fit_context, stated_context
from briskgate.runners.hardware import release_gpu_memory
from briskgate.runners.sampling import Drawn, Sampler
from briskgate.runners.torch.adapters import LoadedAdapter, forward_by_adapter
from briskgate.runners.torch.cpu_linear import speed_up_projections
from briskgate.runners.torch.layout import BLOCK_TOKENS
from briskgate.runners.torch.loading import describe_loaded, load_as_planned, starting
from briskgate.runners.torch.paged import PagedModel
from briskgate.runners.torch.pretrained import is_out_of_memory
from briskgate.runners.torch.probe import Probe
from briskgate.runners.torch.progress import report_between_layers
from briskgate.runners.torch.sampling import draw_batch
from briskgate.runners.torch.sequential import SequentialModel

log = logging.getLogger(__name__)

Result = TypeVar("Result")
# All but cuDNN's, which plans afresh for each new shape, and each step has new shapes.
ATTENTION_BACKENDS = [
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.OVERRIDEABLE,
    SDPBackend.MATH,
]


class TorchRunner:
    def __init__(self, folder: Path, load: Load, plan: Plan) -> None:
        self.samples_on_device = plan.devices[load.slot] != "cpu"  # NumPy is the faster on a CPU
        with starting(load, plan):
            checkpoint = Checkpoint(folder)
            self.model = load_as_planned(checkpoint, load, plan)
            with torch.inference_mode(), sdpa_kernel(ATTENTION_BACKENDS):
                self._start(checkpoint, load, plan)

    def forward(self, batch: Batch) -> np.ndarray:
        return self._run(batch, lambda logits: logits.cpu().numpy())

    def sample(self, batch: Batch, samplers: list[Sampler]) -> list[Drawn]:
        return self._run(batch, lambda logits: draw_batch(logits, samplers))

    def load_adapter(self, adapter: Adapter) -> LoadedAdapter:
        return LoadedAdapter(read_arrays(adapter, "torch"), self.model)

    def report_progress(self, report: Callable[[], None]) -> None:
        if not self.facts.batching:  # else --step-tokens bounds each step
            report_between_layers(self.model, report)

    @torch.inference_mode()
    def _run(self, batch: Batch, read: Callable[[Tensor], Result]) -> Result:
        """Nothing waits for the device before `read` does."""
        try:
            with sdpa_kernel(ATTENTION_BACKENDS):
                logits = forward_by_adapter(self._engine.forward, batch)
            return read(logits[:, : self.facts.vocab_size].float())
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        release_gpu_memory()
        raise MemoryError(
            f"Out of memory on {self.facts.device}. Send a shorter prompt, or serve with a lower "
            "--step-tokens, --max-batch or --kv-cache-mb."
        )

    @torch.inference_mode()
    def read_blocks(self, blocks: list[int]) -> list[bytes]:
        return cast(PagedModel, self._engine).read_blocks(blocks)

    @torch.inference_mode()
    def write_block(self, block: int, contents: memoryview) -> None:
        cast(PagedModel, self._engine).write_block(block, contents)

    def _start(self, checkpoint: Checkpoint, load: Load, plan: Plan) -> None:
        model = self.model
        facts = describe_loaded(checkpoint, model, load, context=0)
        speed_up_projections(model)
        probe = Probe(model, is_exact=(facts.dtype, facts.quantization) == ("float32", "none"))
        config = model.config.get_text_config().to_dict()
        limit = _context_limit(config, load)
        self._engine = _choose_engine(
            model, probe, _rope_change(config), load.max_context or limit, load
        )

        if isinstance(self._engine, PagedModel):
            block_bytes = self._engine.block_bytes
            context = fit_context(load.max_context, plan.kv_bytes, limit, BLOCK_TOKENS, block_bytes)
            blocks = plan.kv_bytes // block_bytes
            self._engine.allocate(blocks)
        else:  # its memory is the model's own affair, so blocks only count tokens
            block_bytes, blocks = 0, math.ceil(limit / BLOCK_TOKENS)
            context = fit_context(load.max_context, blocks, limit, BLOCK_TOKENS, 1)
        self.facts = replace(
            facts,
            batching=isinstance(self._engine, PagedModel),
            vocab_size=min(probe.logits.shape[1], facts.vocab_size),
            context=context,
            kv_blocks=blocks,
            kv_bytes=blocks * block_bytes,
        )


def _choose_engine(
    model: Any, probe: Probe, exact_until: int | None, context: int, load: Load
) -> PagedModel | SequentialModel:
    stock = model.config._attn_implementation
    why = "model_kwargs names an attn_implementation"
    if "attn_implementation" not in load.model_kwargs:
        try:
            return PagedModel(model, probe, exact_until, context)
        except Exception as error:  # any model code may trip over a stand-in mask or a packed row
            if is_out_of_memory(error):
                raise
            why = first_line(error)
    if model.config._attn_implementation != stock:
        model.set_attn_implementation(stock)
    log.warning("%s will run one sequence at a time, with no prefix reuse: %s", load.model, why)
    return SequentialModel(model, probe, exact_until)


def _context_limit(config: dict[str, Any], load: Load) -> int:
    if not any(config.get(name) for name in CONTEXT_KEYS) and load.max_context:
        return load.max_context
    rope = config.get("rope_parameters") or {}
    if rope.get("rope_type") == "yarn" and rope.get("factor"):
        return max(
            stated_context(config), int(rope["factor"] * rope["original_max_position_embeddings"])
        )
    return stated_context(config)


def _rope_change(config: dict[str, Any]) -> int | None:
    """Where longrope switches its factors. Dynamic RoPE changes only past the context's end."""
    rope = config.get("rope_parameters") or {}
    has_long_factors = "long_factor" in rope or "long_mscale" in rope
    return rope.get("original_max_position_embeddings") if has_long_factors else None
