"""A pre-norm transformer decoder: the one description that every model family fills in."""

from dataclasses import dataclass
from typing import Literal

from briskgate.runners.checkpoint import Tensor
from briskgate.runners.cpu.rope import Rope


@dataclass(frozen=True)
class Linear:
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None


@dataclass(frozen=True)
class Norm:
    """LayerNorm with a bias, RMSNorm without."""

    gain: Tensor
    bias: Tensor | None = None


@dataclass(frozen=True, kw_only=True)
class Layer:
    attention_norm: Norm
    query: Linear
    key: Linear
    value: Linear
    head_norms: tuple[Norm, Norm] | None = None  # over each query head, and each key head
    score_scale: float
    window: int | None = None
    rope: Rope | Literal["shared", "none"] = "shared"  # or its own, in place of the decoder's
    output: Linear
    output_norm: Norm | None = None  # an RMSNorm before the sum with the residual stream
    mlp_norm: Norm
    gate: Linear | None = None
    up: Linear
    down: Linear
    down_norm: Norm | None = None  # likewise


@dataclass(frozen=True, kw_only=True)
class Decoder:
    vocab_size: int
    context: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_size: int
    activation: str
    eps: float
    embedding: Tensor
    embedding_scale: float = 1.0  # which a tied head does not take
    positions: Tensor | Rope  # learned or rotary
    layers: list[Layer]
    final_norm: Norm
    head: Tensor | None  # None when it is tied to the embedding
    standardize_head: bool = False  # for a head with near-constant columns: see packing.py
