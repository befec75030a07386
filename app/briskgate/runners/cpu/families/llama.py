"""Llama: RMSNorm, rotary positions, grouped-query attention and a gated MLP."""

from collections.abc import Callable
from typing import Any

from briskgate.runners.checkpoint import Checkpoint
from briskgate.runners.cpu.decoder import Decoder, Layer, Linear, Norm
from briskgate.runners.cpu.rope import read_rope


def describe(checkpoint: Checkpoint) -> Decoder:
    config = {"max_position_embeddings": 2048} | checkpoint.config
    attention = ["q_proj", "k_proj", "v_proj", "o_proj"] if config.get("attention_bias") else []
    mlp = ["gate_proj", "up_proj", "down_proj"] if config.get("mlp_bias") else []
    return describe_variant(checkpoint, config, biased=attention + mlp)


def describe_variant(
    checkpoint: Checkpoint,
    config: dict[str, Any],
    *,
    biased: list[str],
    window: Callable[[int], int | None] = lambda _: None,
    head_norms: bool = False,
) -> Decoder:
    vocab, hidden, mlp = config["vocab_size"], config["hidden_size"], config["intermediate_size"]
    heads = config["num_attention_heads"]
    kv_heads = config.get("num_key_value_heads") or heads
    head_size = config.get("head_dim") or hidden // heads
    root = "model." if "model.norm.weight" in checkpoint else ""

    def norm(name: str, size: int = hidden) -> Norm:
        return Norm(checkpoint.tensor(f"{name}.weight", size))

    def linear(name: str, outputs: int, inputs: int) -> Linear:
        has_bias = name.rpartition(".")[2] in biased
        bias = checkpoint.tensor(f"{name}.bias", outputs) if has_bias else None
        return Linear(checkpoint.tensor(f"{name}.weight", outputs, inputs), bias)

    def layer(index: int) -> Layer:
        at = f"{root}layers.{index}"
        return Layer(
            attention_norm=norm(f"{at}.input_layernorm"),
            query=linear(f"{at}.self_attn.q_proj", heads * head_size, hidden),
            key=linear(f"{at}.self_attn.k_proj", kv_heads * head_size, hidden),
            value=linear(f"{at}.self_attn.v_proj", kv_heads * head_size, hidden),
            head_norms=(
                (
                    norm(f"{at}.self_attn.q_norm", head_size),
                    norm(f"{at}.self_attn.k_norm", head_size),
                )
                if head_norms
                else None
            ),
            score_scale=head_size**-0.5,
            window=window(index),
            output=linear(f"{at}.self_attn.o_proj", hidden, heads * head_size),
            mlp_norm=norm(f"{at}.post_attention_layernorm"),
            gate=linear(f"{at}.mlp.gate_proj", mlp, hidden),
            up=linear(f"{at}.mlp.up_proj", mlp, hidden),
            down=linear(f"{at}.mlp.down_proj", hidden, mlp),
        )

    rope = read_rope(config, head_size)
    tied = config.get("tie_word_embeddings", False)
    return Decoder(
        vocab_size=vocab,
        context=rope.context,
        hidden_size=hidden,
        mlp_size=mlp,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        activation=config.get("hidden_act", "silu"),
        eps=config.get("rms_norm_eps", 1e-6),
        embedding=checkpoint.tensor(f"{root}embed_tokens.weight", vocab, hidden),
        positions=rope,
        layers=[layer(index) for index in range(config["num_hidden_layers"])],
        final_norm=norm(f"{root}norm"),
        head=None if tied else checkpoint.tensor("lm_head.weight", vocab, hidden),
    )
