"""A short run of the stock model, against which each faster way of running it is checked."""

from typing import Any

import torch
from torch import Tensor

from briskgate.errors import Float16OverflowError, StartupError

CHUNK_ENDS = (5, 6, 11, 12, 13, 14)  # within one KV block


class Probe:
    def __init__(self, model: Any, *, is_exact: bool) -> None:
        vocab = model.get_input_embeddings().num_embeddings
        generator = torch.Generator().manual_seed(0)
        ids = torch.randint(vocab // 50, vocab // 2, (1, CHUNK_ENDS[-1]), generator=generator)
        self.tokens: list[int] = ids[0].tolist()
        self.chunks = list(zip((0, *CHUNK_ENDS), CHUNK_ENDS, strict=False))
        output = model(input_ids=ids.to(model.device), use_cache=False)
        self.logits: Tensor = output.logits[0].float()
        self._tolerance = 2e-3 if is_exact else 0.15  # rounding differs with the batch's shape
        if not self.logits.isfinite().all():
            if model.dtype == torch.float16:
                raise Float16OverflowError("This model overflows float16. Use a wider --dtype.")
            raise StartupError("This model gives NaN or infinite logits. Are its weights damaged?")

    def matches(self, logits: Tensor, ends: tuple[int, ...] = CHUNK_ENDS) -> bool:
        """`logits` are those after so many tokens."""
        return self.error(logits, ends) < self._tolerance

    def error(self, logits: Tensor, ends: tuple[int, ...]) -> float:
        """Relative to the spread of the stock logits."""
        expected = self.logits[[end - 1 for end in ends]]
        return float(((logits.float() - expected).std(dim=1) / expected.std(dim=1)).mean())
