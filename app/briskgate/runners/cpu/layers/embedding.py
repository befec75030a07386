"""The first and last layers: from tokens to the residual stream, and from that to logits."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from briskgate.runners.cpu.builder import Builder, Lookup
from briskgate.runners.cpu.kernels.activate import SoftCap
from briskgate.runners.cpu.kernels.activations import GROUP
from briskgate.runners.cpu.kernels.embed import BY_POSITION, BY_TOKEN, BY_TYPE, Embed
from briskgate.runners.cpu.kernels.vector import LANES
from briskgate.runners.cpu.padding import pad
from briskgate.runners.cpu.parameters import (
    Linear,
    Norm,
    Parameter,
    Projection,
    Vector,
    norm_vectors,
)
from briskgate.runners.cpu.rounding import bits_of
from briskgate.runners.stored import Table


@dataclass(frozen=True, kw_only=True)
class Embedding:
    """Each table is packed as a matrix with an output for each entry. But one that a GGUF file
    has quantized is read from there by row."""

    table: Linear
    is_tied: bool = False  # then it is read from the head's weights
    scale: float = 1.0
    positions: Linear | None = None  # learned ones
    types: Linear | None = None  # BERT's, for each text of a pair

    def parameters(self) -> Iterator[Parameter]:
        if not (self.is_tied or self._stored_rows):
            yield Projection("embedding", [(self.table, "tables")])
        if self.positions:
            yield Projection("positions", [(self.positions, "precise")])
        if self.types:
            yield Projection("types", [(self.types, "precise")])

    def add_ops(self, forward: Builder, target: np.ndarray) -> None:
        def embed(name: str, lookup: int, scale: float = 1.0) -> None:
            plain = (forward.zeros(forward.width), np.ones(forward.width, np.float32))
            means, spreads = forward.weights.get(f"{name}.columns", plain)
            means = means * scale
            spreads = spreads * forward.weights.get(f"{name}.factors", 1) * scale
            table = forward.weights[name]
            forward.add(Embed(table, bits_of(table), forward.width, means, spreads, lookup, target))

        if self._stored_rows:
            rows = forward.lookup(self._stored_rows, forward.width)
            forward.add(forward.addition(rows, target, "")._replace(accumulate=False))
        else:
            embed("head" if self.is_tied else "embedding", BY_TOKEN, self.scale)
        forward.adapt("embedding", None, target)
        if self.positions:
            embed("positions", BY_POSITION)
        if self.types:
            embed("types", BY_TYPE)

    @cached_property
    def _stored_rows(self) -> Lookup | None:
        provenance = self.table.provenance
        if not (provenance and provenance.matrices[0].is_quantized):
            return None
        table = Table(provenance.matrices[0])
        return lambda tokens: pad(table.take(tokens) * self.scale, GROUP, axis=1)


@dataclass(frozen=True, kw_only=True)
class Head:
    norm: Norm
    linear: Linear
    soft_cap: float | None = None
    # GPT-2's largest activations, above 100, meet columns that vary by less than an int8 step.
    # Shifting and scaling each column to fill the range cuts the model's KL about 20-fold. The
    # norm takes on the spreads, and an extra last row adds up the means.
    is_standardized: bool = False

    def parameters(self) -> Iterator[Parameter]:
        norm = self.norm
        linear = self.linear
        if self.is_standardized:
            columns = cache(self._columns)

            def standardized() -> np.ndarray:
                means, spreads = columns()
                return np.asarray(np.vstack([self._floats() - means, means]) / spreads)

            norm = norm.scaled(lambda: columns()[1])
            linear = Linear(linear.outputs + 1, linear.inputs, standardized)
            yield Vector("head.columns", columns)
        yield from norm_vectors("head.norm", norm)
        yield Projection("head", [(linear, "tables")])

    def logits(self, forward: Builder) -> np.ndarray:
        """The buffer for `read_logits`."""
        return forward.buffer("logits", len(forward.weights["head"]) * LANES)

    def add_ops(self, forward: Builder, vocab_size: int, norm: str) -> None:
        """For at least the first so many tokens."""
        logits = self.logits(forward)
        panels = slice(None if self.is_standardized else -(-vocab_size // LANES))
        normed = forward.normalize(norm, "head")
        forward.add(forward.matmul("head", normed, logits, panels))
        forward.adapt("head", normed, logits)
        self.add_cap(forward, logits)

    def add_cap(self, forward: Builder, logits: np.ndarray) -> None:
        if self.soft_cap:
            forward.add(SoftCap(logits, logits.shape[1], float(self.soft_cap)))

    def read_logits(self, rows: np.ndarray) -> np.ndarray:
        vocab = self.linear.outputs
        if self.is_standardized:  # softmax ignores a shift, but penalties do not
            rows[:, :vocab] += rows[:, vocab, None]
        return rows[:, :vocab]

    def _floats(self) -> np.ndarray:
        return self.linear.weight().astype(np.float32)

    def _columns(self) -> np.ndarray:
        """Their means, and their spreads."""
        matrix = self._floats()
        means = matrix.mean(axis=0)
        return np.stack([means, np.maximum(matrix.std(axis=0), np.abs(means) / 256 + 1e-12)])
