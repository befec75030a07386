"""Reads what a model is for, and how it pools, from the files that sentence-transformers writes."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from briskgate.errors import StartupError
from briskgate.model_files import read_json
from briskgate.protocol import Task
from briskgate.runners.checkpoint import Checkpoint
from briskgate.runners.context import stated_context
from briskgate.runners.pooling.head import ACTIVATIONS, MODES, Dense, Head, Transform, normalize

log = logging.getLogger(__name__)

# These number their positions from one past the padding token's id.
OFFSET_FAMILIES = ("roberta", "xlm-roberta", "camembert", "mpnet")
ENCODER_FAMILIES = ("bert", "distilbert", "electra", "modernbert", "deberta-v2", *OFFSET_FAMILIES)
OLDER_MODE_KEYS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}


class _Module(msgspec.Struct):
    path: str
    type: str


class Recipe(NamedTuple):
    head: Head | None  # None for a reranker, whose head is among its weights
    context: int
    prefix: str = ""
    lowercases: bool = False

    @property
    def is_normalized(self) -> bool:
        return bool(self.head and list(self.head.layers[-1:]) == [normalize])


def find_task(checkpoint: Checkpoint) -> Task:
    config = checkpoint.config
    classes = " ".join(config.get("architectures") or ())
    if "ForSequenceClassification" in classes:
        return "rerank"
    is_encoder = config.get("model_type") in ENCODER_FAMILIES and not config.get("is_decoder")
    is_encoder |= "ForMaskedLM" in classes
    return "embed" if is_encoder or (checkpoint.folder / "modules.json").exists() else "generate"


def first_position(config: dict[str, Any]) -> int:
    is_offset = config.get("model_type") in OFFSET_FAMILIES
    return int(config.get("pad_token_id", 1)) + 1 if is_offset else 0


def read_recipe(checkpoint: Checkpoint, task: Task, max_context: int | None) -> Recipe:
    """`max_context` can only shorten it, since one flag is often set for a chat model beside it."""
    folder = checkpoint.folder
    own = read_json(folder / "sentence_bert_config.json", optional=True)
    tokenizer = read_json(folder / "tokenizer_config.json", optional=True)
    positions = stated_context(checkpoint.config) - first_position(checkpoint.config)
    trained = own.get("max_seq_length") or tokenizer.get("model_max_length")
    context = int(min(filter(None, (positions, trained, max_context))))
    if task == "rerank":
        if len(labels := checkpoint.config.get("id2label") or ()) > 2:
            raise StartupError(
                f"This model has {len(labels)} classes, so it gives no score to rank by."
            )
        return Recipe(None, context)
    settings = read_json(folder / "config_sentence_transformers.json", optional=True)
    prefix = (settings.get("prompts") or {}).get(settings.get("default_prompt_name")) or ""
    return Recipe(_read_head(folder, prefix), context, prefix, bool(own.get("do_lower_case")))


def _read_head(folder: Path, prefix: str) -> Head:
    listing = folder / "modules.json"
    if not listing.exists():
        log.warning("%s has no modules.json, so a vector is the mean of its tokens' states", folder)
        return Head(["mean"])
    try:
        modules = msgspec.json.decode(listing.read_text("utf-8-sig"), type=list[_Module])
    except ValueError as error:
        raise StartupError(f"Cannot read {listing}: {error}") from None
    kinds = [module.type.rpartition(".")[2] for module in modules]
    if kinds[:2] != ["Transformer", "Pooling"] or set(kinds[2:]) - {"Dense", "Normalize"}:
        raise StartupError(
            f"{listing} lists {', '.join(kinds)}. Briskgate runs a Transformer and a Pooling, with "
            "any Dense and Normalize after them."
        )
    layers: list[Transform] = [
        _read_dense(folder / module.path) if kind == "Dense" else normalize
        for kind, module in zip(kinds[2:], modules[2:], strict=True)
    ]
    return Head(_read_modes(folder / modules[1].path / "config.json", prefix), layers)


def _read_modes(path: Path, prefix: str) -> list[str]:
    config = read_json(path)
    older = [mode for mode, key in OLDER_MODE_KEYS.items() if config.get(key)]
    given = config.get("pooling_mode") or older or "mean"
    modes = [given] if isinstance(given, str) else list(given)
    for mode in set(modes) - MODES.keys():
        raise StartupError(f"{path} has the unknown pooling mode {mode!r}.")
    if prefix and not config.get("include_prompt", True):
        raise StartupError(f"{path} leaves a default prompt out of the pooling, which is not run.")
    return modes


def _read_dense(folder: Path) -> Dense:
    checkpoint = Checkpoint(folder)
    config = checkpoint.config
    activation = str(config.get("activation_function", "Tanh")).rpartition(".")[2]
    if activation not in ACTIVATIONS or config.get("use_residual") or not checkpoint.shapes:
        raise StartupError(
            f"{folder} should have a plain projection in safetensors, followed by one of "
            f"{', '.join(ACTIVATIONS)}."
        )
    outputs = config.get("out_features", 0)
    weight = checkpoint.tensor("linear.weight", outputs, config.get("in_features", 0))()
    bias = (
        checkpoint.tensor("linear.bias", outputs)() if config.get("bias", True) else [0] * outputs
    )
    return Dense(np.array(weight, np.float32), np.array(bias, np.float32), activation)
