"""From the states of a text's tokens to its result, in float32 whichever runner made them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from briskgate.hashing import digest

Transform = Callable[[np.ndarray], np.ndarray]

# By sentence-transformers' names. Each takes [tokens, hidden].
MODES: dict[str, Transform] = {
    "cls": lambda states: states[0],
    "max": lambda states: states.max(axis=0),
    "mean": lambda states: states.sum(axis=0) / len(states),
    "mean_sqrt_len_tokens": lambda states: states.sum(axis=0) / len(states) ** 0.5,
    "weightedmean": lambda states: np.average(states, 0, np.arange(1, len(states) + 1)),
    "lasttoken": lambda states: states[-1],
}
# By the names of torch's classes.
ACTIVATIONS: dict[str, Transform] = {
    "Identity": lambda x: x,
    "ReLU": lambda x: np.maximum(x, 0),
    "Tanh": np.tanh,
}


@dataclass(frozen=True, eq=False)
class Dense:
    weight: np.ndarray  # [outputs, inputs]
    bias: np.ndarray
    activation: str

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return ACTIVATIONS[self.activation](self.weight @ x + self.bias)


def normalize(x: np.ndarray) -> np.ndarray:
    return np.asarray(x / max(np.sqrt(x @ x), 1e-12))


class Head(NamedTuple):
    modes: Sequence[str]  # their vectors are joined end to end
    layers: Sequence[Transform] = ()
    dimensions: int | None = None  # to keep, after all the layers

    @property
    def fingerprint(self) -> str:
        layers = [
            (each.weight.tobytes(), each.bias.tobytes(), each.activation)
            if isinstance(each, Dense)
            else "normalize"
            for each in self.layers
        ]
        return digest(self.modes, layers, self.dimensions)

    def __call__(self, states: list[np.ndarray]) -> np.ndarray:
        """Each text is done alone, since BLAS rounds a row differently in a batch."""
        return np.array(list(map(self._apply, states)), np.float32)

    def _apply(self, states: np.ndarray) -> np.ndarray:
        x = np.concatenate([MODES[mode](states) for mode in self.modes])
        for layer in self.layers:
            x = layer(x)
        return x[: self.dimensions]
