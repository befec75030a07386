"""Granite: Llama with multipliers on its embeddings, scores, blocks and logits."""

from dataclasses import replace

import numpy as np

from briskgate.runners.checkpoint import Checkpoint, Tensor
from briskgate.runners.cpu.decoder import Decoder, Linear, Norm
from briskgate.runners.cpu.families import llama


def describe(checkpoint: Checkpoint) -> Decoder:
    config = checkpoint.config
    decoder = llama.describe(checkpoint)

    def damped(linear: Linear) -> Linear:
        factor = config.get("residual_multiplier", 1.0)
        return Linear(_times(linear.weight, factor), linear.bias and _times(linear.bias, factor))

    layers = [
        replace(
            layer,
            score_scale=config.get("attention_multiplier", 1.0),
            output=damped(layer.output),
            down=damped(layer.down),
        )
        for layer in decoder.layers
    ]
    return replace(
        decoder,
        embedding_scale=config.get("embedding_multiplier", 1.0),
        layers=layers,
        final_norm=Norm(_times(decoder.final_norm.gain, 1 / config.get("logits_scaling", 1.0))),
    )


def _times(tensor: Tensor, factor: float) -> Tensor:
    return lambda: tensor().astype(np.float32) * factor
