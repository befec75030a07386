"""Rounds a float matrix into one of the packed forms."""

import numpy as np

from briskgate.errors import StartupError
from briskgate.runners.cpu.kernels.activations import GROUP, NIBBLE_OFFSET
from briskgate.runners.cpu.kernels.groups import HALF_GROUP, NIBBLES, PAIRS, QUADS
from briskgate.runners.cpu.kernels.vector import LANES
from briskgate.runners.cpu.padding import pad
from briskgate.runners.cpu.rotation import HADAMARD

WEIGHTS_AT_ONCE = 2**17  # the working copies stay in the processor's cache
PEAK_LEVELS = (7.0, 7.5, 8.0, 8.5, 9.0)  # int4 levels to try for a group's largest weight


def pack_matrix(matrix: np.ndarray, bits: int = 8, factors: np.ndarray | None = None) -> np.ndarray:
    """[outputs, inputs] floats to [panels, groups].

    With `factors`, it is for int8 activations that have those factors, as int4 always is.
    """
    layout = PAIRS if factors is None else QUADS if bits == 8 else NIBBLES
    matrix = pad(pad(matrix, LANES), GROUP, axis=1)
    grouped = matrix.reshape(-1, LANES, matrix.shape[1] // GROUP, GROUP)
    packed = np.empty((grouped.shape[0], grouped.shape[2]), layout)
    panels = max(1, WEIGHTS_AT_ONCE // grouped[0].size)
    for start in range(0, len(packed), panels):
        part = slice(start, start + panels)
        groups = np.ascontiguousarray(grouped[part].transpose(0, 2, 3, 1), np.float32)
        if not np.isfinite(groups).all():
            raise StartupError("The checkpoint holds NaN or infinite weights.")
        if factors is not None:  # the Hadamard matrix is its own inverse, but for a factor of GROUP
            groups = HADAMARD @ (groups / (GROUP * factors.reshape(-1, GROUP, 1)))
        levels, packed["scales"][part] = _to_int4(groups) if layout == NIBBLES else _to_int8(groups)
        runs, _, run_length = layout["weights"].shape
        by_run = levels.reshape(*groups.shape[:2], runs, run_length, LANES)
        packed["weights"][part] = by_run.swapaxes(3, 4)
    return packed


def bits_of(packed: np.ndarray) -> int:
    return 4 if packed.dtype == NIBBLES else 8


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
