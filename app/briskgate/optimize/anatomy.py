"""Where each family keeps its layers and MLPs, and how to take parts of them out."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from briskgate.errors import StartupError


class Anatomy(NamedTuple):
    layers: str  # within the base model
    widening: tuple[str, ...]  # the MLP's projections into its channels
    narrowing: str  # and the one out of them
    width_key: str  # in the config
    is_transposed: bool = False  # GPT-2's Conv1D holds [inputs, outputs]

    def layers_of(self, model: Any) -> nn.ModuleList:
        layers: nn.ModuleList = model.base_model.get_submodule(self.layers)
        return layers

    def narrowing_of(self, layer: Any) -> Any:
        return layer.mlp.get_submodule(self.narrowing)

    def weight_of(self, projection: Any) -> Tensor:
        """[outputs, inputs]"""
        weight: Tensor = projection.weight
        return weight.T if self.is_transposed else weight

    def width_of(self, model: Any) -> int:
        return self.weight_of(self.narrowing_of(self.layers_of(model)[0])).shape[1]

    def cut_channels(self, layer: Any, kept: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        """`weight` and `bias` are the new narrowing projection's."""
        for projection in map(layer.mlp.get_submodule, self.widening):
            own_bias = None if projection.bias is None else projection.bias[kept]
            self._refit(projection, self.weight_of(projection)[kept], own_bias)
        self._refit(self.narrowing_of(layer), weight, bias)

    def cut_layers(self, model: Any, removed: list[int]) -> None:
        layers, config = self.layers_of(model), model.config
        kept = [index for index in range(len(layers)) if index not in removed]
        if getattr(config, "layer_types", None):
            config.layer_types = [config.layer_types[index] for index in kept]
        if hasattr(config, "max_window_layers"):
            config.max_window_layers = sum(index < config.max_window_layers for index in kept)
        config.num_hidden_layers = len(kept)
        for index in sorted(removed, reverse=True):
            del layers[index]

    def _refit(self, projection: Any, weight: Tensor, bias: Tensor | None) -> None:
        def parameter(values: Tensor) -> nn.Parameter:
            return nn.Parameter(values.to(projection.weight).contiguous(), requires_grad=False)

        projection.weight = parameter(weight.T if self.is_transposed else weight)
        projection.bias = None if bias is None else parameter(bias)
        sizes = ("nf", "nx") if self.is_transposed else ("out_features", "in_features")
        vars(projection).update(zip(sizes, weight.shape, strict=True))


LLAMA = Anatomy("layers", ("gate_proj", "up_proj"), "down_proj", "intermediate_size")
FAMILIES = {
    "gpt2": Anatomy("h", ("c_fc",), "c_proj", "n_inner", is_transposed=True),
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), LLAMA),
}


def find_anatomy(config: dict[str, Any], layers_to_remove: int) -> Anatomy:
    if (family := config.get("model_type")) not in FAMILIES:
        raise StartupError(f"Pruning covers {', '.join(FAMILIES)}, and this model is {family}.")
    if layers_to_remove and config.get("scale_attn_by_inverse_layer_idx"):
        raise StartupError("This model's layers depend on their numbers. Leave out --layers.")
    return FAMILIES[family]


def count_weights(module: torch.nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
