"""Mistral: Llama with one sliding window for all layers."""

from briskgate.runners.checkpoint import Checkpoint
from briskgate.runners.cpu.decoder import Decoder
from briskgate.runners.cpu.families import llama

DEFAULTS = {"max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096}


def describe(checkpoint: Checkpoint) -> Decoder:
    config = DEFAULTS | checkpoint.config
    return llama.describe_variant(
        checkpoint, config, biased=[], window=lambda _: config["sliding_window"]
    )
