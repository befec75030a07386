"""Model families. Each is one file that maps a checkpoint's config and names onto a Decoder."""

from briskgate.errors import StartupError
from briskgate.runners.checkpoint import Checkpoint
from briskgate.runners.cpu.decoder import Decoder
from briskgate.runners.cpu.families import gpt2, llama, mistral, qwen2, qwen3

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
        raise StartupError(
            f"The CPU runner does not support model_type {family!r}. "
            f"It supports {', '.join(FAMILIES)}."
        )
    if checkpoint.config.get("quantization_config"):
        raise StartupError("This checkpoint is already quantized. Use its unquantized release.")
    try:
        return FAMILIES[family](checkpoint)
    except KeyError as missing:
        raise StartupError(f"{checkpoint.folder / 'config.json'} lacks {missing}.") from None
