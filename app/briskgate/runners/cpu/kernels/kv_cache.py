"""The layout of the paged KV cache, and the kernel that fills it.

A block is [layer, KV head] of pages. A page holds 16 positions as int16 with a scale for each,
which is half the bytes of float32 and, unlike float16, cannot overflow:

    keys [head width, 16] | values [16, head width] | key scales [16] | value scales [16]
"""

from typing import NamedTuple

from numba import float32, int16

from briskgate.runners.cpu.kernels.elementary import quantize, rms_normalize
from briskgate.runners.cpu.kernels.jit import inlined, kernel
from briskgate.runners.cpu.kernels.memory import Floats, Shorts, pointer
from briskgate.runners.cpu.kernels.step import FORK_FIELDS, Step
from briskgate.runners.cpu.kernels.vector import LANES, load, store

BLOCK_TOKENS = LANES


def page_length(head_width: int) -> int:
    """In int16s."""
    return 2 * BLOCK_TOKENS * (head_width + 2)


@inlined
def page_values(page: Shorts, head_width: int) -> Shorts:
    return page + BLOCK_TOKENS * head_width


@inlined
def page_scales(page: Shorts, head_width: int) -> Floats:
    return pointer(page + 2 * BLOCK_TOKENS * head_width, float32)


class Remember(NamedTuple):
    """Normalize and rotate a token's queries and key, and cache its key and value."""

    qkv: Floats  # [rows, kv_heads * (share + 2), head_width]: all queries, all keys, all values
    kv_heads: int
    share: int  # query heads per KV head
    head_width: int
    head_size: int  # before padding
    normalized: bool
    gains: Floats  # [2, head_width]: for queries, for keys
    eps: float
    rotary: bool
    rotations: Floats  # [position, 2, head_width / 2]: cosines, sines
    queries: Floats  # [kv_heads, rows, share, head_width]
    pages: Shorts  # this layer's, in block 0
    page_stride: int
    block_stride: int


@kernel
def encode_head(op: Remember, x: Floats, gain: Floats, position: int, out: Floats) -> None:
    if op.normalized:
        rms_normalize(x, op.head_width, op.head_size, gain, op.eps, x)
    half, turn = op.head_width // 2, op.rotations + position * op.head_width
    for i in range(0, half, LANES):
        u, v = load(x + i), load(x + half + i)
        if op.rotary:
            cos, sin = load(turn + i), load(turn + half + i)
            u, v = u * cos - v * sin, v * cos + u * sin
        store(out + i, u)
        store(out + half + i, v)


@kernel
def store_head(
    page: Shorts, slot: int, key: Floats, value: Floats, width: int, scratch: Floats
) -> None:
    scales = page_scales(page, width)
    rounded = pointer(scratch, int16)
    scales[slot] = quantize(key, width, rounded)
    for i in range(width):
        page[i * BLOCK_TOKENS + slot] = rounded[i]
    scales[BLOCK_TOKENS + slot] = quantize(value, width, page_values(page, width) + slot * width)


@kernel
def remember(op: Remember, step: Step, row: int, scratch: Floats) -> None:
    width, position = op.head_width, step.positions[row]
    block = step.tables[step.table_starts[row] + position // BLOCK_TOKENS]
    slot = position % BLOCK_TOKENS
    queries = op.qkv + row * op.kv_heads * (op.share + 2) * width
    keys = queries + op.kv_heads * op.share * width
    values = keys + op.kv_heads * width
    for head in range(op.kv_heads):
        for i in range(op.share):
            out = op.queries + ((head * step.rows + row) * op.share + i) * width
            encode_head(op, queries + (head * op.share + i) * width, op.gains, position, out)

        pages = op.pages + head * op.page_stride
        key = keys + head * width
        value = values + head * width
        encode_head(op, key, op.gains + width, position, key)
        store_head(pages + block * op.block_stride, slot, key, value, width, scratch)
        for index in range(step.forks):
            fork = step.fork_list + index * FORK_FIELDS
            source, target, shared = fork[0], fork[1], fork[2]
            if block == source and slot < shared:
                store_head(pages + target * op.block_stride, slot, key, value, width, scratch)
