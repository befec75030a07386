"""Ops on the residual stream itself."""

from typing import NamedTuple

from briskgate.runners.cpu.kernels.elementary import rms_normalize
from briskgate.runners.cpu.kernels.jit import kernel
from briskgate.runners.cpu.kernels.memory import Floats, Rows
from briskgate.runners.cpu.kernels.step import Step
from briskgate.runners.cpu.kernels.vector import LANES, load, store


class Add(NamedTuple):
    """x += y, or x = y. Either may first take y through an RMSNorm."""

    y: Floats  # [rows, width], zero from `size` on
    width: int
    size: int
    normalized: bool
    gain: Floats  # [width]
    eps: float
    accumulate: bool
    x: Rows


class Scale(NamedTuple):
    x: Floats  # [rows, width]
    width: int
    factor: float


class Gather(NamedTuple):
    """Takes the step's own rows from a buffer that has all the rows."""

    source: Floats  # [all rows, width]
    width: int
    x: Floats  # [rows, width]


@kernel
def add(op: Add, row: int, scratch: Floats) -> None:
    y = op.y + row * op.width
    x = op.x.start + row * op.x.stride
    if op.normalized:
        rms_normalize(y, op.width, op.size, op.gain, op.eps, scratch)
        y = scratch
    for i in range(0, op.width, LANES):
        store(x + i, load(x + i) + load(y + i) if op.accumulate else load(y + i))


@kernel
def scale(op: Scale, row: int) -> None:
    x = op.x + row * op.width
    for i in range(0, op.width, LANES):
        store(x + i, load(x + i) * op.factor)


@kernel
def gather(op: Gather, step: Step, row: int) -> None:
    source = op.source + step.source_rows[row] * op.width
    for i in range(0, op.width, LANES):
        store(op.x + row * op.width + i, load(source + i))
