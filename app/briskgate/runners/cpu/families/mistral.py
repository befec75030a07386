"""Mistral: Llama with a sliding window, in all layers or in those of `layer_types`."""

from typing import Any

from briskgate.runners.checkpoint import Checkpoint
from briskgate.runners.cpu.decoder import Decoder
from briskgate.runners.cpu.families import llama

DEFAULTS = {"max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096}


def describe(checkpoint: Checkpoint) -> Decoder:
    config: dict[str, Any] = DEFAULTS | checkpoint.config

    def window(layer: int) -> int | None:
        kinds = config.get("layer_types")
        slides = not kinds or kinds[layer] == "sliding_attention"
        return config["sliding_window"] if slides else None

    return llama.describe_variant(checkpoint, config, biased=[], window=window)
