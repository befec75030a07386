"""Runs whole texts through a BERT, each token attending to all of its own text."""

import numpy as np

from briskgate.engine.batch import Span
from briskgate.runners.cpu.bert.families import Bert
from briskgate.runners.cpu.builder import Builder, Limits, Weights
from briskgate.runners.cpu.cache_layout import Cache, CacheLayout
from briskgate.runners.cpu.kernels.kv_cache import BLOCK_TOKENS
from briskgate.runners.cpu.network import Machine, make_step
from briskgate.runners.cpu.padding import round_up
from briskgate.runners.cpu.program import Program
from briskgate.runners.cpu.team import Team
from briskgate.runners.pooling.runner import Text


class BertNetwork:
    """A pass ends with each token's state in the residual stream. No later step reads its keys and
    values, so all layers use the same pages, which then stay in the processor's cache."""

    def __init__(
        self,
        bert: Bert,
        weights: Weights,
        machine: Machine,
        context: int,
        rows: int,
        *,
        keeps_inputs: bool = False,
    ) -> None:
        layout = CacheLayout(bert.cache_layout.specs[:1])
        cache = Cache(layout, blocks=rows)  # each row may be a text
        segment = round_up(context, BLOCK_TOKENS)  # a text's own rows keep all threads busy
        self.ops = forward = Builder(
            weights,
            bert.hidden_size,
            bert.eps,
            cache,
            Limits(rows, context, segment),
            machine.routine_for,
            keeps_inputs=keeps_inputs,
            is_post_norm=True,
        )
        bert.embedding.add_ops(forward, forward.x)
        for index, block in enumerate(bert.blocks):
            block.mixer.add_ops(forward, f"{index}.mixer", block=0)
            block.ffn.add_ops(forward, f"{index}.ffn", forward.x)
        forward.normalize("head.norm", "head")
        self._program = Program(
            machine.execute, forward.phases, Team(machine.threads), forward.scratch_length
        )
        self._type_count = bert.embedding.types.outputs if bert.embedding.types else 1

    def forward(self, texts: list[Text]) -> list[np.ndarray]:
        lengths = [len(text.tokens) for text in texts]
        max_rows, context, segment = self.ops.limits
        if sum(lengths) > max_rows or max(lengths) > context:  # the kernels check no bounds
            raise ValueError(f"{lengths} tokens in a step made for {max_rows}")
        spans = []
        types = []
        block = 0
        for text in texts:
            blocks = range(block, block + -(-len(text.tokens) // BLOCK_TOKENS))
            spans.append(Span(text.tokens, 0, list(blocks), 0))
            types += text.types or [0] * len(text.tokens)
            block = blocks.stop
        step = make_step(spans, self.ops.groups, segment)._replace(
            horizons=np.repeat(lengths, lengths) - 1,
            types=np.minimum(types, self._type_count - 1),
        )
        self._program.run(step, step)
        states = self.ops.x[: step.rows, : self.ops.hidden_size]
        return np.split(states, np.cumsum(lengths[:-1], dtype=int))
