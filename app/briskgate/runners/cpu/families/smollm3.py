"""SmolLM3: Llama in which every fourth layer has no positions."""

from dataclasses import replace
from typing import ClassVar

from briskgate.runners.cpu.families.llama import Llama
from briskgate.runners.cpu.layers.attention import Attention


class SmolLm3(Llama):
    DEFAULTS: ClassVar = {
        "max_position_embeddings": 32_768,
        "num_key_value_heads": 4,
        "rope_theta": 2e6,
        "no_rope_layer_interval": 4,
        "tie_word_embeddings": True,
    }

    def attention(self, index: int, at: str) -> Attention:
        attention = super().attention(index, at)
        return attention if self._has_rope(index) else replace(attention, rope=None)

    def window(self, index: int) -> int | None:
        if kinds := self.config.get("layer_types"):
            slides = kinds[index] == "sliding_attention"
        else:
            slides = self.config.get("use_sliding_window") and not self._has_rope(index)
        return self.config.get("sliding_window") if slides else None

    def _has_rope(self, index: int) -> bool:
        if flags := self.config.get("no_rope_layers"):  # despite its name, 1 is a layer with RoPE
            return bool(flags[index])
        return bool((index + 1) % self.config["no_rope_layer_interval"])
