"""Functions of one row that several kernels share. Every width is a multiple of LANES."""

import math

from numba import float32

from briskgate.runners.cpu.kernels.jit import inlined, kernel
from briskgate.runners.cpu.kernels.memory import Floats, Shorts
from briskgate.runners.cpu.kernels.vector import (
    LANES,
    Tile,
    absolute,
    from_bits,
    lane_max,
    lane_sum,
    load,
    maximum,
    minimum,
    multiply_add,
    store,
    to_bits,
    zeros,
)

# Adding this rounds a small float to an integer, and leaves that integer in the low bits.
ROUNDER = 1.5 * 2**23
LN2 = math.log(2)


@inlined
def exp(x: Tile) -> Tile:
    """e**x to about 2e-6. The clamp keeps later products clear of slow denormals."""
    x = minimum(60.0, maximum(-60.0, x))
    rounded = multiply_add(x, 1 / LN2, ROUNDER)
    r = multiply_add(rounded - ROUNDER, -LN2, x)
    series = multiply_add(r, 1 / 720, 1 / 120)
    series = multiply_add(multiply_add(series, r, 1 / 24), r, 1 / 6)
    series = multiply_add(multiply_add(multiply_add(series, r, 1 / 2), r, 1.0), r, 1.0)
    return series * from_bits((to_bits(rounded) + 127) * 2**23)


@inlined
def sigmoid(x: Tile) -> Tile:
    return 1.0 / (1.0 + exp(x * -1.0))


@inlined
def softplus(x: Tile) -> Tile:
    """log(1 + e**x). For z up to 1, log(1 + z) is 2 artanh(z / (2 + z)), whose series is short."""
    z = exp(absolute(x) * -1.0)
    s = z / (2.0 + z)
    series = multiply_add(s * s, 1 / 13, 1 / 11)
    series = multiply_add(multiply_add(series, s * s, 1 / 9), s * s, 1 / 7)
    series = multiply_add(multiply_add(series, s * s, 1 / 5), s * s, 1 / 3)
    return multiply_add(multiply_add(series, s * s, 1.0), s * 2.0, maximum(0.0, x))


@kernel
def int16_scale(x: Floats, width: int) -> float:
    """What one step of int16 must stand for. It is NaN unless all of x is finite."""
    peaks, nans = zeros(1, float32), zeros(1, float32)
    for i in range(0, width, LANES):
        peaks = maximum(peaks, absolute(load(x + i)))
        nans += load(x + i) * 0.0
    scale: float = max(lane_max(peaks), float32(1e-20)) / float32(32767) + lane_sum(nans)
    return scale


@inlined
def store_int16(x: Floats, width: int, scale: float, out: Shorts) -> None:
    factor = float32(1) / scale
    for i in range(0, width, LANES):
        store(out + i, to_bits(multiply_add(load(x + i), factor, ROUNDER)))


@kernel
def quantize(x: Floats, width: int, out: Shorts) -> float:
    """Write x as int16 and return its scale."""
    scale = int16_scale(x, width)
    store_int16(x, width, scale, out)
    return scale


@kernel
def rms_normalize(x: Floats, width: int, size: int, gain: Floats, eps: float, out: Floats) -> None:
    """`size` of the `width` entries are real, and the rest are zero."""
    squares = zeros(1, float32)
    for i in range(0, width, LANES):
        squares = multiply_add(load(x + i), load(x + i), squares)
    factor = 1 / math.sqrt(lane_sum(squares) / size + eps)
    for i in range(0, width, LANES):
        store(out + i, load(x + i) * factor * load(gain + i))
