"""Products with the codes and scales of a GGUF file, which are rearranged and never rounded again.

A panel of 16 outputs is a run of blocks. Each has its scales and then its codes, and a weight is
its scale times its code, less an offset.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba import float32, int16, int32

from briskgate.runners.cpu.kernels.activations import (
    GROUP,
    HALF_SUMS,
    QUAD_OFFSET,
    QUARTER_SUMS,
    TILE_ROWS,
    UNROTATED,
    record_bytes,
)
from briskgate.runners.cpu.kernels.dots import (
    add_nibble_dot,
    add_quad_dot,
    load_quads,
    nibble_total,
    settled,
)
from briskgate.runners.cpu.kernels.groups import Cursor, fetch_line, spread_x
from briskgate.runners.cpu.kernels.jit import inlined
from briskgate.runners.cpu.kernels.matmul import Matmul, Product
from briskgate.runners.cpu.kernels.memory import CACHE_LINE, Bytes, pointer
from briskgate.runners.cpu.kernels.stacks import by_panel, for_all_panels
from briskgate.runners.cpu.kernels.vector import (
    LANES,
    Tile,
    load,
    load_halves,
    multiply_add,
    to_floats,
    zeros,
)

RUN = 32  # inputs whose codes lie together, and which share a scale of their activations
EACH_BYTE = 0x01010101
Step = Callable[[Tile, int, Cursor, int, int], Tile]


class BlockType(NamedTuple):
    """A K type has a float32 factor for all its scales, which are bytes. Any other's are float16.

    A run's codes are cache lines of [output, 4 inputs]. Below 8 bits, four lines have the low four
    bits of two quads each, and then come one or two lines of the higher bits.
    """

    bits: int
    inputs: int  # of a block
    scale_inputs: int
    zero: int | None  # the code that stands for 0, or None if each scale has a minimum of its own

    @property
    def is_k(self) -> bool:
        return self.inputs > GROUP

    @property
    def dtype(self) -> np.dtype:
        terms = 2 if self.zero is None else 1
        scales = (self.inputs // self.scale_inputs, terms, LANES)
        return np.dtype(
            [
                ("factors", np.float32, (terms * self.is_k, LANES)),
                ("scales", np.int8 if self.is_k else np.float16, scales),
                ("codes", np.uint8, (self.inputs // RUN, self.bits, LANES, 4)),
            ]
        )


BLOCK_TYPES = {
    "Q4_0": BlockType(4, GROUP, RUN, 8),
    "Q5_0": BlockType(5, GROUP, RUN, 16),
    "Q8_0": BlockType(8, GROUP, RUN, 0),
    "Q4_K": BlockType(4, 256, RUN, None),
    "Q5_K": BlockType(5, 256, RUN, None),
    "Q6_K": BlockType(6, 256, RUN // 2, 32),
}
BLOCK_LAYOUTS = {kind.dtype: name for name, kind in BLOCK_TYPES.items()}


def _unrolled(step: Step, times: int) -> Step:
    """So many steps in a row, a power of two. LLVM would keep a loop, and work out each shift."""
    if times == 1:
        return step
    half_of_them = _unrolled(step, times // 2)

    @inlined
    def steps(total: Tile, rows: int, at: Cursor, half: int, first: int) -> Tile:
        total = half_of_them(total, rows, at, half, first)
        return half_of_them(total, rows, at, half, first + times // 2)

    return steps


def block_product(kind: BlockType) -> Product:
    """Each number here is a constant to LLVM."""
    bits = kind.bits
    is_k = kind.is_k
    has_minimums = kind.zero is None
    zero = QUAD_OFFSET if bits == 8 else kind.zero or 0
    inputs = kind.inputs
    header_lines = (kind.dtype.itemsize - kind.dtype["codes"].itemsize) // CACHE_LINE
    terms = 1 + has_minimums
    scales_per_run = RUN // kind.scale_inputs
    quads_per_scale = kind.scale_inputs // 4
    quads_per_partial = min(quads_per_scale, 8 if bits == 8 else 8 >> bits - 4)  # as int16 holds
    partials_per_scale = quads_per_scale // quads_per_partial
    high_bits = bits - 4
    quads_per_high_line = 8 // max(1, high_bits)
    sums = QUARTER_SUMS if scales_per_run == 2 else HALF_SUMS

    @inlined
    def load_scales(header: Bytes, index: int, term: int) -> Tile:
        if not is_k:
            return load_halves(pointer(header, int16) + index * LANES)
        levels = load(header + terms * CACHE_LINE + (index * terms + term) * LANES)
        return levels * load(pointer(header, float32) + term * LANES)

    @inlined
    def load_codes(run: Bytes, quad: int) -> Tile:
        if bits == 8:
            return load_quads(run + quad * CACHE_LINE)
        low = load_quads(run + quad // 2 * CACHE_LINE) >> quad % 2 * 4 & 15 * EACH_BYTE
        if bits == 4:
            return low
        line = load_quads(run + (4 + quad // quads_per_high_line) * CACHE_LINE)
        high = line >> quad % quads_per_high_line * high_bits & (2**high_bits - 1) * EACH_BYTE
        return low | high << 4

    @inlined
    def add_quad(partial: Tile, rows: int, at: Cursor, half: int, quad: int) -> Tile:
        if (quad + 1) * bits // 8 > quad * bits // 8:
            fetch_line(at, quad * bits // 8)
        other = at.group + at.apart
        codes = by_panel(load_codes(at.group, quad), load_codes(other, quad), rows)
        x = spread_x(at.x + half * RUN // 4 + quad, UNROTATED, rows)
        if bits == 8:
            return add_quad_dot(partial, codes, x)
        return settled(add_nibble_dot(partial, codes, x))

    add_quads = _unrolled(add_quad, quads_per_partial)

    @inlined
    def add_partial(exact: Tile, rows: int, at: Cursor, half: int, index: int) -> Tile:
        if bits == 8:  # it has nothing to shift, and is faster as a loop
            for quad in range(quads_per_scale):
                exact = add_quad(exact, rows, at, half, quad)
            return exact
        empty = for_all_panels(zeros(rows, int32))
        return exact + nibble_total(add_quads(empty, rows, at, half, index * quads_per_partial))

    add_partials = _unrolled(add_partial, partials_per_scale)

    @inlined
    def skip(at: Cursor, lines: int, words: int) -> Cursor:
        ahead = at.ahead + lines * at.pace
        return Cursor(at.group + lines * CACHE_LINE, at.apart, at.x + words, ahead, at.pace)

    @inlined
    def add_run(total: Tile, rows: int, at: Cursor, header: Bytes, run: int, half: int) -> Tile:
        trailer = pointer(at.x + GROUP // 4, float32)
        other = header + at.apart
        for part in range(scales_per_run):
            empty = for_all_panels(zeros(rows, int32))
            exact = add_partials(empty, rows, at, half, part * partials_per_scale)
            index = run * scales_per_run + part
            scales = by_panel(load_scales(header, index, 0), load_scales(other, index, 0), rows)
            x_scales = spread_x(trailer + half, UNROTATED, rows)
            total = multiply_add(to_floats(exact) * scales, x_scales, total)
            if has_minimums or zero:
                offsets = scales * -zero
                if has_minimums:
                    own = load_scales(header, index, 1)
                    offsets = by_panel(own, load_scales(other, index, 1), rows)
                x_sums = spread_x(trailer + sums + half * scales_per_run + part, UNROTATED, rows)
                total = multiply_add(offsets, x_sums, total)
        return total

    @inlined
    def product(op: Matmul, rows: int, at: Cursor) -> Tile:
        total = for_all_panels(zeros(rows, float32))
        for _ in range(op.x.width // inputs):
            header = at.group
            for line in range(header_lines):
                fetch_line(at, line)
            at = skip(at, header_lines, 0)
            for run in range(0, inputs // RUN, 2):
                total = add_run(total, rows, at, header, run, 0)
                at = skip(at, bits, 0)
                total = add_run(total, rows, at, header, run + 1, 1)
                at = skip(at, bits, TILE_ROWS * record_bytes(UNROTATED) // 4)
        return total

    return product
