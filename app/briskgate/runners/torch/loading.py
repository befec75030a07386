"""Loads a model as its plan says, and checks and describes what came of that."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils.quantization_config import Mxfp4Config

from briskgate.errors import StartupError, first_line
from briskgate.hashing import digest, source_digest
from briskgate.protocol import Load, ModelFacts, Plan
from briskgate.runners.checkpoint import Checkpoint
from briskgate.runners.torch.layout import BLOCK_TOKENS
from briskgate.runners.torch.pretrained import is_out_of_memory, load_pretrained
from briskgate.runners.torch.weights import Weights, inspect_weights


@contextmanager
def starting(load: Load, plan: Plan) -> Iterator[None]:
    """Takes this worker's device, and turns any failure within into a StartupError."""
    torch.set_num_threads(load.threads)
    device = plan.devices[load.slot]
    if device.startswith("cuda"):
        torch.cuda.set_device(device)
    try:
        yield
    except (StartupError, OSError):
        raise
    except Exception as error:
        if not is_out_of_memory(error):
            raise StartupError(
                f"This model cannot run as {plan.dtype} on {device}: {first_line(error)}"
            ) from None
        raise StartupError(
            f"Out of memory on {device} while loading. Try a smaller --quantization, a lower "
            "--kv-cache-mb, fewer --workers or another --device."
        ) from None


def load_as_planned(checkpoint: Checkpoint, load: Load, plan: Plan, auto_class: Any = None) -> Any:
    options = _options(checkpoint, load, plan, plan.devices[load.slot])
    model = load_pretrained(checkpoint.folder, auto_class, **options)
    is_quantized = (checkpoint.config | load.model_kwargs).get("quantization_config")
    if not is_quantized or _widens_mxfp4(checkpoint, plan):
        _verify(inspect_weights(model), plan)
    return model


def describe_loaded(checkpoint: Checkpoint, model: Any, load: Load, context: int) -> ModelFacts:
    """All but those of a KV cache."""
    weights = inspect_weights(model)
    code = source_digest(Path(__file__).parent)
    return ModelFacts(
        fingerprint=digest(
            checkpoint.digest(Path(load.cache_dir)),
            load.model_kwargs,
            (weights.dtype, weights.quantization, model.device.type),
            (str(torch.__version__), transformers.__version__, code),
        ),
        runner="torch",
        device=str(model.device).replace("mps:0", "mps"),
        kernels=type(model).__name__,
        threads=torch.get_num_threads(),
        dtype=weights.dtype,
        quantization=weights.quantization,
        weight_bytes=sum(weights.bytes_by_type.values()),
        weight_types=weights.bytes_by_type,
        vocab_size=model.get_input_embeddings().num_embeddings,
        context=context,
        block_tokens=BLOCK_TOKENS,
        kv_blocks=0,
        kv_bytes=0,
    )


def _options(checkpoint: Checkpoint, load: Load, plan: Plan, device: str) -> dict[str, Any]:
    options = {
        "dtype": plan.dtype,
        "device_map": {"": device},
        "trust_remote_code": load.trust_remote_code,
    }
    if _widens_mxfp4(checkpoint, plan):
        options["quantization_config"] = Mxfp4Config(dequantize=True)
    elif plan.quantization != "none" and not checkpoint.config.get("quantization_config"):
        options["quantization_config"] = {
            "quant_method": "bitsandbytes",
            f"load_in_{plan.quantization}": True,
            "bnb_4bit_quant_type": "nf4",
            "bnb_4bit_compute_dtype": plan.dtype,
        }
    return options | load.model_kwargs


def _widens_mxfp4(checkpoint: Checkpoint, plan: Plan) -> bool:
    return checkpoint.quantization_method == "mxfp4" != plan.quantization


def _verify(weights: Weights, plan: Plan) -> None:
    if weights.quantization != plan.quantization:
        raise StartupError(
            f"bitsandbytes found nothing in this model to make {plan.quantization}. "
            "Use --quantization none."
        )
    if weights.dtype != plan.dtype:
        raise StartupError(
            f"This model loads as {weights.dtype}, not {plan.dtype}. Use --dtype {weights.dtype}."
        )
