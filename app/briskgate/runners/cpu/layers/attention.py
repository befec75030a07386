"""Grouped-query attention."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from briskgate.runners.checkpoint import Tensor
from briskgate.runners.cpu.builder import Builder
from briskgate.runners.cpu.cache_layout import NO_CACHE, CacheSpec
from briskgate.runners.cpu.kernels.activations import GROUP
from briskgate.runners.cpu.kernels.attention import Attend, Merge, scratch_length
from briskgate.runners.cpu.kernels.kv_cache import HeadEncoding, Heads, StoreKv, page_length
from briskgate.runners.cpu.kernels.memory import rows_of
from briskgate.runners.cpu.kernels.vector import LANES
from briskgate.runners.cpu.padding import head_width, pad_heads, round_up
from briskgate.runners.cpu.parameters import (
    Linear,
    Norm,
    Parameter,
    Projection,
    Role,
    Vector,
    norm_vectors,
)
from briskgate.runners.cpu.rope import Rope


@dataclass(frozen=True, kw_only=True)
class Attention:
    norm: Norm
    heads: int
    kv_heads: int
    head_size: int
    query: Linear
    kv: tuple[Linear, Linear] | int  # the key and the value, or the block whose KV it reads
    query_gain: Tensor | None = None  # of an RMSNorm over each head, as are the next two
    key_gain: Tensor | None = None
    value_gain: Tensor | None = None
    rope: Rope | None = None
    score_scale: float
    window: int | None = None  # positions that a query sees, its own included
    first_position: int = 0  # that any query sees
    sinks: Tensor | None = None  # [heads]
    gate: Linear | None = None  # of a sigmoid on each channel of the heads' results
    output: Linear
    post_norm: Norm | None = None  # an RMSNorm before the sum with the residual stream

    def cache_spec(self) -> CacheSpec:
        if isinstance(self.kv, int):
            return NO_CACHE
        return CacheSpec(self.kv_heads, page_length(head_width(self.head_size)))

    def parameters(self, name: str) -> Iterator[Parameter]:
        parts: list[tuple[Linear, Role]] = [(self.query.map_outputs(self._for_rope), "others")]
        if self.gate:
            parts.insert(0, (self.gate.map_outputs(self._padded), "others"))
        if not isinstance(self.kv, int):
            key, value = self.kv
            parts.append((key.map_outputs(self._for_rope), "others"))
            parts.append((value.map_outputs(self._padded), "values"))
        yield from norm_vectors(f"{name}.norm", self.norm)
        yield Projection(f"{name}.qkv", parts)
        if query_gain := self.query_gain:
            yield Vector(f"{name}.query_gain", lambda: self._for_rope(query_gain()))
        if key_gain := self.key_gain:
            yield Vector(f"{name}.key_gain", lambda: self._for_rope(key_gain()))
        if value_gain := self.value_gain:
            yield Vector(f"{name}.value_gain", lambda: self._padded(value_gain()))
        if self.sinks:
            yield Vector(f"{name}.sinks", self.sinks)
        output = self.output.map_inputs(self._padded).padded()
        yield Projection(f"{name}.output", [(output, "others")])
        yield from norm_vectors(f"{name}.post_norm", self.post_norm)

    def add_ops(self, forward: Builder, name: str, block: int) -> None:
        _, context, segment = forward.limits
        width = head_width(self.head_size)
        forward.scratch_length = max(forward.scratch_length, scratch_length(width, segment))
        window = min(self.window or context, context)
        projected = self._projected(forward)
        parts = forward.buffer("parts", math.ceil(context / segment) * self.heads * (width + LANES))
        store = self._store_kv(forward, name, block)
        if store.heads.group not in forward.groups:
            forward.groups.append(store.heads.group)

        forward.project(f"{name}.qkv", forward.normalize(f"{name}.norm", f"{name}.qkv"), projected)
        forward.add(store)
        forward.add(
            Attend(
                queries=store.queries,
                heads=store.heads,
                tiling=forward.groups.index(store.heads.group),
                pages=store.pages,
                score_scale=float(self.score_scale),
                window=window,
                first_position=self.first_position,
                segment=segment,
                parts=parts,
            )
        )
        mixed = forward.input(f"{name}.output", round_up(self.heads * width, GROUP))
        forward.add(
            Merge(
                parts=parts,
                heads=self.heads,
                head_width=width,
                window=window,
                segment=segment,
                has_sinks=self.sinks is not None,
                sinks=forward.weights.get(f"{name}.sinks", forward.zeros()),
                out=mixed,
                is_gated=self.gate is not None,
                gates=rows_of(projected),
            )
        )
        forward.project_onto(f"{name}.output", mixed, forward.x, f"{name}.post_norm")

    def add_kv_ops(self, forward: Builder, name: str, block: int) -> None:
        """Only those that fill the cache. Its projection must have been packed as one matrix."""
        normed = forward.normalize(f"{name}.norm", f"{name}.qkv")
        kv_width = 2 * self.kv_heads * head_width(self.head_size)
        panels = slice(-kv_width // LANES, None)
        forward.add(forward.matmul(f"{name}.qkv", normed, self._projected(forward), panels))
        forward.add(self._store_kv(forward, name, block))

    def _projected(self, forward: Builder) -> np.ndarray:
        """Any gates, the queries, the keys and the values."""
        heads = self.heads * (2 if self.gate else 1) + 2 * self.kv_heads
        return forward.buffer("qkv", heads * head_width(self.head_size))

    def _store_kv(self, forward: Builder, name: str, block: int) -> StoreKv:
        width = head_width(self.head_size)
        gate_width = self.heads * width if self.gate else 0

        def encoding(part: str) -> HeadEncoding:
            rope = None if part == "value" else self.rope
            return HeadEncoding(
                normalized=f"{name}.{part}_gain" in forward.weights,
                gain=forward.weights.get(f"{name}.{part}_gain", forward.zeros()),
                rotary=rope is not None,
                rotations=self._rotations(forward, rope, part) if rope else forward.zeros(),
            )

        return StoreKv(
            qkv=rows_of(self._projected(forward)[:, gate_width:]),
            heads=Heads(self.kv_heads, self.heads // self.kv_heads, width, self.head_size),
            eps=forward.eps,
            query=encoding("query"),
            key=encoding("key"),
            value=encoding("value"),
            queries=forward.buffer("queries", self.heads * width),
            owns_kv=not isinstance(self.kv, int),
            pages=forward.cache.pages(self.kv if isinstance(self.kv, int) else block),
        )

    def _padded(self, array: np.ndarray) -> np.ndarray:
        return pad_heads(array, self.head_size)

    def _for_rope(self, array: np.ndarray) -> np.ndarray:
        """The kernels pair a head's halves. Scores do not depend on the order of its channels, so
        each half gets half of those that turn, and then half of those that do not."""
        if self.rope and (turning := self.rope.rotary_size):
            turned = np.arange(turning).reshape(2, -1)
            still = np.arange(turning, self.head_size).reshape(2, -1)
            by_head = array.reshape(-1, self.head_size, *array.shape[1:])
            array = np.concatenate(by_head[:, np.hstack([turned, still]).ravel()])
        return self._padded(array)

    def _rotations(self, forward: Builder, rope: Rope, part: str) -> np.ndarray:
        scales_queries = part == "query" and bool(rope.query_growth)
        if (rope, scales_queries) not in forward.rotations:
            table = rope.rotations(forward.limits.context, scales_queries=scales_queries)
            forward.rotations[rope, scales_queries] = np.ascontiguousarray(self._padded(table.T).T)
        return forward.rotations[rope, scales_queries]
