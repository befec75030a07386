"""Model families. Each is one file that maps a checkpoint's config and names onto blocks."""

from collections.abc import Callable
from dataclasses import replace

from briskgate.errors import UnsupportedModelError
from briskgate.runners.checkpoint import Checkpoint
from briskgate.runners.cpu.families import gpt2
from briskgate.runners.cpu.families.gemma3 import Gemma3
from briskgate.runners.cpu.families.gemma4 import Gemma4, Gemma4Unified
from briskgate.runners.cpu.families.glm4_moe import Glm4Moe
from briskgate.runners.cpu.families.gpt_oss import GptOss
from briskgate.runners.cpu.families.granite import Granite, GraniteMoe
from briskgate.runners.cpu.families.granite_hybrid import GraniteHybrid
from briskgate.runners.cpu.families.lfm2 import Lfm2, Lfm2Moe
from briskgate.runners.cpu.families.llama import Llama
from briskgate.runners.cpu.families.mistral import Ministral3, Mistral, Mixtral
from briskgate.runners.cpu.families.phi3 import Phi3
from briskgate.runners.cpu.families.qwen import Qwen2, Qwen3, Qwen3Moe, Qwen3VlMoe
from briskgate.runners.cpu.families.qwen3_5 import Qwen35, Qwen35Moe
from briskgate.runners.cpu.families.smollm3 import SmolLm3
from briskgate.runners.cpu.model import Model

# By `model_type`. Of a multimodal checkpoint, only the text model is read.
FAMILIES: dict[str, Callable[[Checkpoint], Model]] = {
    "gemma3": Gemma3.describe,
    "gemma3_text": Gemma3.describe,
    "gemma4": Gemma4.describe,
    "gemma4_text": Gemma4.describe,
    "gemma4_unified": Gemma4Unified.describe,
    "gemma4_unified_text": Gemma4Unified.describe,
    "glm4_moe": Glm4Moe.describe,
    "gpt2": gpt2.describe,
    "gpt_oss": GptOss.describe,
    "granite": Granite.describe,
    "granitemoe": GraniteMoe.describe,
    "granitemoehybrid": GraniteHybrid.describe,
    "granitemoeshared": GraniteMoe.describe,
    "lfm2": Lfm2.describe,
    "lfm2_moe": Lfm2Moe.describe,
    "llama": Llama.describe,
    "ministral": Mistral.describe,
    "ministral3": Ministral3.describe,
    "mistral": Mistral.describe,
    "mixtral": Mixtral.describe,
    "phi3": Phi3.describe,
    "qwen2": Qwen2.describe,
    "qwen2_5_vl": Qwen2.describe,
    "qwen3": Qwen3.describe,
    "qwen3_5": Qwen35.describe,
    "qwen3_5_moe": Qwen35Moe.describe,
    "qwen3_5_moe_text": Qwen35Moe.describe,
    "qwen3_5_text": Qwen35.describe,
    "qwen3_moe": Qwen3Moe.describe,
    "qwen3_vl": Qwen3.describe,
    "qwen3_vl_moe": Qwen3VlMoe.describe,
    "smollm3": SmolLm3.describe,
}
MTP_FAMILIES = {
    "qwen3_5": Qwen35,
    "qwen3_5_moe": Qwen35Moe,
    "qwen3_5_moe_text": Qwen35Moe,
    "qwen3_5_text": Qwen35,
}


def family_of(config: dict[str, object]) -> str:
    """Mistral 3 is only a frame, which may hold any of several text models."""
    text = config.get("text_config")
    if config.get("model_type") == "mistral3" and isinstance(text, dict):
        return str(text.get("model_type", "mistral"))
    return str(config.get("model_type"))


def describe(checkpoint: Checkpoint, *, with_mtp: bool = False) -> Model:
    family = family_of(checkpoint.config)
    if family not in FAMILIES:
        raise UnsupportedModelError(f"the {family} architecture")
    method = checkpoint.quantization_method
    if method not in (None, "fp8", "gguf") and (family, method) != ("gpt_oss", "mxfp4"):
        raise UnsupportedModelError("a checkpoint that is already quantized")
    if not checkpoint.shapes:
        raise UnsupportedModelError("weights that are not safetensors")
    try:
        model = FAMILIES[family](checkpoint)
        if with_mtp and family in MTP_FAMILIES:
            return replace(model, mtp=MTP_FAMILIES[family](checkpoint).mtp())
        return model
    except KeyError as missing:
        raise UnsupportedModelError(f"a config without {missing}") from None
