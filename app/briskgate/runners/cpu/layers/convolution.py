"""A causal convolution, and the mixer that is one between two gates."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from briskgate.runners.cpu.builder import Builder
from briskgate.runners.cpu.cache_layout import CacheSpec, StateSpec
from briskgate.runners.cpu.kernels.activate import IDENTITY, Activate, Function
from briskgate.runners.cpu.kernels.activations import GROUP
from briskgate.runners.cpu.kernels.convolution import Convolve
from briskgate.runners.cpu.kernels.memory import rows_of
from briskgate.runners.cpu.kernels.state import StateTiles
from briskgate.runners.cpu.padding import round_up
from briskgate.runners.cpu.parameters import (
    Linear,
    Norm,
    Parameter,
    Projection,
    Vector,
    norm_vectors,
)


@dataclass(frozen=True)
class Convolution:
    filters: Linear  # [channels, taps], so that they split and pad as the layer's outputs do
    activation: int = IDENTITY

    @property
    def width(self) -> int:
        return round_up(self.filters.outputs, GROUP)

    def state_spec(self) -> StateSpec:
        return StateSpec(self.width // GROUP, (self.filters.inputs - 1) * GROUP)

    def parameters(self, name: str) -> Iterator[Parameter]:
        yield Vector(f"{name}.filters", lambda: np.ascontiguousarray(self.filters.weight().T))
        if self.filters.bias:
            yield Vector(f"{name}.filters.bias", self.filters.bias)

    def op(self, forward: Builder, name: str, x: np.ndarray, tiles: StateTiles) -> Convolve:
        return Convolve(
            x=rows_of(x),
            is_gated=False,
            gate=rows_of(x),
            taps=self.filters.inputs,
            filters=forward.weights[f"{name}.filters"],
            bias=forward.weights.get(f"{name}.filters.bias", forward.zeros(self.width)),
            function=self.activation,
            tiles=tiles,
        )


@dataclass(frozen=True, kw_only=True)
class ShortConv:
    """output(output_gate(x) * convolution(input_gate(x) * value(x)))"""

    norm: Norm
    value: Linear
    input_gate: Linear
    output_gate: Linear
    convolution: Convolution
    output: Linear

    def cache_spec(self) -> CacheSpec:
        return CacheSpec(state=(self.convolution.state_spec(),))

    def parameters(self, name: str) -> Iterator[Parameter]:
        parts = (self.value, self.input_gate, self.output_gate)
        yield from norm_vectors(f"{name}.norm", self.norm)
        yield Projection(f"{name}.input", [(linear.padded(), "others") for linear in parts])
        yield from self.convolution.parameters(name)
        yield Projection(f"{name}.output", [(self.output.padded(), "others")])

    def add_ops(self, forward: Builder, name: str, block: int) -> None:
        width = self.convolution.width
        projected = forward.buffer("convolution", 3 * width)
        value, input_gate, output_gate = np.hsplit(projected, 3)
        normed = forward.normalize(f"{name}.norm", f"{name}.input")
        forward.project(f"{name}.input", normed, projected)
        convolve = self.convolution.op(forward, name, value, *forward.cache.state(block))
        forward.add(convolve._replace(is_gated=True, gate=rows_of(input_gate)))
        out = forward.input(f"{name}.output", width)
        forward.add(Activate(Function(IDENTITY), rows_of(value), True, rows_of(output_gate), out))
        forward.project_onto(f"{name}.output", out, forward.x, f"{name}.post_norm")
