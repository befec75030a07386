"""Granite: Llama with multipliers on its embeddings, scores, layers and logits."""

from dataclasses import replace
from typing import ClassVar

from briskgate.runners.cpu.families.llama import Llama
from briskgate.runners.cpu.families.stored_experts import read_experts, stacked
from briskgate.runners.cpu.layers.attention import Attention
from briskgate.runners.cpu.layers.embedding import Head
from briskgate.runners.cpu.layers.experts import Expert, Experts, Router
from briskgate.runners.cpu.layers.mlp import Mlp
from briskgate.runners.cpu.model import Ffn
from briskgate.runners.cpu.parameters import Norm


class Granite(Llama):
    DEFAULTS: ClassVar = {
        "max_position_embeddings": 2048,
        "attention_multiplier": 1.0,
        "embedding_multiplier": 1.0,
        "logits_scaling": 1.0,
        "residual_multiplier": 1.0,
    }

    def embedding_scale(self) -> float:
        return float(self.config["embedding_multiplier"])

    def head(self) -> Head:
        head = super().head()
        return replace(head, norm=head.norm.scaled(lambda: 1 / self.config["logits_scaling"]))

    def attention(self, index: int, at: str) -> Attention:
        attention = super().attention(index, at)
        return replace(
            attention,
            score_scale=self.config["attention_multiplier"],
            output=attention.output.scaled(self.config["residual_multiplier"]),
        )

    def mlp(self, at: str, norm: Norm, size: int) -> Mlp:
        mlp = super().mlp(at, norm, size)
        return replace(mlp, down=mlp.down.scaled(self.config["residual_multiplier"]))


class GraniteMoe(Granite):
    def ffn(self, index: int, at: str) -> Ffn:
        config = self.config
        count = config["num_local_experts"]
        size = config["intermediate_size"]
        norm = self.norm(f"{at}.post_attention_layernorm")
        moe = f"{at}.block_sparse_moe"
        if self.has(f"{moe}.router.weight"):  # as transformers holds it, and may save it
            router = self.linear(f"{moe}.router", count, self.hidden)
            experts = read_experts(self, f"{moe}.experts", count, size)
        else:
            router = self.linear(f"{moe}.router.layer", count, self.hidden)
            ups = stacked(self, f"{moe}.input_linear.weight", count, 2 * size, self.hidden)
            downs = stacked(self, f"{moe}.output_linear.weight", count, self.hidden, size)
            experts = list(map(Expert, ups, downs))
        shared_size = config.get("shared_intermediate_size")
        return Experts(
            router=Router(
                norm=norm,
                linear=router,
                top_k=config["num_experts_per_tok"],
                scales=config["residual_multiplier"],
            ),
            norm=norm,
            experts=experts,
            activation=self.activation(),
            shared=self.mlp(f"{at}.shared_mlp", norm, shared_size) if shared_size else None,
        )

    def mlp(self, at: str, norm: Norm, size: int) -> Mlp:
        if self.has(f"{at}.gate_proj.weight"):  # from GGUF
            return super().mlp(at, norm, size)
        gate, up = self.linear(f"{at}.input_linear", 2 * size, self.hidden).split(size, size)
        down = self.linear(f"{at}.output_linear", self.hidden, size)
        down = down.scaled(self.config["residual_multiplier"])
        return Mlp(norm=norm, gate=gate, up=up, activation=self.activation(), down=down)
