"""Which matrices of a 4-bit model stay at 8 bits."""

from typing import NamedTuple

from briskgate.runners.cpu.decoder import Decoder
from briskgate.runners.cpu.kernels.groups import NIBBLES, PAIRS

MOST_OF_8_BIT_SIZE = 0.735
SMALL_MODEL = 1e9  # weights


class BitWidths(NamedTuple):
    tables: int = 8  # the embedding and the head
    values: int = 8
    down: int = 8
    others: int = 8
    activations: int = 16  # of the int8 projections; int4 ones always take 8


def choose_bit_widths(decoder: Decoder, bits: int) -> BitWidths:
    """At 4 bits, the kinds that cost most accuracy per byte get 8, as far as the size allows."""
    if bits == 8:
        return BitWidths()
    per_unit = len(decoder.layers) * decoder.hidden_size
    mlp = per_unit * decoder.mlp_size
    attention = per_unit * decoder.head_size
    ups = 2 if decoder.layers[0].gate else 1
    weights = {
        "tables": decoder.vocab_size * decoder.hidden_size * (2 if decoder.head else 1),
        "values": attention * decoder.kv_heads,
        "down": mlp,
        "others": attention * (2 * decoder.heads + decoder.kv_heads) + mlp * ups,
    }
    total = sum(weights.values())
    # Small models suffer most from rounding, and their bytes matter least.
    sensitive = ["tables", "values", *(["down"] if total < SMALL_MODEL else [])]
    widths = dict.fromkeys(weights, 4)
    int4_size = NIBBLES.itemsize / PAIRS.itemsize
    size = int4_size
    for kind in sensitive:
        if (grown := size + (1 - int4_size) * weights[kind] / total) <= MOST_OF_8_BIT_SIZE:
            widths[kind] = 8
            size = grown
    return BitWidths(**widths)
