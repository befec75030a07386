"""Adds a block's output to the residual stream through an RMSNorm, as Gemma does."""

from typing import NamedTuple

from briskgate.runners.cpu.kernels.elementary import rms_normalize
from briskgate.runners.cpu.kernels.jit import kernel
from briskgate.runners.cpu.kernels.memory import Floats
from briskgate.runners.cpu.kernels.vector import LANES, load, store


class AddNormed(NamedTuple):
    """x += rms_normalize(y)."""

    y: Floats  # [rows, width], zero from `size` on
    width: int
    size: int
    gain: Floats  # [width]
    eps: float
    x: Floats  # [rows, width]


@kernel
def add_normed(op: AddNormed, row: int, scratch: Floats) -> None:
    rms_normalize(op.y + row * op.width, op.width, op.size, op.gain, op.eps, scratch)
    x = op.x + row * op.width
    for i in range(0, op.width, LANES):
        store(x + i, load(x + i) + load(scratch + i))
