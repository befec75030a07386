"""Qwen2 and Qwen2.5: Llama with biased queries, keys and values, and windows by layer."""

from functools import partial
from typing import Any

from briskgate.runners.checkpoint import Checkpoint
from briskgate.runners.cpu.decoder import Decoder
from briskgate.runners.cpu.families import llama

DEFAULTS = {"max_position_embeddings": 32_768, "sliding_window": 4096, "max_window_layers": 28}


def describe(checkpoint: Checkpoint) -> Decoder:
    config = DEFAULTS | checkpoint.config
    return llama.describe_variant(
        checkpoint, config, biased=["q_proj", "k_proj", "v_proj"], window=partial(window, config)
    )


def window(config: dict[str, Any], layer: int) -> int | None:
    if kinds := config.get("layer_types"):
        slides = kinds[layer] == "sliding_attention"
    else:
        slides = layer >= config["max_window_layers"]
    return config["sliding_window"] if slides and config.get("use_sliding_window") else None
