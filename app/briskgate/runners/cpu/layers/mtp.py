"""A head for multi-token prediction (MTP): one more block, which drafts the token after next.

Its row at a position reads that position's token, and the model's final hidden state from the
position before. So its KV depends only on the prefix, as any layer's does, and lies in the same
blocks. Every served pass writes it, and a cached prompt is then ready to be drafted from.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from briskgate.runners.cpu.builder import Builder
from briskgate.runners.cpu.cache_layout import CacheSpec
from briskgate.runners.cpu.layers.attention import Attention
from briskgate.runners.cpu.layers.convolution import Convolution
from briskgate.runners.cpu.layers.embedding import Embedding
from briskgate.runners.cpu.layers.experts import Experts
from briskgate.runners.cpu.layers.mlp import Mlp
from briskgate.runners.cpu.parameters import Linear, Norm, Parameter, Projection, norm_vectors


@dataclass(frozen=True, kw_only=True)
class Mtp:
    embedding_norm: Norm
    hidden_norm: Norm
    join: Linear  # of the two, end to end in that order
    attention: Attention
    ffn: Mlp | Experts
    norm: Norm  # before the model's own head

    def cache_spec(self) -> CacheSpec:
        return self.attention.cache_spec()._replace(state=(self._delay.state_spec(),))

    def parameters(self) -> Iterator[Parameter]:
        size = self.join.outputs
        of_embedding = self.join.map_inputs(lambda inputs: inputs[:size])
        of_hidden = self.join.map_inputs(lambda inputs: inputs[size:])
        yield from self._delay.parameters("mtp.delay")
        yield from norm_vectors("mtp.embedding_norm", self.embedding_norm)
        yield from norm_vectors("mtp.hidden_norm", self.hidden_norm)
        yield Projection("mtp.embedding", [(of_embedding.padded(), "precise")])
        yield Projection("mtp.hidden", [(of_hidden.padded(), "precise")])
        yield from self.attention.parameters("mtp.mixer")
        yield from self.ffn.parameters("mtp.ffn")
        yield from norm_vectors("mtp.norm", self.norm)

    def hidden(self, forward: Builder) -> np.ndarray:
        """The hidden states that its rows read. A draft pass leaves its own in their place."""
        return forward.buffer("hidden states", forward.width)

    def add_kv_ops(self, forward: Builder, embedding: Embedding, block: int) -> None:
        """For the end of a served pass, whose residual stream it leaves as it is."""
        residual = forward.x
        hidden = self.hidden(forward)
        forward.add(forward.addition(residual, hidden, "head.norm")._replace(accumulate=False))
        forward.add(self._delay.op(forward, "mtp.delay", hidden, *forward.cache.state(block)))
        forward.x = forward.buffer("residual of the MTP head", forward.width)
        self._add_join(forward, embedding)
        self.attention.add_kv_ops(forward, "mtp.mixer", block)
        forward.x = residual

    def add_draft_ops(self, forward: Builder, embedding: Embedding, block: int) -> None:
        """Position 0 has no hidden state before it, so the head was trained without that row."""
        self._add_join(forward, embedding)
        replace(self.attention, first_position=1).add_ops(forward, "mtp.mixer", block)
        self.ffn.add_ops(forward, "mtp.ffn", forward.x)
        hidden = self.hidden(forward)
        forward.add(forward.addition(forward.x, hidden, "mtp.norm")._replace(accumulate=False))

    @property
    def _delay(self) -> Convolution:
        """Gives each row the input of the row before it, which the recurrent state then keeps."""
        size = self.join.outputs
        return Convolution(Linear(size, 2, lambda: np.tile([1.0, 0.0], (size, 1))))

    def _add_join(self, forward: Builder, embedding: Embedding) -> None:
        embedding.add_ops(forward, forward.x)
        embedded = forward.normalize("mtp.embedding_norm", "mtp.embedding")
        forward.project("mtp.embedding", embedded, forward.x)
        hidden = forward.normalize("mtp.hidden_norm", "mtp.hidden", self.hidden(forward))
        forward.add(forward.matmul("mtp.hidden", hidden, forward.x)._replace(accumulate=True))
