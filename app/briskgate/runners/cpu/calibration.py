"""Learns how to pack a model from text that it writes itself, so that no data is needed."""

import logging
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from briskgate.engine.batch import Batch, Span
from briskgate.errors import StartupError
from briskgate.protocol import Sampling
from briskgate.runners.cpu.decoder import Decoder
from briskgate.runners.cpu.kernels.activations import GROUP, TILE_ROWS, Activations
from briskgate.runners.cpu.kernels.kv_cache import BLOCK_TOKENS
from briskgate.runners.cpu.network import Capacity, Machine, Network
from briskgate.runners.sampling import draw, log_softmax, uniform

log = logging.getLogger(__name__)

Weights = dict[str, np.ndarray]
WRITERS = 24
REPORTS = 4  # lines in the log
INT16_RECORD = np.dtype([("levels", np.int16, GROUP), ("trailer", np.float32, 4)])


class Calibrator(NamedTuple):
    decoder: Decoder
    reference: Weights  # int8 for int16 activations, the most accurate form
    machine: Machine
    start_token: int | None
    length: int

    def input_energies(self) -> dict[str, np.ndarray]:
        """For each matrix, the share that each channel has of its input's squared length, summed
        over tokens. As shares, the few tokens with massive activations count like the rest."""
        network = self._network(self.reference, keeps_inputs=True)
        inputs = network.ops.inputs
        energies = {name: np.zeros(each.width, np.float32) for name, each in inputs.items()}
        for step, _ in enumerate(self._write(network), start=1):
            for name, each in inputs.items():
                energies[name] += energy_shares(each, WRITERS)
            if step % math.ceil(self.length / REPORTS) == 0:
                log.info("Calibrating on the model's own text: %d%%", 100 * step // self.length)
        return energies

    def divergence(self, candidate: Weights) -> float:
        """The mean KL divergence of another form's predictions from the reference's.

        That is over each text's second half. The first few tokens have massive activations, which
        make any two roundings differ, and no chat uses their logits.
        """
        reference = self._network(self.reference)
        other = self._network(candidate)
        divergences = []
        for batch, logits in self._write(reference):
            expected = log_softmax(logits)
            found = log_softmax(other.forward(batch))
            divergences.append((np.exp(expected) * (expected - found)).sum(axis=1))
        return float(np.mean(divergences[len(divergences) // 2 :]))

    def _network(self, weights: Weights, *, keeps_inputs: bool = False) -> Network:
        capacity = Capacity(WRITERS * self.length // BLOCK_TOKENS, self.length, WRITERS)
        return Network(self.decoder, weights, self.machine, capacity, keeps_inputs=keeps_inputs)

    def _write(self, network: Network) -> Iterator[tuple[Batch, np.ndarray]]:
        """Each step of several texts, sampled with fixed seeds, and its logits. Half begin as a
        document or a chat does, and the others with a common token, as most low ids are."""
        tokens = [
            int(uniform(writer, 0) * self.decoder.vocab_size / 3) for writer in range(WRITERS)
        ]
        if self.start_token is not None:
            tokens[::2] = [self.start_token] * (WRITERS // 2)
        tables = np.arange(len(network.cache)).reshape(WRITERS, -1).tolist()
        for position in range(min(self.length, self.decoder.context)):
            pairs = zip(tokens, tables, strict=True)
            batch = Batch([Span([token], position, table, 1) for token, table in pairs])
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


def energy_shares(activations: Activations, rows: int) -> np.ndarray:
    """Of int16 activations: each channel's share of a row's squared length, summed over rows."""
    records = activations.records.view(INT16_RECORD).reshape(
        -1, activations.width // GROUP, TILE_ROWS
    )
    levels = records["levels"].swapaxes(1, 2).reshape(-1, activations.width)[:rows]
    squares = np.square(levels.astype(np.float32))
    return np.asarray(1 / np.maximum(squares.sum(axis=1), 1) @ squares)
