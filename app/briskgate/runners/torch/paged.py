"""Runs a transformers model with continuous batching and prefix reuse."""

import inspect
from typing import Any

import torch
from torch import Tensor

from briskgate.engine.batch import Batch, Span
from briskgate.runners.torch import attention
from briskgate.runners.torch.attention import CannotPageError
from briskgate.runners.torch.layout import BLOCK_TOKENS, lay_out
from briskgate.runners.torch.probe import Probe

PAGEABLE_LAYERS = {"full_attention", "sliding_attention"}


class PagedModel:
    """Raises, from the constructor, for a model that it would not serve correctly."""

    def __init__(self, model: Any, probe: Probe, exact_until: int | None, context: int) -> None:
        self._model, self._cache = model, list[tuple[Tensor, Tensor]]()
        self._keeps_logits = "logits_to_keep" in inspect.signature(model.forward).parameters
        config = model.config.get_text_config()
        # The probe is short, so what shows only in long sequences is ruled out by name.
        if others := set(getattr(config, "layer_types", None) or ()) - PAGEABLE_LAYERS:
            raise CannotPageError(f"it has {min(others)} layers")
        if getattr(config, "attn_temperature_tuning", False):
            raise CannotPageError("its attention temperature depends on its own cache")
        if exact_until and context > exact_until:
            raise CannotPageError(f"its RoPE changes past {exact_until} tokens; see --max-context")
        if not model.is_backend_compatible():
            raise CannotPageError("its attention cannot be replaced")
        model.set_attn_implementation(attention.NAME)
        self._check(probe)
        if len(self._cache) < config.num_hidden_layers:
            raise CannotPageError("some of its layers do not use attention")
        self.block_bytes = BLOCK_TOKENS * sum(t[0].nbytes for pair in self._cache for t in pair)

    def allocate(self, blocks: int) -> None:
        def resized(probed: Tensor) -> Tensor:
            return probed.new_empty(blocks * BLOCK_TOKENS, *probed.shape[1:])

        self._cache = [(resized(keys), resized(values)) for keys, values in self._cache]

    def forward(self, batch: Batch) -> Tensor:
        for source, target in batch.copies:
            for cached in (tensor for pair in self._cache for tensor in pair):
                blocks = cached.view(-1, BLOCK_TOKENS, *cached.shape[1:])
                blocks[target] = blocks[source]
        layout = lay_out(batch.spans, self._model.device)
        kept = {"logits_to_keep": layout.output_rows} if self._keeps_logits else {}
        token = attention.current_step.set(attention.Step(layout, self._cache))
        try:
            logits: Tensor = self._model(
                input_ids=layout.tokens[None],
                position_ids=layout.positions[None],
                # Without a mask, transformers syncs to look for packed sequences itself.
                attention_mask=torch.ones_like(layout.tokens[None]),
                use_cache=False,
                **kept,
            ).logits[0]
        finally:
            attention.current_step.reset(token)
        return logits if kept else logits[layout.output_rows]

    def read_blocks(self, blocks: list[int]) -> list[bytes]:
        index = torch.tensor(blocks, device=self._model.device)
        rows = torch.cat([part[index] for part in self._as_bytes()], dim=1).cpu().numpy()
        return [row.tobytes() for row in rows]

    def write_block(self, block: int, contents: memoryview) -> None:
        parts = self._as_bytes()
        row = torch.frombuffer(bytearray(contents), dtype=torch.uint8).to(self._model.device)
        for part, piece in zip(parts, row.split([part.shape[1] for part in parts]), strict=True):
            part[block] = piece

    def _as_bytes(self) -> list[Tensor]:
        """Each layer's keys and values, as uint8 [blocks, bytes]."""
        tensors = (tensor for pair in self._cache for tensor in pair)
        return [each.view(len(each) // BLOCK_TOKENS, -1).view(torch.uint8) for each in tensors]

    def _check(self, probe: Probe) -> None:
        """The probe's text, in chunks and behind another sequence, must give the stock logits."""
        found = []
        for start, stop in probe.chunks:
            other = Span(probe.tokens[::-1][start:stop], start, [1], 0)
            own = Span(probe.tokens[start:stop], start, [0], 1)
            if not start:  # fills the other's block, which sizes the cache
                self.forward(Batch([Span(probe.tokens[:1] * BLOCK_TOKENS, 0, [1], 0)]))
            found.append(self.forward(Batch([other, own])))
        if not probe.matches(torch.cat(found)):
            raise CannotPageError("its logits change when sequences are packed together")
