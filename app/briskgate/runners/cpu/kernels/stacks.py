"""A stack of tiles: the same tokens by each of the panels that are multiplied together.

Loading activations limits a product before its arithmetic does. So with registers enough, each load
serves two panels. A stack is itself a tile, and making or splitting one emits no code.
"""

from typing import Any

from numba.core import cgutils

from briskgate.runners.cpu.kernels.jit import has_wide_registers, primitive
from briskgate.runners.cpu.kernels.vector import TileType

STACK_PANELS = 2 if has_wide_registers() else 1


@primitive
def by_panel(_: Any, first: Any, second: Any, rows: Any) -> Any:
    """From a tile or a single row for each panel. With one panel, `second` is never computed."""
    height = rows.literal_value

    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        tiles = values[:STACK_PANELS]
        stacked = [builder.extract_value(t, n % first.rows) for t in tiles for n in range(height)]
        return cgutils.pack_array(builder, stacked)

    return TileType(first.element, STACK_PANELS * height)(first, second, rows), emit


@primitive
def for_all_panels(_: Any, tile: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        return cgutils.pack_array(builder, cgutils.unpack_tuple(builder, values[0]) * STACK_PANELS)

    return TileType(tile.element, STACK_PANELS * tile.rows)(tile), emit


@primitive
def of_panel(_: Any, stack: Any, index: Any) -> Any:
    """With one panel, the second is the first."""
    height = stack.rows // STACK_PANELS
    start = index.literal_value % STACK_PANELS * height

    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        rows = cgutils.unpack_tuple(builder, values[0])
        return cgutils.pack_array(builder, rows[start : start + height])

    return TileType(stack.element, height)(stack, index), emit
