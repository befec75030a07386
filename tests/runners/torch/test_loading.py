import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from briskgate.errors import StartupError
from briskgate.protocol import Generate, Load, Sampling
from briskgate.runners import hardware, loader
from briskgate.runners.plan import Gpu, Hardware
from briskgate.runners.subprocess_task import run_task
from briskgate.runners.torch import paged
from tests.support.stepping import new_worker
from tests.support.tiny_models import (
    all_logits,
    edit_config,
    load_runner,
    random_tokens,
    reference_logits,
    write_model,
)

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

TOKENS = random_tokens(30)
SIZES = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 4}


def error_against_stock(runner, folder):
    expected = reference_logits(folder, TOKENS)
    return np.std(all_logits(runner, TOKENS) - expected) / expected.std()


def edit_weights(folder, edit):
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    save_file(tensors, folder / "edited", {"format": "pt"})
    (folder / "edited").replace(folder / "model.safetensors")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_an_explicit_dtype_is_that_of_every_weight(dtype, tmp_path, cache_dir):
    runner = load_runner(write_model(tmp_path, dtype=torch.bfloat16), cache_dir, dtype=dtype)
    assert {weight.dtype for weight in runner.model.parameters()} == {getattr(torch, dtype)}
    assert runner.facts.weight_types == {dtype: sum(w.nbytes for w in runner.model.parameters())}
    assert (runner.facts.dtype, runner.facts.batching) == (dtype, True)
    assert error_against_stock(runner, tmp_path) < 0.05


def test_auto_on_a_cpu_widens_a_bfloat16_checkpoint(tmp_path, cache_dir):
    runner = load_runner(write_model(tmp_path, "phi", dtype=torch.bfloat16), cache_dir)
    assert {weight.dtype for weight in runner.model.parameters()} == {torch.float32}


@pytest.mark.parametrize(
    ("quantization", "kind", "tolerance"), [("8bit", "int8", 0.1), ("4bit", "nf4", 0.1)]
)
@pytest.mark.parametrize(("family", "dtype"), [("olmo2", "auto"), ("gpt2", "bfloat16")])
def test_bitsandbytes_on_a_cpu(family, dtype, quantization, kind, tolerance, tmp_path, cache_dir):
    write_model(tmp_path, family, **({"n_embd": 128, "n_head": 4} if family == "gpt2" else SIZES))
    runner = load_runner(tmp_path, cache_dir, quantization=quantization, dtype=dtype)
    inner = [w for name, w in runner.model.named_parameters() if w.ndim == 2 and ".1." in name]
    assert {weight.dtype for weight in inner} == {torch.int8 if kind == "int8" else torch.uint8}
    assert (runner.facts.quantization, runner.facts.batching) == (quantization, True)
    assert kind in runner.facts.weight_types
    assert error_against_stock(runner, tmp_path) < tolerance


def test_a_checkpoint_that_is_already_quantized_runs_as_it_is(tmp_path, cache_dir):
    write_model(tmp_path, "olmo2", **SIZES)
    load_runner(tmp_path, cache_dir, quantization="4bit").model.save_pretrained(tmp_path)
    assert load_runner(tmp_path, cache_dir).facts.quantization == "4bit"
    with pytest.raises(StartupError, match=r"already quantized \(4bit\)"):
        load_runner(tmp_path, cache_dir, quantization="none")


def test_model_kwargs_reach_transformers(tmp_path, cache_dir):
    write_model(tmp_path)
    runner = load_runner(tmp_path, cache_dir, model_kwargs={"rms_norm_eps": 0.5})
    assert runner.model.model.norm.variance_epsilon == 0.5
    assert (
        runner.facts.fingerprint
        != load_runner(tmp_path, cache_dir, dtype="float32").facts.fingerprint
    )
    with pytest.raises(StartupError, match="no_such_option"):
        load_runner(tmp_path, cache_dir, model_kwargs={"no_such_option": 1})


def test_a_missing_tensor_is_not_filled_in_at_random(tmp_path, cache_dir):
    edit_weights(write_model(tmp_path, "phi"), lambda tensors: tensors.pop("lm_head.bias"))
    with pytest.raises(StartupError, match=r"lack the tensor lm_head\.bias"):
        load_runner(tmp_path, cache_dir)


def test_pickled_weights_load(tmp_path, cache_dir):
    weights = write_model(tmp_path) / "model.safetensors"
    torch.save(load_file(weights), tmp_path / "pytorch_model.bin")
    weights.unlink()
    assert error_against_stock(load_runner(tmp_path, cache_dir), tmp_path) < 1e-4


def test_remote_code_runs_only_when_asked_for(tmp_path, serve):
    folder, mark = write_model(tmp_path / "model"), tmp_path / "ran"
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    edit_config(folder, model_type="own", auto_map=classes)
    (folder / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        f"open({str(mark)!r}, 'w').close()\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
        "class OwnModel(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    env = {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    refused = serve("--model", folder, wait=False, env=env)
    assert refused.process.wait(120) == 1
    assert refused.logs("--trust-remote-code")
    assert not mark.exists()
    assert (
        serve("--model", folder, "--trust-remote-code", env=env).chat("hi", max_tokens=2).is_success
    )
    assert mark.exists()


def test_float16_that_overflows_is_refused_if_asked_for_and_replaced_if_auto(
    tmp_path, cache_dir, monkeypatch
):
    def inflate(tensors):
        tensors["model.layers.0.mlp.up_proj.weight"] *= 3e4

    edit_weights(write_model(tmp_path, dtype=torch.float16), inflate)
    with pytest.raises(StartupError, match="overflows float16"):
        load_runner(tmp_path, cache_dir, dtype="float16")

    # The CPU stands in for a GPU, which is where auto keeps float16.
    monkeypatch.setattr(hardware, "detect", lambda _: Hardware(0, [Gpu("cpu", 2**33, True)]))
    sizes = {"threads": 2, "max_context": None, "kv_bytes": 2**25, "step_tokens": 8, "max_batch": 8}
    load = Load(model=str(tmp_path), cache_dir=str(cache_dir), **sizes)
    planned = loader.plan_model(load)
    runner, plan = loader.load_runner(load, planned.source, planned.plan)
    assert (planned.plan.dtype, runner.facts.dtype) == ("float16", "bfloat16")
    assert "overflows float16" in plan.reason


def test_a_load_that_runs_out_of_memory_gives_advice(tmp_path, cache_dir):
    with pytest.raises(StartupError, match=r"Out of memory on cpu .* --kv-cache-mb"):
        load_runner(write_model(tmp_path), cache_dir, dtype="float32", kv_bytes=2**60)


def test_out_of_memory_fails_the_longest_request_and_no_other(tmp_path, cache_dir, monkeypatch):
    def greedy_for_memory(spans, device):
        torch.empty(2**58 if any(len(span.tokens) > 40 for span in spans) else 1)
        return lay_out(spans, device)

    worker = new_worker(load_runner(write_model(tmp_path), cache_dir, dtype="float32"), 128, 8)
    lay_out = paged.lay_out
    monkeypatch.setattr(paged, "lay_out", greedy_for_memory)
    for length in (5, 90):
        fields = {"max_tokens": 1, "end_tokens": [], "seed": 0, "sampling": Sampling()}
        worker.start(Generate(id=length, prompt=random_tokens(length, length), **fields))
    (failure,), (token,) = worker.step().failures, worker.step().tokens
    assert (failure.id, token.id, worker.is_idle) == (90, 5, True)
    assert "--step-tokens" in failure.reason
    assert token.token == reference_logits(tmp_path, random_tokens(5, 5))[-1].argmax()


def test_gpus_are_found_as_torch_finds_them():
    expected = torch.cuda.device_count() + torch.backends.mps.is_available()
    assert len(run_task("find_gpus")) == expected


def test_an_encoder_decoder_model_is_refused(tmp_path, cache_dir):
    (write_model(tmp_path) / "config.json").write_text(json.dumps({"is_encoder_decoder": True}))
    with pytest.raises(StartupError, match="encoder-decoder"):
        load_runner(tmp_path, cache_dir)
