"""What changes from one forward pass to the next."""

from typing import NamedTuple

from briskgate.runners.cpu.kernels.memory import Longs


class Step(NamedTuple):
    rows: int
    tokens: Longs  # [rows]
    positions: Longs  # [rows]
    table_starts: Longs  # [rows] where the block table of the row's sequence starts in `tables`
    tables: Longs  # the block tables, end to end
    outputs: int
    output_rows: Longs  # [outputs] the rows whose logits are wanted
    bundles: int
    bundle_starts: Longs  # [bundles + 1] runs of one sequence's queries that attend together
