"""A feed-forward layer, gated or not."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from briskgate.errors import UnsupportedModelError
from briskgate.runners.cpu.builder import Builder
from briskgate.runners.cpu.kernels.activate import FUNCTIONS, Activate, Function
from briskgate.runners.cpu.kernels.activations import GROUP
from briskgate.runners.cpu.kernels.memory import rows_of
from briskgate.runners.cpu.padding import round_up
from briskgate.runners.cpu.parameters import Linear, Norm, Parameter, Projection, norm_vectors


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
    post_norm: Norm | None = None  # an RMSNorm before the sum with the residual stream

    def parameters(self, name: str) -> Iterator[Parameter]:
        ups = [self.gate, self.up] if self.gate else [self.up]
        yield from norm_vectors(f"{name}.norm", self.norm)
        yield Projection(f"{name}.up", [(linear.padded(), "others") for linear in ups])
        yield Projection(f"{name}.down", [(self.down.padded(), "down")])
        yield from norm_vectors(f"{name}.post_norm", self.post_norm)

    def add_ops(self, forward: Builder, name: str, target: np.ndarray) -> None:
        width = round_up(self.up.outputs, GROUP)
        is_gated = self.gate is not None
        up = forward.buffer("up", width * (1 + is_gated))
        forward.project(f"{name}.up", forward.normalize(f"{name}.norm", f"{name}.up"), up)
        out = forward.input(f"{name}.down", width)
        forward.add(Activate(self.activation, rows_of(up), is_gated, rows_of(up[:, -width:]), out))
        forward.project_onto(f"{name}.down", out, target, f"{name}.post_norm")
