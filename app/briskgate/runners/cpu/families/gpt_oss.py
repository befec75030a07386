"""gpt-oss: attention sinks, and experts with biases and a clamped gate, published as MXFP4."""

from dataclasses import replace
from functools import partial
from typing import ClassVar

import numpy as np

from briskgate.runners.cpu.families.llama import Llama
from briskgate.runners.cpu.families.stored_experts import (
    entry,
    read_experts,
    stacked,
    stacked_mxfp4,
)
from briskgate.runners.cpu.kernels.activate import CLAMPED_SWIGLU, Function
from briskgate.runners.cpu.layers.attention import Attention
from briskgate.runners.cpu.layers.experts import Expert, Experts, Router
from briskgate.runners.cpu.parameters import Linear


class GptOss(Llama):
    DEFAULTS: ClassVar = {
        "max_position_embeddings": 131_072,
        "head_dim": 64,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150_000.0,
        "attention_bias": True,
        "sliding_window": 128,
        "swiglu_alpha": 1.702,
        "swiglu_limit": 7.0,
    }

    def attention(self, index: int, at: str) -> Attention:
        attention = super().attention(index, at)
        return replace(attention, sinks=self.tensor(f"{at}.self_attn.sinks", attention.heads))

    def window(self, index: int) -> int | None:
        kinds = self.config.get("layer_types")
        slides = kinds[index] == "sliding_attention" if kinds else index % 2 == 0
        return self.config["sliding_window"] if slides else None

    def has_bias(self, projection: str) -> bool:
        return projection in ("router", "gate_proj", "up_proj", "down_proj") or super().has_bias(
            projection
        )

    def ffn(self, index: int, at: str) -> Experts:
        config = self.config
        count = config["num_local_experts"]
        size = config["intermediate_size"]
        norm = self.norm(f"{at}.post_attention_layernorm")
        return Experts(
            router=Router(
                norm=norm,
                linear=self.linear(f"{at}.mlp.router", count, self.hidden),
                top_k=config["num_experts_per_tok"],
            ),
            norm=norm,
            experts=self._experts(f"{at}.mlp.experts", count, size),
            activation=Function(
                CLAMPED_SWIGLU, float(config["swiglu_limit"]), float(config["swiglu_alpha"])
            ),
        )

    def _experts(self, at: str, count: int, size: int) -> list[Expert]:
        if self.checkpoint.is_gguf:
            return read_experts(self, at, count, size)
        ups = self._linears(f"{at}.gate_up_proj", count, 2 * size, self.hidden)
        downs = self._linears(f"{at}.down_proj", count, self.hidden, size)
        return list(map(Expert, (up.map_outputs(_gates_first) for up in ups), downs))

    def _linears(self, name: str, count: int, outputs: int, inputs: int) -> list[Linear]:
        if self.has(f"{name}_blocks"):
            linears = stacked_mxfp4(self, name, count, outputs, inputs)
        else:
            linears = stacked(self, name, count, outputs, inputs, is_transposed=True)
        biases = self.checkpoint.stored(f"{self.root}{name}_bias", count, outputs)
        return [replace(each, bias=partial(entry, biases, n)) for n, each in enumerate(linears)]


def _gates_first(interleaved: np.ndarray) -> np.ndarray:
    return np.concatenate([interleaved[::2], interleaved[1::2]])
