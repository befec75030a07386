"""A model as a list of blocks: the one description that every family fills in."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from briskgate.runners.checkpoint import Tensor
from briskgate.runners.cpu.builder import Builder
from briskgate.runners.cpu.cache_layout import NO_CACHE, CacheLayout
from briskgate.runners.cpu.kernels.residual import Scale
from briskgate.runners.cpu.layers.attention import Attention
from briskgate.runners.cpu.layers.convolution import ShortConv
from briskgate.runners.cpu.layers.embedding import Embedding, Head
from briskgate.runners.cpu.layers.experts import Experts
from briskgate.runners.cpu.layers.linear_attention import LinearAttention
from briskgate.runners.cpu.layers.mlp import Mlp
from briskgate.runners.cpu.layers.mtp import Mtp
from briskgate.runners.cpu.layers.per_layer_embedding import PerLayerEmbedding
from briskgate.runners.cpu.parameters import Parameter, Vector

Mixer = Attention | ShortConv | LinearAttention
Ffn = Mlp | Experts


@dataclass(frozen=True)
class Block:
    """Each layer in turn reads the residual stream through its own norm, and adds to it."""

    mixer: Mixer
    ffn: Ffn
    per_layer_embedding: PerLayerEmbedding | None = None
    scale: Tensor | None = None  # [1], of the whole stream at the end


@dataclass(frozen=True, kw_only=True)
class Model:
    context: int
    eps: float
    embedding: Embedding
    blocks: list[Block]
    head: Head
    mtp: Mtp | None = None  # its parameters are packed apart, so that the model is the same without

    @property
    def vocab_size(self) -> int:
        return self.head.linear.outputs

    @property
    def hidden_size(self) -> int:
        return self.head.linear.inputs

    @cached_property
    def cache_layout(self) -> CacheLayout:
        specs = [block.mixer.cache_spec() for block in self.blocks]
        return CacheLayout([*specs, self.mtp.cache_spec()] if self.mtp else specs)

    def parameters(self) -> Iterator[Parameter]:
        yield from self.embedding.parameters()
        for index, block in enumerate(self.blocks):
            yield from block.mixer.parameters(f"{index}.mixer")
            yield from block.ffn.parameters(f"{index}.ffn")
            if block.per_layer_embedding:
                yield from block.per_layer_embedding.parameters(f"{index}.embedding")
            if block.scale:
                yield Vector(f"{index}.scale", block.scale)
        yield from self.head.parameters()

    def add_ops(self, forward: Builder) -> None:
        """All but the head's. A token matters to later ones only through the cache, so all after
        the last layer that writes to it runs just for the tokens whose logits are wanted."""
        last = max(index for index, spec in enumerate(self.cache_layout.specs) if spec != NO_CACHE)
        self.embedding.add_ops(forward, forward.x)
        for index, block in enumerate(self.blocks):
            block.mixer.add_ops(forward, f"{index}.mixer", index)
            if index == last:
                forward.keep_output_rows()
            block.ffn.add_ops(forward, f"{index}.ffn", forward.x)
            if block.per_layer_embedding:
                block.per_layer_embedding.add_ops(forward, f"{index}.embedding", index)
            if block.scale:
                factor = float(forward.weights[f"{index}.scale"][0])
                forward.add(Scale(forward.x, forward.width, factor))
        if self.mtp:
            self.mtp.add_kv_ops(forward, self.embedding, len(self.blocks))
            forward.keep_output_rows()
