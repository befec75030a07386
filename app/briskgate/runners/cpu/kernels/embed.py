"""Token embeddings, read from the same panels that a tied head multiplies by."""

from typing import NamedTuple

from briskgate.runners.cpu.kernels.activations import GROUP, rotate
from briskgate.runners.cpu.kernels.groups import group_bytes, read_weights
from briskgate.runners.cpu.kernels.jit import kernel
from briskgate.runners.cpu.kernels.memory import Bytes, Floats
from briskgate.runners.cpu.kernels.step import Step
from briskgate.runners.cpu.kernels.vector import LANES

BY_TOKEN, BY_POSITION, BY_TYPE = range(3)


class Embed(NamedTuple):
    """x = table[token], or x += table[position], or x += table[type]."""

    table: Bytes  # a packed matrix [entries, width]
    bits: int  # an int4 table is rotated, as its head's activations are
    width: int
    column_means: Floats  # [width] with the next, what undoes the scaling of the table's columns
    column_spreads: Floats  # [width]
    lookup: int  # BY_TOKEN, BY_POSITION or BY_TYPE
    x: Floats  # [rows, width]


@kernel
def embed(op: Embed, step: Step, row: int, scratch: Floats) -> None:
    entry = step.tokens[row]
    if op.lookup != BY_TOKEN:
        entry = step.positions[row] if op.lookup == BY_POSITION else step.types[row]
    x, size = op.x + row * op.width, group_bytes(op.bits)
    panel = op.table + entry // LANES * (op.width // GROUP) * size
    for i in range(0, op.width, GROUP):
        read_weights(panel + i // GROUP * size, op.bits, entry % LANES, scratch + i)
        if op.bits == 4:
            rotate(scratch + i)
    for i in range(op.width):
        value = scratch[i] * op.column_spreads[i] + op.column_means[i]
        x[i] = value if op.lookup == BY_TOKEN else x[i] + value
