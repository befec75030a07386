"""What a worker needs from a way of running a model."""

from collections.abc import Callable
from typing import Protocol, runtime_checkable

import numpy as np

from briskgate.engine.batch import Batch
from briskgate.protocol import Adapter, ModelFacts
from briskgate.runners.sampling import Drawn, Sampler


class Runner(Protocol):
    facts: ModelFacts

    def forward(self, batch: Batch) -> np.ndarray:
        """float32 [the spans' outputs, vocabulary], the caller's until the next call.

        Raises MemoryError, with advice, if the batch does not fit.
        """

    def load_adapter(self, adapter: Adapter) -> object:
        """For the spans that are to have it. Raises StartupError."""

    def read_blocks(self, blocks: list[int]) -> list[bytes]:
        """The KV in each. Only where `facts.batching` is true."""

    def write_block(self, block: int, contents: memoryview) -> None:
        """What `read_blocks` gave under the same fingerprint."""


class MtpRunner(Runner, Protocol):
    """One whose `facts.has_mtp` is true."""

    def last_hidden(self, state: list[int]) -> np.ndarray:
        """The model's final hidden state, at the last token that led to this recurrent state."""

    def draft(self, batch: Batch, hidden: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A pass of the MTP head. Each span is one token, with the hidden state from before it.
        Returns their logits, and the hidden state for the token after each."""


@runtime_checkable
class DeviceRunner(Protocol):
    """A runner whose logits may lie on another device, and are then best left there."""

    samples_on_device: bool

    def sample(self, batch: Batch, samplers: list[Sampler]) -> list[Drawn]:
        """In place of `forward`, with a sampler for each output."""


@runtime_checkable
class ReportsProgress(Protocol):
    """A runner that may have to read a whole text in one step, however long."""

    def report_progress(self, report: Callable[[], None]) -> None:
        """From now on it calls `report` while a long step advances."""
