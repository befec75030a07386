"""Gemma 3's text model: a norm on both sides of each block, and mostly local layers, which have a
window and a RoPE of their own."""

from dataclasses import replace
from typing import Any

import numpy as np

from briskgate.errors import UnsupportedModelError
from briskgate.runners.checkpoint import Checkpoint
from briskgate.runners.cpu.decoder import Decoder, Layer, Norm
from briskgate.runners.cpu.families import llama
from briskgate.runners.cpu.rope import Rope, read_rope

# The larger models' configs leave most of these out.
DEFAULTS = {
    "vocab_size": 262_208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131_072,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "tie_word_embeddings": True,
}
LACKING = ("final_logit_softcapping", "attn_logit_softcapping", "use_bidirectional_attention")


def describe(checkpoint: Checkpoint) -> Decoder:
    config: dict[str, Any] = DEFAULTS | (checkpoint.config.get("text_config") or checkpoint.config)
    for option in filter(config.get, LACKING):
        raise UnsupportedModelError(option)
    global_rope, local_rope = _ropes(config)
    decoder = llama.describe_variant(
        checkpoint,
        config | {"hidden_act": config["hidden_activation"]},
        biased=llama.biased_by(config),
        head_norms=True,
        rope=global_rope,
    )

    def norm(name: str, size: int = decoder.hidden_size) -> Norm:
        """Gains are stored as their distance from 1."""
        stored = checkpoint.tensor(f"{llama.root_of(checkpoint)}{name}.weight", size)
        return Norm(lambda: stored().astype(np.float32) + 1)

    def is_local(layer: int) -> bool:
        if kinds := config.get("layer_types"):
            return bool(kinds[layer] == "sliding_attention")
        return bool((layer + 1) % config["sliding_window_pattern"])

    def adapt(index: int, layer: Layer) -> Layer:
        at = f"layers.{index}"
        return replace(
            layer,
            attention_norm=norm(f"{at}.input_layernorm"),
            head_norms=(
                norm(f"{at}.self_attn.q_norm", decoder.head_size),
                norm(f"{at}.self_attn.k_norm", decoder.head_size),
            ),
            score_scale=config["query_pre_attn_scalar"] ** -0.5,
            window=config["sliding_window"] if is_local(index) else None,
            rope=local_rope if is_local(index) else "shared",
            output_norm=norm(f"{at}.post_attention_layernorm"),
            mlp_norm=norm(f"{at}.pre_feedforward_layernorm"),
            down_norm=norm(f"{at}.post_feedforward_layernorm"),
        )

    return replace(
        decoder,
        embedding_scale=decoder.hidden_size**0.5,
        layers=[adapt(index, layer) for index, layer in enumerate(decoder.layers)],
        final_norm=norm("norm"),
    )


def _ropes(config: dict[str, Any]) -> tuple[Rope, Rope]:
    by_kind = config.get("rope_parameters") or {}
    stretched = (by_kind.get("full_attention") or {}) | (config.get("rope_scaling") or {})
    local = {"rope_theta": config["rope_local_base_freq"]} | by_kind.get("sliding_attention", {})

    def read(parameters: dict[str, Any]) -> Rope:
        own = {"rope_scaling": None, "rope_parameters": parameters}
        return read_rope(config | own, config["head_dim"])

    return read(stretched), read(local)
