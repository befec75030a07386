"""A mixture of experts: gated MLPs, of which a router chooses a few for each token."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from briskgate.runners.checkpoint import Tensor
from briskgate.runners.cpu.builder import Builder
from briskgate.runners.cpu.kernels.activate import Activate, Function
from briskgate.runners.cpu.kernels.activations import GROUP, Activations
from briskgate.runners.cpu.kernels.experts import (
    ActivateSlots,
    Combine,
    Route,
    Routing,
    Scatter,
    scratch_length,
    slot_count,
)
from briskgate.runners.cpu.kernels.matmul import BATCH_FIELDS
from briskgate.runners.cpu.kernels.memory import rows_of
from briskgate.runners.cpu.kernels.vector import LANES
from briskgate.runners.cpu.layers.mlp import Mlp
from briskgate.runners.cpu.padding import round_up
from briskgate.runners.cpu.parameters import (
    ExpertProjection,
    Linear,
    Norm,
    Parameter,
    Projection,
    Vector,
    norm_vectors,
)


class Expert(NamedTuple):
    gate_up: Linear  # the gate's outputs, and then as many of the up projection's
    down: Linear


@dataclass(frozen=True, kw_only=True)
class Router:
    norm: Norm
    linear: Linear
    top_k: int
    is_sigmoid: bool = False  # else the scores are a softmax over all the experts
    choice_bias: Tensor | None = None  # added to sigmoid scores in choosing, and not in weighing
    renormalizes: bool = True  # the weights of the chosen, to a sum of 1
    scales: Tensor | float = 1.0  # of the weights after that, for each expert or for all


@dataclass(frozen=True, kw_only=True)
class Experts:
    """post_norm(routed_norm(the weighted sum of the chosen experts) + shared)"""

    router: Router
    norm: Norm
    experts: Sequence[Expert]
    activation: Function
    routed_norm: Norm | None = None
    shared: Mlp | None = None  # which every token uses
    post_norm: Norm | None = None

    def parameters(self, name: str) -> Iterator[Parameter]:
        router = self.router
        scales = router.scales
        yield from norm_vectors(f"{name}.router.norm", router.norm)
        yield Projection(f"{name}.router", [(router.linear, "precise")])
        if router.choice_bias:
            yield Vector(f"{name}.choice_bias", router.choice_bias)
        yield Vector(
            f"{name}.scales",
            scales if callable(scales) else lambda: np.full(len(self.experts), scales),
        )
        ups = [expert.gate_up.padded(parts=2) for expert in self.experts]
        downs = [expert.down.padded() for expert in self.experts]
        yield from norm_vectors(f"{name}.norm", self.norm)
        yield ExpertProjection(f"{name}.up", ups, shares_input=True)
        yield ExpertProjection(f"{name}.down", downs, shares_input=False)
        yield from norm_vectors(f"{name}.routed_norm", self.routed_norm)
        if self.shared:
            yield from self.shared.parameters(f"{name}.shared")
        yield from norm_vectors(f"{name}.post_norm", self.post_norm)

    def add_ops(self, forward: Builder, name: str, target: np.ndarray) -> None:
        route = self._add_router(forward, name)
        routing = route.routing
        slots = slot_count(forward.limits.rows, len(self.experts), routing.top_k)
        width = round_up(self.experts[0].down.inputs, GROUP)
        up = forward.buffer("experts' up", 2 * width, slots)
        down = forward.buffer("experts' down", forward.width, slots)
        total = forward.buffer("experts' sum", forward.width)

        def multiply(matrix: str, x: Activations, y: np.ndarray) -> None:
            matmul = forward.matmul(matrix, x, y)
            forward.add(matmul._replace(top_k=routing.top_k, batches=route.batches))

        normed = forward.normalize(f"{name}.norm", f"{name}.up")
        scattered = normed._replace(records=forward.records("slots", forward.width, slots))
        forward.add(Scatter(normed, routing, scattered))
        multiply(f"{name}.up", scattered, up)
        out = forward.input(f"{name}.down", width, slots)
        forward.routings[f"{name}.down"] = routing
        activate = Activate(self.activation, rows_of(up), True, rows_of(up[:, width:]), out)
        forward.add(ActivateSlots(activate, routing))
        multiply(f"{name}.down", out, down)
        forward.add(Combine(down, forward.width, routing, total))
        if self.routed_norm:
            in_place = forward.addition(total, total, f"{name}.routed_norm")
            forward.add(in_place._replace(accumulate=False))
        if self.shared:
            self.shared.add_ops(forward, f"{name}.shared", total)
        forward.add(forward.addition(total, target, f"{name}.post_norm"))

    def _add_router(self, forward: Builder, name: str) -> Route:
        count = len(self.experts)
        shape = (forward.limits.rows, self.router.top_k)
        logits = forward.buffer("router's logits", round_up(count, LANES))
        normed = forward.normalize(f"{name}.router.norm", f"{name}.router")
        forward.project(f"{name}.router", normed, logits)
        forward.scratch_length = max(forward.scratch_length, scratch_length(count))
        route = Route(
            logits=rows_of(logits),
            experts=count,
            is_sigmoid=self.router.is_sigmoid,
            choice_bias=forward.weights.get(f"{name}.choice_bias", forward.zeros(count)),
            renormalizes=self.router.renormalizes,
            scales=forward.weights[f"{name}.scales"],
            routing=Routing(
                top_k=self.router.top_k,
                chosen=np.zeros(shape, np.int64),
                weights=np.zeros(shape, np.float32),
                slots=np.zeros(shape, np.int64),
            ),
            batches=np.zeros(1 + count * BATCH_FIELDS, np.int64),
        )
        forward.add(route)
        return route
