"""Rearranges the blocks of a GGUF matrix into panels, with every code and scale as it was."""

from typing import NamedTuple

import numpy as np

from briskgate.errors import StartupError
from briskgate.runners.cpu.kernels.blocks import BLOCK_TYPES, RUN
from briskgate.runners.cpu.kernels.vector import LANES
from briskgate.runners.cpu.padding import pad
from briskgate.runners.cpu.parameters import Linear

ROWS_AT_ONCE = 16 * LANES
SPARE_TYPE = "Q8_0"  # for a matrix of another type, which shares its input with one that is kept


class Blocks(NamedTuple):
    """Of some rows. Each array has an axis of rows first."""

    codes: np.ndarray  # [inputs]
    scales: np.ndarray  # [scales, 1], or [scales, 2] with the minimums
    factors: np.ndarray | None = None  # [blocks, 1 or 2], of those


def kept_type(linear: Linear) -> str | None:
    """The type whose codes it can keep. For that its inputs must be in their stored order."""
    if not (provenance := linear.provenance):
        return None
    first, *others = (each.stored_as for each in provenance.matrices)
    is_in_order = np.array_equal(provenance.columns, np.arange(1, provenance.inputs + 1))
    return first if first in BLOCK_TYPES and {first}.issuperset(others) and is_in_order else None


def pack_blocks(linear: Linear, name: str) -> np.ndarray:
    """[panels, blocks]. The factor of its provenance is for the product to apply."""
    provenance = linear.provenance
    if provenance and kept_type(linear) == name:
        stack = np.concatenate([each.read_bytes() for each in provenance.matrices])
        rows = stack[provenance.rows - 1]
        rows[provenance.rows == 0] = 0
    else:
        from gguf import GGMLQuantizationType, quantize

        floats = pad(linear.weight().astype(np.float32), RUN, axis=1) / factor_of(linear)
        rows = quantize(floats, GGMLQuantizationType[name])
    rows = pad(rows, LANES)
    parts = (rows[at : at + ROWS_AT_ONCE] for at in range(0, len(rows), ROWS_AT_ONCE))
    return np.concatenate([_to_panels(READERS[name](part), name) for part in parts])


def factor_of(linear: Linear) -> float:
    return linear.provenance.factor if linear.provenance else 1.0


def _to_panels(blocks: Blocks, name: str) -> np.ndarray:
    kind = BLOCK_TYPES[name]
    codes = pad(blocks.codes, kind.inputs, axis=1)
    packed = np.empty((len(codes) // LANES, codes.shape[1] // kind.inputs), kind.dtype)

    def by_panel(array: np.ndarray, field: str) -> np.ndarray:
        shape = kind.dtype[field].shape[:-1]
        return np.moveaxis(array.reshape(len(packed), LANES, packed.shape[1], *shape), 1, -1)

    if not np.isfinite(blocks.scales if blocks.factors is None else blocks.factors).all():
        raise StartupError("The checkpoint holds NaN or infinite weights.")
    packed["scales"] = by_panel(pad(blocks.scales, 2, axis=1), "scales")
    if blocks.factors is not None:
        packed["factors"] = by_panel(blocks.factors, "factors")
    lines = _to_lines(codes.reshape(len(codes), -1, RUN // 4, 4), kind.bits)
    by_block = lines.reshape(len(packed), LANES, packed.shape[1], -1, kind.bits, 4)
    packed["codes"] = np.moveaxis(by_block, 1, -2)
    return packed


def _to_lines(quads: np.ndarray, bits: int) -> np.ndarray:
    """[row, run, quad, input] to [row, run, line, input]."""

    def side_by_side(values: np.ndarray, width: int) -> np.ndarray:
        count = 8 // width
        return np.asarray(sum(values[:, :, at::count] << at * width for at in range(count)))

    if bits == 8:
        return quads
    low = side_by_side(quads & 15, 4)
    return low if bits == 4 else np.concatenate([low, side_by_side(quads >> 4, bits - 4)], axis=2)


def _fields(rows: np.ndarray, *sizes: int) -> list[np.ndarray]:
    """Each as bytes [row, block, size]."""
    blocks = rows.reshape(len(rows), -1, sum(sizes))
    return list(map(np.ascontiguousarray, np.split(blocks, np.cumsum(sizes)[:-1], axis=2)))


def _unfold(packed: np.ndarray, width: int, stride: int) -> np.ndarray:
    """[row, codes] of so many bits. Each `stride` bytes have a code in their lowest bits, then the
    next `stride` codes in the bits above those, and so on."""
    shifts = np.arange(0, 8, width, dtype=np.uint8)[:, None]
    codes = packed.reshape(len(packed), -1, 1, stride) >> shifts & np.uint8(2**width - 1)
    return np.asarray(codes.reshape(len(packed), -1))


def _q4_0(rows: np.ndarray) -> Blocks:
    scales, low = _fields(rows, 2, 16)
    return Blocks(_unfold(low, 4, 16), scales.view(np.float16))


def _q5_0(rows: np.ndarray) -> Blocks:
    scales, high, low = _fields(rows, 2, 4, 16)
    return Blocks(_unfold(low, 4, 16) | _unfold(high, 1, 1) << 4, scales.view(np.float16))


def _q8_0(rows: np.ndarray) -> Blocks:
    scales, codes = _fields(rows, 2, 32)
    return Blocks(codes.reshape(len(rows), -1), scales.view(np.float16))


def _with_minimums(codes: np.ndarray, factors: np.ndarray, packed: np.ndarray) -> Blocks:
    """Twelve bytes hold eight scales and eight minimums of six bits. The first four of each are
    whole. The others have their low bits in the last four bytes, and the rest above the first."""
    scales, minimums, rest = np.split(packed, 3, axis=2)
    terms = [
        np.concatenate([first & 63, low | first >> 6 << 4], axis=2)
        for first, low in ((scales, rest & 15), (minimums, rest >> 4))
    ]
    signed = factors.view(np.float16) * np.array([1, -1], np.float32)
    return Blocks(codes, np.stack(terms, axis=3).reshape(len(codes), -1, 2), signed)


def _q4_k(rows: np.ndarray) -> Blocks:
    factors, scales, low = _fields(rows, 4, 12, 128)
    return _with_minimums(_unfold(low, 4, 32), factors, scales)


def _q5_k(rows: np.ndarray) -> Blocks:
    factors, scales, high, low = _fields(rows, 4, 12, 32, 128)
    return _with_minimums(_unfold(low, 4, 32) | _unfold(high, 1, 32) << 4, factors, scales)


def _q6_k(rows: np.ndarray) -> Blocks:
    low, high, scales, factors = _fields(rows, 128, 64, 16, 2)
    codes = _unfold(low, 4, 64) | _unfold(high, 2, 32) << 4
    return Blocks(codes, scales.view(np.int8).reshape(len(rows), -1, 1), factors.view(np.float16))


READERS = {
    "Q4_0": _q4_0,
    "Q5_0": _q5_0,
    "Q8_0": _q8_0,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
}
