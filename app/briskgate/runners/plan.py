"""Chooses the runner, the devices and the precision: a pure function of plain facts."""

from collections.abc import Iterator
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from briskgate.errors import StartupError
from briskgate.protocol import Load, Plan

FLOAT_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
BITSANDBYTES_BYTES = {"8bit": 1.0, "4bit": 0.5625}  # per weight, with the scales
QUANTIZATIONS = ("8bit", "4bit")
GPU_RESERVE = 600 * 2**20  # for each worker's CUDA context and activations
GPU_HEADROOM = 0.12  # of a worker's share, which a KV cache that grows leaves for longer steps
GPU_STEP_TOKENS = {2 * 2**30: 2048, 2**29: 512}  # by the bytes that the KV cache leaves
KV_ROOM_TOKENS = 4096  # a form fits if it leaves KV for this many


class Gpu(msgspec.Struct, frozen=True):
    name: str  # "cuda:0" or "mps"
    free_bytes: int
    has_bfloat16: bool
    problem: str | None = None  # why torch cannot use it
    has_fp8: bool = False

    def can_compute_with(self, quantized_as: str | None) -> bool:
        if quantized_as == "mxfp4":
            return self.name != "mps" and self.has_bfloat16
        return quantized_as != "fp8" or self.has_fp8


class Hardware(msgspec.Struct, frozen=True):
    free_ram: int
    gpus: list[Gpu] = []
    has_bitsandbytes: bool = True


class Survey(msgspec.Struct, frozen=True, kw_only=True):
    """What can be known of a model without loading it."""

    parameters: int
    float_parameters: int  # those that bitsandbytes leaves alone: embeddings, the head and experts
    dtype: str
    kv_values_per_token: int
    context: int
    overflows_float16: bool = False
    kernels_lack: str | None = None  # why the CPU kernels cannot run it
    kernel_bytes: dict[str, int] = {}  # of its packed weights, by quantization
    quantized_as: str | None = None  # for a checkpoint that is quantized already
    is_gguf: bool = False
    file_bytes: int = 0


class Form(NamedTuple):
    dtype: str
    quantization: str

    def __str__(self) -> str:
        return self.dtype if self.quantization == "none" else self.quantization


def choose(load: Load, model: Survey, hardware: Hardware) -> Plan:
    plan = _for_gguf(load, model) if model.is_gguf else _choose(load, model, hardware)
    if load.activations != "auto" and plan.runner != "cpu":
        raise StartupError(
            f"--activations is for the CPU kernels, and this model runs on torch: {plan.reason}."
        )
    if (load.activations, plan.quantization) == ("int16", "4bit"):
        raise StartupError("4bit always has int8 activations. Remove --activations int16.")
    return plan


def _for_gguf(load: Load, model: Survey) -> Plan:
    form = model.quantized_as or ("8bit" if load.quantization == "auto" else load.quantization)
    refused = {
        str(model.kernels_lack): model.kernels_lack,
        f"--device {load.device}": load.device not in ("auto", "cpu"),
        f"--dtype {load.dtype}": load.dtype not in ("auto", "float32"),
        f"--quantization {load.quantization}": load.quantization not in ("auto", form)
        or form == "none",
        "--activations int16": model.quantized_as and load.activations == "int16",
    }
    for setting in (name for name, is_given in refused.items() if is_given):
        raise StartupError(
            f"A GGUF file runs on the CPU kernels as it is, which rules out {setting}. For that, "
            "name the model's original repository."
        )
    return Plan(
        runner="cpu",
        devices=["cpu"] * load.workers,
        dtype="float32",
        quantization=form,
        kv_bytes=load.kv_bytes,
        weight_bytes=model.kernel_bytes[form],
        reason=f"GGUF runs only on the CPU kernels, here as {form}",
    )


def _choose(load: Load, model: Survey, hardware: Hardware) -> Plan:
    gpus = allowed_gpus(load.device, hardware)
    may_choose = not model.quantized_as or (_is_read_as_floats(load, model) and not gpus)
    if not may_choose and load.quantization not in ("auto", model.quantized_as):
        raise StartupError(
            f"This checkpoint is already quantized ({model.quantized_as}), so it cannot be served "
            f"with --quantization {load.quantization}. Use auto, or the unquantized release."
        )
    if not gpus:
        why = next((gpu.problem for gpu in hardware.gpus if gpu.problem), "no GPU was found")
        why = "the CPU was asked for" if load.device == "cpu" else why
        return _on_cpu(load, model, hardware, why)
    is_quantized = load.quantization in BITSANDBYTES_BYTES
    if load.device == "auto" and gpus[0].name == "mps" and is_quantized and not model.kernels_lack:
        return _on_cpu(load, model, hardware, "quantized weights run on the CPU kernels, not MPS")

    stored = model
    if not all(gpu.can_compute_with(model.quantized_as) for gpu in gpus):
        model = _widened(model, "bfloat16")
    forms = list(_gpu_forms(load, model, gpus, hardware))
    for tokens in (KV_ROOM_TOKENS, 1):  # with a short context rather than not at all
        for form in forms:
            if plan := _on_gpus(load, model, gpus, form, tokens, tried=forms[: forms.index(form)]):
                return plan
    least = _torch_bytes(model, forms[-1]) + GPU_RESERVE
    shortage = (
        f"as {forms[-1]} a worker needs {_gigabytes(least)}, "
        f"and {gpus[0].name} has {_gigabytes(gpus[0].free_bytes)} free"
    )
    if load.device == "auto":
        return _on_cpu(load, stored, hardware, shortage)
    fixes = "fewer --workers, " * (load.workers > 1) + "--quantization 4bit, " * (
        forms[-1].quantization != "4bit"
    )
    raise StartupError(
        f"Out of GPU memory: {shortage}. Try {fixes}a smaller model or --device cpu."
    )


def allowed_gpus(device: str, hardware: Hardware) -> list[Gpu]:
    """The most free first."""
    gpus = [gpu for gpu in hardware.gpus if device in ("auto", gpu.name, gpu.name.split(":")[0])]
    if not gpus and device not in ("auto", "cpu"):
        found = ", ".join(gpu.name for gpu in hardware.gpus) or "no GPU"
        raise StartupError(
            f"--device {device} is not available: torch finds {found}. Check the driver and that "
            "torch is not a CPU build, or use --device auto."
        )
    usable = [gpu for gpu in gpus if not gpu.problem]
    if gpus and not usable and device != "auto":
        raise StartupError(f"--device {device} cannot be used: {gpus[0].problem}.")
    return sorted(usable, key=lambda gpu: -gpu.free_bytes)


def _gpu_forms(load: Load, model: Survey, gpus: list[Gpu], hardware: Hardware) -> Iterator[Form]:
    """What the settings allow, the most accurate first."""
    has_bfloat16 = all(gpu.has_bfloat16 for gpu in gpus)
    if load.dtype != "auto":
        dtype = load.dtype
    elif has_bfloat16 and (model.dtype != "float16" or model.overflows_float16):
        dtype = "bfloat16"
    else:
        dtype = "float32" if model.overflows_float16 else "float16"

    if model.quantized_as:
        yield Form(dtype, model.quantized_as)
    elif load.quantization in BITSANDBYTES_BYTES:
        _require_bitsandbytes(hardware)
        yield Form(dtype, load.quantization)
    else:
        if load.dtype == "auto" and model.dtype == "float32" != dtype:
            yield Form("float32", "none")
        yield Form(dtype, "none")
        if load.quantization == "auto" and hardware.has_bitsandbytes and gpus[0].name != "mps":
            yield from (Form(dtype, quantization) for quantization in BITSANDBYTES_BYTES)


def _on_gpus(
    load: Load, model: Survey, gpus: list[Gpu], form: Form, tokens: int, tried: list[Form]
) -> Plan | None:
    weights = _torch_bytes(model, form)
    kv_per_token = model.kv_values_per_token * FLOAT_BYTES[form.dtype]
    kv_room = min(load.kv_bytes, min(tokens, load.max_context or model.context) * kv_per_token)
    needed, devices = weights + GPU_RESERVE + kv_room, list[str]()
    for _ in range(load.workers):
        roomy = [gpu for gpu in gpus if gpu.free_bytes >= needed * (devices.count(gpu.name) + 1)]
        if not roomy:
            return None
        devices.append(min(roomy, key=lambda gpu: devices.count(gpu.name)).name)
    share = min(gpu.free_bytes // devices.count(gpu.name) for gpu in gpus if gpu.name in devices)

    if model.quantized_as:
        why = _why_quantized(model)
    elif tried:
        why = f"{' and '.join(map(str, tried))} would not fit in {_gigabytes(share)}"
    elif load.dtype != "auto" or load.quantization in BITSANDBYTES_BYTES:
        why = f"{form} was asked for"
    elif form.dtype == model.dtype:
        why = f"the checkpoint's {model.dtype} fits"
    elif model.overflows_float16:
        why = f"this model overflows float16, and {form.dtype} fits"
    else:
        why = f"{form.dtype} is the half precision that this GPU runs natively"
    where = "the most free GPU memory" if len(gpus) > 1 else "the GPU"
    room = share - weights - GPU_RESERVE
    is_cuda = devices[0] != "mps"  # whose memory is the system's
    kv_bytes = min(load.kv_bytes, room)
    if load.may_grow_kv and is_cuda:
        useful = 2 * load.max_batch * (load.max_context or model.context) * kv_per_token
        kv_bytes = max(kv_bytes, min(useful, room - int(share * GPU_HEADROOM)))
    steps = (tokens for least, tokens in GPU_STEP_TOKENS.items() if room - kv_bytes >= least)
    return Plan(
        runner="torch",
        devices=devices,
        dtype=form.dtype,
        quantization=form.quantization,
        kv_bytes=kv_bytes,
        weight_bytes=weights,
        reason=f"using {where}; {why}",
        step_tokens=next(steps, None) if load.may_grow_step and is_cuda else None,
    )


def _on_cpu(load: Load, model: Survey, hardware: Hardware, why_cpu: str) -> Plan:
    def plan(form: Form, why: str, *, on_kernels: bool = False) -> Plan:
        return Plan(
            runner="cpu" if on_kernels else "torch",
            devices=["cpu"] * load.workers,
            dtype=form.dtype,
            quantization=form.quantization,
            kv_bytes=load.kv_bytes,
            weight_bytes=(
                model.kernel_bytes[form.quantization] if on_kernels else _torch_bytes(model, form)
            ),
            reason=f"{why_cpu}; {why}",
        )

    dtype = "float32" if load.dtype == "auto" else load.dtype
    lack = model.kernels_lack or (f"{dtype} arithmetic" if dtype != "float32" else None)
    if _is_read_as_floats(load, model):
        model = replace(model, quantized_as=None)
    if model.quantized_as:
        model = _widened(model, dtype)
        return plan(Form(dtype, str(model.quantized_as)), _why_quantized(model))
    if load.quantization in QUANTIZATIONS:
        form = Form(dtype, load.quantization)
        if not lack:
            return plan(form, f"{form} was asked for", on_kernels=True)
        _require_bitsandbytes(hardware)
        return plan(form, f"our kernels do not support {lack}, so bitsandbytes runs {form}, slowly")
    if load.dtype != "auto":
        return plan(Form(dtype, "none"), f"{dtype} was asked for")
    if load.quantization == "auto" and not lack:
        return plan(Form(dtype, "8bit"), "8bit is the fastest accurate form", on_kernels=True)

    why = "" if load.quantization == "none" else f"our kernels do not support {lack}; "
    full = Form("float32", "none")
    if model.dtype != "float32" and _torch_bytes(model, full) * load.workers > hardware.free_ram:
        why += f"float32 would be faster, but not fit in {_gigabytes(hardware.free_ram)}"
        return plan(Form("bfloat16", "none"), why)
    return plan(full, why + "float32 reads prompts faster than half precision on most CPUs")


def _is_read_as_floats(load: Load, model: Survey) -> bool:
    """Whether a CPU can treat a quantized checkpoint as any other. Our kernels keep MXFP4 as it is,
    and torch widens it. FP8 can be rounded again only for our kernels."""
    if model.quantized_as == "fp8":
        return not model.kernels_lack and load.dtype == "auto" and load.quantization != "none"
    return model.quantized_as == "mxfp4"


def _widened(model: Survey, dtype: str) -> Survey:
    """On a device that cannot compute with them, transformers loads such weights as floats."""
    if model.quantized_as not in ("fp8", "mxfp4"):
        return model
    return replace(model, quantized_as="none", file_bytes=model.parameters * FLOAT_BYTES[dtype])


def _why_quantized(model: Survey) -> str:
    if model.quantized_as == "none":
        return "the checkpoint is widened, since this device cannot compute with its type"
    return "the checkpoint is quantized already"


def _torch_bytes(model: Survey, form: Form) -> int:
    if model.quantized_as:
        return model.file_bytes
    width = FLOAT_BYTES[form.dtype]
    others = model.parameters - model.float_parameters
    return int(
        model.float_parameters * width + others * BITSANDBYTES_BYTES.get(form.quantization, width)
    )


def _require_bitsandbytes(hardware: Hardware) -> None:
    if not hardware.has_bitsandbytes:
        raise StartupError(
            "Quantizing this model here needs bitsandbytes. Install it, or use --quantization none."
        )


def _gigabytes(size: int) -> str:
    return f"{size / 2**30:.1f} GB"
