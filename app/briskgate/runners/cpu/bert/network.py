"""Runs whole texts through a BERT, each token attending to all of its own text."""

from collections.abc import Iterator

import numpy as np

from briskgate.engine.batch import Batch, Span
from briskgate.runners.cpu.bert.families import Bert
from briskgate.runners.cpu.forward import ForwardPass
from briskgate.runners.cpu.kernels.activations import Activations
from briskgate.runners.cpu.kernels.embed import BY_TYPE
from briskgate.runners.cpu.kernels.execute import Op
from briskgate.runners.cpu.kernels.kv_cache import BLOCK_TOKENS, page_length
from briskgate.runners.cpu.kernels.memory import aligned_zeros
from briskgate.runners.cpu.kernels.normalize import Normalize
from briskgate.runners.cpu.network import Machine, make_step
from briskgate.runners.cpu.padding import head_width, round_up
from briskgate.runners.cpu.program import Program
from briskgate.runners.pooling.runner import Text


class BertPass(ForwardPass):
    """It ends with each token's state in the residual stream. No later step reads its keys and
    values, so all layers use the same pages, which then stay in the processor's cache."""

    def take_states(self, rows: int) -> np.ndarray:
        return self._x[:rows, : self._decoder.hidden_size]

    def _segment_length(self) -> int:
        return round_up(self._context, BLOCK_TOKENS)  # a text's own rows keep all threads busy

    def _embeddings(self) -> Iterator[Op]:
        yield from super()._embeddings()
        if "types" in self._weights:
            yield self._embed("types", BY_TYPE)

    def _layers(self) -> Iterator[Op]:
        yield from super()._layers()
        yield self._normalize("final_norm", self._input("final_norm", self._x.shape[1]))

    def _head(self, name: str) -> Iterator[Op]:
        return iter(())

    def _normalize(self, name: str, out: Activations) -> Normalize:
        return super()._normalize(name, out)._replace(in_place=True)

    def _pages_of(self, layer: int) -> np.ndarray:
        return super()._pages_of(0)


class BertNetwork:
    def __init__(
        self,
        bert: Bert,
        weights: dict[str, np.ndarray],
        machine: Machine,
        context: int,
        rows: int,
        *,
        keeps_inputs: bool = False,
    ) -> None:
        page = page_length(head_width(bert.head_size))
        cache = aligned_zeros((rows, 1, bert.heads, page), np.int16)  # each row may be a text
        self.ops = ops = BertPass(bert, weights, cache, context, rows, keeps_inputs=keeps_inputs)
        self._program = Program(machine.execute, ops.body, [], machine.threads, ops.scratch_length)
        self._context = context
        self._max_rows = rows
        self._type_count = len(bert.types()) if bert.types else 1

    def forward(self, texts: list[Text]) -> list[np.ndarray]:
        lengths = [len(text.tokens) for text in texts]
        if sum(lengths) > self._max_rows or max(lengths) > self._context:  # kernels check no bounds
            raise ValueError(f"{lengths} tokens in a step made for {self._max_rows}")
        spans = []
        types = []
        block = 0
        for text in texts:
            blocks = range(block, block + -(-len(text.tokens) // BLOCK_TOKENS))
            spans.append(Span(text.tokens, 0, list(blocks), 0))
            types += text.types or [0] * len(text.tokens)
            block = blocks.stop
        step = make_step(Batch(spans), 1, self.ops.segment)._replace(
            horizons=np.repeat(lengths, lengths) - 1,
            types=np.minimum(types, self._type_count - 1),
        )
        self._program.run(step)
        return np.split(self.ops.take_states(step.rows), np.cumsum(lengths[:-1], dtype=int))
