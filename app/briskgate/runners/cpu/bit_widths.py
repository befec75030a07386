"""Which matrices of a 4-bit model stay at 8 bits, and what a model then takes."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from briskgate.runners.cpu.blocks import kept_type
from briskgate.runners.cpu.kernels.activations import GROUP
from briskgate.runners.cpu.kernels.blocks import BLOCK_TYPES
from briskgate.runners.cpu.kernels.groups import NIBBLES, PAIRS
from briskgate.runners.cpu.kernels.vector import LANES
from briskgate.runners.cpu.layers.mtp import Mtp
from briskgate.runners.cpu.model import Model
from briskgate.runners.cpu.parameters import ExpertProjection, Linear, Projection, Role

MOST_OF_8_BIT_SIZE = 0.735
SMALL_MODEL = 1e9  # weights


class BitWidths(NamedTuple):
    """For each role of a matrix."""

    tables: int = 8  # the embedding and the head
    values: int = 8
    down: int = 8
    experts: int = 8
    others: int = 8
    precise: int = 8
    activations: int = 16  # of the int8 projections; int4 ones always take 8
    keeps_codes: bool = False  # of a GGUF file, where there is a kernel for their type

    def of(self, linear: Linear, role: Role) -> int:
        return 4 if linear.is_mxfp4 else int(getattr(self, role))

    @property
    def uncalibrated(self) -> "BitWidths":
        """Experts are nearly all of a model, so at 8 bits they might not fit where it does."""
        return BitWidths(experts=self.experts)


def choose_bit_widths(model: Model, quantization: str) -> BitWidths:
    """At 4 bits, the roles that cost most accuracy per byte get 8, as far as the size allows.
    A `quantization` other than 4bit and 8bit is a GGUF file's own."""
    if quantization != "4bit":
        return BitWidths(keeps_codes=quantization != "8bit")
    weights: Counter[str] = Counter()
    for linear, role in _linears(model):
        if role != "precise":
            weights[role] += linear.outputs * linear.inputs
    total = weights.total()
    # Small models suffer most from rounding, and their bytes matter least.
    sensitive = ["tables", "values", *(["down"] if total < SMALL_MODEL else [])]
    widths: dict[str, Any] = dict.fromkeys(weights, 4)
    int4_size = NIBBLES.itemsize / PAIRS.itemsize
    size = int4_size
    for name in sensitive:
        if (grown := size + (1 - int4_size) * weights[name] / total) <= MOST_OF_8_BIT_SIZE:
            widths[name] = 8
            size = grown
    return BitWidths()._replace(**widths)


def packed_bytes(model: Model | Mtp, widths: BitWidths) -> int:
    """Of its matrices and their biases. The norms add a thousandth."""
    size = 0
    for linear, role in _linears(model):
        layout = NIBBLES if widths.of(linear, role) == 4 else PAIRS
        inputs = GROUP
        if kind := BLOCK_TYPES.get(kept_type(linear) or "") if widths.keeps_codes else None:
            layout = kind.dtype
            inputs = kind.inputs
        size += (
            math.ceil(linear.outputs / LANES) * math.ceil(linear.inputs / inputs) * layout.itemsize
        )
        size += 4 * linear.outputs if linear.bias else 0
    return size


def _linears(model: Model | Mtp) -> Iterator[tuple[Linear, Role]]:
    for parameter in model.parameters():
        if isinstance(parameter, Projection):
            yield from parameter.parts
        elif isinstance(parameter, ExpertProjection):
            yield from ((expert, "experts") for expert in parameter.experts)
