"""Rounds a float matrix into one of the packed forms."""

from collections.abc import Iterator

import numpy as np

from briskgate.errors import StartupError
from briskgate.runners.cpu.kernels.activations import GROUP, NIBBLE_OFFSET
from briskgate.runners.cpu.kernels.dots import FP4_LEVELS
from briskgate.runners.cpu.kernels.groups import FP4, HALF_GROUP, NIBBLES, PAIRS, QUADS
from briskgate.runners.cpu.kernels.vector import LANES
from briskgate.runners.cpu.padding import pad
from briskgate.runners.cpu.rotation import rotate_weights

WEIGHTS_AT_ONCE = 2**17  # the working copies stay in the processor's cache
PEAK_LEVELS = (7.0, 7.5, 8.0, 8.5, 9.0)  # int4 levels to try for a group's largest weight


def pack_matrix(matrix: np.ndarray, bits: int = 8, factors: np.ndarray | None = None) -> np.ndarray:
    """[outputs, inputs] floats to [panels, groups].

    With `factors`, it is for int8 activations that have those factors, as int4 always is.
    """
    layout = PAIRS if factors is None else QUADS if bits == 8 else NIBBLES
    packed = _empty_for(matrix, layout)
    for part, groups in _groups_of(matrix):
        if factors is not None:
            groups = rotate_weights(groups, factors)
        levels, packed["scales"][part] = _to_int4(groups) if layout == NIBBLES else _to_int8(groups)
        _set_weights(packed[part], levels)
    return packed


def pack_mxfp4(matrix: np.ndarray) -> np.ndarray:
    """Exactly, for floats that were MXFP4: in each run of 32, FP4 values times one power of two.

    The power is found again from the run's peak, as the one that makes that 4 or 6. FP4's other
    values stay FP4 when they are doubled so far.
    """
    codes_by_level = np.zeros(256, np.uint8)  # by the level's bits as an int8
    for index, level in reversed(list(enumerate(FP4_LEVELS))):
        codes_by_level[[-level, level]] = 8 + index, index
    packed = _empty_for(matrix, FP4)
    for part, groups in _groups_of(matrix):
        halves = groups.reshape(*groups.shape[:2], 2, HALF_GROUP, LANES)
        _, exponents = np.frexp(np.abs(halves).max(axis=3))
        scales = np.ldexp(np.float32(1), np.maximum(exponents - 4, -126))
        codes = codes_by_level[(halves / scales[:, :, :, None]).astype(np.int8).view(np.uint8)]
        pairs = codes.reshape(-1, 2, 2, LANES)
        packed["scales"][part] = scales.view(np.uint32) >> 16  # as bfloat16
        _set_weights(packed[part], pairs[:, 0] | pairs[:, 1] << 4)
    return packed


def unpack_matrix(packed: np.ndarray) -> np.ndarray:
    """[panels, groups] of integers to [outputs, inputs] floats. Any rotation stays."""
    levels = packed["weights"].swapaxes(2, 3)  # [panel, group, output, run, input of the run]
    scales = packed["scales"][..., None, :]
    if packed.dtype == NIBBLES:
        levels = np.stack([levels & 15, levels >> 4], axis=4).astype(np.int8) - NIBBLE_OFFSET
        scales = (packed["scales"].astype(np.uint32) << 16).view(np.float32)
    scales = scales.swapaxes(2, 3)[..., None]
    weights = levels.reshape(*scales.shape[:4], -1) * scales
    return np.asarray(weights.swapaxes(1, 2).reshape(len(packed) * LANES, -1))


def bits_of(packed: np.ndarray) -> int:
    return 4 if packed.dtype in (NIBBLES, FP4) else 8


def _empty_for(matrix: np.ndarray, layout: np.dtype) -> np.ndarray:
    outputs, inputs = matrix.shape
    return np.empty((-(-outputs // LANES), -(-inputs // GROUP)), layout)


def _groups_of(matrix: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    """Some panels at a time, as float32 [panel, group, input, output]."""
    matrix = pad(pad(matrix, LANES), GROUP, axis=1)
    grouped = matrix.reshape(-1, LANES, matrix.shape[1] // GROUP, GROUP)
    panels = max(1, WEIGHTS_AT_ONCE // grouped[0].size)
    for start in range(0, len(grouped), panels):
        part = slice(start, start + panels)
        groups = np.ascontiguousarray(grouped[part].transpose(0, 2, 3, 1), np.float32)
        if not np.isfinite(groups).all():
            raise StartupError("The checkpoint holds NaN or infinite weights.")
        yield part, groups


def _set_weights(packed: np.ndarray, levels: np.ndarray) -> None:
    """Each output's consecutive inputs go side by side, as many as its layout has in a run."""
    runs, _, run_length = packed.dtype["weights"].shape
    packed["weights"] = levels.reshape(*packed.shape, runs, run_length, LANES).swapaxes(3, 4)


def _to_int8(groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`groups` is [panel, group, input, output]."""
    scales = np.abs(groups).max(axis=2) / np.float32(127)
    return np.rint(groups / np.maximum(scales, 1e-30)[:, :, None]).astype(np.int8), scales


def _to_int4(groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Search each half-group's scale for the least squared error, which may clip its peak."""
    halves = groups.reshape(-1, HALF_GROUP, LANES)
    high, low = halves.max(axis=1), halves.min(axis=1)
    peaks = np.where(high > -low, high, low)  # takes the negative side, which has the extra level

    def to_levels(scales: np.ndarray) -> np.ndarray:
        return np.asarray(np.rint(halves / np.where(scales, scales, 1)[:, None]).clip(-8, 7))

    best, most_explained = np.zeros_like(peaks), np.zeros_like(peaks)
    for level in PEAK_LEVELS:
        levels = to_levels(peaks / -level)
        overlap = np.einsum("hio,hio->ho", levels, halves)
        fitted = overlap / np.maximum(np.einsum("hio,hio->ho", levels, levels), 1)
        best = np.where(fitted * overlap > most_explained, fitted, best)
        most_explained = np.maximum(fitted * overlap, most_explained)

    from ml_dtypes import bfloat16  # slow, and a start that finds packed weights does without it

    scales = best.astype(bfloat16)
    nibbles = (to_levels(scales.astype(np.float32)) + NIBBLE_OFFSET).astype(np.uint8)
    quads = nibbles.reshape(-1, 2, 4, LANES)
    joined = quads[:, 0] | quads[:, 1] << 4
    return joined, scales.view(np.uint16).reshape(*groups.shape[:2], 2, LANES)
