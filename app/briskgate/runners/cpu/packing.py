"""Turns a model's parameters into the arrays that the kernels read, a few at a time.

A matrix for int8 activations comes with their factors, as NAME.factors.
"""

from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np
from tqdm import tqdm

from briskgate.runners.cpu.bit_widths import BitWidths
from briskgate.runners.cpu.blocks import SPARE_TYPE, factor_of, kept_type, pack_blocks
from briskgate.runners.cpu.kernels.activations import GROUP
from briskgate.runners.cpu.kernels.vector import LANES
from briskgate.runners.cpu.layers.mtp import Mtp
from briskgate.runners.cpu.model import Model
from briskgate.runners.cpu.padding import pad
from briskgate.runners.cpu.parameters import ExpertProjection, Parameter, Projection, Vector, join
from briskgate.runners.cpu.rotation import choose_factors
from briskgate.runners.cpu.rounding import pack_matrix, pack_mxfp4

NamedArrays = Iterator[tuple[str, np.ndarray]]
MOST_THREADS = 8  # each holds one matrix in floats
QUEUED_PER_THREAD = 8  # most parameters are small vectors


@dataclass(frozen=True)
class Packer:
    model: Model | Mtp
    widths: BitWidths
    energies: Mapping[str, np.ndarray] = field(default_factory=dict)  # of each matrix's input

    def arrays(self, threads: int) -> NamedArrays:
        threads = min(threads, MOST_THREADS)
        pool = ThreadPoolExecutor(threads)
        queue: deque[Future[list[tuple[str, np.ndarray]]]] = deque()
        parameters = list(self.model.parameters())
        try:
            for parameter in tqdm(parameters, "Packing", leave=False, disable=None):  # on a tty
                queue.append(pool.submit(list, self._pack(parameter)))
                if len(queue) > threads * QUEUED_PER_THREAD:
                    yield from queue.popleft().result()
            while queue:
                yield from queue.popleft().result()
        finally:
            # A large matrix takes longer than a stopping worker has to remove its half-made file.
            pool.shutdown(wait=False, cancel_futures=True)

    def _pack(self, parameter: Parameter) -> NamedArrays:
        match parameter:
            case Vector(name, read):
                yield name, pad(read().astype(np.float32), GROUP, axis=-1)
            case Projection():
                yield from self._projection(parameter)
            case ExpertProjection():
                yield from self._experts(parameter)

    def _projection(self, projection: Projection) -> NamedArrays:
        """Neighbours of the same bits become one matrix."""
        name = projection.name
        if self.widths.keeps_codes and any(kept_type(linear) for linear, _ in projection.parts):
            yield from _in_blocks(projection)
            return
        runs = [
            (bits, join([linear for linear, _ in parts]))
            for bits, parts in groupby(projection.parts, lambda part: self.widths.of(*part))
        ]
        matrices = [linear.weight() for _, linear in runs]
        # An int8 head keeps int16 activations: it costs little, and its errors reach the logits
        # undiluted.
        may_be_int8 = all(role not in ("tables", "precise") for _, role in projection.parts)
        factors = None
        if (self.widths.activations == 8 and may_be_int8) or any(bits == 4 for bits, _ in runs):
            factors = choose_factors(matrices, self.energies.get(name))
            yield f"{name}.factors", factors
        for index, (bits, linear) in enumerate(runs):
            part = f"{name}.{index}" if index else name
            yield part, pack_matrix(matrices[index], bits, factors)
            if linear.bias:
                yield f"{part}.bias", pad(linear.bias().astype(np.float32), LANES)

    def _experts(self, projection: ExpertProjection) -> NamedArrays:
        """Each array has an axis of experts first. Only one expert is in floats at a time."""
        name = projection.name
        experts = projection.experts
        bits = self.widths.experts
        energies = self.energies.get(name)
        is_mxfp4 = experts[0].is_mxfp4
        kept = kept_type(experts[0]) if self.widths.keeps_codes else None
        has_factors = not (is_mxfp4 or kept) and (bits == 4 or self.widths.activations == 8)
        factors = []
        if has_factors and projection.shares_input:
            factors = [choose_factors((expert.weight() for expert in experts), energies)]
        for index, expert in enumerate(experts):
            if kept:
                packed = pack_blocks(expert, kept)
            elif is_mxfp4:
                packed = pack_mxfp4(expert.weight())
            else:
                matrix = expert.weight()
                if has_factors and not projection.shares_input:
                    own = None if energies is None else energies[index]
                    factors.append(choose_factors([matrix], own))
                packed = pack_matrix(matrix, bits, factors[-1] if factors else None)
            if not index:
                stack = np.empty((len(experts), *packed.shape), packed.dtype)
            stack[index] = packed
        yield name, stack
        if factors:
            yield f"{name}.factors", np.stack(factors)
        if biases := [expert.bias() for expert in experts if expert.bias]:
            yield f"{name}.bias", np.stack(biases).astype(np.float32)


def _in_blocks(projection: Projection) -> NamedArrays:
    linears = (linear for linear, _ in projection.parts)
    runs = groupby(linears, lambda linear: (kept_type(linear), factor_of(linear)))
    for index, ((kept, factor), run) in enumerate(runs):
        linear = join(list(run))
        part = f"{projection.name}.{index}" if index else projection.name
        yield part, pack_blocks(linear, kept or SPARE_TYPE)
        yield f"{part}.factor", np.array([factor], np.float32)
        if linear.bias:
            yield f"{part}.bias", pad(linear.bias().astype(np.float32), LANES)
