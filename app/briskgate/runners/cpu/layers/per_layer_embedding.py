"""Gemma's per-layer embeddings: a vector for each token and block, gated into the stream.

Their table is half of a small model's weights, and a token needs one row of it. So it is never
packed or mapped: each step reads its rows from the checkpoint.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from briskgate.runners.cpu.builder import Builder
from briskgate.runners.cpu.kernels.activate import IDENTITY, Activate, Function
from briskgate.runners.cpu.kernels.activations import GROUP
from briskgate.runners.cpu.kernels.memory import rows_of
from briskgate.runners.cpu.layers.embedding import Embedding
from briskgate.runners.cpu.padding import pad, round_up
from briskgate.runners.cpu.parameters import Linear, Norm, Parameter, Projection, norm_vectors
from briskgate.runners.stored import Table


@dataclass(frozen=True, eq=False)
class PerLayerTable:
    rows: Table  # [tokens, blocks * size]
    blocks: int
    scale: float

    def __call__(self, tokens: np.ndarray) -> np.ndarray:
        """[tokens, blocks * padded size]"""
        rows = self.rows.take(tokens).astype(np.float32) * self.scale
        by_block = rows.reshape(len(tokens), self.blocks, -1)
        return pad(by_block, GROUP, axis=2).reshape(len(tokens), -1)


@dataclass(frozen=True, kw_only=True)
class PerLayerEmbedding:
    """post_norm(down(activation(gate(x)) * (table[token] + norm(projection(embedding)))))"""

    table: PerLayerTable
    embedding: Embedding  # the model's own
    projection: Linear
    projection_norm: Norm
    gate: Linear
    activation: Function
    down: Linear
    post_norm: Norm

    def parameters(self, name: str) -> Iterator[Parameter]:
        yield Projection(f"{name}.projection", [(self.projection.padded(), "precise")])
        yield from norm_vectors(f"{name}.projection_norm", self.projection_norm)
        yield Projection(f"{name}.gate", [(self.gate.padded(), "precise")])
        yield Projection(f"{name}.down", [(self.down.padded(), "precise")])
        yield from norm_vectors(f"{name}.post_norm", self.post_norm)

    def add_ops(self, forward: Builder, name: str, block: int) -> None:
        width = round_up(self.gate.outputs, GROUP)
        all_blocks = forward.lookup(self.table, self.table.blocks * width)
        vectors = all_blocks[:, block * width :]
        embeddings = forward.buffer("embeddings", forward.width)
        y = forward.buffer("per-layer projection", width)

        def project(matrix: str, x: np.ndarray) -> None:
            rounded = forward.input(matrix, forward.width)
            forward.add(Activate(Function(IDENTITY), rows_of(x), False, rows_of(x), rounded))
            forward.project(matrix, rounded, y)

        self.embedding.add_ops(forward, embeddings)
        project(f"{name}.projection", embeddings)
        addition = forward.addition(y, vectors, f"{name}.projection_norm")
        forward.add(addition._replace(size=self.gate.outputs))
        project(f"{name}.gate", forward.x)
        gated = forward.input(f"{name}.down", width)
        forward.add(Activate(self.activation, rows_of(y), True, rows_of(vectors), gated))
        forward.project_onto(f"{name}.down", gated, forward.x, f"{name}.post_norm")
