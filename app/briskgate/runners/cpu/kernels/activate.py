"""Activation functions, ending in the integer form that a matmul reads."""

import math
from typing import NamedTuple

from briskgate.runners.cpu.kernels.activations import Activations, round_row
from briskgate.runners.cpu.kernels.elementary import exp
from briskgate.runners.cpu.kernels.jit import inlined, kernel
from briskgate.runners.cpu.kernels.memory import Floats
from briskgate.runners.cpu.kernels.vector import (
    LANES,
    Tile,
    absolute,
    load,
    maximum,
    multiply_add,
    store,
)

SILU, GELU_TANH, GELU, RELU = range(4)
FUNCTIONS = {  # by their names in config.json
    "silu": SILU,
    "swish": SILU,
    "gelu_new": GELU_TANH,
    "gelu_fast": GELU_TANH,
    "gelu_pytorch_tanh": GELU_TANH,
    "gelu": GELU,
    "relu": RELU,
}
TANH_SLOPE = math.sqrt(2 / math.pi)
SQRT_HALF = math.sqrt(0.5)


class Activate(NamedTuple):
    x: Floats  # [rows, width], or when gated [rows, 2, width]: the gate, then what it multiplies
    width: int
    function: int
    gated: bool
    out: Activations


@inlined
def gelu(x: Tile) -> Tile:
    """By Abramowitz and Stegun's formula 7.1.26 for erfc, which is good to 1.5e-7."""
    t = 1.0 / multiply_add(absolute(x), 0.3275911 * SQRT_HALF, 1.0)
    series = multiply_add(multiply_add(t, 1.061405429, -1.453152027), t, 1.421413741)
    series = multiply_add(multiply_add(series, t, -0.284496736), t, 0.254829592)
    return maximum(0.0, x) - absolute(x) * 0.5 * series * t * exp(x * x * -0.5)


@inlined
def apply(function: int, x: Tile) -> Tile:
    if function == SILU:
        return x / (1.0 + exp(x * -1.0))
    if function == GELU_TANH:  # (1 + tanh(u)) / 2 is the sigmoid of 2u
        return x / (1.0 + exp(multiply_add(x * x, 0.044715, 1.0) * x * (-2 * TANH_SLOPE)))
    if function == GELU:
        return gelu(x)
    return maximum(0.0, x)


@kernel
def activate(op: Activate, row: int, scratch: Floats) -> None:
    x = op.x + row * op.width * (2 if op.gated else 1)
    for i in range(0, op.width, LANES):
        y = apply(op.function, load(x + i))
        store(scratch + i, y * load(x + op.width + i) if op.gated else y)
    round_row(scratch, op.out, row)
