"""Qwen3: Qwen2 with a norm over each query and key head in place of the biases."""

from functools import partial

from briskgate.runners.checkpoint import Checkpoint
from briskgate.runners.cpu.decoder import Decoder
from briskgate.runners.cpu.families import llama, qwen2


def describe(checkpoint: Checkpoint) -> Decoder:
    config = qwen2.DEFAULTS | {"head_dim": 128} | checkpoint.config
    biased = ["q_proj", "k_proj", "v_proj", "o_proj"] if config.get("attention_bias") else []
    return llama.describe_variant(
        checkpoint, config, biased=biased, window=partial(qwen2.window, config), head_norms=True
    )
