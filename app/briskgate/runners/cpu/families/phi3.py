"""Phi-3 and Phi-4: Llama with fused projections, whose RoPE may turn only part of each head."""

from dataclasses import replace
from typing import Any

import numpy as np

from briskgate.errors import UnsupportedModelError
from briskgate.runners.checkpoint import Checkpoint
from briskgate.runners.cpu.decoder import Decoder, Linear
from briskgate.runners.cpu.families import llama
from briskgate.runners.cpu.rope import read_rope

DEFAULTS = {
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
}
OLDER_ROPE_NAMES = ("su", "yarn")  # for longrope


def describe(checkpoint: Checkpoint) -> Decoder:
    config: dict[str, Any] = DEFAULTS | checkpoint.config
    head_size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    share = given.get("partial_rotary_factor") or config.get("partial_rotary_factor") or 1
    turning = int(head_size * share)
    if turning % 2 or head_size % 2:
        raise UnsupportedModelError(f"RoPE over {turning} of a head's {head_size} channels")

    parameters = given | {"partial_rotary_factor": 1}
    if given.get("rope_type", given.get("type")) in OLDER_ROPE_NAMES:
        parameters["rope_type"] = "longrope"
    rope = read_rope(config | {"rope_scaling": parameters}, turning)
    rope = replace(rope, frequencies=np.pad(rope.frequencies, (0, (head_size - turning) // 2)))
    decoder = llama.describe_variant(
        checkpoint, config, biased=[], window=lambda _: config.get("sliding_window"), rope=rope
    )

    # The kernels pair a head's halves. Scores do not depend on the order of its channels, so each
    # half gets half of those that turn, and then half of those that do not.
    turned = np.arange(turning).reshape(2, -1)
    still = np.arange(turning, head_size).reshape(2, -1)
    order = np.hstack([turned, still]).ravel()

    def reordered(linear: Linear) -> Linear:
        shape = (-1, head_size, decoder.hidden_size)
        return Linear(lambda: np.concatenate(linear.weight().reshape(shape)[:, order]))

    layers = [
        replace(layer, query=reordered(layer.query), key=reordered(layer.key))
        for layer in decoder.layers
    ]
    return replace(decoder, layers=layers)
