"""Rotary position embeddings and the ways that models stretch them."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from briskgate.errors import UnsupportedModelError


@dataclass(frozen=True, eq=False)
class Rope:
    frequencies: np.ndarray  # [head size / 2] radians per position
    context: int
    magnitude: float = 1.0  # of the pairs that turn
    rotary_size: int = 0  # if only a head's first channels turn, paired among themselves
    query_growth: float = 0.0  # Llama 4's scaling of queries, by the log of the next
    trained_context: int = 1

    def rotations(self, positions: int, *, scales_queries: bool = False) -> np.ndarray:
        """[positions, head size]: the cosines, then the sines."""
        places = np.arange(positions)[:, None]
        angles = places * self.frequencies
        magnitudes = np.where(self.frequencies, self.magnitude, 1)
        if scales_queries:
            contexts = places // self.trained_context
            magnitudes = magnitudes * (1 + self.query_growth * np.log1p(contexts))
        return np.hstack(
            [np.cos(angles) * magnitudes, np.sin(angles) * magnitudes], dtype=np.float32
        )


def rope_parameters(config: dict[str, Any]) -> dict[str, Any]:
    """Older configs have `rope_theta` and `rope_scaling`; newer ones have `rope_parameters`."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope = {name: value for name, value in given.items() if value is not None}
    return {
        "rope_type": rope.get("type", "default"),
        "rope_theta": config.get("rope_theta", 10_000.0),
        "partial_rotary_factor": config.get("partial_rotary_factor") or 1,
    } | rope


def read_partial_rope(config: dict[str, Any], rope: dict[str, Any], head_size: int) -> Rope:
    """For the families that turn only `partial_rotary_factor` of each head."""
    turning = int(head_size * rope["partial_rotary_factor"])
    if turning % 2 or head_size % 2:
        raise UnsupportedModelError(f"RoPE over {turning} of a head's {head_size} channels")
    whole = read_rope(config, rope | {"partial_rotary_factor": 1}, turning)
    frequencies = np.pad(whole.frequencies, (0, (head_size - turning) // 2))
    return replace(whole, frequencies=frequencies, rotary_size=turning)


def read_rope(config: dict[str, Any], rope: dict[str, Any], head_size: int) -> Rope:
    kind = rope["rope_type"]
    theta = rope["rope_theta"]
    context = config["max_position_embeddings"]
    trained = config.get("original_max_position_embeddings") or rope.get(
        "original_max_position_embeddings", context
    )
    factor = rope.get("factor", context / trained)
    if rope["partial_rotary_factor"] != 1 and kind != "proportional":
        raise UnsupportedModelError("partial_rotary_factor")
    frequencies = theta ** -(np.arange(0, head_size, 2) / head_size)

    match kind:
        # Dynamic scaling only begins past the context, and mrope differs only for images.
        case "default" | "dynamic" | "mrope":
            return Rope(frequencies, context)
        case "proportional":
            frequencies[int(rope["partial_rotary_factor"] * head_size // 2) :] = 0
            return Rope(frequencies / rope.get("factor", 1), context)
        case "linear":
            return Rope(frequencies / factor, context)
        case "llama3":
            turns = trained * frequencies / (2 * math.pi)
            kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
            return Rope(frequencies * (kept + (1 - kept) / factor), context)
        case "yarn":
            kept = _yarn_ramp(rope, theta, head_size, trained)
            stretched = frequencies * (kept + (1 - kept) / factor)
            magnitude = rope.get("attention_factor", _yarn_magnitude(rope, factor))
            return Rope(stretched, max(context, int(trained * factor)), magnitude)
        case "longrope":
            # Its long factors rotate the whole history anew, which a KV cache cannot follow.
            usual = math.sqrt(1 + math.log(max(factor, 1)) / math.log(trained))
            stretched = frequencies / np.array(rope["short_factor"])
            return Rope(stretched, trained, rope.get("attention_factor", usual))
    raise UnsupportedModelError(f"RoPE of type {kind!r}")


def _yarn_ramp(rope: dict[str, Any], theta: float, head_size: int, trained: int) -> np.ndarray:
    """1 for the frequencies that turn often within the trained length, down to 0 for the rest."""

    def index_turning(turns: float) -> float:
        return head_size / 2 * math.log(trained / (2 * math.pi * turns), theta)

    fast, slow = index_turning(rope.get("beta_fast", 32)), index_turning(rope.get("beta_slow", 1))
    if rope.get("truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, head_size - 1)
    return np.interp(np.arange(head_size // 2), [fast, max(slow, fast + 1e-3)], [1, 0])


def _yarn_magnitude(rope: dict[str, Any], factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return float((1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"]))
    return 1 + growth
