"""What a loaded model's weights really are."""

from collections import Counter
from typing import Any, NamedTuple

import torch


class Weights(NamedTuple):
    dtype: str
    quantization: str
    bytes_by_type: dict[str, int]


def inspect_weights(model: Any) -> Weights:
    sizes: Counter[str] = Counter()
    floats: Counter[str] = Counter()
    for weight in model.parameters():
        name = str(weight.dtype).removeprefix("torch.")
        if state := getattr(weight, "quant_state", None):  # two 4-bit weights to the byte
            sizes[state.quant_type] += weight.nbytes + state.absmax.nbytes
        elif weight.dtype == torch.int8 and (scales := getattr(weight, "SCB", None)) is not None:
            sizes[name] += weight.nbytes + scales.nbytes
        else:
            sizes[name] += weight.nbytes
            floats[name] += weight.numel() * (weight.is_floating_point() and weight.itemsize > 1)
    if sizes.keys() & {"nf4", "fp4"}:
        quantization = "4bit"
    elif "int8" in sizes:
        quantization = "8bit"
    else:  # another library's format, if any
        quantization = str(getattr(getattr(model, "quantization_method", None), "value", "none"))
    return Weights(floats.most_common(1)[0][0], quantization, dict(sizes))
