"""Phi-3 and Phi-4: Llama with fused projections, whose RoPE may turn only part of each head."""

from functools import cached_property
from typing import ClassVar

from briskgate.runners.cpu.families.llama import Llama
from briskgate.runners.cpu.layers.mlp import Mlp
from briskgate.runners.cpu.parameters import Linear, Norm
from briskgate.runners.cpu.rope import Rope, read_partial_rope, rope_parameters

OLDER_ROPE_NAMES = ("su", "yarn")  # for longrope


class Phi3(Llama):
    DEFAULTS: ClassVar = {
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    }

    @cached_property
    def rope(self) -> Rope:
        parameters = rope_parameters(self.config)
        if parameters["rope_type"] in OLDER_ROPE_NAMES:
            parameters["rope_type"] = "longrope"
        return read_partial_rope(self.config, parameters, self.head_size)

    def qkv(self, at: str, query_size: int, kv_size: int) -> list[Linear]:
        fused = self.linear(f"{at}.qkv_proj", query_size + 2 * kv_size, self.hidden)
        return fused.split(query_size, kv_size, kv_size)

    def mlp(self, at: str, norm: Norm, size: int) -> Mlp:
        gate, up = self.linear(f"{at}.gate_up_proj", 2 * size, self.hidden).split(size, size)
        down = self.linear(f"{at}.down_proj", self.hidden, size)
        return Mlp(norm=norm, gate=gate, up=up, activation=self.activation(), down=down)

    def window(self, index: int) -> int | None:
        return self.config.get("sliding_window")

    def has_bias(self, projection: str) -> bool:
        return False
