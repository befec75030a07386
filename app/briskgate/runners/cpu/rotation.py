"""The change of basis between int8 activations and their matrix.

A product is the same if each input is multiplied by a factor and its column divided by it, or if
both are rotated alike. Its rounding error is not: see kernels/activations.py.
"""

from collections.abc import Iterable
from functools import reduce

import numpy as np

from briskgate.runners.cpu.kernels.activations import GROUP
from briskgate.runners.cpu.padding import pad

HADAMARD = reduce(np.kron, [np.array([[1, 1], [1, -1]], np.float32)] * (GROUP.bit_length() - 1))
# Of the mean energy. It keeps a channel that calibration never stirred from being rounded away.
ENERGY_FLOOR = 0.02
ROWS_AT_ONCE = 1024


def choose_factors(matrices: Iterable[np.ndarray], energies: np.ndarray | None) -> np.ndarray:
    """For the input that `matrices` share."""
    return balance(pad(np.sum(list(map(_column_energies, matrices)), axis=0), GROUP), energies)


def balance(columns: np.ndarray, energies: np.ndarray | None) -> np.ndarray:
    """Factors, from the mean square of each column of weights and of each channel of the input.

    After the rotation, a group's error grows with the length of its inputs times that of its
    weights. That is least when each input is as large as its column, so strong inputs hand their
    size to their weights, which are then rounded more finely.
    """
    # Without random signs, a group of like values would all land on one input.
    signs = np.where(np.random.default_rng(0).random(len(columns)) < 0.5, -1, 1)
    if energies is None:
        return signs.astype(np.float32)
    return np.asarray(signs * (_relative(columns) / _relative(energies)) ** 0.25, np.float32)


def rotate_weights(groups: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """Of [..., group, input, output]. HADAMARD is its own inverse, but for a factor of GROUP."""
    return np.asarray(HADAMARD @ (groups / (GROUP * factors.reshape(-1, GROUP, 1))))


def _column_energies(matrix: np.ndarray) -> np.ndarray:
    parts = (matrix[row : row + ROWS_AT_ONCE] for row in range(0, len(matrix), ROWS_AT_ONCE))
    return np.asarray(sum(np.square(part.astype(np.float32)).sum(axis=0) for part in parts))


def _relative(energies: np.ndarray) -> np.ndarray:
    return np.asarray(energies / (energies.mean() or 1) + ENERGY_FLOOR)
