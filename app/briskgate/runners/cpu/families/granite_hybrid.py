"""Granite 4: Mamba-2 between layers of attention, with a shared MLP and any experts."""

import math
from dataclasses import replace

from briskgate.errors import UnsupportedModelError
from briskgate.runners.cpu.families.granite import GraniteMoe
from briskgate.runners.cpu.layers.linear_attention import LinearAttention, Qkv
from briskgate.runners.cpu.model import Ffn, Mixer
from briskgate.runners.cpu.parameters import Linear


class GraniteHybrid(GraniteMoe):
    DEFAULTS = GraniteMoe.DEFAULTS | {
        "num_local_experts": 8,
        "shared_intermediate_size": 1024,
        "mamba_n_heads": 128,
        "mamba_n_groups": 1,
        "mamba_d_state": 256,
        "mamba_d_conv": 4,
        "mamba_expand": 2,
        "mamba_conv_bias": True,
    }

    def mixer(self, index: int, at: str) -> Mixer:
        kinds = self.config.get("layer_types") or self.config.get("layers_block_type")
        if not kinds or kinds[index] in ("mamba", "linear_attention"):
            return self._mamba(at)
        has_rope = self.config.get("position_embedding_type") == "rope"
        return replace(self.attention(index, at), rope=self.rope if has_rope else None)

    def ffn(self, index: int, at: str) -> Ffn:
        if self.config["num_local_experts"]:
            return super().ffn(index, at)
        norm = self.norm(f"{at}.post_attention_layernorm")
        return self.mlp(f"{at}.shared_mlp", norm, self.config["shared_intermediate_size"])

    def has_bias(self, projection: str) -> bool:
        if projection == "conv1d":
            return bool(self.config["mamba_conv_bias"])
        if projection in ("in_proj", "out_proj"):
            return bool(self.config.get("mamba_proj_bias"))
        return super().has_bias(projection)

    def _mamba(self, layer: str) -> LinearAttention:
        config = self.config
        shortest, longest = config.get("time_step_limit") or (0, math.inf)
        if shortest or longest not in (math.inf, {"__float__": "Infinity"}):
            raise UnsupportedModelError("time_step_limit")
        at = f"{layer}.mamba"
        heads = config["mamba_n_heads"]
        groups = config["mamba_n_groups"]
        keys = groups * config["mamba_d_state"]
        values = int(config["mamba_expand"] * self.hidden)
        convolved = values + 2 * keys

        def qkv(linear: Linear) -> Qkv:
            return Qkv(*reversed(linear.split(values, keys, keys)))

        projection = self.linear(f"{at}.in_proj", values + convolved + heads, self.hidden)
        gate, inputs, time_step = projection.split(values, convolved, heads)
        output = self.linear(f"{at}.out_proj", self.hidden, values)
        return LinearAttention(
            norm=self.norm(f"{layer}.input_layernorm"),
            heads=heads,
            key_heads=groups,
            qkv=qkv(inputs),
            filters=qkv(self.filters(f"{at}.conv1d", convolved, config["mamba_d_conv"])),
            activation=self.activation().kind,
            time_step=time_step,
            time_step_bias=self.tensor(f"{at}.dt_bias", heads),
            log_decay_rates=self.tensor(f"{at}.A_log", heads),
            skip=self.tensor(f"{at}.D", heads),
            gate=gate,
            gates_first=True,
            norm_groups=groups,
            gain=self.tensor(f"{at}.norm.weight", values),
            output=output.scaled(config["residual_multiplier"]),
        )
