"""Loads a model with transformers, and turns its many ways of failing into one message."""

import logging
import sys
from pathlib import Path
from typing import Any

import torch
import transformers

from briskgate.errors import StartupError, first_line
from briskgate.model_files import read_json
from briskgate.telemetry.logs import adopt_logger

# These have no class for their text model alone. Given only text, the whole model acts as that.
MULTIMODAL = ("mistral3", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")
OWN_METHODS = ("bitsandbytes", "fp8", "mxfp4")  # whose libraries are dependencies
NEEDS_TRUST = (
    "This model runs code from its own repository. If you trust it, pass --trust-remote-code."
)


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


def require_loadable(config: dict[str, Any], *, generates: bool, may_run_its_code: bool) -> None:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    from transformers.quantizers.auto import AutoHfQuantizer

    kind = config.get("model_type")
    known = [*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *MULTIMODAL]
    if kind not in (known if generates else transformers.CONFIG_MAPPING):
        if "auto_map" not in config:
            raise StartupError(
                f"The {kind} architecture is not one that Briskgate's kernels or transformers "
                f"{transformers.__version__} can {'generate text with' if generates else 'load'}."
            )
        if not may_run_its_code:
            raise StartupError(NEEDS_TRUST)
    quantization = config.get("quantization_config")
    if quantization and quantization.get("quant_method", "bitsandbytes") not in OWN_METHODS:
        try:
            quantizer = AutoHfQuantizer.from_config(quantization, pre_quantized=True)
            quantizer.validate_environment(device_map="auto")
        except (ImportError, ValueError, RuntimeError) as error:
            raise StartupError(
                f"This checkpoint is quantized with {quantization['quant_method']}, which cannot "
                f"be loaded here. Name the unquantized release. {first_line(error)}"
            ) from None


def load_pretrained(folder: Path, auto_class: Any = None, **options: Any) -> Any:
    """By default as a model that generates text."""
    if not auto_class and read_json(folder / "config.json").get("model_type") in MULTIMODAL:
        auto_class = transformers.AutoModelForImageTextToText
    auto_class = auto_class or transformers.AutoModelForCausalLM
    import_bitsandbytes()
    adopt_logger("transformers")
    try:
        loaded: Any = auto_class.from_pretrained(folder, **options | {"output_loading_info": True})
    except Exception as error:
        if is_out_of_memory(error):
            raise
        if "trust_remote_code" in str(error):
            raise StartupError(NEEDS_TRUST) from None
        raise StartupError(f"transformers cannot load {folder}: {first_line(error)}") from None
    model, report = loaded
    # transformers fills them in at random. Nothing reads a bare encoder's pooler.
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith("pooler.")):
        raise StartupError(f"The weights in {folder} lack the tensor {missing[0]}.")
    return model.eval()
