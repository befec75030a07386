"""Mistral: Llama with a sliding window, in all layers or in those of `layer_types`."""

from dataclasses import replace
from functools import cached_property
from typing import ClassVar

from briskgate.runners.cpu.families.llama import Llama
from briskgate.runners.cpu.families.stored_experts import read_experts
from briskgate.runners.cpu.layers.experts import Experts, Router
from briskgate.runners.cpu.rope import Rope, read_rope, rope_parameters


class Mistral(Llama):
    DEFAULTS: ClassVar = {
        "max_position_embeddings": 131_072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    }

    def window(self, index: int) -> int | None:
        kinds = self.config.get("layer_types")
        slides = not kinds or kinds[index] == "sliding_attention"
        return self.config["sliding_window"] if slides else None

    def has_bias(self, projection: str) -> bool:
        return False


class Ministral3(Mistral):
    """Its queries grow with the log of their position, past the length that it was trained on."""

    DEFAULTS = Mistral.DEFAULTS | {
        "max_position_embeddings": 262_144,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
    }

    @cached_property
    def rope(self) -> Rope:
        parameters = rope_parameters(self.config)
        return replace(
            read_rope(self.config, parameters, self.head_size),
            query_growth=parameters["llama_4_scaling_beta"],
            trained_context=parameters["original_max_position_embeddings"],
        )


class Mixtral(Mistral):
    DEFAULTS = Mistral.DEFAULTS | {
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "sliding_window": None,
    }

    def ffn(self, index: int, at: str) -> Experts:
        config = self.config
        count = config["num_local_experts"]
        size = config["intermediate_size"]
        norm = self.norm(f"{at}.post_attention_layernorm")
        moe = f"{at}.mlp" if self.has(f"{at}.mlp.gate.weight") else f"{at}.block_sparse_moe"
        return Experts(
            router=Router(
                norm=norm,
                linear=self.linear(f"{moe}.gate", count, self.hidden),
                top_k=config["num_experts_per_tok"],
            ),
            norm=norm,
            experts=read_experts(self, f"{moe}.experts", count, size, ("w1", "w3", "w2")),
            activation=self.activation(),
        )
