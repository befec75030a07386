"""Settles how long a sequence may be, given the model, the settings and the KV budget."""

import logging
import math
from typing import Any

from briskgate.engine.states import STATES_HELD
from briskgate.errors import StartupError

log = logging.getLogger(__name__)

CONTEXT_KEYS = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "seq_length",
    "context_length",
)
UNSTATED_CONTEXT = 2048  # for models with no limit of their own, such as BLOOM and Mamba


def fit_context(
    max_context: int | None,
    kv_bytes: int,
    model_context: int,
    block_tokens: int,
    block_bytes: int,
    state_blocks: int = 0,
) -> int:
    """The result fits the KV cache, so that any accepted request can finish."""
    if max_context and max_context > model_context:
        raise StartupError(
            f"--max-context is {max_context}, but this model has {model_context} positions."
        )
    wanted = max_context or model_context
    for_states = STATES_HELD * state_blocks
    room = max(0, kv_bytes // block_bytes - for_states) * block_tokens
    if room >= wanted:
        return wanted
    needed = math.ceil((math.ceil(wanted / block_tokens) + for_states) * block_bytes / 2**20)
    advice = (
        f"The KV cache holds {room} tokens; a context of {wanted} needs --kv-cache-mb {needed}."
    )
    if max_context or not room:
        raise StartupError(advice)
    log.warning("The context is cut to %d tokens. %s", room, advice)
    return room


def stated_context(config: dict[str, Any]) -> int:
    stated = (config.get(name) for name in CONTEXT_KEYS)
    return next((size for size in stated if isinstance(size, int) and size > 0), UNSTATED_CONTEXT)
