"""Model families. Each is one file that maps a checkpoint's config and names onto a Decoder."""

from briskgate.errors import UnsupportedModelError
from briskgate.runners.checkpoint import Checkpoint
from briskgate.runners.cpu.decoder import Decoder
from briskgate.runners.cpu.families import gpt2, llama, mistral, qwen2, qwen3
from briskgate.runners.cpu.kernels.activate import FUNCTIONS

FAMILIES = {
    "gpt2": gpt2.describe,
    "llama": llama.describe,
    "mistral": mistral.describe,
    "qwen2": qwen2.describe,
    "qwen3": qwen3.describe,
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
