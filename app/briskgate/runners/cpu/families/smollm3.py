"""SmolLM3: Llama in which every fourth layer has no positions."""

from dataclasses import replace
from typing import Any

from briskgate.runners.checkpoint import Checkpoint
from briskgate.runners.cpu.decoder import Decoder
from briskgate.runners.cpu.families import llama

DEFAULTS = {
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 4,
    "rope_theta": 2e6,
    "no_rope_layer_interval": 4,
    "tie_word_embeddings": True,
}


def describe(checkpoint: Checkpoint) -> Decoder:
    config: dict[str, Any] = DEFAULTS | checkpoint.config

    def has_rope(layer: int) -> bool:
        if flags := config.get("no_rope_layers"):  # despite its name, 1 is a layer with RoPE
            return bool(flags[layer])
        return bool((layer + 1) % config["no_rope_layer_interval"])

    def window(layer: int) -> int | None:
        if kinds := config.get("layer_types"):
            slides = kinds[layer] == "sliding_attention"
        else:
            slides = config.get("use_sliding_window") and not has_rope(layer)
        return config.get("sliding_window") if slides else None

    biased = llama.biased_by(config)
    decoder = llama.describe_variant(checkpoint, config, biased=biased, window=window)
    layers = [
        layer if has_rope(index) else replace(layer, rope="none")
        for index, layer in enumerate(decoder.layers)
    ]
    return replace(decoder, layers=layers)
