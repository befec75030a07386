"""Turns a decoder's float tensors into the arrays that the kernels read."""

from collections.abc import Callable, Iterator

import numpy as np
from tqdm import tqdm

from briskgate.runners.cpu.bit_widths import BitWidths
from briskgate.runners.cpu.decoder import Decoder, Layer, Linear, Norm
from briskgate.runners.cpu.kernels.groups import GROUP
from briskgate.runners.cpu.padding import pad, pad_heads
from briskgate.runners.cpu.rope import Rope
from briskgate.runners.cpu.rounding import pack_matrix

NamedArrays = Iterator[tuple[str, np.ndarray]]


def pack_decoder(decoder: Decoder, widths: BitWidths) -> NamedArrays:
    if decoder.head:
        yield "embedding", pack_matrix(decoder.embedding(), widths.tables)
    if not isinstance(decoder.positions, Rope):
        yield "positions", pack_matrix(decoder.positions())
    layers = tqdm(decoder.layers, unit="layer", leave=False, disable=None)  # on a terminal only
    for index, layer in enumerate(layers):
        for name, array in _pack_layer(layer, decoder.head_size, widths):
            yield f"{index}.{name}", array
    yield from _pack_head(decoder, widths)


def _pack_head(decoder: Decoder, widths: BitWidths) -> NamedArrays:
    name, matrix = ("head", decoder.head()) if decoder.head else ("embedding", decoder.embedding())
    spreads = np.ones(decoder.hidden_size, np.float32)
    if decoder.standardize_head:
        # GPT-2's largest activations, above 100, meet columns that vary by less than an int8 step.
        # Shifting and scaling each column to fill the range cuts the model's KL about 20-fold.
        # The final norm takes on the spreads, and an extra last row adds up the means.
        matrix = matrix.astype(np.float32)
        means = matrix.mean(axis=0)
        spreads = np.maximum(matrix.std(axis=0), np.abs(means) / 256 + 1e-12)
        matrix = np.vstack([matrix - means, means]) / spreads
        yield f"{name}.columns", pad(np.stack([means, spreads]), GROUP, axis=1)
    yield from _pack_norm("final_norm", decoder.final_norm, spreads)
    yield name, pack_matrix(matrix, widths.tables)


def _pack_layer(layer: Layer, head_size: int, widths: BitWidths) -> NamedArrays:
    def by_head(array: np.ndarray) -> np.ndarray:
        return pad_heads(array, head_size)

    def by_group(array: np.ndarray) -> np.ndarray:
        return pad(array, GROUP)

    yield from _pack_norm("attention_norm", layer.attention_norm)
    if widths.keys_and_values == widths.others:
        yield from _pack_linears(
            "qkv", [layer.query, layer.key, layer.value], by_head, widths.others
        )
    else:
        yield from _pack_linears("q", [layer.query], by_head, widths.others)
        yield from _pack_linears("kv", [layer.key, layer.value], by_head, widths.keys_and_values)
    if layer.head_norms:
        gains = [by_head(norm.gain()) for norm in layer.head_norms]
        yield "head_norms", np.stack(gains).astype(np.float32)
    output = Linear(lambda: by_head(layer.output.weight().T).T, layer.output.bias)
    yield from _pack_linears("output", [output], by_group, widths.others)
    yield from _pack_norm("mlp_norm", layer.mlp_norm)
    yield from _pack_linears(
        "up", [layer.gate, layer.up] if layer.gate else [layer.up], by_group, widths.others
    )
    yield from _pack_linears("down", [layer.down], by_group, widths.down)


def _pack_linears(
    name: str, linears: list[Linear], pad_outputs: Callable[[np.ndarray], np.ndarray], bits: int
) -> NamedArrays:
    """Projections of the same input become one matrix."""
    yield (
        name,
        pack_matrix(np.concatenate([pad_outputs(linear.weight()) for linear in linears]), bits),
    )
    if biases := [pad_outputs(linear.bias()) for linear in linears if linear.bias]:
        yield f"{name}.bias", np.concatenate(biases).astype(np.float32)


def _pack_norm(name: str, norm: Norm, factors: np.ndarray | float = 1.0) -> NamedArrays:
    yield name, pad(norm.gain() * factors, GROUP).astype(np.float32)
    if norm.bias:
        yield f"{name}.bias", pad(norm.bias() * factors, GROUP).astype(np.float32)
