"""Model families. Each is one file that maps a checkpoint's config and names onto a Decoder."""

from briskgate.errors import UnsupportedModelError
from briskgate.runners.checkpoint import Checkpoint
from briskgate.runners.cpu.decoder import Decoder
from briskgate.runners.cpu.families import (
    gemma3,
    gpt2,
    granite,
    llama,
    mistral,
    phi3,
    qwen2,
    qwen3,
    smollm3,
)
from briskgate.runners.cpu.kernels.activate import FUNCTIONS

FAMILIES = {
    "gemma3": gemma3.describe,
    "gemma3_text": gemma3.describe,
    "gpt2": gpt2.describe,
    "granite": granite.describe,
    "llama": llama.describe,
    "ministral": mistral.describe,
    "mistral": mistral.describe,
    "phi3": phi3.describe,
    "qwen2": qwen2.describe,
    "qwen3": qwen3.describe,
    "smollm3": smollm3.describe,
}


def describe(checkpoint: Checkpoint) -> Decoder:
    family = checkpoint.config.get("model_type")
    if family not in FAMILIES:
        raise UnsupportedModelError(f"the {family} architecture")
    if checkpoint.config.get("quantization_config"):
        raise UnsupportedModelError("a checkpoint that is already quantized")
    if not checkpoint.shapes:
        raise UnsupportedModelError("weights that are not safetensors")
    try:
        decoder = FAMILIES[family](checkpoint)
    except KeyError as missing:
        raise UnsupportedModelError(f"a config without {missing}") from None
    if decoder.activation not in FUNCTIONS:
        raise UnsupportedModelError(f"the activation {decoder.activation!r}")
    return decoder
