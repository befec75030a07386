"""Qwen3.5: three layers of the gated delta rule for each of gated attention."""

import copy
from dataclasses import replace
from functools import cached_property
from typing import ClassVar

import numpy as np

from briskgate.runners.cpu.families.qwen import Qwen3
from briskgate.runners.cpu.families.stored_experts import read_experts
from briskgate.runners.cpu.layers.attention import Attention
from briskgate.runners.cpu.layers.experts import Experts, Router
from briskgate.runners.cpu.layers.linear_attention import LinearAttention, Qkv
from briskgate.runners.cpu.layers.mtp import Mtp
from briskgate.runners.cpu.model import Mixer
from briskgate.runners.cpu.parameters import Linear
from briskgate.runners.cpu.rope import Rope, read_partial_rope, rope_parameters

MTP_ROOTS = ("mtp.", "model.mtp.")


class Qwen35(Qwen3):
    HAS_ZERO_CENTERED_GAINS = True
    DEFAULTS: ClassVar = {
        "max_position_embeddings": 32_768,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
    }

    def mixer(self, index: int, at: str) -> Mixer:
        if kinds := self.config.get("layer_types"):
            is_linear = kinds[index] == "linear_attention"
        else:
            is_linear = (index + 1) % self.config["full_attention_interval"]
        return self._delta_net(at) if is_linear else self.attention(index, at)

    def attention(self, index: int, at: str) -> Attention:
        """In the query's projection, each head's query is followed by its gate."""
        attention = super().attention(index, at)

        def half(which: int) -> Linear:
            def arrange(array: np.ndarray) -> np.ndarray:
                by_head = array.reshape(attention.heads, 2, -1, *array.shape[1:])
                return np.concatenate(by_head[:, which])

            return attention.query.map_outputs(arrange)

        return replace(attention, query=half(0), gate=half(1))

    def qkv(self, at: str, query_size: int, kv_size: int) -> list[Linear]:
        return super().qkv(at, 2 * query_size, kv_size)

    def window(self, index: int) -> None:
        return None

    @cached_property
    def rope(self) -> Rope:
        return read_partial_rope(self.config, rope_parameters(self.config), self.head_size)

    def mtp(self) -> Mtp | None:
        """The tensors decide, since a fine-tuned checkpoint may have lost it."""
        roots = [root for root in MTP_ROOTS if f"{root}fc.weight" in self.checkpoint]
        if not roots:
            return None
        part = copy.copy(self)
        part.root = roots[0]
        return Mtp(
            embedding_norm=part.norm("pre_fc_norm_embedding"),
            hidden_norm=part.norm("pre_fc_norm_hidden"),
            join=part.linear("fc", self.hidden, 2 * self.hidden),
            attention=part.attention(0, "layers.0"),
            ffn=part.ffn(0, "layers.0"),
            norm=part.norm("norm"),
        )

    def _delta_net(self, layer: str) -> LinearAttention:
        config = self.config
        at = f"{layer}.linear_attn"
        heads = config["linear_num_value_heads"]
        key_heads = config["linear_num_key_heads"]
        keys = key_heads * config["linear_key_head_dim"]
        values = heads * config["linear_value_head_dim"]
        qkv = self.linear(f"{at}.in_proj_qkv", 2 * keys + values, self.hidden)
        filters = self.filters(f"{at}.conv1d", qkv.outputs, config["linear_conv_kernel_dim"])
        gain = self.tensor(f"{at}.norm.weight", values // heads)  # this one is stored as it is
        return LinearAttention(
            norm=self.norm(f"{layer}.input_layernorm"),
            heads=heads,
            key_heads=key_heads,
            key_heads_cycle=config.get("linear_key_heads_cycle", False),
            qkv=Qkv(*qkv.split(keys, keys, values)),
            filters=Qkv(*filters.split(keys, keys, values)),
            activation=self.activation().kind,
            time_step=self.linear(f"{at}.in_proj_a", heads, self.hidden),
            time_step_bias=self.tensor(f"{at}.dt_bias", heads),
            log_decay_rates=self.tensor(f"{at}.A_log", heads),
            beta=self.linear(f"{at}.in_proj_b", heads, self.hidden),
            gate=self.linear(f"{at}.in_proj_z", values, self.hidden),
            gates_first=False,
            norm_groups=heads,
            gain=lambda: np.tile(gain(), heads),
            output=self.linear(f"{at}.out_proj", self.hidden, values),
        )


class Qwen35Moe(Qwen35):
    def ffn(self, index: int, at: str) -> Experts:
        config = self.config
        count = config["num_experts"]
        norm = self.norm(f"{at}.post_attention_layernorm")
        shared_size = config["shared_expert_intermediate_size"]
        return Experts(
            router=Router(
                norm=norm,
                linear=self.linear(f"{at}.mlp.gate", count, self.hidden),
                top_k=config["num_experts_per_tok"],
            ),
            norm=norm,
            experts=read_experts(self, f"{at}.mlp.experts", count, config["moe_intermediate_size"]),
            activation=self.activation(),
            shared=replace(
                self.mlp(f"{at}.mlp.shared_expert", norm, shared_size),
                output_gate=self.linear(f"{at}.mlp.shared_expert_gate", 1, self.hidden),
            ),
        )
