"""Collects a forward pass: the ops that layers add, and the buffers between them."""

import copy
from collections.abc import Callable
from itertools import count, takewhile
from typing import NamedTuple

import numpy as np

from briskgate.runners.cpu.cache_layout import Cache
from briskgate.runners.cpu.kernels.activations import GROUP, UNROTATED, Activations, buffer_bytes
from briskgate.runners.cpu.kernels.blocks import BLOCK_LAYOUTS
from briskgate.runners.cpu.kernels.execute import Op
from briskgate.runners.cpu.kernels.experts import Routing
from briskgate.runners.cpu.kernels.lora import MAX_RANK, Adapt
from briskgate.runners.cpu.kernels.matmul import Matmul
from briskgate.runners.cpu.kernels.memory import aligned_zeros, rows_of
from briskgate.runners.cpu.kernels.normalize import Normalize
from briskgate.runners.cpu.kernels.residual import Add, Gather
from briskgate.runners.cpu.kernels.vector import LANES
from briskgate.runners.cpu.padding import round_up
from briskgate.runners.cpu.rope import Rope
from briskgate.runners.cpu.rounding import bits_of

Weights = dict[str, np.ndarray]
Lookup = Callable[[np.ndarray], np.ndarray]  # from a step's tokens to a row for each


class Limits(NamedTuple):
    rows: int  # in a step
    context: int
    segment: int  # positions in each job of attention


class Phase:
    """A part of a pass. It runs on all the step's rows, or on those whose logits are wanted."""

    def __init__(self, *, is_for_outputs: bool) -> None:
        self.is_for_outputs = is_for_outputs
        self.ops: list[Op] = []
        self.lookups: dict[Lookup, np.ndarray] = {}  # each fills its buffer before the pass

    def without_adapters(self) -> "Phase":
        plain = copy.copy(self)
        plain.ops = [op for op in self.ops if not isinstance(op, Adapt)]
        return plain


class Builder:
    """Layers share their buffers, unless `keeps_inputs` asks that the matmuls' outlast the pass."""

    def __init__(
        self,
        weights: Weights,
        hidden_size: int,
        eps: float,
        cache: Cache,
        limits: Limits,
        routine_for: Callable[[np.dtype], int],
        *,
        keeps_inputs: bool = False,
        is_post_norm: bool = False,
    ) -> None:
        """`routine_for` gives the address of the kernel for a layout of weights."""
        self.weights = weights
        self.hidden_size = hidden_size
        self.width = round_up(hidden_size, GROUP)
        self.eps = float(eps)
        self.cache = cache
        self.limits = limits
        self.phases = [Phase(is_for_outputs=False)]
        self.scratch_length = self.width  # floats for each thread
        self.inputs: dict[str, Activations] = {}  # by their matrix
        self.routings: dict[str, Routing] = {}  # of the inputs whose rows are experts' slots
        self.groups: list[int] = []  # the sizes of GQA group, each of which needs a tiling
        self.rotations: dict[tuple[Rope, bool], np.ndarray] = {}
        self.sites: dict[str, int] = {}  # the matrices that an adapter can add to, numbered
        self._routine_for = routine_for
        self._keeps_inputs = keeps_inputs
        self._is_post_norm = is_post_norm
        self._buffers: dict[tuple[str, tuple[int, ...]], np.ndarray] = {}
        self.x = self.buffer("residual", self.width)

    def add(self, op: Op) -> None:
        self.phases[-1].ops.append(op)

    def start_phase(self) -> Phase:
        """For the rows whose logits are wanted. Passes may end in different ones."""
        self.phases.append(Phase(is_for_outputs=True))
        return self.phases[-1]

    def keep_output_rows(self) -> None:
        """The ops after this run only on the rows whose logits are wanted."""
        all_rows = self.x
        self.x = self.buffer("residual of outputs", self.width)
        self.start_phase()
        self.add(Gather(all_rows, self.width, self.x))

    def buffer(self, purpose: str, width: int, rows: int = 0) -> np.ndarray:
        return self._shared(purpose, (rows or self.limits.rows, width), np.float32)

    def records(self, purpose: str, width: int, rows: int = 0) -> np.ndarray:
        """Room for rounded activations."""
        return self._shared(purpose, (buffer_bytes(rows or self.limits.rows, width, 16),), np.int8)

    def zeros(self, length: int = LANES) -> np.ndarray:
        return self._shared("zeros", (length,), np.float32)

    def lookup(self, lookup: Lookup, width: int) -> np.ndarray:
        """A buffer that holds the row of each token when the pass starts."""
        lookups = self.phases[-1].lookups
        if lookup not in lookups:
            lookups[lookup] = self.buffer(f"lookup {len(self.phases)} {len(lookups)}", width)
        return lookups[lookup]

    def input(self, name: str, width: int, rows: int = 0, records: str = "input") -> Activations:
        """For the matrix of this name, in the form that it was packed for. It lasts until the next
        input of that form that has the same `records`."""
        factors = self.weights.get(f"{name}.factors")
        self.scratch_length = max(self.scratch_length, width)
        bits = 16 if factors is None else 8
        if name in self.weights and self.weights[name].dtype in BLOCK_LAYOUTS:
            bits = UNROTATED
        self.inputs[name] = Activations(
            records=self.records(name if self._keeps_inputs else f"{records} {bits}", width, rows),
            bits=bits,
            width=width,
            factors=self.zeros() if factors is None else factors,
        )
        return self.inputs[name]

    def normalize(
        self, norm: str, matrix: str, x: np.ndarray | None = None, records: str = "input"
    ) -> Activations:
        """The residual stream, or else x, through the norm, as the matrix's input."""
        out = self.input(matrix, self.width, records=records)
        self.add(
            Normalize(
                x=self.x if x is None else x,
                width=self.width,
                size=self.hidden_size,
                gain=self.weights[norm],
                bias=self.weights.get(f"{norm}.bias", self.zeros()),
                eps=self.eps,
                centered=f"{norm}.bias" in self.weights,
                out=out,
                in_place=self._is_post_norm,
            )
        )
        return out

    def project(self, name: str, x: Activations, y: np.ndarray) -> None:
        """A projection whose parts differ in bits was packed as NAME, NAME.1 and so on."""
        later = takewhile(self.weights.__contains__, (f"{name}.{part}" for part in count(1)))
        rest = y
        for part in (name, *later):
            matmul = self.matmul(part, x, rest)
            self.add(matmul)
            rest = rest[:, matmul.panels * LANES :]
        self.adapt(name, x, y)

    def project_onto(self, name: str, x: Activations, target: np.ndarray, post_norm: str) -> None:
        """Adds the projection to the target, through the norm if the layer has one."""
        if post_norm in self.weights:
            y = self.buffer("layer's output", self.width)
            self.project(name, x, y)
            self.add(self.addition(y, target, post_norm))
        else:
            self.add(self.matmul(name, x, target)._replace(accumulate=True))
            self.adapt(name, x, target)

    def adapt(self, name: str, x: Activations | None, y: np.ndarray) -> None:
        """After a product with the matrix of this name. An embedding has no x."""
        given = x or Activations(self.zeros(), 16, 0, self.zeros())
        self.scratch_length = max(self.scratch_length, given.width + MAX_RANK)
        site = self.sites.setdefault(name, len(self.sites))
        self.add(Adapt(site, x is None, given, rows_of(y)))

    def matmul(
        self, name: str, x: Activations, y: np.ndarray, panels: slice = slice(None)
    ) -> Matmul:
        """By all of a matrix, or of each expert's, or by some panels of one matrix."""
        matrix = self.weights[name]  # [panels, groups], or one such for each expert
        bias = self.weights.get(f"{name}.bias")
        if bias is None:
            bias = self.zeros(matrix.size // matrix.shape[-1] * LANES)
        first = panels.indices(len(matrix))[0] * LANES
        return Matmul(
            weights=matrix[panels],
            bits=bits_of(matrix),
            bias=bias[first:],
            panels=matrix[panels].shape[-2],
            panel_bytes=matrix.strides[-2],
            x=x,
            y=rows_of(y[:, first:]),
            accumulate=False,
            factor=float(self.weights.get(f"{name}.factor", [1.0])[0]),
            routine=self._routine_for(matrix.dtype),
        )

    def addition(self, y: np.ndarray, target: np.ndarray, norm: str) -> Add:
        """Through the norm, if the layer has one of that name."""
        return Add(
            y=y,
            width=y.shape[1],
            size=self.hidden_size,
            normalized=norm in self.weights,
            gain=self.weights.get(norm, self.zeros()),
            eps=self.eps,
            accumulate=True,
            x=rows_of(target),
        )

    def _shared(self, purpose: str, shape: tuple[int, ...], dtype: type[np.generic]) -> np.ndarray:
        if (purpose, shape) not in self._buffers:
            self._buffers[purpose, shape] = aligned_zeros(shape, dtype)
        return self._buffers[purpose, shape]
