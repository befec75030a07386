"""One-off tasks that need torch. Each runs in a subprocess, as: python -m THIS NAME JSON."""

import json
import sys
import warnings
from pathlib import Path
from typing import Any

import torch

from briskgate.cgroups import available_memory
from briskgate.errors import StartupError, first_line
from briskgate.runners.checkpoint import Checkpoint
from briskgate.runners.torch.architectures import explain_mismatch

# Older releases of transformers laid out multimodal models as their checkpoints still do. Adapters
# of that time have those names, and peft does not translate them.
OLDER_MULTIMODAL_NAMES = {
    r"^(language_model\.)?model\.layers\.": "model.language_model.layers.",
    r"^(visual|vision_tower|multi_modal_projector)\.": r"model.\1.",
}


def find_gpus() -> list[dict[str, Any]]:
    gpus: list[dict[str, Any]] = []
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        name = f"cuda:{index}"
        try:
            card = torch.cuda.get_device_properties(index)
            built_for = torch.cuda.get_arch_list()
            if problem := explain_mismatch(card.name, (card.major, card.minor), built_for):
                gpus.append(
                    {"name": name, "free_bytes": 0, "has_bfloat16": False, "problem": problem}
                )
                continue
            with torch.cuda.device(index):
                free = torch.cuda.mem_get_info()[0]
                native = torch.cuda.is_bf16_supported(including_emulation=False)
            has_fp8 = (card.major, card.minor) >= (8, 9)
        except RuntimeError:  # too full even for a context
            free = 0
            native = True
            has_fp8 = True
        gpus.append({"name": name, "free_bytes": free, "has_bfloat16": native, "has_fp8": has_fp8})
    if torch.backends.mps.is_available():  # its memory is the system's
        free = min(torch.mps.recommended_max_memory(), available_memory())
        native = torch.backends.mps.is_macos_or_newer(14, 0)
        gpus.append({"name": "mps", "free_bytes": free, "has_bfloat16": native})
    return gpus


def merge_adapter(base: str, adapter: str, out: str, trust: bool) -> None:
    """In float32 if that fits, since half precision would round small updates away."""
    from transformers.utils.quantization_config import Mxfp4Config

    from briskgate.runners.torch.pretrained import load_pretrained

    checkpoint = Checkpoint(Path(base))
    options: dict[str, Any] = {"trust_remote_code": trust}
    if checkpoint.quantization_method == "mxfp4":  # gpt-oss has no other release
        options["quantization_config"] = Mxfp4Config(dequantize=True)
    elif checkpoint.quantization_method:
        raise StartupError("An adapter is merged before quantizing. Name the unquantized base.")
    needed = max(3 * checkpoint.file_bytes, 6 * sum(checkpoint.sizes.values()))
    fits = needed < available_memory()
    if not fits:
        warnings.warn("Short of memory: merging in the checkpoint's own precision", stacklevel=1)
    model = load_pretrained(Path(base), dtype="float32" if fits else "auto", **options)
    import peft  # only now, since it imports bitsandbytes

    renames = OLDER_MULTIMODAL_NAMES if hasattr(model.base_model, "language_model") else None
    try:
        adapted = peft.PeftModel(model, peft.PeftConfig.from_pretrained(adapter))
        loaded = adapted.load_adapter(adapter, "default", torch_device="cpu", key_mapping=renames)
        if strays := [*loaded.missing_keys, *loaded.unexpected_keys]:  # peft would go on without
            raise ValueError(f"{strays[0]} is in only one of them")
        adapted.merge_and_unload(safe_merge=True).save_pretrained(out)
    except (ValueError, RuntimeError, AttributeError) as error:
        cause = " ".join(str(error).split())[:300]
        raise StartupError(f"The adapter {adapter} cannot be merged into {base}: {cause}") from None
    # The original's config, so that --dtype auto still sees the precision that it was trained in.
    config = checkpoint.config | {"tie_word_embeddings": _is_tied(model)}
    config.pop("quantization_config", None)
    (Path(out) / "config.json").write_text(json.dumps(config))
    for code in Path(base).glob("*.py"):
        (Path(out) / code.name).write_bytes(code.read_bytes())


def convert_tokenizer(folder: str, out: str, trust: bool) -> None:
    from transformers import AutoTokenizer

    AutoTokenizer.from_pretrained(folder, trust_remote_code=trust).save_pretrained(out)
    if not (Path(out) / "tokenizer.json").exists():
        raise StartupError(f"The tokenizer in {folder} cannot be converted to a tokenizer.json.")


def _is_tied(model: Any) -> bool:
    return model.get_input_embeddings().weight is model.get_output_embeddings().weight


if __name__ == "__main__":
    name, arguments = sys.argv[1:]
    try:
        answer = {"result": globals()[name](**json.loads(arguments))}
    except StartupError as error:
        answer = {"error": str(error)}
    except Exception as error:
        answer = {"error": f"Cannot {name.replace('_', ' ')}: {first_line(error)}"}
    print(f"\n{json.dumps(answer)}")
