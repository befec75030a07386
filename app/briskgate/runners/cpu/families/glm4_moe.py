"""GLM-4.5: dense layers first, and then experts with a sigmoid router beside a shared one."""

from functools import cached_property
from typing import ClassVar

from briskgate.errors import UnsupportedModelError
from briskgate.runners.cpu.families.llama import QKV, Llama
from briskgate.runners.cpu.families.stored_experts import read_experts
from briskgate.runners.cpu.layers.experts import Experts, Router
from briskgate.runners.cpu.model import Ffn
from briskgate.runners.cpu.rope import Rope, read_partial_rope, rope_parameters


class Glm4Moe(Llama):
    DEFAULTS: ClassVar = {
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 0.5,
        "first_k_dense_replace": 1,
        "n_group": 1,
        "n_shared_experts": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.0,
    }

    @cached_property
    def rope(self) -> Rope:
        return read_partial_rope(self.config, rope_parameters(self.config), self.head_size)

    def has_head_norms(self) -> bool:
        return bool(self.config.get("use_qk_norm"))

    def has_bias(self, projection: str) -> bool:
        return projection in QKV and bool(self.config.get("attention_bias"))

    def ffn(self, index: int, at: str) -> Ffn:
        config = self.config
        if index < config["first_k_dense_replace"]:
            return super().ffn(index, at)
        if config["n_group"] > 1:
            raise UnsupportedModelError("experts that are chosen by group")
        count = config["n_routed_experts"]
        size = config["moe_intermediate_size"]
        shared_size = size * config["n_shared_experts"]
        norm = self.norm(f"{at}.post_attention_layernorm")
        return Experts(
            router=Router(
                norm=norm,
                linear=self.linear(f"{at}.mlp.gate", count, self.hidden),
                top_k=config["num_experts_per_tok"],
                is_sigmoid=True,
                choice_bias=self.tensor(f"{at}.mlp.gate.e_score_correction_bias", count),
                renormalizes=config["norm_topk_prob"],
                scales=config["routed_scaling_factor"],
            ),
            norm=norm,
            experts=read_experts(self, f"{at}.mlp.experts", count, size),
            activation=self.activation(),
            shared=self.mlp(f"{at}.mlp.shared_experts", norm, shared_size) if shared_size else None,
        )
