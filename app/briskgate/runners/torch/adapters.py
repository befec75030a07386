"""Adapters on a transformers model. A step runs once for each adapter that it has."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor

from briskgate.engine.batch import Batch
from briskgate.errors import StartupError
from briskgate.runners.adapters.peft import module_of


class LoadedAdapter:
    def __init__(self, arrays: dict[str, np.ndarray], model: Any) -> None:
        modules = {module_of(name): module for name, module in model.named_modules()}
        self._hooks = {}
        for name in {name.rpartition(" ")[0] for name in arrays}:
            if name not in modules:
                raise StartupError(
                    f"The adapter has {name}, and the model as it is loaded does not."
                )
            a, b = (torch.tensor(arrays[f"{name} {half}"], device=model.device) for half in "ab")
            self._hooks[modules[name]] = _adding(a, b)

    def applied(self) -> ExitStack:
        stack = ExitStack()
        for module, hook in self._hooks.items():
            stack.enter_context(module.register_forward_hook(hook))
        return stack


def _adding(a: Tensor, b: Tensor) -> Callable[[Any, tuple[Tensor, ...], Tensor], Tensor]:
    def add(module: Any, inputs: tuple[Tensor, ...], y: Tensor) -> Tensor:
        x = inputs[0]
        is_embedding = not x.is_floating_point()
        inner = a.T[x] * getattr(module, "embed_scale", 1) if is_embedding else x.float() @ a.T
        return y + (inner @ b.T).to(y.dtype)

    return add


def forward_by_adapter(forward: Callable[[Batch], Tensor], batch: Batch) -> Tensor:
    adapters = dict.fromkeys(span.adapter for span in batch.spans)
    if not any(adapters):
        return forward(batch)
    logits: dict[int, Tensor] = {}
    copies = batch.copies
    for adapter in adapters:
        places = [place for place, span in enumerate(batch.spans) if span.adapter is adapter]
        spans = [batch.spans[place] for place in places]
        with adapter.applied() if adapter else ExitStack():
            rows = forward(Batch(spans, copies))
        logits |= dict(zip(places, rows.split([span.outputs for span in spans]), strict=True))
        copies = []
    return torch.cat([logits[place] for place in sorted(logits)])
