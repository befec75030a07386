"""Llama: RMSNorm, rotary positions, grouped-query attention and a gated MLP."""

from collections.abc import Callable
from typing import Any

from briskgate.runners.checkpoint import HEAD, Checkpoint
from briskgate.runners.cpu.decoder import Decoder, Layer, Linear, Norm
from briskgate.runners.cpu.rope import Rope, read_rope

FUSED = {  # the stored matrix of each part, in a checkpoint that joins them
    "self_attn.qkv_proj": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "mlp.gate_up_proj": ("mlp.gate_proj", "mlp.up_proj"),
}
ROOTS = ("model.", "language_model.model.", "model.language_model.")


def describe(checkpoint: Checkpoint) -> Decoder:
    config = {"max_position_embeddings": 2048} | checkpoint.config
    return describe_variant(checkpoint, config, biased=biased_by(config))


def biased_by(config: dict[str, Any]) -> list[str]:
    attention = ["q_proj", "k_proj", "v_proj", "o_proj"] if config.get("attention_bias") else []
    mlp = ["gate_proj", "up_proj", "down_proj"] if config.get("mlp_bias") else []
    return attention + mlp


def root_of(checkpoint: Checkpoint) -> str:
    return next((root for root in ROOTS if f"{root}norm.weight" in checkpoint), "")


def describe_variant(
    checkpoint: Checkpoint,
    config: dict[str, Any],
    *,
    biased: list[str],
    window: Callable[[int], int | None] = lambda _: None,
    head_norms: bool = False,
    rope: Rope | None = None,
) -> Decoder:
    vocab = config["vocab_size"]
    hidden = config["hidden_size"]
    mlp = config["intermediate_size"]
    heads = config["num_attention_heads"]
    kv_heads = config.get("num_key_value_heads") or heads
    head_size = config.get("head_dim") or hidden // heads
    root = root_of(checkpoint)
    shapes = {
        "self_attn.q_proj": (heads * head_size, hidden),
        "self_attn.k_proj": (kv_heads * head_size, hidden),
        "self_attn.v_proj": (kv_heads * head_size, hidden),
        "self_attn.o_proj": (hidden, heads * head_size),
        "mlp.gate_proj": (mlp, hidden),
        "mlp.up_proj": (mlp, hidden),
        "mlp.down_proj": (hidden, mlp),
    }

    def norm(name: str, size: int = hidden) -> Norm:
        return Norm(checkpoint.tensor(f"{name}.weight", size))

    def linear(at: str, name: str) -> Linear:
        for fused, parts in FUSED.items():
            if name in parts and f"{at}.{fused}.weight" in checkpoint:
                return part_of(f"{at}.{fused}", [shapes[p][0] for p in parts], parts.index(name))
        has_bias = name.rpartition(".")[2] in biased
        bias = checkpoint.tensor(f"{at}.{name}.bias", shapes[name][0]) if has_bias else None
        return Linear(checkpoint.tensor(f"{at}.{name}.weight", *shapes[name]), bias)

    def part_of(name: str, sizes: list[int], index: int) -> Linear:
        whole = checkpoint.tensor(f"{name}.weight", sum(sizes), hidden)
        return Linear(lambda: whole()[sum(sizes[:index]) : sum(sizes[: index + 1])])

    def norms_of_heads(at: str) -> tuple[Norm, Norm]:
        return norm(f"{at}.self_attn.q_norm", head_size), norm(f"{at}.self_attn.k_norm", head_size)

    def layer(index: int) -> Layer:
        at = f"{root}layers.{index}"
        return Layer(
            attention_norm=norm(f"{at}.input_layernorm"),
            query=linear(at, "self_attn.q_proj"),
            key=linear(at, "self_attn.k_proj"),
            value=linear(at, "self_attn.v_proj"),
            head_norms=norms_of_heads(at) if head_norms else None,
            score_scale=head_size**-0.5,
            window=window(index),
            output=linear(at, "self_attn.o_proj"),
            mlp_norm=norm(f"{at}.post_attention_layernorm"),
            gate=linear(at, "mlp.gate_proj"),
            up=linear(at, "mlp.up_proj"),
            down=linear(at, "mlp.down_proj"),
        )

    rope = rope or read_rope(config, head_size)
    is_tied = config.get("tie_word_embeddings", False)
    embedding = f"{root}embed_tokens.weight"
    if is_tied and embedding not in checkpoint:  # either of a tied pair may be the one stored
        embedding = HEAD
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
        embedding=checkpoint.tensor(embedding, vocab, hidden),
        positions=rope,
        layers=[layer(index) for index in range(config["num_hidden_layers"])],
        final_norm=norm(f"{root}norm"),
        head=checkpoint.head(embedding, vocab, hidden, is_tied=is_tied),
    )
