"""Learns how to pack a model from text that it writes itself, so that no data is needed."""

import logging
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from briskgate.engine.batch import Batch, Span
from briskgate.errors import StartupError
from briskgate.protocol import Sampling
from briskgate.runners.cpu.builder import Builder, Weights
from briskgate.runners.cpu.kernels.activations import GROUP, SCALE, TILE_ROWS, Activations
from briskgate.runners.cpu.kernels.kv_cache import BLOCK_TOKENS
from briskgate.runners.cpu.model import Model
from briskgate.runners.cpu.network import Capacity, Machine, Network
from briskgate.runners.cpu.rotation import HADAMARD
from briskgate.runners.sampling import draw, log_softmax, uniform

log = logging.getLogger(__name__)

WRITERS = 24
REPORTS = 4  # lines in the log
PRIOR_TOKENS = 8  # of its layer's average, with which each expert starts, so a rare one keeps that


class Calibrator(NamedTuple):
    model: Model
    reference: Weights  # a form that needs no calibration
    machine: Machine
    start_token: int | None
    length: int

    def input_energies(self) -> dict[str, np.ndarray]:
        """For each matrix, the share that each channel has of its input's squared length, summed
        over tokens. As shares, the few tokens with massive activations count like the rest."""
        network = self._network(self.reference, keeps_inputs=True)
        energies: dict[str, np.ndarray] = {}
        for step, _ in enumerate(self._write(network), start=1):
            for name, shares in energy_shares(network.ops, WRITERS).items():
                energies[name] = energies.get(name, 0) + shares
            if step % math.ceil(self.length / REPORTS) == 0:
                log.info("Calibrating on the model's own text: %d%%", 100 * step // self.length)
        for name in network.ops.routings:
            energies[name] += PRIOR_TOKENS / energies[name].shape[1]
        return energies

    def divergence(self, candidate: Weights) -> float:
        """The mean KL divergence of another form's predictions from the reference's.

        That is over each text's second half. The first few tokens have massive activations, which
        make any two roundings differ, and no chat uses their logits.
        """
        # One form runs after the other, so that memory need not hold both.
        written = self._write(self._network(self.reference))
        steps = [(batch, log_softmax(logits)) for batch, logits in written]
        other = self._network(candidate)
        divergences = []
        for batch, expected in steps:
            found = log_softmax(other.forward(batch))
            divergences.append((np.exp(expected) * (expected - found)).sum(axis=1))
        return float(np.mean(divergences[len(divergences) // 2 :]))

    def _network(self, weights: Weights, *, keeps_inputs: bool = False) -> Network:
        blocks = self.length // BLOCK_TOKENS + self.model.cache_layout.state_blocks
        capacity = Capacity(WRITERS * blocks, self.length, WRITERS)
        return Network(self.model, weights, self.machine, capacity, keeps_inputs=keeps_inputs)

    def _write(self, network: Network) -> Iterator[tuple[Batch, np.ndarray]]:
        """Each step of several texts, sampled with fixed seeds, and its logits. Half begin as a
        document or a chat does, and the others with a common token, as most low ids are."""
        tokens = [int(uniform(writer, 0) * self.model.vocab_size / 3) for writer in range(WRITERS)]
        if self.start_token is not None:
            tokens[::2] = [self.start_token] * (WRITERS // 2)
        tables = np.arange(len(network.cache)).reshape(WRITERS, -1).tolist()
        kv_blocks = self.length // BLOCK_TOKENS
        for position in range(min(self.length, self.model.context)):
            batch = Batch()
            for token, table in zip(tokens, tables, strict=True):
                batch.spans.append(Span([token], position, table, 1, state=table[kv_blocks:]))
            logits = network.forward(batch)
            if not np.isfinite(logits).all():
                raise StartupError(
                    "This model gives NaN or infinite logits. Are its weights damaged?"
                )
            yield batch, logits
            tokens = [
                draw(row, Sampling(temperature=1.0), uniform(writer, position + 1))
                for writer, row in enumerate(logits)
            ]


def energy_shares(forward: Builder, rows: int) -> dict[str, np.ndarray]:
    """Of each input in the last pass: each channel's share of a row's squared length, summed over
    the rows. Where each expert has its own input, that is [experts, channels]."""
    shares = {}
    for name, activations in forward.inputs.items():
        if routing := forward.routings.get(name):
            chosen = routing.chosen[:rows].ravel()
            values = _read(activations, routing.slots[:rows].ravel(), chosen)
            is_chosen = chosen == np.arange(len(forward.weights[name]))[:, None]
        else:
            values = _read(activations, np.arange(rows), np.zeros(rows, int))
            is_chosen = np.ones(rows, bool)
        squares = np.square(values)
        shares[name] = is_chosen / np.maximum(squares.sum(axis=1), 1) @ squares
    return shares


def _read(activations: Activations, rows: np.ndarray, experts: np.ndarray) -> np.ndarray:
    """Rounded rows, each at a scale of its own, with any rotation and factors undone."""
    records, bits, width, factors = activations
    record = np.dtype([("levels", f"i{bits // 8}", GROUP), ("trailer", np.float32, 4)])
    groups = width // GROUP
    tiles = len(records) // (groups * TILE_ROWS * record.itemsize)
    by_tile = np.frombuffer(records, record, tiles * groups * TILE_ROWS).reshape(tiles, groups, -1)
    found = by_tile[rows // TILE_ROWS, :, rows % TILE_ROWS]
    levels = found["levels"].astype(np.float32)
    if bits == 8:
        scales = found["trailer"][..., SCALE, None]
        levels = levels * (scales / scales.max(axis=1, keepdims=True)) @ HADAMARD
        levels /= factors.reshape(-1, groups, GROUP)[experts]
    return np.asarray(levels.reshape(len(rows), width))
