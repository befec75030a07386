"""Qwen2, Qwen2.5 and Qwen3, dense or with experts."""

from typing import ClassVar

from briskgate.runners.cpu.families.llama import QKV, Llama
from briskgate.runners.cpu.families.stored_experts import read_experts, stacked
from briskgate.runners.cpu.layers.experts import Expert, Experts, Router
from briskgate.runners.cpu.model import Ffn


class Qwen2(Llama):
    """Llama with biased queries, keys and values, and windows by layer."""

    DEFAULTS: ClassVar = {
        "max_position_embeddings": 32_768,
        "sliding_window": 4096,
        "max_window_layers": 28,
    }

    def window(self, index: int) -> int | None:
        config = self.config
        if kinds := config.get("layer_types"):
            slides = kinds[index] == "sliding_attention"
        else:
            slides = index >= config["max_window_layers"]
        return config["sliding_window"] if slides and config.get("use_sliding_window") else None

    def has_bias(self, projection: str) -> bool:
        return projection in QKV


class Qwen3(Qwen2):
    """A norm over each query and key head takes the place of the biases."""

    DEFAULTS = Qwen2.DEFAULTS | {"head_dim": 128}

    def has_head_norms(self) -> bool:
        return True

    def has_bias(self, projection: str) -> bool:
        return projection in (*QKV, "o_proj") and bool(self.config.get("attention_bias"))


class Qwen3Moe(Qwen3):
    DEFAULTS = Qwen2.DEFAULTS | {"decoder_sparse_step": 1, "norm_topk_prob": False}

    def window(self, index: int) -> int | None:
        return self.config["sliding_window"] if self.config.get("use_sliding_window") else None

    def ffn(self, index: int, at: str) -> Ffn:
        config = self.config
        count = config["num_experts"] if "num_experts" in config else config["num_local_experts"]
        is_dense = index in (config.get("mlp_only_layers") or ())
        if is_dense or not count or (index + 1) % config["decoder_sparse_step"]:
            return super().ffn(index, at)
        norm = self.norm(f"{at}.post_attention_layernorm")
        return Experts(
            router=Router(
                norm=norm,
                linear=self.linear(f"{at}.mlp.gate", count, self.hidden),
                top_k=config["num_experts_per_tok"],
                renormalizes=config["norm_topk_prob"],
            ),
            norm=norm,
            experts=self.experts(f"{at}.mlp.experts", count, config["moe_intermediate_size"]),
            activation=self.activation(),
        )

    def experts(self, at: str, count: int, size: int) -> list[Expert]:
        return read_experts(self, at, count, size)


class Qwen3VlMoe(Qwen3Moe):
    DEFAULTS = Qwen3Moe.DEFAULTS | {"norm_topk_prob": True}

    def experts(self, at: str, count: int, size: int) -> list[Expert]:
        """The published ones are transposed. Only one of the two matrices can be square."""
        hidden = self.hidden
        shapes = [
            self.checkpoint.shapes.get(f"{self.root}{at}.{n}_proj") for n in ("gate_up", "down")
        ]
        if shapes != [(count, hidden, 2 * size), (count, size, hidden)]:
            return super().experts(at, count, size)
        ups = stacked(self, f"{at}.gate_up_proj", count, 2 * size, hidden, is_transposed=True)
        downs = stacked(self, f"{at}.down_proj", count, hidden, size, is_transposed=True)
        return list(map(Expert, ups, downs))
