"""The forward pass of a decoder, written out as the list of ops that the kernels execute."""

import math
from collections.abc import Iterator

import numpy as np

from briskgate.runners.cpu.decoder import Decoder, Layer
from briskgate.runners.cpu.kernels.activate import FUNCTIONS, Activate
from briskgate.runners.cpu.kernels.activations import GROUP, Activations, buffer_bytes
from briskgate.runners.cpu.kernels.attention import Attend, Merge, scratch_length, segment_length
from briskgate.runners.cpu.kernels.embed import BY_POSITION, BY_TOKEN, Embed
from briskgate.runners.cpu.kernels.execute import Op
from briskgate.runners.cpu.kernels.kv_cache import Remember
from briskgate.runners.cpu.kernels.matmul import Matmul
from briskgate.runners.cpu.kernels.memory import aligned_zeros
from briskgate.runners.cpu.kernels.normalize import Normalize
from briskgate.runners.cpu.kernels.residual import AddNormed
from briskgate.runners.cpu.kernels.vector import LANES
from briskgate.runners.cpu.padding import head_width, pad_heads, round_up
from briskgate.runners.cpu.rope import Rope
from briskgate.runners.cpu.rounding import bits_of


class ForwardPass:
    """The ops and the buffers between them. `body` covers every row, `head` the output rows.

    The matmuls' `inputs` share one buffer, unless `keeps_inputs` asks that all outlast the pass.
    """

    def __init__(
        self,
        decoder: Decoder,
        weights: dict[str, np.ndarray],
        cache: np.ndarray,  # [blocks, layers, kv_heads, page]
        context: int,
        max_rows: int,
        *,
        keeps_inputs: bool = False,
    ) -> None:
        self._decoder, self._weights, self._cache, self._context = decoder, weights, cache, context
        self._head_width = width = head_width(decoder.head_size)
        hidden, mlp = round_up(decoder.hidden_size, GROUP), round_up(decoder.mlp_size, GROUP)
        head = "head" if decoder.head else "embedding"
        mixed, vocab = round_up(decoder.heads * width, GROUP), len(weights[head]) * LANES
        widest = max(hidden, mlp, mixed)

        def rows_of(length: int) -> np.ndarray:
            return aligned_zeros((max_rows, length), np.float32)

        self._x = rows_of(hidden)
        self._block_output = rows_of(hidden)
        self._qkv = rows_of((decoder.heads + 2 * decoder.kv_heads) * width)
        self._queries = rows_of(decoder.heads * width)
        self.segment = self._segment_length()
        self._parts = rows_of(math.ceil(context / self.segment) * decoder.heads * (width + LANES))
        self._up = rows_of(len(weights["0.up"]) * LANES)
        self._max_rows = max_rows
        self._shared_input = None if keeps_inputs else self._input_buffer(widest)
        self.inputs: dict[str, Activations] = {}
        self._zeros = aligned_zeros((max(vocab, 3 * widest),), np.float32)  # for absent biases
        self._rotations: dict[Rope, np.ndarray] = {}

        self.scratch_length = max(widest, scratch_length(width, self.segment))
        self.body = [*self._embeddings(), *self._layers()]
        self.head = list(self._head(head))

    def take_logits(self, rows: int) -> np.ndarray:
        logits, vocab = self._logits[:rows], self._decoder.vocab_size
        if self._decoder.standardize_head:  # softmax ignores a shift, but penalties do not
            logits[:, :vocab] += logits[:, vocab, None]
        return logits[:, :vocab]

    def _segment_length(self) -> int:
        return segment_length(self._decoder.context)

    def _embeddings(self) -> Iterator[Op]:
        yield self._embed("embedding", BY_TOKEN)
        if "positions" in self._weights:
            yield self._embed("positions", BY_POSITION)

    def _head(self, name: str) -> Iterator[Op]:
        vocab = len(self._weights[name]) * LANES
        self._logits = aligned_zeros((self._max_rows, vocab), np.float32)
        normed = self._input(name, self._x.shape[1])
        yield self._normalize("final_norm", normed)
        yield self._matmul(name, normed, self._logits)

    def _layers(self) -> Iterator[Op]:
        hidden = self._x.shape[1]
        mlp = round_up(self._decoder.mlp_size, GROUP)
        function = FUNCTIONS[self._decoder.activation]
        for index, layer in enumerate(self._decoder.layers):
            normed = self._input(f"{index}.qkv", hidden)
            yield self._normalize(f"{index}.attention_norm", normed)
            if f"{index}.qkv" in self._weights:
                yield self._matmul(f"{index}.qkv", normed, self._qkv)
            else:  # the two parts have different bit widths
                values = self._qkv[:, len(self._weights[f"{index}.qk"]) * LANES :]
                yield self._matmul(f"{index}.qk", normed, self._qkv)
                yield self._matmul(f"{index}.v", normed, values)
            mixed = self._input(f"{index}.output", round_up(self._queries.shape[1], GROUP))
            yield from self._attention(index, mixed)
            yield from self._add_to_stream(f"{index}.output", mixed)

            normed = self._input(f"{index}.up", hidden)
            yield self._normalize(f"{index}.mlp_norm", normed)
            yield self._matmul(f"{index}.up", normed, self._up)
            activated = self._input(f"{index}.down", mlp)
            yield Activate(self._up, mlp, function, layer.gate is not None, activated)
            yield from self._add_to_stream(f"{index}.down", activated)

    def _add_to_stream(self, name: str, x: Activations) -> Iterator[Op]:
        if (gain := self._weights.get(f"{name}_norm")) is None:
            yield self._matmul(name, x, self._x, accumulate=True)
            return
        decoder = self._decoder
        y = self._block_output
        yield self._matmul(name, x, y)
        yield AddNormed(y, y.shape[1], decoder.hidden_size, gain, float(decoder.eps), self._x)

    def _rotations_of(self, layer: Layer) -> np.ndarray | None:
        rope = self._decoder.positions if layer.rope == "shared" else layer.rope
        if not isinstance(rope, Rope):
            return None
        if rope not in self._rotations:
            table = pad_heads(rope.rotations(self._context).T, self._decoder.head_size).T
            self._rotations[rope] = np.ascontiguousarray(table)
        return self._rotations[rope]

    def _input(self, name: str, width: int) -> Activations:
        """In the form that the matrix of this name was packed for."""
        factors = self._weights.get(f"{name}.factors")
        self.inputs[name] = Activations(
            records=self._input_buffer(width) if self._shared_input is None else self._shared_input,
            bits=16 if factors is None else 8,
            width=width,
            factors=self._zeros if factors is None else factors,
        )
        return self.inputs[name]

    def _input_buffer(self, width: int) -> np.ndarray:
        return aligned_zeros((buffer_bytes(self._max_rows, width, 16),), np.int8)

    def _embed(self, name: str, lookup: int) -> Embed:
        width = self._x.shape[1]
        plain = (self._zeros, np.ones(width, np.float32))
        means, spreads = self._weights.get(f"{name}.columns", plain)
        spreads = spreads * self._weights.get(f"{name}.factors", 1)
        if name == "embedding":
            means = means * self._decoder.embedding_scale
            spreads = spreads * self._decoder.embedding_scale
        table = self._weights[name]
        return Embed(table, bits_of(table), width, means, spreads, lookup, self._x)

    def _normalize(self, name: str, out: Activations) -> Normalize:
        return Normalize(
            x=self._x,
            width=self._x.shape[1],
            size=self._decoder.hidden_size,
            gain=self._weights[name],
            bias=self._weights.get(f"{name}.bias", self._zeros),
            eps=float(self._decoder.eps),
            centered=f"{name}.bias" in self._weights,
            out=out,
        )

    def _matmul(
        self, name: str, x: Activations, y: np.ndarray, *, accumulate: bool = False
    ) -> Matmul:
        matrix, bias = self._weights[name], self._weights.get(f"{name}.bias", self._zeros)
        return Matmul(
            weights=matrix,
            bits=bits_of(matrix),
            bias=bias,
            panels=len(matrix),
            x=x,
            y=y,
            y_stride=y.strides[0] // y.itemsize,
            accumulate=accumulate,
        )

    def _pages_of(self, layer: int) -> np.ndarray:
        return np.asarray(self._cache[0, layer])

    def _attention(self, index: int, out: Activations) -> Iterator[Op]:
        decoder, layer = self._decoder, self._decoder.layers[index]
        share = decoder.heads // decoder.kv_heads
        window = min(layer.window or self._context, self._context)
        pages = self._pages_of(index)
        page_stride = self._cache.shape[3]
        block_stride = self._cache[0].size
        rotations = self._rotations_of(layer)
        yield Remember(
            qkv=self._qkv,
            kv_heads=decoder.kv_heads,
            share=share,
            head_width=self._head_width,
            head_size=decoder.head_size,
            normalized=layer.head_norms is not None,
            gains=self._weights.get(f"{index}.head_norms", self._zeros),
            eps=float(decoder.eps),
            rotary=rotations is not None,
            rotations=self._zeros if rotations is None else rotations,
            queries=self._queries,
            pages=pages,
            page_stride=page_stride,
            block_stride=block_stride,
        )
        yield Attend(
            queries=self._queries,
            kv_heads=decoder.kv_heads,
            share=share,
            head_width=self._head_width,
            pages=pages,
            page_stride=page_stride,
            block_stride=block_stride,
            score_scale=float(layer.score_scale),
            window=window,
            segment=self.segment,
            parts=self._parts,
        )
        yield Merge(
            parts=self._parts,
            heads=decoder.heads,
            head_width=self._head_width,
            window=window,
            segment=self.segment,
            width=out.width,
            out=out,
        )
