"""An adapter for the kernels: int8, with its rows and columns where the base's have been put.

Its arrays are named by their site, first panel and a number, and then by their field of a Lora.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import accumulate

import numpy as np

from briskgate.errors import UnsupportedModelError
from briskgate.runners.adapters.peft import Pair, module_of, require_shape
from briskgate.runners.checkpoint import Checkpoint
from briskgate.runners.cpu import families
from briskgate.runners.cpu.kernels.activations import GROUP
from briskgate.runners.cpu.kernels.lora import LORA_SLOTS, MAX_RANK, Lora
from briskgate.runners.cpu.kernels.memory import to_slots
from briskgate.runners.cpu.kernels.vector import LANES
from briskgate.runners.cpu.model import Model
from briskgate.runners.cpu.padding import pad
from briskgate.runners.cpu.parameters import Projection, Provenance

Arrays = dict[str, np.ndarray]
FIELDS = ("a", "a_scales", "b", "b_scales")


class LoadedAdapter:
    def __init__(self, arrays: Arrays, sites: Mapping[str, int]) -> None:
        by_site: defaultdict[str, list[Lora]] = defaultdict(list)
        for name in sorted({name.rpartition(" ")[0] for name in arrays}):
            site, first_panel, _ = name.split()
            a, a_scales, b, b_scales = (arrays[f"{name} {field}"] for field in FIELDS)
            by_site[site].append(
                Lora(len(a_scales), a, a_scales, b, b_scales, int(first_panel), len(b))
            )
        loras = [by_site.get(site, []) for site in sites]
        starts = len(sites) + 1 + LORA_SLOTS * np.cumsum([0, *map(len, loras)])
        slots = [slot for run in loras for lora in run for slot in to_slots(lora)]
        self._arrays = arrays  # which the table points into
        self._table = np.array([*starts, *slots], np.int64)
        self.address = self._table.ctypes.data
        self.changes_head = "head" in by_site


def pack_adapter(pairs: dict[str, Pair], base: Checkpoint) -> Arrays:
    """Raises UnsupportedModelError if it has a module that the kernels do not multiply by."""
    arrays: Arrays = {}
    left = set(pairs)
    for site, module, a, b in _placed(pairs, families.describe(base), base):
        left.discard(module)
        if len(a) > MAX_RANK:
            raise UnsupportedModelError(f"a rank over {MAX_RANK}")
        rank = len(a) + len(a) % 2
        panels = pad(pad(b, LANES), 2, axis=1).reshape(-1, LANES, rank)
        (used,) = np.nonzero(panels.any(axis=(1, 2)))
        if used.size:
            a_levels, a_scales = _to_int8(pad(pad(a, 2), GROUP, axis=1))
            b_levels, b_scales = _to_int8(panels[used[0] : used[-1] + 1])
            a_levels = a_levels.T if site == "embedding" else a_levels
            b_pairs = b_levels.reshape(-1, LANES, rank // 2, 2).swapaxes(1, 2)
            fields = zip(FIELDS, (a_levels, a_scales, b_pairs, b_scales), strict=True)
            arrays |= {f"{site} {used[0]} {len(arrays)} {name}": each for name, each in fields}
    for module in sorted(left):
        raise UnsupportedModelError(f"the module {module}")
    return arrays


def _placed(
    pairs: dict[str, Pair], model: Model, base: Checkpoint
) -> Iterator[tuple[str, str, np.ndarray, np.ndarray]]:
    """Each site with a module of its, and that module's a and b in the site's order."""
    table = model.embedding.table
    for module, pair in pairs.items():
        if pair.is_embedding and module in ("embed_tokens", "wte"):
            require_shape(module, pair, (table.outputs, table.inputs))
            yield "embedding", module, pair.a, pair.b * model.embedding.scale
        if "linear_attn" in module and base.config.get("linear_key_heads_cycle"):
            raise UnsupportedModelError(f"the module {module}, whose heads GGUF has reordered")
    for site in model.parameters():
        if not isinstance(site, Projection) or site.name == "embedding":
            continue
        starts = accumulate((linear.outputs for linear, _ in site.parts), initial=0)
        for (linear, _), start in zip(site.parts, starts, strict=False):
            if provenance := linear.provenance:
                for module, a, b in _in_order(pairs, provenance, is_head=site.name == "head"):
                    yield site.name, module, a, np.pad(b, ((start, 0), (0, 0)))


def _in_order(
    pairs: dict[str, Pair], provenance: Provenance, *, is_head: bool
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    matrices, heights, inputs, rows, columns, factor = provenance
    for index, stored in enumerate(matrices):
        module = "lm_head" if is_head else module_of(stored.name)  # which may be the embedding's
        if (pair := pairs.get(module)) and not pair.is_embedding:
            require_shape(module, pair, (heights[index], inputs))
            around = (1 + sum(heights[:index]), sum(heights[index + 1 :]))
            a = np.pad(pair.a, ((0, 0), (1, 0)))[:, columns]
            yield module, a, np.pad(pair.b, (around, (0, 0)))[rows] * factor


def _to_int8(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """With a scale for each run along the last axis."""
    scales = (np.abs(matrix).max(axis=-1) / 127).astype(np.float32)
    return np.rint(matrix / np.maximum(scales, 1e-30)[..., None]).astype(np.int8), scales
