"""Settles how long a sequence may be, given the model, the settings and the KV budget."""

import logging
import math

from briskgate.errors import StartupError
from briskgate.protocol import Load

log = logging.getLogger(__name__)


def fit_context(load: Load, model_context: int, block_tokens: int, block_bytes: int) -> int:
    """The result fits the KV cache, so that any accepted request can finish."""
    if load.max_context and load.max_context > model_context:
        raise StartupError(
            f"--max-context is {load.max_context}, but this model has {model_context} positions."
        )
    wanted = load.max_context or model_context
    room = load.kv_bytes // block_bytes * block_tokens
    if room >= wanted:
        return wanted
    needed = math.ceil(math.ceil(wanted / block_tokens) * block_bytes / 2**20)
    advice = (
        f"The KV cache holds {room} tokens; a context of {wanted} needs --kv-cache-mb {needed}."
    )
    if load.max_context or not room:
        raise StartupError(advice)
    log.warning("The context is cut to %d tokens. %s", room, advice)
    return room
