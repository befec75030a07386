import itertools

import pytest
from msgspec.structs import replace

from briskgate.errors import StartupError
from briskgate.protocol import Load
from briskgate.runners.plan import GPU_RESERVE, Gpu, Hardware, Survey, choose
from briskgate.runners.torch.architectures import explain_mismatch

GB = 2**30
# 6.7 GB in half precision.
MODEL = Survey(
    parameters=3_350_000_000,
    float_parameters=260_000_000,
    dtype="bfloat16",
    kv_values_per_token=40_000,
    context=32_768,
    kernel_bytes={"8bit": 3_560_000_000, "4bit": 2_020_000_000},
)
FP16, FP32 = replace(MODEL, dtype="float16"), replace(MODEL, dtype="float32")
GEMMA = replace(MODEL, overflows_float16=True)
BLOOM = replace(MODEL, kernels_lack="the bloom architecture")
AWQ = replace(FP16, quantized_as="4bit", file_bytes=2 * GB, kernels_lack="it")
CPU = Hardware(64 * GB)
MAC = Hardware(16 * GB, [Gpu("mps", 12 * GB, True)])


def cuda(*sizes, bfloat16=True):
    return Hardware(
        64 * GB, [Gpu(f"cuda:{n}", int(size * GB), bfloat16) for n, size in enumerate(sizes)]
    )


def plan(model, hardware, **settings):
    sizes = {"threads": 1, "max_context": None, "kv_bytes": GB, "step_tokens": 8, "max_batch": 8}
    return choose(Load(model="m", cache_dir="", **sizes | settings), model, hardware)


@pytest.mark.parametrize(
    ("model", "hardware", "settings", "expected", "reason"),
    [
        (MODEL, CPU, {}, "cpu cpu float32 8bit", "no GPU"),
        (MODEL, CPU, {"quantization": "4bit"}, "cpu cpu float32 4bit", "asked for"),
        (MODEL, CPU, {"quantization": "none"}, "torch cpu float32 none", "faster"),
        (MODEL, Hardware(8 * GB), {"quantization": "none"}, "torch cpu bfloat16 none", "not fit"),
        (MODEL, CPU, {"dtype": "bfloat16"}, "torch cpu bfloat16 none", "asked for"),
        (MODEL, CPU, {"dtype": "float32"}, "torch cpu float32 none", "asked for"),
        (MODEL, CPU, {"dtype": "float32", "quantization": "8bit"}, "cpu cpu float32 8bit", "asked"),
        (
            MODEL,
            CPU,
            {"dtype": "float16", "quantization": "8bit"},
            "torch cpu float16 8bit",
            "slowly",
        ),
        (BLOOM, CPU, {}, "torch cpu float32 none", "bloom"),
        (BLOOM, CPU, {"quantization": "4bit"}, "torch cpu float32 4bit", "bitsandbytes"),
        (MODEL, cuda(24), {"device": "cpu"}, "cpu cpu float32 8bit", "CPU was asked for"),
        (MODEL, cuda(24), {}, "torch cuda:0 bfloat16 none", "checkpoint's"),
        (FP16, cuda(24), {}, "torch cuda:0 float16 none", "checkpoint's"),
        (FP32, cuda(24), {}, "torch cuda:0 float32 none", "checkpoint's"),
        (FP32, cuda(10), {}, "torch cuda:0 bfloat16 none", "float32 would not fit"),
        (MODEL, cuda(24, bfloat16=False), {}, "torch cuda:0 float16 none", "natively"),
        (GEMMA, cuda(24, bfloat16=False), {}, "torch cuda:0 float32 none", "overflows"),
        (GEMMA, cuda(24), {"dtype": "float16"}, "torch cuda:0 float16 none", "asked for"),
        (
            MODEL,
            cuda(24, bfloat16=False),
            {"dtype": "bfloat16"},
            "torch cuda:0 bfloat16 none",
            "asked",
        ),
        (MODEL, cuda(7), {}, "torch cuda:0 bfloat16 8bit", "bfloat16 would not fit"),
        (MODEL, cuda(3.7), {}, "torch cuda:0 bfloat16 4bit", "and 8bit would not fit"),
        (MODEL, cuda(7), {"quantization": "none"}, "torch cuda:0 bfloat16 none", "fits"),
        (MODEL, cuda(7), {"max_context": 512}, "torch cuda:0 bfloat16 none", "fits"),
        (MODEL, cuda(24), {"quantization": "4bit"}, "torch cuda:0 bfloat16 4bit", "asked for"),
        (MODEL, cuda(2), {}, "cpu cpu float32 8bit", "cuda:0 has 2.0 GB free"),
        (AWQ, cuda(4), {}, "torch cuda:0 float16 4bit", "quantized already"),
        (MODEL, cuda(10, 24, 16), {}, "torch cuda:1 bfloat16 none", "most free"),
        (
            MODEL,
            cuda(10, 24),
            {"device": "cuda:0", "workers": 2},
            "torch cuda:0 cuda:0 bfloat16 8bit",
            "fit",
        ),
        (MODEL, cuda(10, 24), {"workers": 3}, "torch cuda:1 cuda:0 cuda:1 bfloat16 none", "most"),
        (MODEL, cuda(1, 24), {"workers": 2}, "torch cuda:1 cuda:1 bfloat16 none", "most"),
        (MODEL, MAC, {}, "torch mps bfloat16 none", "checkpoint's"),
        (MODEL, MAC, {"quantization": "8bit"}, "cpu cpu float32 8bit", "not MPS"),
        (MODEL, Hardware(GB, [Gpu("mps", 5 * GB, True)]), {}, "cpu cpu float32 8bit", "mps has"),
    ],
)
def test_the_choice(model, hardware, settings, expected, reason):
    chosen = plan(model, hardware, **settings)
    assert " ".join([chosen.runner, *chosen.devices, chosen.dtype, chosen.quantization]) == expected
    assert reason in chosen.reason


@pytest.mark.parametrize(
    ("model", "hardware", "settings", "fix"),
    [
        (MODEL, CPU, {"device": "cuda"}, "finds no GPU.*--device auto"),
        (MODEL, cuda(8), {"device": "cuda:1"}, "finds cuda:0"),
        (MODEL, cuda(8), {"device": "mps"}, "finds cuda:0"),
        (MODEL, cuda(4), {"device": "cuda", "quantization": "none"}, "Try --quantization 4bit"),
        (MODEL, cuda(4), {"device": "cuda", "workers": 2}, "Try fewer --workers, a smaller"),
        (AWQ, CPU, {"quantization": "8bit"}, "unquantized release"),
        (MODEL, CPU, {"quantization": "4bit", "activations": "int16"}, "Remove --activations"),
        (MODEL, cuda(24), {"activations": "int8"}, "is for the CPU kernels"),
        (BLOOM, Hardware(GB, [], False), {"quantization": "8bit"}, "needs bitsandbytes"),
    ],
)
def test_what_cannot_be_honoured_names_the_fix(model, hardware, settings, fix):
    with pytest.raises(StartupError, match=fix):
        plan(model, hardware, **settings)


def test_every_explicit_choice_is_honoured_and_no_gpu_is_overfilled():
    for model, hardware, dtype, quantization, workers in itertools.product(
        [MODEL, FP32, GEMMA, BLOOM],
        [CPU, MAC, cuda(3), cuda(5, 9, bfloat16=False), cuda(80)],
        ["auto", "float32", "bfloat16", "float16"],
        ["auto", "none", "8bit", "4bit"],
        [1, 3],
    ):
        chosen = plan(model, hardware, dtype=dtype, quantization=quantization, workers=workers)
        assert dtype in ("auto", chosen.dtype)
        assert quantization in ("auto", chosen.quantization)
        assert (len(chosen.devices), chosen.kv_bytes > 0) == (workers, True)
        each = chosen.weight_bytes + chosen.kv_bytes + GPU_RESERVE
        assert all(chosen.devices.count(gpu.name) * each <= gpu.free_bytes for gpu in hardware.gpus)


def test_defaults_grow_to_suit_a_card_and_settings_do_not():
    free = {"may_grow_kv": True, "may_grow_step": True, "max_batch": 64}
    large, medium, tight = (plan(MODEL, cuda(size), **free) for size in (80, 12, 8))
    assert (large.kv_bytes // GB, large.step_tokens) == (63, 2048)
    assert (medium.kv_bytes // GB, medium.step_tokens) == (3, 512)
    assert (tight.kv_bytes, tight.step_tokens) == (GB, None)
    assert plan(MODEL, cuda(80), **free, max_context=512).kv_bytes < 5 * GB
    for fixed in (plan(MODEL, cuda(80)), plan(MODEL, MAC, **free), plan(MODEL, CPU, **free)):
        assert (fixed.kv_bytes, fixed.step_tokens) == (GB, None)


@pytest.mark.parametrize(
    ("capability", "built_for", "verdict"),
    [
        ((6, 1), ["sm_75", "sm_80", "sm_120", "compute_120"], "too old"),
        ((12, 0), ["sm_75", "sm_90a"], "too new"),
        ((8, 9), ["sm_75", "sm_86", "sm_120"], None),
        ((13, 0), ["sm_75", "compute_120"], None),
        ((9, 4), ["gfx90a", "gfx942"], None),
    ],
)
def test_a_card_that_torch_has_no_code_for_is_named_and_passed_over(capability, built_for, verdict):
    problem = explain_mismatch("Tesla P40", capability, built_for)
    hardware = Hardware(64 * GB, [Gpu("cuda:0", 24 * GB, True, problem)])
    if not verdict:
        assert plan(MODEL, hardware).devices == ["cuda:0"]
        return
    chosen = plan(MODEL, hardware)
    assert (chosen.devices, verdict in chosen.reason) == (["cpu"], True)
    with pytest.raises(StartupError, match=f"Tesla P40.*{verdict}.*Install a torch"):
        plan(MODEL, hardware, device="cuda")


def test_an_fp8_checkpoint_is_sized_as_its_device_will_hold_it():
    model = replace(MODEL, quantized_as="fp8", file_bytes=3_600_000_000, kernels_lack="it")
    hopper = Hardware(64 * GB, [Gpu("cuda:0", 6 * GB, True, has_fp8=True)])
    plans = [plan(model, hardware) for hardware in (hopper, cuda(24), cuda(6), CPU)]
    assert [(each.devices[0], each.quantization, each.weight_bytes) for each in plans] == [
        ("cuda:0", "fp8", model.file_bytes),
        ("cuda:0", "none", 2 * model.parameters),
        ("cpu", "none", 4 * model.parameters),
        ("cpu", "none", 4 * model.parameters),
    ]
    assert "checkpoint is widened" in plans[1].reason
