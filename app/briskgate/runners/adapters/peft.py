"""Reads a PEFT adapter, without torch."""

import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from briskgate.errors import StartupError, UnsupportedModelError
from briskgate.model_files import read_json
from briskgate.runners.checkpoint import ROWS_AT_ONCE, Checkpoint, read_header
from briskgate.runners.stored import Stored

WEIGHTS = "adapter_model.safetensors"
WRAPPERS = re.compile(r"^((base_model|model|language_model|transformer)\.)+")
HALF = re.compile(r"(.+)\.lora_(embedding_)?A(\.weight)?")
COPY = re.compile(r"(.+?)(\.base_layer)?\.weight")
OTHER_SENSES = re.compile(r"(visual|vision_|audio_|multi_modal_|embed_(vision|audio))")
OTHER_METHODS = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "alora_invocation_tokens"),
    *("layer_replication", "target_parameters", "trainable_token_indices", "arrow_config"),
)
CHANGING_THE_BASE = ("pissa", "olora", "corda", "loftq")


class Pair(NamedTuple):
    """It adds b @ a to a module's matrix, or its transpose to a table of embeddings."""

    a: np.ndarray  # [rank, inputs]
    b: np.ndarray  # [outputs, rank], with the adapter's scaling
    is_embedding: bool


def module_of(name: str) -> str:
    """The same for a tensor's name and a module's, however the model around it is wrapped."""
    return WRAPPERS.sub("", name).removesuffix(".weight")


def read_pairs(folder: Path, base: Checkpoint) -> dict[str, Pair]:
    """By module. Raises UnsupportedModelError for what can only be merged."""
    config = read_json(folder / "adapter_config.json")
    _require_plain_lora(config)
    if not (folder / WEIGHTS).exists():
        raise UnsupportedModelError(f"no {WEIGHTS}")
    stored = read_header(folder / WEIGHTS)
    left = {name: each for name, each in stored.items() if not OTHER_SENSES.match(module_of(name))}
    pairs = {}
    for match in filter(None, map(HALF.fullmatch, list(left))):
        a = left.pop(match[0]).read().astype(np.float32)
        other = left.pop("B".join(match[0].rsplit("A", 1)), None)
        if not other or a.ndim != 2 or other.shape[1:] != a.shape[:1] or ".experts" in match[1]:
            raise UnsupportedModelError(f"the tensor {match[0]}")
        b = other.read().astype(np.float32) * _scaling(config, match[1], len(a))
        if not (np.isfinite(a).all() and np.isfinite(b).all()):
            raise StartupError(f"{match[0]} in {folder} holds NaN or infinite weights.")
        pairs[module_of(match[1])] = Pair(a, b, bool(match[2]))
    for name, tensor in left.items():
        if not _is_the_bases(tensor, base):
            raise UnsupportedModelError(f"the tensor {name}")
    if not pairs:
        raise StartupError(f"{folder} has no weights for a text model.")
    return pairs


def require_shape(module: str, pair: Pair, shape: tuple[int, ...]) -> None:
    """`shape` is [outputs, inputs], or of a table [tokens, size]."""
    own = (len(pair.b), pair.a.shape[1])[:: -1 if pair.is_embedding else 1]
    if own != shape:
        raise StartupError(
            f"It is for another base: its {module} is {own}, and this one's {shape}."
        )


def _require_plain_lora(config: dict[str, Any]) -> None:
    if (method := config.get("peft_type", "LORA")) != "LORA":
        raise UnsupportedModelError(f"the method {method}")
    for key in filter(config.get, OTHER_METHODS):
        raise UnsupportedModelError(key)
    if str(start := config.get("init_lora_weights")).lower().startswith(CHANGING_THE_BASE):
        raise UnsupportedModelError(f"init_lora_weights: {start}")


def _scaling(config: dict[str, Any], path: str, rank: int) -> float:
    """The first pattern that matches the end of the module's path gives its alpha."""
    path = path.removeprefix("base_model.model.")
    patterns = (config.get("alpha_pattern") or {}).items()
    try:
        own = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", path))
        alpha = float(next(own, config.get("lora_alpha", 8)))
    except (re.error, TypeError, ValueError) as error:
        raise StartupError(f"Its lora_alpha or alpha_pattern is not valid: {error}.") from None
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _is_the_bases(tensor: Stored, base: Checkpoint) -> bool:
    """PEFT saves a copy of an embedding or head that it adapts, in case that has been resized."""
    if not ((match := COPY.fullmatch(tensor.name)) and len(tensor.shape) == 2):
        return False
    by_module = {module_of(name): base[name] for name in base.shapes}
    module = module_of(match[1])
    own = by_module.get(module) or (by_module.get("embed_tokens") if module == "lm_head" else None)
    if not own or own.shape != tensor.shape:
        return False
    tolerance = 0.2 if own.is_quantized else 0.01  # of a row's length, for rounding
    for start in range(0, own.shape[0], ROWS_AT_ONCE):
        theirs, ours = (
            each.read(start, start + ROWS_AT_ONCE).astype("f4") for each in (tensor, own)
        )
        if (np.linalg.norm(theirs - ours, axis=1) > tolerance * np.linalg.norm(ours, axis=1)).any():
            return False
    return True
