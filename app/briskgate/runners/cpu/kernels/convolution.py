"""A causal convolution of each channel over the last few tokens."""

from typing import NamedTuple

from briskgate.runners.cpu.kernels.activate import apply
from briskgate.runners.cpu.kernels.activations import GROUP
from briskgate.runners.cpu.kernels.jit import kernel
from briskgate.runners.cpu.kernels.memory import Floats, Rows
from briskgate.runners.cpu.kernels.state import StateTiles, open_tile
from briskgate.runners.cpu.kernels.step import Step
from briskgate.runners.cpu.kernels.vector import LANES, load, multiply_add, store


class Convolve(NamedTuple):
    """x = function(the convolution of x, or of x * gate), in place."""

    x: Rows
    is_gated: bool
    gate: Rows
    taps: int
    filters: Floats  # [taps, channels], the oldest token's first
    bias: Floats  # [channels]
    function: int
    tiles: StateTiles  # each [taps - 1, GROUP]: the last inputs, the oldest first


@kernel
def convolve(op: Convolve, step: Step, job: int, jobs: int) -> None:
    channels = op.tiles.total * GROUP
    for row in range(step.rows):
        x = op.x.start + row * op.x.stride
        gate = op.gate.start + row * op.gate.stride
        for tile in range(op.tiles.total * job // jobs, op.tiles.total * (job + 1) // jobs):
            source, target = open_tile(op.tiles, step, row, tile)
            for lane in range(0, GROUP, LANES):
                i = tile * GROUP + lane
                latest = load(x + i) * load(gate + i) if op.is_gated else load(x + i)
                total = load(op.bias + i)
                for tap in range(op.taps):
                    value = load(source + tap * GROUP + lane) if tap < op.taps - 1 else latest
                    total = multiply_add(value, load(op.filters + tap * channels + i), total)
                    if tap:
                        store(target + (tap - 1) * GROUP + lane, value)
                store(x + i, apply(op.function, total))
