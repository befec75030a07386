"""Llama: RMSNorm, rotary positions, grouped-query attention and a gated MLP.

Most families are Llama but for a few things, so each part is a method that they can override.
"""

from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from briskgate.runners.checkpoint import Checkpoint, Tensor
from briskgate.runners.cpu.kernels.activate import Function
from briskgate.runners.cpu.layers.attention import Attention
from briskgate.runners.cpu.layers.embedding import Embedding, Head
from briskgate.runners.cpu.layers.mlp import Mlp, activation
from briskgate.runners.cpu.model import Block, Ffn, Mixer, Model
from briskgate.runners.cpu.parameters import Linear, Norm, read_linear
from briskgate.runners.cpu.rope import Rope, read_rope, rope_parameters

ROOTS = ("model.", "language_model.model.", "model.language_model.")
HEADS = ("lm_head", "language_model.lm_head")
QKV = ("q_proj", "k_proj", "v_proj")


class Llama:
    """Its methods take names within the text model, such as `layers.0.mlp`."""

    # What transformers assumes for the keys that a config leaves out.
    DEFAULTS: ClassVar[dict[str, Any]] = {"max_position_embeddings": 2048}
    # Its own words for parts of Llama's names.
    RENAMED: ClassVar[dict[str, str]] = {}
    # Then its norms' gains are stored as their distance from 1.
    HAS_ZERO_CENTERED_GAINS: ClassVar[bool] = False

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        whole = checkpoint.config
        self.config: dict[str, Any] = {**self.DEFAULTS, **(whole.get("text_config") or whole)}
        if "text_config" in whole:  # then only a head that is stored says that it is not tied
            self.config["tie_word_embeddings"] = True
        self.hidden: int = self.config["hidden_size"]
        last_norm = self._renamed("norm.weight")
        self.root = next((root for root in ROOTS if root + last_norm in checkpoint), "")

    @classmethod
    def describe(cls, checkpoint: Checkpoint) -> Model:
        return cls(checkpoint).model()

    def model(self) -> Model:
        return Model(
            context=self.rope.context,
            eps=self.config.get("rms_norm_eps", 1e-6),
            embedding=self.embedding,
            blocks=[self.block(index) for index in range(self.config["num_hidden_layers"])],
            head=self.head(),
        )

    @cached_property
    def embedding(self) -> Embedding:
        table, head = self._tables
        return Embedding(table=table, is_tied=not head, scale=self.embedding_scale())

    def embedding_scale(self) -> float:
        return 1.0

    def head(self) -> Head:
        return Head(norm=self.norm("norm"), linear=self._tables[1] or self._tables[0])

    def block(self, index: int) -> Block:
        return Block(self.mixer(index, f"layers.{index}"), self.ffn(index, f"layers.{index}"))

    def mixer(self, index: int, at: str) -> Mixer:
        return self.attention(index, at)

    def attention(self, index: int, at: str) -> Attention:
        heads = self.config["num_attention_heads"]
        kv_heads = self.config.get("num_key_value_heads") or heads
        size = self.head_size
        query, key, value = self.qkv(f"{at}.self_attn", heads * size, kv_heads * size)
        has_norms = self.has_head_norms()
        return Attention(
            norm=self.norm(f"{at}.input_layernorm"),
            heads=heads,
            kv_heads=kv_heads,
            head_size=size,
            query=query,
            kv=(key, value),
            query_gain=self.norm(f"{at}.self_attn.q_norm", size).gain if has_norms else None,
            key_gain=self.norm(f"{at}.self_attn.k_norm", size).gain if has_norms else None,
            rope=self.rope,
            score_scale=size**-0.5,
            window=self.window(index),
            output=self.linear(f"{at}.self_attn.o_proj", self.hidden, heads * size),
        )

    def qkv(self, at: str, query_size: int, kv_size: int) -> list[Linear]:
        sizes = zip(QKV, (query_size, kv_size, kv_size), strict=True)
        return [self.linear(f"{at}.{name}", size, self.hidden) for name, size in sizes]

    def ffn(self, index: int, at: str) -> Ffn:
        norm = self.norm(f"{at}.post_attention_layernorm")
        return self.mlp(f"{at}.mlp", norm, self.config["intermediate_size"])

    def mlp(self, at: str, norm: Norm, size: int) -> Mlp:
        return Mlp(
            norm=norm,
            gate=self.linear(f"{at}.gate_proj", size, self.hidden),
            up=self.linear(f"{at}.up_proj", size, self.hidden),
            activation=self.activation(),
            down=self.linear(f"{at}.down_proj", self.hidden, size),
        )

    @cached_property
    def head_size(self) -> int:
        return int(self.config.get("head_dim") or self.hidden // self.config["num_attention_heads"])

    @cached_property
    def rope(self) -> Rope:
        return read_rope(self.config, rope_parameters(self.config), self.head_size)

    def window(self, index: int) -> int | None:
        return None

    def has_head_norms(self) -> bool:
        return False

    def has_bias(self, projection: str) -> bool:
        is_attention = projection in (*QKV, "o_proj")
        return bool(self.config.get("attention_bias" if is_attention else "mlp_bias"))

    def activation(self) -> Function:
        return activation(self.config.get("hidden_act", "silu"))

    def has(self, name: str) -> bool:
        return self.root + self._renamed(name) in self.checkpoint

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self.checkpoint.tensor(self.root + self._renamed(name), *shape)

    def norm(self, name: str, size: int = 0) -> Norm:
        stored = self.tensor(f"{name}.weight", size or self.hidden)
        if self.HAS_ZERO_CENTERED_GAINS:
            return Norm(lambda: stored().astype(np.float32) + 1)
        return Norm(stored)

    def linear(self, name: str, outputs: int, inputs: int) -> Linear:
        has_bias = self.has_bias(name.rpartition(".")[2])
        bias = self.tensor(f"{name}.bias", outputs) if has_bias else None
        weight = f"{self.root}{self._renamed(name)}.weight"
        linear = read_linear(self.checkpoint, weight, outputs, inputs)
        is_mxfp4 = ".experts." in name and self.checkpoint[weight].stored_as == "MXFP4"
        return replace(linear, bias=bias, is_mxfp4=is_mxfp4)

    def filters(self, name: str, channels: int, taps: int) -> Linear:
        """Of a convolution of each channel alone."""
        stored = self.tensor(f"{name}.weight", channels, 1, taps)
        has_bias = self.has_bias(name.rpartition(".")[2])
        bias = self.tensor(f"{name}.bias", channels) if has_bias else None
        return Linear(channels, taps, lambda: stored()[:, 0], bias)

    def _renamed(self, name: str) -> str:
        return ".".join(self.RENAMED.get(part, part) for part in name.split("."))

    @cached_property
    def _tables(self) -> tuple[Linear, Linear | None]:
        """The embedding, and the head unless it is tied."""
        checkpoint = self.checkpoint
        shape = (self.config["vocab_size"], self.hidden)
        is_tied = self.config.get("tie_word_embeddings", False)
        heads = [f"{name}.weight" for name in HEADS]
        head = next((name for name in heads if name in checkpoint), heads[0])
        embedding = f"{self.root}embed_tokens.weight"
        if is_tied and embedding not in checkpoint:  # either of a tied pair may be the one stored
            embedding = head
        table = read_linear(checkpoint, embedding, *shape)
        if checkpoint.ties(head, embedding, is_tied=is_tied):
            return table, None
        return table, read_linear(checkpoint, head, *shape)
