"""Sizes up a model from its config and the headers of its weights."""

import re
from typing import Any

from briskgate.errors import UnsupportedModelError
from briskgate.model_files import text_config
from briskgate.protocol import Load, Task
from briskgate.runners.checkpoint import Checkpoint
from briskgate.runners.context import stated_context
from briskgate.runners.plan import FLOAT_BYTES, QUANTIZATIONS, Survey

# Families whose activations are known to pass float16's range. Others are caught while loading.
OVERFLOW_FLOAT16 = ("gemma2", "gemma3", "gemma4", "glm4")
EXPERTS = re.compile(r"\.(experts|block_sparse_moe)\.")


def survey(checkpoint: Checkpoint, load: Load, task: Task = "generate") -> Survey:
    config = text_config(checkpoint.config)
    dtype = config.get("dtype") or config.get("torch_dtype")
    dtype = dtype if dtype in FLOAT_BYTES else "float32"
    file_bytes = checkpoint.file_bytes
    sizes = checkpoint.sizes
    kernels_lack = None
    kernel_bytes = {}
    try:
        kernel_bytes = _kernel_bytes(checkpoint, load, task)
    except UnsupportedModelError as error:
        kernels_lack = str(error)
    tables = {
        name for name, shape in checkpoint.shapes.items() if config.get("vocab_size") in shape
    }
    return Survey(
        parameters=sum(sizes.values()) or file_bytes // FLOAT_BYTES[dtype],
        float_parameters=sum(
            n for name, n in sizes.items() if name in tables or EXPERTS.search(name)
        ),
        dtype=dtype,
        kv_values_per_token=_kv_values_per_token(config),
        context=stated_context(config),
        overflows_float16=str(config.get("model_type")).startswith(OVERFLOW_FLOAT16),
        kernels_lack=kernels_lack,
        kernel_bytes=kernel_bytes,
        quantized_as=(
            _kept_type(checkpoint, load)
            if checkpoint.is_gguf
            else _quantized_as(config.get("quantization_config"))
        ),
        is_gguf=checkpoint.is_gguf,
        file_bytes=file_bytes,
    )


def _kernel_bytes(checkpoint: Checkpoint, load: Load, task: Task) -> dict[str, int]:
    """Raises UnsupportedModelError."""
    from briskgate.runners.cpu import families  # imports Numba
    from briskgate.runners.cpu.bert import families as encoders
    from briskgate.runners.cpu.bit_widths import choose_bit_widths, packed_bytes
    from briskgate.runners.cpu.shortlist import shortlist_bytes

    if load.model_kwargs:
        raise UnsupportedModelError("model_kwargs")
    if load.trust_remote_code and "auto_map" in checkpoint.config:
        raise UnsupportedModelError("remote code")
    if task != "generate":
        bert = encoders.describe(checkpoint)
        return {each: packed_bytes(bert, choose_bit_widths(bert, each)) for each in QUANTIZATIONS}
    model = families.describe(checkpoint, with_mtp=load.wants_mtp)

    def with_extras(quantization: str) -> int:
        widths = choose_bit_widths(model, quantization)
        mtp = packed_bytes(model.mtp, widths.uncalibrated) if model.mtp else 0
        shortlist = 0 if load.is_draft else shortlist_bytes(model, widths)
        return packed_bytes(model, widths) + mtp + shortlist

    kept = _kept_type(checkpoint, load)
    return {each: with_extras(each) for each in ([kept] if kept else QUANTIZATIONS)}


def _kept_type(checkpoint: Checkpoint, load: Load) -> str | None:
    """Of a quantized GGUF file. Only a draft may be packed in another."""
    return None if load.is_draft and load.quantization != "auto" else checkpoint.gguf_type


def _kv_values_per_token(config: dict[str, Any]) -> int:
    """An estimate: the runner measures the real figure."""

    def first(*names: str) -> int:
        return next((config[n] for n in names if isinstance(config.get(n), int) and config[n]), 1)

    heads = ("num_attention_heads", "n_head", "n_heads", "num_heads")
    head_size = config.get("head_dim") or first("hidden_size", "n_embd", "d_model") // first(*heads)
    layers = first("num_hidden_layers", "n_layer", "n_layers", "num_layers")
    return 2 * layers * first("num_key_value_heads", *heads) * head_size


def _quantized_as(config: dict[str, Any] | None) -> str | None:
    if not config:
        return None
    bits = [f"{n}bit" for n in (4, 8) if config.get(f"load_in_{n}bit") or config.get("bits") == n]
    return bits[0] if bits else str(config.get("quant_method", "unknown"))
