"""Linear attention with a decay, after a convolution: the gated delta rule, and Mamba-2.

Mamba-2 calls the query C, the key B and the value x, and a key head a group.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from briskgate.runners.checkpoint import Tensor
from briskgate.runners.cpu.builder import Builder
from briskgate.runners.cpu.cache_layout import CacheSpec, StateSpec
from briskgate.runners.cpu.kernels.activations import GROUP
from briskgate.runners.cpu.kernels.memory import rows_of
from briskgate.runners.cpu.kernels.recurrence import Discretize, GatedNorm, Inputs, Recur
from briskgate.runners.cpu.kernels.vector import LANES
from briskgate.runners.cpu.layers.convolution import Convolution
from briskgate.runners.cpu.padding import pad, round_up
from briskgate.runners.cpu.parameters import (
    Linear,
    Norm,
    Parameter,
    Projection,
    Vector,
    join,
    norm_vectors,
)


class Qkv(NamedTuple):
    query: Linear
    key: Linear
    value: Linear


@dataclass(frozen=True, kw_only=True)
class LinearAttention:
    norm: Norm
    heads: int
    key_heads: int
    key_heads_cycle: bool = False  # as in GGUF. Else neighbouring heads share one
    qkv: Qkv
    filters: Qkv  # each [channels, taps]
    activation: int  # after the convolution
    time_step: Linear  # [heads], through a softplus
    time_step_bias: Tensor
    log_decay_rates: Tensor  # [heads] for each unit of time
    beta: Linear | None = None  # [heads] the delta rule's strength. Without it, that is the step
    skip: Tensor | None = None  # [heads]
    gate: Linear
    gates_first: bool  # else after the norm
    norm_groups: int  # of heads, each with an RMSNorm of its own
    gain: Tensor  # of those, for every value
    output: Linear

    def cache_spec(self) -> CacheSpec:
        matrix = StateSpec(self.heads * self._value_width // LANES, self._key_width * LANES)
        return CacheSpec(state=(self._convolution.state_spec(), matrix))

    def parameters(self, name: str) -> Iterator[Parameter]:
        by_head = partial(_pad_heads, self.heads)
        inputs = [self._joined(self.qkv), self.gate.map_outputs(by_head)]
        gates = [self.time_step, self.beta] if self.beta else [self.time_step]
        yield from norm_vectors(f"{name}.norm", self.norm)
        yield Projection(f"{name}.input", [(linear.padded(), "others") for linear in inputs])
        # An error in a decay is multiplied up over many tokens.
        yield Projection(f"{name}.gates", [(_in_lanes(linear), "precise") for linear in gates])
        yield from self._convolution.parameters(name)
        yield Vector(f"{name}.time_step_bias", self.time_step_bias)
        yield Vector(f"{name}.decay_rates", lambda: np.exp(self.log_decay_rates(), dtype="float32"))
        if self.skip:
            yield Vector(f"{name}.skip", self.skip)
        yield Vector(f"{name}.gain", lambda: by_head(self.gain()))
        yield Projection(f"{name}.output", [(self.output.map_inputs(by_head).padded(), "others")])

    def add_ops(self, forward: Builder, name: str, block: int) -> None:
        weights = forward.weights
        convolution = self._convolution
        window, matrix = forward.cache.state(block)
        width = round_up(self.heads * self._value_width, GROUP)
        gate_width = round_up(self.heads, LANES)
        projected = forward.buffer("linear attention's input", convolution.width + width)
        gates = forward.buffer("linear attention's gates", 2 * gate_width)
        y = forward.buffer("linear attention's output", width)
        inputs = Inputs(
            qkv=rows_of(projected),
            gates=rows_of(gates),
            gate_width=gate_width,
            heads=self.heads,
            key_heads=self.key_heads,
            key_width=self._key_width,
            value_width=self._value_width,
            is_delta_rule=self.beta is not None,
        )
        key_size = self.qkv.key.outputs // self.key_heads
        lengths = np.array([key_size**-0.5, 1], np.float32).repeat(self._key_width)

        for matrix_name, out in ((f"{name}.gates", gates), (f"{name}.input", projected)):
            forward.project(matrix_name, forward.normalize(f"{name}.norm", matrix_name), out)
        forward.add(convolution.op(forward, name, projected, window))
        bias = weights[f"{name}.time_step_bias"]
        forward.add(Discretize(inputs, bias, weights[f"{name}.decay_rates"], lengths))
        skip = weights.get(f"{name}.skip", forward.zeros(gate_width))
        forward.add(Recur(inputs, skip, rows_of(y), matrix, self.key_heads_cycle))
        mixed = forward.input(f"{name}.output", width)
        forward.add(
            GatedNorm(
                y=rows_of(y),
                gate=rows_of(projected[:, convolution.width :]),
                gates_first=self.gates_first,
                groups=self.norm_groups,
                group_width=self.heads * self._value_width // self.norm_groups,
                group_size=self.qkv.value.outputs // self.norm_groups,
                gain=weights[f"{name}.gain"],
                eps=forward.eps,
                out=mixed,
            )
        )
        forward.project_onto(f"{name}.output", mixed, forward.x, f"{name}.post_norm")

    @property
    def _key_width(self) -> int:
        return round_up(self.qkv.key.outputs // self.key_heads, LANES)

    @property
    def _value_width(self) -> int:
        return round_up(self.qkv.value.outputs // self.heads, LANES)

    @property
    def _convolution(self) -> Convolution:
        return Convolution(self._joined(self.filters), self.activation)

    def _joined(self, parts: Qkv) -> Linear:
        counts = (self.key_heads, self.key_heads, self.heads)
        pairs = zip(parts, counts, strict=True)
        return join([linear.map_outputs(partial(_pad_heads, heads)) for linear, heads in pairs])


def _pad_heads(heads: int, array: np.ndarray) -> np.ndarray:
    rest = array.shape[1:]
    return pad(array.reshape(heads, -1, *rest), LANES, axis=1).reshape(-1, *rest)


def _in_lanes(linear: Linear) -> Linear:
    return linear.map_outputs(lambda array: pad(array, LANES))
