"""Runs a pooling model through transformers."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

from briskgate.protocol import Load, ModelFacts, Plan
from briskgate.runners.checkpoint import Checkpoint
from briskgate.runners.pooling.recipe import Recipe
from briskgate.runners.pooling.runner import PoolingRunner, Text
from briskgate.runners.torch.loading import describe_loaded, load_as_planned, starting
from briskgate.runners.torch.pretrained import is_out_of_memory
from briskgate.runners.torch.progress import report_between_layers


def load_torch_pooling(
    checkpoint: Checkpoint, recipe: Recipe, load: Load, plan: Plan
) -> PoolingRunner:
    with starting(load, plan):
        auto_class: type = AutoModel if recipe.head else AutoModelForSequenceClassification
        if recipe.score_tokens:
            auto_class = AutoModelForCausalLM
        model = load_as_planned(checkpoint, load, plan, auto_class)
        facts = describe_loaded(checkpoint, model, load, recipe.context)
        return _TorchPoolingRunner(model, recipe, facts, plan.step_tokens or load.step_tokens)


class _TorchPoolingRunner(PoolingRunner):
    def __init__(self, model: Any, recipe: Recipe, facts: ModelFacts, step_tokens: int) -> None:
        super().__init__(_PaddedModel(model, recipe).forward, recipe, facts, step_tokens)
        self._model = model

    def report_progress(self, report: Callable[[], None]) -> None:
        report_between_layers(self._model, report)


class _PaddedModel:
    def __init__(self, model: Any, recipe: Recipe) -> None:
        self._model = model
        self._head = recipe.head
        self._score_tokens = list(recipe.score_tokens)
        self._pad = getattr(model.config, "pad_token_id", None)
        has_types = getattr(model.config, "type_vocab_size", 0) > 1
        self._takes_types = (
            has_types and "token_type_ids" in inspect.signature(model.forward).parameters
        )

    def forward(self, texts: list[Text]) -> np.ndarray:
        # A decoder's classifier finds a text's end by the padding token, if it has one.
        can_pad = self._head or self._score_tokens or self._pad is not None
        batches = [texts] if can_pad else [[text] for text in texts]
        try:
            return np.concatenate(list(map(self._run, batches)))
        except Exception as error:
            if is_out_of_memory(error):
                raise MemoryError("Out of memory. Serve with a lower --step-tokens.") from None
            raise

    @torch.inference_mode()
    def _run(self, texts: list[Text]) -> np.ndarray:
        inputs = {
            "input_ids": self._padded([text.tokens for text in texts], self._pad or 0),
            "attention_mask": self._padded([[1] * len(text.tokens) for text in texts], 0),
        }
        if self._takes_types and any(text.types for text in texts):
            types = [text.types or [0] * len(text.tokens) for text in texts]
            inputs["token_type_ids"] = self._padded(types, 0)
        if self._score_tokens:
            return self._last_logits(inputs)
        output = self._model(**inputs)
        if not self._head:
            return np.asarray(output.logits.float().cpu().numpy())
        states = output.last_hidden_state.float().cpu().numpy()
        return self._head(
            [each[: len(text.tokens)] for each, text in zip(states, texts, strict=True)]
        )

    def _last_logits(self, inputs: dict[str, torch.Tensor]) -> np.ndarray:
        """The head runs only at the positions where some text ends."""
        ends, places = (inputs["attention_mask"].sum(1) - 1).unique(return_inverse=True)
        logits = self._model(**inputs, logits_to_keep=ends, use_cache=False).logits
        own = logits[torch.arange(len(places)), places]  # [texts, vocabulary]
        return np.asarray(own[:, self._score_tokens].float().cpu().numpy())

    def _padded(self, rows: list[list[int]], fill: int) -> torch.Tensor:
        padded = pad_sequence(list(map(torch.tensor, rows)), batch_first=True, padding_value=fill)
        return padded.to(self._model.device)
