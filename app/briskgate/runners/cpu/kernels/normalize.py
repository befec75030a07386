"""RMSNorm and LayerNorm, ending in the integer form that a matmul reads."""

from typing import NamedTuple

from numba import float32

from briskgate.runners.cpu.kernels.activations import Activations, round_row
from briskgate.runners.cpu.kernels.elementary import rms_normalize
from briskgate.runners.cpu.kernels.jit import kernel
from briskgate.runners.cpu.kernels.memory import Floats
from briskgate.runners.cpu.kernels.vector import LANES, keep_lanes, lane_sum, load, store, zeros


class Normalize(NamedTuple):
    x: Floats  # [rows, width], zero from `size` on
    width: int
    size: int
    gain: Floats  # [width]
    bias: Floats  # [width]
    eps: float
    centered: bool  # LayerNorm is RMSNorm of the centered row, plus the bias
    out: Activations
    in_place: bool = False  # x takes the result too, which makes a pre-norm block a post-norm one


@kernel
def normalize(op: Normalize, row: int, scratch: Floats) -> None:
    x = op.x + row * op.width
    if op.centered:
        total = zeros(1, float32)
        for i in range(0, op.width, LANES):
            total += load(x + i)
        mean = lane_sum(total) / op.size
        for i in range(0, op.width, LANES):
            store(scratch + i, keep_lanes(load(x + i) - mean, 0, op.size - i, 0.0))
        rms_normalize(scratch, op.width, op.size, op.gain, op.eps, scratch)
        for i in range(0, op.width, LANES):
            store(scratch + i, load(scratch + i) + load(op.bias + i))
    else:
        rms_normalize(x, op.width, op.size, op.gain, op.eps, scratch)
    if op.in_place:
        for i in range(0, op.width, LANES):
            store(x + i, load(scratch + i))
    round_row(scratch, op.out, row)
