"""What experts and Gemma 4's layers read and compute, beyond giving the right logits."""

import json
import math
import os

import numpy as np
import pytest

from benchmarks.local import DEFAULTS
from briskgate.engine.batch import Batch, Span
from briskgate.protocol import Load
from briskgate.runners.checkpoint import Checkpoint
from briskgate.runners.cpu import families
from briskgate.runners.cpu.calibration import Calibrator, energy_shares
from briskgate.runners.cpu.kernels.experts import Route
from briskgate.runners.cpu.kernels.matmul import Matmul
from briskgate.runners.cpu.network import Capacity, Machine, Network
from briskgate.runners.loader import plan_model
from tests.support.families import write_family
from tests.support.tiny_models import all_logits, load_runner, random_tokens
from tests.support.tokenizers import write_byte_level

GB = 10**9


@pytest.fixture(scope="module")
def machine(cache_dir):
    return Machine.load(cache_dir, threads=2)


def network_of(folder, weights, machine, **options):
    model = families.describe(Checkpoint(folder))
    return Network(model, weights, machine, Capacity(4, 64, 64), **options)


def test_a_step_reads_only_the_experts_that_its_rows_chose_and_each_once(
    tmp_path, cache_dir, machine
):
    runner = load_runner(write_family(tmp_path, "qwen3_moe"), cache_dir)
    weights = {name: array.copy() for name, array in runner.weights.items()}
    network = network_of(tmp_path, weights, machine)
    batch = Batch([Span(random_tokens(4), 0, [0], 4)])
    expected = network.forward(batch).copy()

    routes = [op for phase in network.ops.phases for op in phase.ops if isinstance(op, Route)]
    assert len(routes) == 3
    for block, route in enumerate(routes):
        used, counts = np.unique(route.routing.chosen[:4], return_counts=True)
        experts, _, rows = route.batches[1:].reshape(-1, 3)[: route.batches[0]].T
        assert (experts.tolist(), rows.tolist()) == (used.tolist(), counts.tolist())
        for matrix in ("up", "down"):
            weights[f"{block}.ffn.{matrix}"]["scales"][np.setdiff1d(range(19), used)] = np.nan
    assert np.array_equal(network.forward(batch), expected)
    assert np.isnan(network.forward(Batch([Span(random_tokens(40), 0, [0, 1, 2], 1)]))).all()
    assert (runner.facts.experts.count, runner.facts.experts.per_token) == (19, 3)


def test_an_expert_that_calibration_never_met_gets_even_energies(tmp_path, cache_dir, machine):
    folder = write_family(tmp_path, "glm4_moe", moe_intermediate_size=64)
    weights = dict(load_runner(folder, cache_dir, activations="int16").weights)
    weights["1.ffn.choice_bias"] = np.float32([-9] + [0] * 63)
    model = families.describe(Checkpoint(folder))
    never, *others = Calibrator(model, weights, machine, None, 16).input_energies()["1.ffn.down"]
    assert never.min() == never.max() > 0
    assert all(each.max() > 1.5 * each.min() for each in others)


def test_energies_are_the_same_from_int8_activations_as_from_int16(tmp_path, cache_dir, machine):
    """A model with experts is calibrated for 4bit with those already at 4 bits."""
    folder = write_family(tmp_path, "granitemoe")
    found = []
    for activations in ("int16", "int8"):
        weights = load_runner(folder, cache_dir, activations=activations).weights
        network = network_of(folder, weights, machine, keeps_inputs=True)
        network.forward(Batch([Span(random_tokens(8), 0, [0], 8)]))
        found.append(energy_shares(network.ops, 8))
    for name in ("0.ffn.up", "0.ffn.down"):
        np.testing.assert_allclose(found[0][name], found[1][name], rtol=0.1, atol=0.01)


def test_layers_that_own_no_kv_run_only_for_the_tokens_whose_logits_are_wanted(
    tmp_path, cache_dir, machine
):
    runner = load_runner(write_family(tmp_path, "gemma4 small"), cache_dir)
    network = network_of(tmp_path, runner.weights, machine)
    for_all_rows = [op for op in network.ops.phases[0].ops if isinstance(op, Matmul)]
    assert np.shares_memory(for_all_rows[-1].weights, runner.weights["1.mixer.output"])

    network.forward(Batch([Span(random_tokens(40), 0, [0, 1, 2], 2)]))
    assert network.ops.x.any(axis=1).sum() == 2
    # Two layers own KV, each with two heads, whose sizes of 20 and 40 are padded to 32 and 64.
    assert network.cache[0].nbytes == 2 * 2 * 16 * (32 + 2 + 64 + 2) * 2


def test_the_per_layer_table_is_read_from_a_checkpoint_that_may_go_but_not_change(
    tmp_path, cache_dir
):
    runner = load_runner(write_family(tmp_path, "gemma4 small"), cache_dir)
    tables = [name for name, array in runner.weights.items() if len(array) * 16 in range(301, 320)]
    assert tables == ["head"]
    expected = all_logits(runner, [5, 6, 7])
    with (tmp_path / "model.safetensors").open("rb") as file:
        (tmp_path / "model.safetensors").unlink()
        assert np.array_equal(all_logits(runner, [5, 6, 7]), expected)
        os.utime(file.fileno(), (1, 1))
    with pytest.raises(RuntimeError, match="was changed while it was being served"):
        all_logits(runner, [5])


def write_headers(folder, config, tensors):
    """A checkpoint of its real size, whose weights are a hole in the file."""
    header = {}
    end = 0
    for name, shape in tensors.items():
        is_byte = name.endswith(("_blocks", "_scales"))
        offsets = [end, end := end + math.prod(shape) * (1 if is_byte else 2)]
        header[name] = {
            "dtype": "U8" if is_byte else "BF16",
            "shape": shape,
            "data_offsets": offsets,
        }
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)
    (folder / "config.json").write_text(json.dumps(config))
    write_byte_level(folder)


def write_full_size(folder, config, own_tensors):
    hidden = config["hidden_size"]
    queries = config["num_attention_heads"] * config["head_dim"]
    keys = config["num_key_value_heads"] * config["head_dim"]
    layer = own_tensors | {
        "input_layernorm.weight": [hidden],
        "post_attention_layernorm.weight": [hidden],
        "self_attn.q_proj.weight": [queries, hidden],
        "self_attn.k_proj.weight": [keys, hidden],
        "self_attn.v_proj.weight": [keys, hidden],
        "self_attn.o_proj.weight": [hidden, queries],
    }
    layers = range(config["num_hidden_layers"])
    tensors = {f"model.layers.{n}.{name}": shape for n in layers for name, shape in layer.items()}
    tables = ("model.embed_tokens.weight", "lm_head.weight")
    tensors |= dict.fromkeys(tables, (config["vocab_size"], hidden))
    write_headers(folder, config | {"dtype": "bfloat16"}, tensors | {"model.norm.weight": [hidden]})


def planned_gigabytes(folder, **settings):
    load = Load(model=str(folder), cache_dir=str(folder), **DEFAULTS | settings)
    plan = plan_model(load).plan
    return plan.runner, round(plan.weight_bytes / GB)


def test_the_sizes_of_qwen3_30b_a3b(tmp_path):
    config = {"model_type": "qwen3_moe", "vocab_size": 151_936, "num_hidden_layers": 48}
    config |= {"hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4}
    config |= {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8}
    own = {
        "self_attn.q_norm.weight": [128],
        "self_attn.k_norm.weight": [128],
        "mlp.gate.weight": [128, 2048],
        "mlp.experts.gate_up_proj": [128, 2 * 768, 2048],
        "mlp.experts.down_proj": [128, 2048, 768],
    }
    write_full_size(tmp_path, config | {"moe_intermediate_size": 768}, own)
    # It has 30.5 billion weights, at 8.5 or 4.5 bits. At 4bit, 0.7 billion of them keep 8.5.
    assert planned_gigabytes(tmp_path) == ("cpu", 32)
    assert planned_gigabytes(tmp_path, quantization="4bit") == ("cpu", 18)


def test_the_sizes_of_gpt_oss_20b(tmp_path):
    config = {"model_type": "gpt_oss", "vocab_size": 201_088, "num_hidden_layers": 24}
    config |= {"hidden_size": 2880, "num_attention_heads": 64, "num_key_value_heads": 8}
    config |= {"head_dim": 64, "num_local_experts": 32, "num_experts_per_tok": 4}
    config |= {"intermediate_size": 2880, "attention_bias": False}
    own = {"self_attn.sinks": [64], "mlp.router.weight": [32, 2880], "mlp.router.bias": [32]}
    for name, outputs in (("mlp.experts.gate_up_proj", 5760), ("mlp.experts.down_proj", 2880)):
        own[f"{name}_blocks"] = [32, outputs, 90, 16]
        own[f"{name}_scales"] = [32, outputs, 90]
        own[f"{name}_bias"] = [32, outputs]
    write_full_size(tmp_path, config | {"quantization_config": {"quant_method": "mxfp4"}}, own)
    # It has 20.9 billion weights, of which 19.1 are experts.
    assert planned_gigabytes(tmp_path) == ("cpu", 13)
    assert planned_gigabytes(tmp_path, dtype="float32") == ("torch", 84)
