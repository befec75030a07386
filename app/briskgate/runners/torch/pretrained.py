"""Loads a model with transformers, and turns its many ways of failing into one message."""

import logging
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from briskgate.errors import StartupError, first_line
from briskgate.telemetry.logs import adopt_logger


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA has a class for it."""
    words = ("out of memory", "can't allocate memory")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
        each in str(error) for each in words
    )


def import_bitsandbytes() -> None:
    """On some processors, importing it tries to download and run a kernel from the Hub."""
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    # It would also report each cast to float16, at every layer of every step.
    logging.getLogger("bitsandbytes.autograd").setLevel(logging.ERROR)
    modules: dict[str, Any] = sys.modules
    hub_kernels, modules["kernels"] = modules.get("kernels"), None  # None makes its import fail
    try:
        import bitsandbytes  # noqa: F401
    finally:
        del modules["kernels"]
        if hub_kernels:
            modules["kernels"] = hub_kernels


def load_pretrained(folder: Path, auto_class: Any = AutoModelForCausalLM, **options: Any) -> Any:
    import_bitsandbytes()
    adopt_logger("transformers")
    try:
        loaded: Any = auto_class.from_pretrained(folder, **options | {"output_loading_info": True})
    except Exception as error:
        if is_out_of_memory(error):
            raise
        if "trust_remote_code" in str(error):
            raise StartupError(
                "This model runs code from its own repository. If you trust it, pass "
                "--trust-remote-code."
            ) from None
        raise StartupError(f"transformers cannot load {folder}: {first_line(error)}") from None
    model, report = loaded
    # transformers fills them in at random. Nothing reads a bare encoder's pooler.
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith("pooler.")):
        raise StartupError(f"The weights in {folder} lack the tensor {missing[0]}.")
    return model.eval()
