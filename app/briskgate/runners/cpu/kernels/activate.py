"""Activation functions, ending in the integer form that a matmul reads."""

import math
from typing import NamedTuple

from numba import float32

from briskgate.runners.cpu.kernels.activations import Activations, round_row
from briskgate.runners.cpu.kernels.elementary import exp, sigmoid
from briskgate.runners.cpu.kernels.jit import inlined, kernel
from briskgate.runners.cpu.kernels.memory import Floats, Rows
from briskgate.runners.cpu.kernels.vector import (
    LANES,
    Tile,
    absolute,
    load,
    maximum,
    minimum,
    multiply_add,
    store,
    zeros,
)

SILU, GELU_TANH, GELU, RELU, CLAMPED_SWIGLU, IDENTITY = range(6)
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


class Function(NamedTuple):
    kind: int
    limit: float = 0.0  # this and the next are of CLAMPED_SWIGLU
    slope: float = 0.0


class Activate(NamedTuple):
    """function(x), and if it is gated, times `up`."""

    function: Function
    x: Rows
    gated: bool
    up: Rows
    out: Activations


class GateRow(NamedTuple):
    """x *= the sigmoid of the one logit that follows it."""

    x: Rows
    width: int


class SoftCap(NamedTuple):
    """x = cap * tanh(x / cap)"""

    x: Floats  # [rows, width]
    width: int
    cap: float


@inlined
def gelu(x: Tile) -> Tile:
    """By Abramowitz and Stegun's formula 7.1.26 for erfc, which is good to 1.5e-7."""
    t = 1.0 / multiply_add(absolute(x), 0.3275911 * SQRT_HALF, 1.0)
    series = multiply_add(multiply_add(t, 1.061405429, -1.453152027), t, 1.421413741)
    series = multiply_add(multiply_add(series, t, -0.284496736), t, 0.254829592)
    return maximum(0.0, x) - absolute(x) * 0.5 * series * t * exp(x * x * -0.5)


@inlined
def apply(kind: int, x: Tile) -> Tile:
    if kind == SILU:
        return x / (1.0 + exp(x * -1.0))
    if kind == GELU_TANH:  # (1 + tanh(u)) / 2 is the sigmoid of 2u
        return x / (1.0 + exp(multiply_add(x * x, 0.044715, 1.0) * x * (-2 * TANH_SLOPE)))
    if kind == GELU:
        return gelu(x)
    return maximum(0.0, x) if kind == RELU else x


@inlined
def clamped_swiglu(function: Function, gate: Tile, up: Tile) -> Tile:
    gate = minimum(function.limit, gate)
    up = minimum(function.limit, maximum(-function.limit, up))
    return gate / (1.0 + exp(gate * -function.slope)) * (up + 1.0)


@kernel
def activate(op: Activate, row: int, scratch: Floats) -> None:
    x = op.x.start + row * op.x.stride
    up = op.up.start + row * op.up.stride
    for i in range(0, op.out.width, LANES):
        if op.function.kind == CLAMPED_SWIGLU:
            store(scratch + i, clamped_swiglu(op.function, load(x + i), load(up + i)))
        else:
            y = apply(op.function.kind, load(x + i))
            store(scratch + i, y * load(up + i) if op.gated else y)
    round_row(scratch, op.out, row)


@kernel
def gate_row(op: GateRow, row: int) -> None:
    x = op.x.start + row * op.x.stride
    gate = sigmoid(zeros(1, float32) + x[op.width])
    for i in range(0, op.width, LANES):
        store(x + i, load(x + i) * gate)


@kernel
def soft_cap(op: SoftCap, row: int) -> None:
    x = op.x + row * op.width
    for i in range(0, op.width, LANES):
        growth = exp(load(x + i) * (2 / op.cap))
        store(x + i, (growth - 1.0) / (growth + 1.0) * op.cap)
