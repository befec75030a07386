"""A layer's weights: as a checkpoint has them, and as they are to be packed. None is read yet."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal, NamedTuple

import numpy as np

from briskgate.runners.checkpoint import Checkpoint, Tensor
from briskgate.runners.cpu.kernels.activations import GROUP
from briskgate.runners.cpu.padding import pad
from briskgate.runners.stored import Stored

Arrange = Callable[[np.ndarray], np.ndarray]  # reorders or pads along axis 0
# What a matrix is for, which decides its bits. One that is precise has 8, and int16 activations.
Role = Literal["tables", "values", "down", "experts", "others", "precise"]


class Provenance(NamedTuple):
    """Where a Linear's weights are in the checkpoint, for what cannot go by their values: keeping
    a GGUF file's codes, and placing an adapter. Places count from 1, and 0 is padding."""

    matrices: tuple[Stored, ...]  # one above another
    heights: tuple[int, ...]
    inputs: int
    rows: np.ndarray  # [the Linear's outputs]
    columns: np.ndarray  # [its inputs]
    factor: float = 1.0


@dataclass(frozen=True)
class Linear:
    outputs: int
    inputs: int
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None
    is_mxfp4: bool = False  # its weights are values of that format, and are kept exactly
    provenance: Provenance | None = None

    @classmethod
    def of(cls, stored: Stored, outputs: int, inputs: int, weight: Tensor) -> "Linear":
        places = (_places(outputs), _places(inputs))
        provenance = Provenance((stored,), (outputs,), inputs, *places)
        return cls(outputs, inputs, weight, provenance=provenance)

    def map_outputs(self, arrange: Arrange) -> "Linear":
        rows = arrange(self.provenance.rows if self.provenance else _places(self.outputs))
        return replace(self._with_values(arrange), outputs=len(rows))._from(rows=rows)

    def map_inputs(self, arrange: Arrange) -> "Linear":
        columns = arrange(self.provenance.columns if self.provenance else _places(self.inputs))
        arranged = replace(self, inputs=len(columns), weight=lambda: arrange(self.weight().T).T)
        return arranged._from(columns=columns)

    def rows(self, part: slice) -> "Linear":
        return self.map_outputs(lambda array: array[part])

    def split(self, *sizes: int) -> list["Linear"]:
        ends = np.cumsum(sizes)
        return [self.rows(slice(end - size, end)) for size, end in zip(sizes, ends, strict=True)]

    def scaled(self, factor: float) -> "Linear":
        scaled = self._with_values(lambda array: array.astype(np.float32) * factor)
        return scaled._from(factor=self.provenance.factor * factor) if self.provenance else scaled

    def padded(self, parts: int = 1) -> "Linear":
        """Each of so many equal parts of its outputs to whole groups, as an input must be."""

        def arrange(array: np.ndarray) -> np.ndarray:
            return np.concatenate([pad(part, GROUP) for part in np.split(array, parts)])

        return self.map_outputs(arrange) if self.outputs % (parts * GROUP) else self

    def _with_values(self, change: Arrange) -> "Linear":
        bias = self.bias
        return replace(
            self,
            weight=lambda: change(self.weight()),
            bias=(lambda: change(bias())) if bias else None,
        )

    def _from(self, **changes: Any) -> "Linear":
        return replace(self, provenance=self.provenance and self.provenance._replace(**changes))


@cache
def _places(count: int) -> np.ndarray:
    return np.arange(1, count + 1, dtype=np.int32)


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
        is_mxfp4=all(linear.is_mxfp4 for linear in linears),
        provenance=_joined([linear.provenance for linear in linears]),
    )


def _joined(parts: list[Provenance | None]) -> Provenance | None:
    whole, *others = parts
    for part in others:
        if not (whole and part and part.factor == whole.factor):
            return None
        if part.matrices == whole.matrices:
            whole = whole._replace(rows=np.concatenate([whole.rows, part.rows]))
        else:
            below = np.where(part.rows, part.rows + sum(whole.heights), 0)
            whole = whole._replace(
                matrices=whole.matrices + part.matrices,
                heights=whole.heights + part.heights,
                rows=np.concatenate([whole.rows, below]),
            )
    return whole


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


def read_linear(checkpoint: Checkpoint, name: str, outputs: int, inputs: int) -> Linear:
    weight = checkpoint.tensor(name, outputs, inputs)
    return Linear.of(checkpoint[name], outputs, inputs, weight)
