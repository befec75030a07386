"""LFM2: short convolutions between layers of attention, dense or with experts."""

from dataclasses import replace
from typing import ClassVar

from briskgate.runners.cpu.families.llama import Llama
from briskgate.runners.cpu.families.stored_experts import read_experts
from briskgate.runners.cpu.layers.convolution import Convolution, ShortConv
from briskgate.runners.cpu.layers.experts import Experts, Router
from briskgate.runners.cpu.model import Ffn, Mixer, Model
from briskgate.runners.cpu.padding import round_up


class Lfm2(Llama):
    DEFAULTS: ClassVar = {
        "max_position_embeddings": 128_000,
        "rope_theta": 1e6,
        "norm_eps": 1e-5,
        "tie_word_embeddings": True,
        "conv_L_cache": 3,
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1.0,
        "block_multiple_of": 256,
    }
    RENAMED: ClassVar = {
        "norm": "embedding_norm",
        "input_layernorm": "operator_norm",
        "post_attention_layernorm": "ffn_norm",
        "q_norm": "q_layernorm",
        "k_norm": "k_layernorm",
        "o_proj": "out_proj",
        "gate_proj": "w1",
        "up_proj": "w3",
        "down_proj": "w2",
    }

    def model(self) -> Model:
        return replace(super().model(), eps=self.config["norm_eps"])

    def mixer(self, index: int, at: str) -> Mixer:
        config = self.config
        if kinds := config.get("layer_types"):
            attends = kinds[index] != "conv"
        else:
            attends = config.get("full_attn_idxs") is None or index in config["full_attn_idxs"]
        if attends:
            return self.attention(index, at)
        size = self.hidden
        projection = self.linear(f"{at}.conv.in_proj", 3 * size, size)
        input_gate, output_gate, value = projection.split(size, size, size)
        return ShortConv(
            norm=self.norm(f"{at}.input_layernorm"),
            value=value,
            input_gate=input_gate,
            output_gate=output_gate,
            convolution=Convolution(self.filters(f"{at}.conv.conv", size, config["conv_L_cache"])),
            output=self.linear(f"{at}.conv.out_proj", size, size),
        )

    def ffn(self, index: int, at: str) -> Ffn:
        norm = self.norm(f"{at}.post_attention_layernorm")
        return self.mlp(f"{at}.feed_forward", norm, self.mlp_size())

    def mlp_size(self) -> int:
        config = self.config
        size: int = config.get("block_ff_dim") or config["intermediate_size"]
        if not config["block_auto_adjust_ff_dim"]:
            return size
        size = 2 * size // 3
        if (multiplier := config["block_ffn_dim_multiplier"]) is None:
            return size
        return round_up(int(multiplier * size), config["block_multiple_of"])

    def has_head_norms(self) -> bool:
        return True

    def has_bias(self, projection: str) -> bool:
        return projection in ("in_proj", "conv", "out_proj") and bool(self.config.get("conv_bias"))


class Lfm2Moe(Lfm2):
    DEFAULTS = Lfm2.DEFAULTS | {
        "num_dense_layers": 2,
        "use_expert_bias": True,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.0,
    }

    def mlp_size(self) -> int:
        return int(self.config["intermediate_size"])

    def ffn(self, index: int, at: str) -> Ffn:
        config = self.config
        if index < config["num_dense_layers"]:
            return super().ffn(index, at)
        count = config["num_experts"]
        norm = self.norm(f"{at}.post_attention_layernorm")
        moe = f"{at}.feed_forward"
        bias = self.tensor(f"{moe}.expert_bias", count) if config["use_expert_bias"] else None
        return Experts(
            router=Router(
                norm=norm,
                linear=self.linear(f"{moe}.gate", count, self.hidden),
                top_k=config["num_experts_per_tok"],
                is_sigmoid=True,
                choice_bias=bias,
                renormalizes=config["norm_topk_prob"],
                scales=config["routed_scaling_factor"],
            ),
            norm=norm,
            experts=read_experts(self, f"{moe}.experts", count, config["moe_intermediate_size"]),
            activation=self.activation(),
        )
