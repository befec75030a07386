"""Gemma 4's text model. Its global layers have larger heads than its local ones. The small models
have per-layer embeddings, and last layers that read earlier ones' KV. One has experts."""

from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from briskgate.errors import UnsupportedModelError
from briskgate.runners.checkpoint import Checkpoint
from briskgate.runners.cpu.families.llama import Llama
from briskgate.runners.cpu.families.stored_experts import read_experts
from briskgate.runners.cpu.kernels.activate import Function
from briskgate.runners.cpu.layers.attention import Attention
from briskgate.runners.cpu.layers.embedding import Head
from briskgate.runners.cpu.layers.experts import Experts, Router
from briskgate.runners.cpu.layers.mlp import activation
from briskgate.runners.cpu.layers.per_layer_embedding import PerLayerEmbedding, PerLayerTable
from briskgate.runners.cpu.model import Block, Ffn
from briskgate.runners.cpu.parameters import Linear, Norm
from briskgate.runners.cpu.rope import Rope, read_rope, rope_parameters
from briskgate.runners.stored import Table

LOCAL = "sliding_attention"
GLOBAL = "full_attention"
SQRT_HALF = 0.5**0.5  # the weight of each of a per-layer embedding's two parts


class Gemma4(Llama):
    DEFAULTS: ClassVar = {
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "global_head_dim": 512,
        "hidden_activation": "gelu_pytorch_tanh",
        "hidden_size_per_layer_input": 256,
        "max_position_embeddings": 131_072,
        "num_kv_shared_layers": 0,
        "sliding_window": 512,
        "tie_word_embeddings": True,
        "vocab_size": 262_144,
        "vocab_size_per_layer_input": 262_144,
        "rope_parameters": {
            LOCAL: {"rope_theta": 1e4},
            GLOBAL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        },
    }

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        config = self.config
        count = config["num_hidden_layers"]
        kinds = config.get("layer_types") or [
            LOCAL if (n + 1) % 6 else GLOBAL for n in range(count)
        ]
        self._kinds = [*kinds[:-1], GLOBAL]  # as transformers has it
        self._kv_owners = self._kinds[: count - config["num_kv_shared_layers"]]
        self._ropes: dict[tuple[str, int], Rope] = {}
        if config.get("use_bidirectional_attention") == "all":
            raise UnsupportedModelError("use_bidirectional_attention")
        if set(self._kv_owners) != set(self._kinds):
            raise UnsupportedModelError("layers that read the KV of another model")

    def embedding_scale(self) -> float:
        return float(self.hidden**0.5)

    def head(self) -> Head:
        return replace(super().head(), soft_cap=self.config.get("final_logit_softcapping"))

    def block(self, index: int) -> Block:
        has_embedding = self.config["hidden_size_per_layer_input"]
        return replace(
            super().block(index),
            per_layer_embedding=self._per_layer_embedding(index) if has_embedding else None,
            scale=self.tensor(f"layers.{index}.layer_scalar", 1),
        )

    def attention(self, index: int, at: str) -> Attention:
        kind = self._kinds[index]
        config = self._config_of(index)
        heads = config["num_attention_heads"]
        kv_heads = config["num_key_value_heads"]
        size = config["head_dim"]
        attention = Attention(
            norm=self.norm(f"{at}.input_layernorm"),
            heads=heads,
            kv_heads=kv_heads,
            head_size=size,
            query=self.linear(f"{at}.self_attn.q_proj", heads * size, self.hidden),
            kv=max(n for n, each in enumerate(self._kv_owners) if each == kind),
            query_gain=self.norm(f"{at}.self_attn.q_norm", size).gain,
            rope=self._rope_of(kind, size),
            score_scale=1.0,
            window=config["sliding_window"] if kind == LOCAL else None,
            output=self.linear(f"{at}.self_attn.o_proj", self.hidden, heads * size),
            post_norm=self.norm(f"{at}.post_attention_layernorm"),
        )
        if index >= len(self._kv_owners):
            return attention
        value = "k_proj" if kind == GLOBAL and config.get("attention_k_eq_v") else "v_proj"
        return replace(
            attention,
            kv=(
                self.linear(f"{at}.self_attn.k_proj", kv_heads * size, self.hidden),
                self.linear(f"{at}.self_attn.{value}", kv_heads * size, self.hidden),
            ),
            key_gain=self.norm(f"{at}.self_attn.k_norm", size).gain,
            value_gain=lambda: np.ones(size),
        )

    def ffn(self, index: int, at: str) -> Ffn:
        config = self.config
        is_wide = config.get("use_double_wide_mlp") and index >= len(self._kv_owners)
        size = config["intermediate_size"] * (2 if is_wide else 1)
        mlp = self.mlp(f"{at}.mlp", self.norm(f"{at}.pre_feedforward_layernorm"), size)
        post_norm = self.norm(f"{at}.post_feedforward_layernorm")
        if not config.get("enable_moe_block"):
            return replace(mlp, post_norm=post_norm)
        count = config["num_experts"]
        router_norm = Norm(self.tensor(f"{at}.router.scale", self.hidden))
        return Experts(
            router=Router(
                norm=router_norm.scaled(lambda: self.hidden**-0.5),
                linear=self.linear(f"{at}.router.proj", count, self.hidden),
                top_k=config["top_k_experts"],
                scales=self.tensor(f"{at}.router.per_expert_scale", count),
            ),
            norm=self.norm(f"{at}.pre_feedforward_layernorm_2"),
            experts=read_experts(self, f"{at}.experts", count, config["moe_intermediate_size"]),
            activation=self.activation(),
            routed_norm=self.norm(f"{at}.post_feedforward_layernorm_2"),
            shared=replace(mlp, post_norm=self.norm(f"{at}.post_feedforward_layernorm_1")),
            post_norm=post_norm,
        )

    @cached_property
    def rope(self) -> Rope:
        return self._rope_of(GLOBAL, self._config_of(len(self._kinds) - 1)["head_dim"])

    def activation(self) -> Function:
        return activation(self.config["hidden_activation"])

    def _config_of(self, index: int) -> dict[str, Any]:
        """The published configs have keys for the global layers, and transformers saves them by
        layer instead."""
        config = self.config
        if "per_layer_config" in config:
            by_layer = {int(n): own for n, own in (config["per_layer_config"] or {}).items()}
            return config | dict(by_layer.get(index, {}))
        if self._kinds[index] == LOCAL:
            return config
        kv_heads = config.get("attention_k_eq_v") and config.get("num_global_key_value_heads")
        return config | {
            "head_dim": config["global_head_dim"],
            "num_key_value_heads": kv_heads or config["num_key_value_heads"],
        }

    def _rope_of(self, kind: str, head_size: int) -> Rope:
        if (kind, head_size) not in self._ropes:
            parameters = rope_parameters({"rope_parameters": self.config["rope_parameters"][kind]})
            self._ropes[kind, head_size] = read_rope(self.config, parameters, head_size)
        return self._ropes[kind, head_size]

    def _per_layer_embedding(self, index: int) -> PerLayerEmbedding:
        at = f"layers.{index}"
        size = self.config["hidden_size_per_layer_input"]
        all_blocks = self.checkpoint.stored(
            f"{self.root}per_layer_model_projection.weight", len(self._kinds) * size, self.hidden
        )
        own = Linear(size, self.hidden, lambda: all_blocks.read(index * size, (index + 1) * size))
        return PerLayerEmbedding(
            table=self._per_layer_table,
            embedding=self.embedding,
            projection=own.scaled(self.hidden**-0.5),
            projection_norm=self.norm("per_layer_projection_norm", size).scaled(lambda: SQRT_HALF),
            gate=self.linear(f"{at}.per_layer_input_gate", size, self.hidden),
            activation=self.activation(),
            down=self.linear(f"{at}.per_layer_projection", self.hidden, size),
            post_norm=self.norm(f"{at}.post_per_layer_input_norm"),
        )

    @cached_property
    def _per_layer_table(self) -> PerLayerTable:
        tokens = self.config["vocab_size_per_layer_input"]
        size = self.config["hidden_size_per_layer_input"]
        blocks = len(self._kinds)
        if tokens < self.config["vocab_size"]:
            raise UnsupportedModelError("per-layer embeddings for only some of the tokens")
        name = f"{self.root}embed_tokens_per_layer.weight"
        table = Table(self.checkpoint.stored(name, tokens, blocks * size))
        return PerLayerTable(table, blocks, size**0.5 * SQRT_HALF)


class Gemma4Unified(Gemma4):
    """The 12B model. It has a type of its own because it has no encoders for images and sound."""

    DEFAULTS = Gemma4.DEFAULTS | {
        "hidden_size_per_layer_input": 0,
        "max_position_embeddings": 262_144,
        "sliding_window": 1024,
    }
