"""Token embeddings, read from the same int8 panels that a tied head multiplies by."""

from typing import NamedTuple

from numba import float32

from briskgate.runners.cpu.kernels.jit import kernel
from briskgate.runners.cpu.kernels.matmul import GROUP, GROUP_BYTES, SCALES_AT
from briskgate.runners.cpu.kernels.memory import Bytes, Floats, pointer
from briskgate.runners.cpu.kernels.step import Step
from briskgate.runners.cpu.kernels.vector import LANES


class Embed(NamedTuple):
    """x = table[token], or x += table[position]."""

    table: Bytes  # a packed matrix [entries, width]
    width: int
    column_means: Floats  # [width] with the next, what undoes a standardized table
    column_spreads: Floats  # [width]
    by_position: bool
    x: Floats  # [rows, width]


@kernel
def embed(op: Embed, step: Step, row: int) -> None:
    entry = step.positions[row] if op.by_position else step.tokens[row]
    lane, groups = entry % LANES, op.width // GROUP
    x = op.x + row * op.width
    for group in range(groups):
        weights = op.table + (entry // LANES * groups + group) * GROUP_BYTES
        scale = pointer(weights + SCALES_AT, float32)[lane]
        for i in range(GROUP):
            column = group * GROUP + i
            value = float32(weights[(i // 2 * LANES + lane) * 2 + i % 2]) * scale
            value = value * op.column_spreads[column] + op.column_means[column]
            x[column] = x[column] + value if op.by_position else value
