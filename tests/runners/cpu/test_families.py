import json
import shutil
from unittest.mock import Mock

import numpy as np
import pytest
import safetensors.torch
import torch
from safetensors.numpy import load_file, save_file

from briskgate.engine.batch import Batch, Span
from briskgate.errors import StartupError, UnsupportedModelError
from briskgate.model_files import read_json
from briskgate.runners.checkpoint import Checkpoint
from briskgate.runners.cpu import families, preparation
from briskgate.runners.cpu.bit_widths import BitWidths, packed_bytes
from briskgate.runners.cpu.kernels.groups import PAIRS, QUADS
from tests.support.cache_dir import compile_kernels
from tests.support.families import (
    GEMMA,
    MIXED,
    MODELS,
    MULTIMODAL,
    STRETCH,
    WINDOWS,
    rope,
    write_family,
    write_multimodal,
)
from tests.support.tiny_models import (
    all_logits,
    edit_config,
    load_runner,
    random_tokens,
    reference_logits,
    relative_error,
    write_model,
)


def assert_matches_transformers(folder, cache_dir):
    tokens = random_tokens(100)
    expected = reference_logits(folder, tokens)
    runner = load_runner(folder, cache_dir, activations="int16")
    assert runner.facts.runner == "cpu"
    rounds_head = "n_embd" in (folder / "config.json").read_text()  # GPT-2's is standardized first
    assert relative_error(runner, tokens, expected) < (0.01 if rounds_head else 0.001)
    return runner


def assert_torch_matches(runner, folder):
    tokens = random_tokens(30)
    runner.forward(Batch([Span(tokens[:-1], 0, [0, 1], 1)]))
    (found,) = runner.forward(Batch([Span(tokens[-1:], 29, [0, 1], 1)]))
    assert runner.facts.runner == "torch"
    np.testing.assert_allclose(found, reference_logits(folder, tokens)[-1], atol=1e-3)


@pytest.mark.parametrize("name", MODELS)
def test_logits_match_transformers(name, tmp_path, cache_dir):
    runner = assert_matches_transformers(write_family(tmp_path, name), cache_dir)
    assert ("mxfp4" in runner.facts.weight_types) == ("mxfp4" in name)
    model = families.describe(Checkpoint(tmp_path))
    matrices = sum(array.nbytes for array in runner.weights.values() if array.dtype.names)
    assert matrices <= packed_bytes(model, BitWidths()) <= runner.facts.weight_bytes


def test_configs_from_before_rope_parameters_and_layer_types(tmp_path, cache_dir):
    write_model(tmp_path, "qwen2", **WINDOWS)
    scaling = {"type": "yarn", **STRETCH}
    edit_config(
        tmp_path, ["rope_parameters", "layer_types"], rope_theta=300.0, rope_scaling=scaling
    )
    assert_matches_transformers(tmp_path, cache_dir)


def test_mistral_with_layer_types(tmp_path, cache_dir):
    edit_config(write_model(tmp_path, "mistral", sliding_window=21, head_dim=12), layer_types=MIXED)
    assert_matches_transformers(tmp_path, cache_dir)


def test_gemma3_as_its_published_configs_have_it(tmp_path, cache_dir):
    edit_config(
        write_model(tmp_path / "text", "gemma3_text", **GEMMA),
        ["rope_parameters", "layer_types"],
        sliding_window_pattern=2,
        rope_theta=900.0,
        rope_local_base_freq=50.0,
        rope_scaling={"rope_type": "linear", "factor": 8.0},
    )
    assert_matches_transformers(tmp_path / "text", cache_dir)

    # From 4B up, the text model is one part of the checkpoint.
    whole = shutil.copytree(tmp_path / "text", tmp_path / "whole")
    config = {"model_type": "gemma3", "text_config": read_json(whole / "config.json")}
    (whole / "config.json").write_text(json.dumps(config))
    tensors = load_file(whole / "model.safetensors")
    save_file({f"language_model.{k}": v for k, v in tensors.items()}, whole / "model.safetensors")
    text, found = (
        all_logits(load_runner(tmp_path / name, cache_dir, activations="int16"), random_tokens(40))
        for name in ("text", "whole")
    )
    assert np.array_equal(text, found)


def test_gemma4_as_its_published_configs_have_it(tmp_path, cache_dir):
    write_family(tmp_path, "gemma4 experts")
    edit_config(tmp_path, ["per_layer_config"], global_head_dim=40, num_global_key_value_heads=1)
    assert_matches_transformers(tmp_path, cache_dir)


@pytest.mark.parametrize("name", MULTIMODAL)
def test_the_text_model_of_a_multimodal_checkpoint(name, tmp_path, cache_dir):
    assert_matches_transformers(write_multimodal(tmp_path, name), cache_dir)
    on_torch = load_runner(tmp_path, cache_dir, quantization="none")
    assert_torch_matches(on_torch, tmp_path)


def write_fp8_twin(floats, folder, block):
    """Its projections have FP8 values and random scales. `floats` gets what those stand for."""
    shutil.copytree(floats, folder)
    rng = np.random.default_rng(0)
    wide = load_file(floats / "model.safetensors")
    narrow = {name: torch.from_numpy(array.copy()) for name, array in wide.items()}
    for name in (name for name in wide if name.endswith("_proj.weight") and "vision" not in name):
        signs = np.sign(wide[name])
        rows, columns = np.indices(signs.shape) // np.reshape(block or signs.shape, (2, 1, 1))
        scales = np.float32(rng.integers(16, 48, (rows.max() + 1, columns.max() + 1)) / 1024)
        wide[name] = 3.5 * signs * scales[rows, columns]
        narrow[name] = torch.from_numpy(3.5 * signs).to(torch.float8_e4m3fn)
        narrow[f"{name}_scale_inv"] = torch.tensor(scales if block else scales[0, 0]).bfloat16()
        if not block:
            narrow[name.replace(".weight", ".activation_scale")] = torch.tensor(1.0)
    save_file(wide, floats / "model.safetensors", metadata={"format": "pt"})
    safetensors.torch.save_file(narrow, folder / "model.safetensors", metadata={"format": "pt"})
    scheme = {"activation_scheme": "dynamic" if block else "static", "weight_block_size": block}
    edit_config(folder, quantization_config={"quant_method": "fp8", **scheme})
    return folder


@pytest.mark.parametrize(
    ("write", "name", "block"),
    [(write_multimodal, "ministral3", None), (write_family, "qwen3_moe", [16, 32])],
)
def test_fp8_is_packed_as_the_floats_that_it_stands_for(write, name, block, tmp_path, cache_dir):
    floats = write(tmp_path / "floats", name)
    fp8 = write_fp8_twin(floats, tmp_path / "fp8", block)
    for quantization in ("auto", "4bit"):
        expected, found = (
            all_logits(load_runner(each, cache_dir, quantization=quantization), random_tokens(20))
            for each in (floats, fp8)
        )
        assert np.array_equal(found, expected)


def test_torch_widens_fp8_and_takes_the_layouts_that_the_kernels_lack(tmp_path, cache_dir):
    floats = write_multimodal(tmp_path / "floats", "ministral3")
    fp8 = write_fp8_twin(floats, tmp_path / "fp8", None)
    assert_torch_matches(load_runner(fp8, cache_dir, dtype="float32"), floats)

    file = fp8 / "model.safetensors"
    tensors = safetensors.torch.load(file.read_bytes())
    file.unlink()
    safetensors.torch.save_file({k.removesuffix("_inv"): v for k, v in tensors.items()}, file)
    with pytest.raises(UnsupportedModelError, match="an FP8 checkpoint with this layout"):
        families.describe(Checkpoint(fp8))


def test_torch_widens_mxfp4(tmp_path, cache_dir):
    runner = load_runner(write_family(tmp_path, "gpt_oss mxfp4"), cache_dir, dtype="float32")
    assert list(runner.facts.weight_types) == ["float32"]
    assert_torch_matches(runner, tmp_path)


def test_qwen3_vl_moe_with_its_experts_transposed_as_published(tmp_path, cache_dir):
    file = write_multimodal(tmp_path, "qwen3_vl_moe") / "model.safetensors"
    tensors = load_file(file)
    for name in (name for name in tensors if ".experts." in name):
        is_upright = tensors[name].shape[1 if "down" in name else 2] == 72
        tensors[name] = np.ascontiguousarray(tensors[name].mT) if is_upright else tensors[name]
    save_file(tensors, file, metadata={"format": "pt"})
    assert_matches_transformers(tmp_path, cache_dir)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_stored_head_counts_though_the_config_says_tied(family, tmp_path, cache_dir):
    edit_config(write_model(tmp_path, family, tie_word_embeddings=False), tie_word_embeddings=True)
    assert_matches_transformers(tmp_path, cache_dir)

    tensors = load_file(tmp_path / "model.safetensors")
    (embedding,) = (v for k, v in tensors.items() if k.endswith(("wte.weight", "tokens.weight")))
    save_file(tensors | {"lm_head.weight": embedding.copy()}, tmp_path / "model.safetensors")
    assert families.describe(Checkpoint(tmp_path)).embedding.is_tied


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_every_matrix_is_int8_and_nothing_else_is_large(family, tmp_path, cache_dir):
    runner = load_runner(write_model(tmp_path, family, tie_word_embeddings=True), cache_dir)
    matrices = {name for name, array in runner.weights.items() if array.dtype in (PAIRS, QUADS)}
    projections = {
        f"{block}.{name}"
        for block in (0, 1)
        for name in ("mixer.qkv", "mixer.output", "ffn.up", "ffn.down")
    }
    assert matrices - {"positions"} == projections | {"head"}
    assert all(runner.weights[name]["weights"].dtype == np.int8 for name in matrices)
    assert max(a.size for name, a in runner.weights.items() if name not in matrices) < 400


@pytest.mark.parametrize(
    "name",
    [
        "llama tied",
        "llama biased",
        "seven to a KV head",
        "qwen3",
        "gemma3",
        "gpt2",
        "gpt2 odd heads",
        "granitemoe shared",
        "gpt_oss mxfp4",
        "gemma4 small",
    ],
)
@pytest.mark.parametrize(
    ("settings", "weight_type", "tolerance"),
    [({"activations": "int8"}, "int8", 0.06), ({"quantization": "4bit"}, "int4", 0.4)],
    ids=["8bit", "4bit"],
)
def test_int8_activations_follow_transformers(
    name, settings, weight_type, tolerance, tmp_path, cache_dir
):
    """Rotated weights are rounded like any others, and a random model amplifies that. A wrong
    factor or rotation would leave the logits unrelated, at 1.4."""
    family, config = MODELS[name]
    tokens = random_tokens(60)
    runner = load_runner(write_model(tmp_path, family, **config), cache_dir, **settings)
    expected = reference_logits(tmp_path, tokens)
    assert runner.facts.activations == "int8"
    assert weight_type in runner.facts.weight_types
    assert relative_error(runner, tokens, expected) < tolerance


@pytest.mark.parametrize(
    ("has_byte_dot", "most_divergence", "layout"),
    [(True, 1.0, QUADS), (True, 0.0, PAIRS), (False, 1.0, PAIRS)],
    ids=["faster", "too lossy", "no faster"],
)
def test_auto_takes_int8_activations_only_if_they_are_faster_and_sound(
    has_byte_dot, most_divergence, layout, tmp_path, cache_dir, monkeypatch, caplog
):
    caplog.set_level("INFO")
    compile_kernels(cache_dir)
    monkeypatch.setattr(preparation.jit, "has_byte_dot", lambda: has_byte_dot)
    monkeypatch.setattr(preparation, "MOST_INT8_DIVERGENCE", most_divergence)
    runner = load_runner(write_model(tmp_path, seed=7 + int(most_divergence)), cache_dir)
    assert runner.weights["1.ffn.down"].dtype == layout
    assert (f"will use {runner.facts.activations}" in caplog.text) == has_byte_dot


def test_a_multimodal_model_is_calibrated_from_its_text_models_first_token(
    tmp_path, own_cache_dir, monkeypatch
):
    calibrator = Mock(wraps=preparation.Calibrator)
    monkeypatch.setattr(preparation, "Calibrator", calibrator)
    edit_config(write_multimodal(tmp_path, "gemma4"), ["bos_token_id"])
    load_runner(tmp_path, own_cache_dir, activations="int8")
    assert calibrator.call_args.kwargs["start_token"] == 0


def test_calibration_is_repeatable_and_shows_progress(tmp_path, own_cache_dir, caplog):
    caplog.set_level("INFO")
    write_model(tmp_path, seed=9)
    first = load_runner(tmp_path, own_cache_dir, quantization="4bit", threads=1)
    assert "Calibrating on the model's own text: 100%" in caplog.text
    assert len(set(np.abs(first.weights["0.ffn.up.factors"]))) > 50
    (packed,) = own_cache_dir.glob("weights/*.packed")
    packed.unlink()
    again = load_runner(tmp_path, own_cache_dir, quantization="4bit", threads=3)
    assert again.facts.fingerprint == first.facts.fingerprint


@pytest.mark.parametrize(
    ("edit", "lack"),
    [
        ({"model_type": "bloom"}, "the bloom architecture"),
        ({"remove": ["hidden_size"]}, "a config without 'hidden_size'"),
        ({"hidden_act": "mish"}, "the activation 'mish'"),
        (rope("axial"), "RoPE of type 'axial'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "gptq"}}, "already quantized"),
    ],
)
def test_what_the_kernels_lack_is_named(edit, lack, tmp_path):
    edit_config(write_model(tmp_path), **edit)
    with pytest.raises(UnsupportedModelError, match=lack):
        families.describe(Checkpoint(tmp_path))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"intermediate_size": 99}, r"has shape \(100, 72\), but config.json implies \(99, 72\)"),
        ({"num_hidden_layers": 3}, "lack the tensor model.layers.2"),
    ],
)
def test_what_cannot_run_is_refused_with_the_cause(edit, message, tmp_path, cache_dir):
    edit_config(write_model(tmp_path), **edit)
    with pytest.raises(StartupError, match=message):
        load_runner(tmp_path, cache_dir)


def test_damaged_checkpoints_are_refused(tmp_path, cache_dir):
    file = write_model(tmp_path) / "model.safetensors"
    tensors = load_file(file)
    tensors["lm_head.weight"][3, 3] = np.nan
    save_file(tensors, file)
    with pytest.raises(StartupError, match="NaN or infinite weights"):
        load_runner(tmp_path, cache_dir)
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(StartupError, match="Download it again"):
        load_runner(tmp_path, cache_dir)
    file.unlink()
    with pytest.raises(StartupError, match=r"no model\.safetensors or"):
        load_runner(tmp_path, cache_dir)
