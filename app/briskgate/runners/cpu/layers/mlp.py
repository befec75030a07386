"""A feed-forward layer, gated or not."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from briskgate.errors import UnsupportedModelError
from briskgate.runners.cpu.builder import Builder
from briskgate.runners.cpu.kernels.activate import FUNCTIONS, Activate, Function, GateRow
from briskgate.runners.cpu.kernels.activations import GROUP
from briskgate.runners.cpu.kernels.memory import rows_of
from briskgate.runners.cpu.padding import round_up
from briskgate.runners.cpu.parameters import Linear, Norm, Parameter, Projection, Role, norm_vectors


def activation(name: str) -> Function:
    """By its name in config.json."""
    if name not in FUNCTIONS:
        raise UnsupportedModelError(f"the activation {name!r}")
    return Function(FUNCTIONS[name])


@dataclass(frozen=True, kw_only=True)
class Mlp:
    """down(activation(gate(x)) * up(x)), or without a gate down(activation(up(x)))."""

    norm: Norm
    gate: Linear | None = None
    up: Linear
    activation: Function
    down: Linear
    output_gate: Linear | None = None  # one logit, whose sigmoid scales a gated MLP's result
    post_norm: Norm | None = None  # an RMSNorm before the sum with the residual stream

    def parameters(self, name: str) -> Iterator[Parameter]:
        ups = [self.gate, self.up] if self.gate else [self.up]
        parts: list[tuple[Linear, Role]] = [(linear.padded(), "others") for linear in ups]
        if self.output_gate:
            parts.append((self.output_gate.padded(), "values"))
        yield from norm_vectors(f"{name}.norm", self.norm)
        yield Projection(f"{name}.up", parts)
        yield Projection(f"{name}.down", [(self.down.padded(), "down")])
        yield from norm_vectors(f"{name}.post_norm", self.post_norm)

    def add_ops(self, forward: Builder, name: str, target: np.ndarray) -> None:
        width = round_up(self.up.outputs, GROUP)
        is_gated = self.gate is not None
        y = forward.buffer("up", width * (1 + is_gated) + (GROUP if self.output_gate else 0))
        up = rows_of(y[:, width * is_gated :])
        forward.project(f"{name}.up", forward.normalize(f"{name}.norm", f"{name}.up"), y)
        if self.output_gate:
            forward.add(GateRow(up, width))
        out = forward.input(f"{name}.down", width)
        forward.add(Activate(self.activation, rows_of(y), is_gated, up, out))
        forward.project_onto(f"{name}.down", out, target, f"{name}.post_norm")
