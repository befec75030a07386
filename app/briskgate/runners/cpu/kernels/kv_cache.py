"""The layout of the paged KV cache, and the kernel that fills it.

A block has a page for each KV head of each layer. A page holds 16 positions as int16 with a scale
for each, which is half the bytes of float32 and, unlike float16, cannot overflow:

    keys [head width, 16] | values [16, head width] | key scales [16] | value scales [16]
"""

from typing import NamedTuple

from numba import float32, int16

from briskgate.runners.cpu.kernels.elementary import quantize, rms_normalize
from briskgate.runners.cpu.kernels.jit import inlined, kernel
from briskgate.runners.cpu.kernels.memory import Floats, Rows, Shorts, pointer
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


class Pages(NamedTuple):
    """Where one layer's KV is. The strides are in int16s."""

    first: Shorts  # that of its first head, in block 0
    head_stride: int
    block_stride: int


class Heads(NamedTuple):
    kv_heads: int
    group: int  # query heads for each KV head
    width: int
    size: int  # before padding


class HeadEncoding(NamedTuple):
    """An RMSNorm over the head, and then RoPE. Each is optional."""

    normalized: bool
    gain: Floats  # [width]
    rotary: bool
    rotations: Floats  # [position, 2, width / 2]: cosines, sines


class StoreKv(NamedTuple):
    """Encodes a token's queries, and if the layer owns its KV, caches its keys and values."""

    qkv: Rows  # [rows, heads, width]: all queries, then any keys, then any values
    heads: Heads
    eps: float
    query: HeadEncoding
    key: HeadEncoding
    value: HeadEncoding
    queries: Floats  # [kv_heads, rows, group, width]
    owns_kv: bool
    pages: Pages


@kernel
def encode_head(op: StoreKv, encoding: HeadEncoding, x: Floats, position: int, out: Floats) -> None:
    width = op.heads.width
    if encoding.normalized:
        rms_normalize(x, width, op.heads.size, encoding.gain, op.eps, x)
    half = width // 2
    turn = encoding.rotations + position * width
    for i in range(0, half, LANES):
        u = load(x + i)
        v = load(x + half + i)
        if encoding.rotary:
            cos = load(turn + i)
            sin = load(turn + half + i)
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
def store_kv(op: StoreKv, step: Step, row: int, scratch: Floats) -> None:
    kv_heads, group, width, _ = op.heads
    position = step.positions[row]
    block = step.tables[step.table_starts[row] + position // BLOCK_TOKENS]
    slot = position % BLOCK_TOKENS
    queries = op.qkv.start + row * op.qkv.stride
    keys = queries + kv_heads * group * width
    values = keys + kv_heads * width
    for head in range(kv_heads):
        for i in range(group):
            out = op.queries + ((head * step.rows + row) * group + i) * width
            encode_head(op, op.query, queries + (head * group + i) * width, position, out)
        if not op.owns_kv:
            continue

        pages = op.pages.first + head * op.pages.head_stride
        key = keys + head * width
        value = values + head * width
        encode_head(op, op.key, key, position, key)
        if op.value.normalized:
            encode_head(op, op.value, value, position, value)
        store_head(pages + block * op.pages.block_stride, slot, key, value, width, scratch)
        for index in range(step.forks):
            fork = step.fork_list + index * FORK_FIELDS
            source, target, shared = fork[0], fork[1], fork[2]
            if block == source and slot < shared:
                store_head(pages + target * op.pages.block_stride, slot, key, value, width, scratch)
