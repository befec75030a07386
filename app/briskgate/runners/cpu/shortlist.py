"""A 4-bit copy of the head, which finds the few tokens that need the 8-bit one.

Greedy choice and `top_k` read only a row's best logits. The copy estimates all of them from half
the bytes, and a token is scored exactly unless it falls short of the best by more than its margin.

The margin is the most that the worst group of 64 weights could err, were all of x in that group.
Rounding errors in a randomly rotated basis point nowhere in particular, so that is at least eight
standard deviations of the whole error, which a normal variable passes once in 10^15 draws.
"""

import math
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from briskgate.runners.cpu.bit_widths import BitWidths, packed_bytes
from briskgate.runners.cpu.builder import Builder, Weights
from briskgate.runners.cpu.kernels.activations import GROUP
from briskgate.runners.cpu.kernels.groups import NIBBLES, PAIRS
from briskgate.runners.cpu.kernels.shortlist import Rescore
from briskgate.runners.cpu.kernels.vector import LANES
from briskgate.runners.cpu.layers.embedding import Head
from briskgate.runners.cpu.model import Model
from briskgate.runners.cpu.packing import MOST_THREADS, NamedArrays
from briskgate.runners.cpu.rotation import balance, rotate_weights
from briskgate.runners.cpu.rounding import pack_matrix, unpack_matrix

LEAST_VOCAB = 16_384
LEAST_SHARE = 0.1  # of the model's bytes. A smaller head's copy would not repay its memory
MOST_WANTED = 128
PANELS_AT_ONCE = 64
ACTIVATION_ERROR = 0.012  # of a group's length: twice what rounding it to int8 usually leaves
# A row's survivors are scored on one core and for that row alone, while the whole head is read by
# all cores, and once for a tile of rows.
FEWEST_READS = 2
MOST_READS = 6
SAVING = 0.4  # of the head's time, by reading the copy in its place
LEARNING_RATE = 0.1
RECOVERY = 0.005  # with each step that it sits out, or a bad spell would be final


def shortlist_bytes(model: Model, widths: BitWidths) -> int:
    """Of the copy, or 0 if this model does better without one."""
    head = model.head
    groups = math.ceil(model.vocab_size / LANES) * math.ceil(model.hidden_size / GROUP)
    is_plain = widths.tables == 8 and not (head.is_standardized or head.linear.bias)
    is_large = groups * PAIRS.itemsize >= LEAST_SHARE * packed_bytes(model, widths)
    pays = is_plain and is_large and model.vocab_size >= LEAST_VOCAB and not widths.keeps_codes
    return groups * NIBBLES.itemsize if pays else 0


def pack_shortlist(served: Weights, threads: int) -> NamedArrays:
    """From the packed head, whose logits are the ones to match. What all tokens share moves every
    logit alike, so it is taken out before the rest is rounded."""
    head = served["head"]
    parts = [head[at : at + PANELS_AT_ONCE] for at in range(0, len(head), PANELS_AT_ONCE)]

    def moments(part: np.ndarray) -> np.ndarray:
        matrix = unpack_matrix(part)
        return np.stack([matrix.sum(axis=0), np.square(matrix).sum(axis=0)])

    def round_part(part: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        centered = unpack_matrix(part) - means
        packed = pack_matrix(centered, 4, factors)
        by_group = centered.reshape(len(centered), -1, GROUP).transpose(1, 2, 0)
        exact = rotate_weights(by_group, factors)
        errors = unpack_matrix(packed).T.reshape(exact.shape) - exact
        reach = np.linalg.norm(errors, axis=1) + ACTIVATION_ERROR * np.linalg.norm(exact, axis=1)
        return packed, reach.max(axis=0)

    with ThreadPoolExecutor(min(threads, MOST_THREADS)) as pool:
        means, squares = np.sum(list(pool.map(moments, parts)), axis=0) / (len(head) * LANES)
        factors = balance(np.maximum(squares - means**2, 0), np.square(served["head.norm"]))
        packed, margins = zip(*pool.map(round_part, parts), strict=True)
    yield "shortlist", np.concatenate(packed)
    yield "shortlist.factors", factors
    yield "shortlist.margins", np.concatenate(margins)
    yield "shortlist.column_means", means


class Shortlist:
    """It sits out the steps in which so many tokens would survive that the whole head is faster."""

    def __init__(self, head: Head, forward: Builder) -> None:
        self._panels = len(forward.weights["head"])
        self._wanted = np.zeros(1, np.int64)
        self._scored = np.zeros(forward.limits.rows, np.int64)
        self._shares: defaultdict[int, float] = defaultdict(float)  # of the panels, by `wanted`
        self.phase = forward.start_phase()
        forward.scratch_length = max(forward.scratch_length, self._panels + MOST_WANTED)
        estimates = forward.buffer("estimates", self._panels * LANES)
        coarse_x = forward.normalize("head.norm", "shortlist", records="shortlist")
        logits = head.logits(forward)
        exact = forward.matmul("head", forward.normalize("head.norm", "head"), logits)
        forward.project("shortlist", coarse_x, estimates)
        forward.add(
            Rescore(
                exact=exact,
                vocab=head.linear.outputs,
                estimates=estimates,
                coarse_x=coarse_x,
                margins=forward.weights["shortlist.margins"],
                column_means=forward.weights["shortlist.column_means"],
                ceiling=3.0 * (head.soft_cap or math.inf),
                wanted=self._wanted,
                scored=self._scored,
            )
        )
        head.add_cap(forward, logits)

    def takes(self, wanted: int, rows: int) -> bool:
        """A step that it takes must be followed by `learn`."""
        if not (rows and 0 < wanted <= MOST_WANTED):
            return False
        if self._shares[wanted] * min(max(rows, FEWEST_READS), MOST_READS) > SAVING:
            self._shares[wanted] *= 1 - RECOVERY
            return False
        self._wanted[0] = wanted
        return True

    def learn(self, rows: int) -> None:
        wanted = int(self._wanted[0])
        share = self._scored[:rows].sum() / (rows * self._panels)
        self._shares[wanted] += LEARNING_RATE * (share - self._shares[wanted])
