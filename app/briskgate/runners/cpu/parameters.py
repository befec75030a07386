"""A layer's weights: as a checkpoint has them, and as they are to be packed. None is read yet."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from briskgate.runners.checkpoint import Tensor
from briskgate.runners.cpu.kernels.activations import GROUP
from briskgate.runners.cpu.padding import pad

Arrange = Callable[[np.ndarray], np.ndarray]  # reorders or pads along axis 0
# What a matrix is for, which decides its bits. One that is precise has 8, and int16 activations.
Role = Literal["tables", "values", "down", "experts", "others", "precise"]


@dataclass(frozen=True)
class Linear:
    outputs: int
    inputs: int
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None
    is_mxfp4: bool = False  # its weights are values of that format, and are kept exactly

    def map_outputs(self, arrange: Arrange) -> "Linear":
        bias = self.bias
        return replace(
            self,
            outputs=len(arrange(np.zeros(self.outputs))),
            weight=lambda: arrange(self.weight()),
            bias=(lambda: arrange(bias())) if bias else None,
        )

    def map_inputs(self, arrange: Arrange) -> "Linear":
        inputs = len(arrange(np.zeros(self.inputs)))
        return replace(self, inputs=inputs, weight=lambda: arrange(self.weight().T).T)

    def rows(self, part: slice) -> "Linear":
        return self.map_outputs(lambda array: array[part])

    def split(self, *sizes: int) -> list["Linear"]:
        ends = np.cumsum(sizes)
        return [self.rows(slice(end - size, end)) for size, end in zip(sizes, ends, strict=True)]

    def scaled(self, factor: float) -> "Linear":
        return self.map_outputs(lambda array: array.astype(np.float32) * factor)

    def padded(self, parts: int = 1) -> "Linear":
        """Each of so many equal parts of its outputs to whole groups, as an input must be."""

        def arrange(array: np.ndarray) -> np.ndarray:
            return np.concatenate([pad(part, GROUP) for part in np.split(array, parts)])

        return self.map_outputs(arrange) if self.outputs % (parts * GROUP) else self


def join(linears: Sequence[Linear]) -> Linear:
    """Of one input, with their outputs end to end. All have a bias, or none does."""
    if len(linears) == 1:
        return linears[0]
    biases = [linear.bias for linear in linears if linear.bias]
    return replace(
        linears[0],
        outputs=sum(linear.outputs for linear in linears),
        weight=lambda: np.concatenate([linear.weight() for linear in linears]),
        bias=(lambda: np.concatenate([bias() for bias in biases])) if biases else None,
    )


@dataclass(frozen=True)
class Norm:
    """LayerNorm with a bias, RMSNorm without."""

    gain: Tensor
    bias: Tensor | None = None

    def scaled(self, factors: Callable[[], np.ndarray | float]) -> "Norm":
        def times(tensor: Tensor) -> Tensor:
            return lambda: tensor().astype(np.float32) * factors()

        return Norm(times(self.gain), times(self.bias) if self.bias else None)


@dataclass(frozen=True)
class Vector:
    """Kept as float32, with its last axis padded to whole groups."""

    name: str
    read: Tensor


@dataclass(frozen=True)
class Projection:
    """Linears that read one input, and whose outputs lie end to end."""

    name: str
    parts: Sequence[tuple[Linear, Role]]


@dataclass(frozen=True)
class ExpertProjection:
    name: str
    experts: Sequence[Linear]
    shares_input: bool


Parameter = Vector | Projection | ExpertProjection


def norm_vectors(name: str, norm: Norm | None) -> Iterator[Vector]:
    if norm:
        yield Vector(name, norm.gain)
        if norm.bias:
            yield Vector(f"{name}.bias", norm.bias)
