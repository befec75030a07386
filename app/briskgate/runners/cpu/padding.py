"""Zero padding that brings any layer size to whole vectors, so that no kernel has a ragged end."""

import numpy as np

from briskgate.runners.cpu.kernels.vector import LANES


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def pad(array: np.ndarray, multiple: int, axis: int = 0) -> np.ndarray:
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, -array.shape[axis] % multiple)
    return np.pad(array, widths) if widths[axis][1] else array


def head_width(head_size: int) -> int:
    return round_up(head_size, 2 * LANES)


def pad_heads(array: np.ndarray, head_size: int) -> np.ndarray:
    """Pad the heads along axis 0, half by half: RoPE pairs one half with the other."""
    rest = array.shape[1:]
    heads = pad(array.reshape(-1, head_size, *rest), 2, axis=1)
    halves = heads.reshape(2 * len(heads), -1, *rest)
    return pad(halves, LANES, axis=1).reshape(-1, *rest)
