"""Turns a decoder's float tensors into the arrays that the kernels read.

A matrix for int8 activations comes with their factors, as NAME.factors.
"""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
from tqdm import tqdm

from briskgate.runners.cpu.bit_widths import BitWidths
from briskgate.runners.cpu.decoder import Decoder, Layer, Linear, Norm
from briskgate.runners.cpu.kernels.activations import GROUP
from briskgate.runners.cpu.padding import pad, pad_heads
from briskgate.runners.cpu.rope import Rope
from briskgate.runners.cpu.rotation import choose_factors
from briskgate.runners.cpu.rounding import pack_matrix

NamedArrays = Iterator[tuple[str, np.ndarray]]
MOST_THREADS = 4  # each holds a layer in floats


@dataclass(frozen=True)
class Packer:
    decoder: Decoder
    widths: BitWidths
    energies: Mapping[str, np.ndarray] = field(default_factory=dict)  # of each matrix's input

    def arrays(self, threads: int) -> NamedArrays:
        decoder = self.decoder
        if decoder.head:
            yield from self._table("embedding", decoder.embedding())
        if not isinstance(decoder.positions, Rope):
            yield "positions", pack_matrix(decoder.positions())
        pool = ThreadPoolExecutor(min(threads, MOST_THREADS))
        try:
            layers = pool.map(lambda each: list(self._layer(*each)), enumerate(decoder.layers))
            # The bar shows on a terminal only.
            for layer in tqdm(layers, "Packing", len(decoder.layers), leave=False, disable=None):
                yield from layer
        finally:
            pool.shutdown(cancel_futures=True)
        yield from self._head()

    def _head(self) -> NamedArrays:
        decoder = self.decoder
        name = "head" if decoder.head else "embedding"
        matrix = (decoder.head or decoder.embedding)()
        spreads = np.ones(decoder.hidden_size, np.float32)
        if decoder.standardize_head:
            # GPT-2's largest activations, above 100, meet columns that vary by less than an int8
            # step. Shifting and scaling each column to fill the range cuts the model's KL about
            # 20-fold. The final norm takes on the spreads, and an extra last row adds up the means.
            matrix = matrix.astype(np.float32)
            means = matrix.mean(axis=0)
            spreads = np.maximum(matrix.std(axis=0), np.abs(means) / 256 + 1e-12)
            matrix = np.vstack([matrix - means, means]) / spreads
            yield f"{name}.columns", pad(np.stack([means, spreads]), GROUP, axis=1)
        yield from _norm("final_norm", decoder.final_norm, spreads)
        yield from self._table(name, matrix)

    def _table(self, name: str, matrix: np.ndarray) -> NamedArrays:
        """An int8 head keeps int16 activations: it costs little, and its errors reach the logits
        undiluted."""
        factors = None
        if self.widths.tables == 4:
            factors = choose_factors([matrix], self.energies.get(name))
            yield f"{name}.factors", factors
        yield name, pack_matrix(matrix, self.widths.tables, factors)

    def _layer(self, index: int, layer: Layer) -> NamedArrays:
        def by_head(array: np.ndarray) -> np.ndarray:
            return pad_heads(array, self.decoder.head_size)

        def by_group(array: np.ndarray) -> np.ndarray:
            return pad(array, GROUP)

        widths = self.widths
        attention = {f"{index}.qkv": ([layer.query, layer.key, layer.value], widths.others)}
        if widths.values != widths.others:
            attention = {
                f"{index}.qk": ([layer.query, layer.key], widths.others),
                f"{index}.v": ([layer.value], widths.values),
            }
        output = Linear(lambda: by_head(layer.output.weight().T).T, layer.output.bias)
        up = [layer.gate, layer.up] if layer.gate else [layer.up]

        yield from _norm(f"{index}.attention_norm", layer.attention_norm)
        yield from self._projections(f"{index}.qkv", attention, by_head)
        if layer.head_norms:
            gains = [by_head(norm.gain()) for norm in layer.head_norms]
            yield f"{index}.head_norms", np.stack(gains).astype(np.float32)
        yield from _norm(f"{index}.mlp_norm", layer.mlp_norm)
        for name, norm in (("output_norm", layer.output_norm), ("down_norm", layer.down_norm)):
            if norm:
                yield from _norm(f"{index}.{name}", norm)
        for name, linears, bits in (
            (f"{index}.output", [output], widths.others),
            (f"{index}.up", up, widths.others),
            (f"{index}.down", [layer.down], widths.down),
        ):
            yield from self._projections(name, {name: (linears, bits)}, by_group)

    def _projections(
        self,
        input_name: str,
        parts: dict[str, tuple[list[Linear], int]],
        pad_outputs: Callable[[np.ndarray], np.ndarray],
    ) -> NamedArrays:
        """Projections of one input become one matrix for each bit width."""
        matrices = {
            name: np.concatenate([pad_outputs(linear.weight()) for linear in linears])
            for name, (linears, _) in parts.items()
        }
        factors = None
        if self.widths.activations == 8 or any(bits == 4 for _, bits in parts.values()):
            factors = choose_factors(list(matrices.values()), self.energies.get(input_name))
            yield f"{input_name}.factors", factors
        for name, (linears, bits) in parts.items():
            yield name, pack_matrix(matrices[name], bits, factors)
            if biases := [pad_outputs(linear.bias()) for linear in linears if linear.bias]:
                yield f"{name}.bias", np.concatenate(biases).astype(np.float32)


def _norm(name: str, norm: Norm, factors: np.ndarray | float = 1.0) -> NamedArrays:
    yield name, pad(norm.gain() * factors, GROUP).astype(np.float32)
    if norm.bias:
        yield f"{name}.bias", pad(norm.bias() * factors, GROUP).astype(np.float32)
