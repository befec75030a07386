"""The ways in which checkpoints store a layer's experts."""

from functools import partial

import numpy as np

from briskgate.runners.cpu.families.llama import Llama
from briskgate.runners.cpu.kernels.dots import FP4_LEVELS
from briskgate.runners.cpu.layers.experts import Expert
from briskgate.runners.cpu.parameters import Linear, join
from briskgate.runners.stored import BYTE_TYPES, Stored

MXFP4_RUN = 32  # weights that share a scale
_MAGNITUDES = np.array(FP4_LEVELS, np.float32) / 2
_FP4_VALUES = np.concatenate([_MAGNITUDES, -_MAGNITUDES])
_VALUES_BY_BYTE = np.stack([np.tile(_FP4_VALUES, 16), np.repeat(_FP4_VALUES, 16)], axis=1)


def read_experts(
    family: Llama,
    at: str,
    count: int,
    size: int,
    names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
) -> list[Expert]:
    """Stacked, as transformers holds them, or else each in three tensors of these names."""
    hidden = family.hidden
    if family.has(f"{at}.gate_up_proj"):
        ups = stacked(family, f"{at}.gate_up_proj", count, 2 * size, hidden)
        return list(map(Expert, ups, stacked(family, f"{at}.down_proj", count, hidden, size)))

    def expert(index: int) -> Expert:
        gate, up, down = (f"{at}.{index}.{name}" for name in names)
        gate_up = join([family.linear(name, size, hidden) for name in (gate, up)])
        return Expert(gate_up, family.linear(down, hidden, size))

    return list(map(expert, range(count)))


def stacked(
    family: Llama, name: str, count: int, outputs: int, inputs: int, *, is_transposed: bool = False
) -> list[Linear]:
    shape = (inputs, outputs) if is_transposed else (outputs, inputs)
    stored = family.checkpoint.stored(family.root + name, count, *shape)

    def read(index: int) -> np.ndarray:
        return entry(stored, index).T if is_transposed else entry(stored, index)

    return [Linear(outputs, inputs, partial(read, index)) for index in range(count)]


def stacked_mxfp4(family: Llama, name: str, count: int, outputs: int, inputs: int) -> list[Linear]:
    """NAME_blocks has two FP4 codes in each byte, the first in the low bits. NAME_scales has each
    run's exponent, raised by 127."""
    shape = (count, outputs, inputs // MXFP4_RUN)
    stored = partial(family.checkpoint.stored, types=BYTE_TYPES)
    blocks = stored(f"{family.root}{name}_blocks", *shape, MXFP4_RUN // 2)
    scales = stored(f"{family.root}{name}_scales", *shape)

    def read(index: int) -> np.ndarray:
        values = _VALUES_BY_BYTE.take(entry(blocks, index), axis=0).reshape(outputs, -1, MXFP4_RUN)
        values *= np.ldexp(np.float32(1), entry(scales, index).astype(np.int32) - 127)[..., None]
        return values.reshape(outputs, inputs)

    return [Linear(outputs, inputs, partial(read, index), is_mxfp4=True) for index in range(count)]


def entry(stored: Stored, index: int) -> np.ndarray:
    return np.asarray(stored.read(index, index + 1)[0])
