"""Refuses, from its small files alone, a model that neither runner could load."""

from pathlib import Path

from briskgate.errors import StartupError
from briskgate.extras import require_torch
from briskgate.model_files import read_json, text_config
from briskgate.protocol import Load
from briskgate.runners.pooling.recipe import find_task


def screen_settings(load: Load) -> None:
    """For what shows without any file that torch would be needed."""
    asked = {
        "An adapter": load.adapter,
        "model_kwargs": load.model_kwargs,
        f"--device {load.device}": load.device not in ("auto", "cpu"),
        "--quantization none": load.quantization == "none",
        f"--dtype {load.dtype}": load.dtype != "auto"
        and (load.dtype != "float32" or load.quantization == "auto"),
    }
    for purpose in (name for name, is_asked in asked.items() if is_asked):
        require_torch(purpose)


def screen(load: Load, folder: Path) -> None:
    from briskgate.runners.cpu import families  # imports Numba
    from briskgate.runners.cpu.bert import families as encoders

    config = read_json(folder / "config.json", optional=True)
    if not config and (folder / "adapter_config.json").exists():
        require_torch("An adapter")
    if not config:  # an adapter has none, and any other lack is named with the missing weights
        return
    if text_config(config).get("is_encoder_decoder"):
        raise StartupError(f"{load.model} is an encoder-decoder model, not a GPT-style one.")
    if str(config.get("model_type")).endswith("_assistant"):
        raise StartupError(
            f"{load.model} is a draft head, which reads another model's states. It cannot run by "
            "itself, or as a --draft-model."
        )
    if isinstance(mlx := config.get("quantization"), dict) and "group_size" in mlx:
        raise StartupError(
            f"{load.model} is quantized for MLX, which Briskgate does not read. Name the model's "
            "original repository, with --quantization 8bit or 4bit."
        )
    generates = (load.task or find_task(folder, config)) == "generate"
    is_ours = families.family_of(config) in (families.FAMILIES if generates else encoders.FAMILIES)
    method = (config.get("quantization_config") or {}).get("quant_method", "")
    if is_ours and (not config.get("quantization_config") or method in ("fp8", "mxfp4")):
        return

    form = f" as {method}" if is_ours else ""
    require_torch(f"The CPU kernels do not run {config.get('model_type')}{form}, so {load.model}")

    from briskgate.runners.torch.pretrained import require_loadable  # torch would run it anyway

    require_loadable(config, generates=generates, may_run_its_code=load.trust_remote_code)
