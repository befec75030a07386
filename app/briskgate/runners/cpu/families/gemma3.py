"""Gemma 3's text model: a norm on both sides of each layer, and mostly local attention, which has a
window and a RoPE of its own."""

from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

from briskgate.errors import UnsupportedModelError
from briskgate.runners.cpu.families.llama import Llama
from briskgate.runners.cpu.kernels.activate import Function
from briskgate.runners.cpu.layers.attention import Attention
from briskgate.runners.cpu.layers.mlp import Mlp, activation
from briskgate.runners.cpu.model import Model
from briskgate.runners.cpu.rope import Rope, read_rope, rope_parameters

LACKING = ("final_logit_softcapping", "attn_logit_softcapping", "use_bidirectional_attention")


class Gemma3(Llama):
    HAS_ZERO_CENTERED_GAINS = True
    DEFAULTS: ClassVar = {  # the larger models' configs leave most of these out
        "vocab_size": 262_208,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 131_072,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "tie_word_embeddings": True,
    }

    def model(self) -> Model:
        for option in filter(self.config.get, LACKING):
            raise UnsupportedModelError(option)
        return super().model()

    def embedding_scale(self) -> float:
        return float(self.hidden**0.5)

    def attention(self, index: int, at: str) -> Attention:
        return replace(
            super().attention(index, at),
            rope=self._local_rope if self._is_local(index) else self.rope,
            score_scale=self.config["query_pre_attn_scalar"] ** -0.5,
            post_norm=self.norm(f"{at}.post_attention_layernorm"),
        )

    def ffn(self, index: int, at: str) -> Mlp:
        norm = self.norm(f"{at}.pre_feedforward_layernorm")
        mlp = self.mlp(f"{at}.mlp", norm, self.config["intermediate_size"])
        return replace(mlp, post_norm=self.norm(f"{at}.post_feedforward_layernorm"))

    @cached_property
    def rope(self) -> Rope:
        return self._read_rope("full_attention", {}, self.config.get("rope_scaling") or {})

    def window(self, index: int) -> int | None:
        return self.config["sliding_window"] if self._is_local(index) else None

    def has_head_norms(self) -> bool:
        return True

    def activation(self) -> Function:
        return activation(self.config["hidden_activation"])

    @cached_property
    def _local_rope(self) -> Rope:
        older = {"rope_theta": self.config["rope_local_base_freq"]}
        return self._read_rope("sliding_attention", older, {})

    def _read_rope(self, kind: str, defaults: dict[str, Any], overrides: dict[str, Any]) -> Rope:
        given = (self.config.get("rope_parameters") or {}).get(kind) or {}
        own = {"rope_scaling": None, "rope_parameters": defaults | given | overrides}
        return read_rope(self.config, rope_parameters(self.config | own), self.head_size)

    def _is_local(self, index: int) -> bool:
        if kinds := self.config.get("layer_types"):
            return bool(kinds[index] == "sliding_attention")
        return bool((index + 1) % self.config["sliding_window_pattern"])
