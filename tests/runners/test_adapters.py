"""Adapters beside their base, against PEFT."""

import json

import numpy as np
import pytest

from benchmarks.local import load_adapter
from briskgate.engine.batch import Batch, Span
from briskgate.errors import StartupError
from tests.runners.gguf import record
from tests.runners.gguf.files import unpack
from tests.support.adapters import write_adapter
from tests.support.families import write_family
from tests.support.tiny_models import last_state, load_runner, random_tokens, reference_logits

TOKENS = random_tokens(24)
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
PATTERNS = {
    "use_rslora": True,
    "rank_pattern": {"q_proj": 1, r"layers\.1\.mlp\.down_proj": 70},
    "alpha_pattern": {"v_proj": 2, r"^model\.layers\.0\.mlp\..*": 1},
    "lora_alpha": 4,
}
TABLES = {"target_modules": ["embed_tokens", "lm_head"]}
CASES = [
    ("llama biased", PATTERNS, {}),
    ("llama", TABLES, {}),
    ("llama", {}, {"activations": "int8"}),
    ("granite", {"target_modules": ["embed_tokens", "down_proj", *ATTENTION]}, {}),
    ("gemma3", TABLES, {}),
    ("phi4 mini", {}, {}),
    ("gpt2", {"fan_in_fan_out": True}, {}),
    ("qwen3_5", {}, {}),
    ("lfm2", {}, {}),
    ("granite4 dense", {}, {}),
    ("qwen3_moe", {"target_modules": ATTENTION}, {}),
    ("llama biased", PATTERNS, {"quantization": "none"}),
    ("gemma3", TABLES, {"quantization": "none"}),
    ("gpt2", {"fan_in_fan_out": True}, {"quantization": "none"}),
]


def logits_of(runner, *adapters):
    """All in one step, each on the same tokens."""
    spans = [
        Span(TOKENS, 0, [2 * n, 2 * n + 1], len(TOKENS), last_state(runner, n), adapter=each)
        for n, each in enumerate(adapters)
    ]
    return np.split(runner.forward(Batch(spans)).copy(), len(adapters))


def error(found, expected):
    return np.median(np.sqrt(np.mean((found - expected) ** 2, axis=1))) / expected.std()


@pytest.mark.parametrize(("family", "config", "settings"), CASES)
def test_its_logits_are_pefts_whatever_else_is_in_the_batch(
    family, config, settings, tmp_path, cache_dir
):
    settings = {"activations": "auto" if "quantization" in settings else "int16"} | settings
    base = write_family(tmp_path / "base", family)
    expected = [write_adapter(tmp_path / str(n), base, TOKENS, seed=n, **config) for n in (0, 1)]
    expected.append(reference_logits(base, TOKENS))
    runner = load_runner(base, cache_dir, **settings)
    adapters = [load_adapter(runner, base, tmp_path / n, cache_dir, **settings) for n in "01"]

    alone = [logits_of(runner, each)[0] for each in (*adapters, None)]
    bound = 0.03 + 2 * error(alone[2], expected[2])
    assert max(map(error, alone, expected)) < bound < error(expected[0], expected[2]) / 2
    together = logits_of(runner, *adapters, None)
    assert np.allclose(together, alone, 0, 0 if runner.facts.batch_invariant else 1e-4)


def test_a_gguf_base_takes_one_too(tmp_path, cache_dir):
    record.write_family(tmp_path / "base", "granite")
    file = unpack("granite.gguf", tmp_path)
    runner = load_runner(file, cache_dir)
    before = logits_of(runner, None)[0]
    expected = write_adapter(tmp_path / "lora", tmp_path / "base", TOKENS)
    (found,) = logits_of(runner, load_adapter(runner, file, tmp_path / "lora", cache_dir))
    assert error(found, expected) < 0.03 < error(before, expected) / 2


@pytest.mark.parametrize(
    ("family", "config", "cause"),
    [
        ("llama", {"use_dora": True}, "use_dora"),
        ("llama", {"modules_to_save": ["norm"]}, r"the tensor .*norm\.weight"),
        ("llama biased", {"bias": "all"}, r"the tensor .*\.bias"),
        ("qwen3_moe", {"target_parameters": ["experts.down_proj"]}, "target_parameters"),
    ],
)
def test_what_must_be_merged_is_refused_with_that_advice(
    family, config, cause, tmp_path, cache_dir
):
    base = write_family(tmp_path / "base", family)
    write_adapter(tmp_path / "lora", base, **{"target_modules": ATTENTION} | config)
    with pytest.raises(StartupError, match=f"{cause}.* the key `adapter`"):
        load_adapter(None, base, tmp_path / "lora", cache_dir)


def test_one_for_another_base_is_refused(tmp_path, cache_dir):
    base = write_family(tmp_path / "base", "llama")
    for name, change, config, cause in [
        ("wider", {"intermediate_size": 120}, {}, "It is for another base"),
        ("deeper", {"num_hidden_layers": 3}, {}, r"the module layers\.2"),
        ("retrained", {"seed": 1}, TABLES, "the tensor .*(embed_tokens|lm_head)"),
    ]:
        write_adapter(tmp_path / name, write_family(tmp_path / "b", "llama", **change), **config)
        with pytest.raises(StartupError, match=cause):
            load_adapter(None, base, tmp_path / name, cache_dir)
    (tmp_path / "wider/adapter_config.json").write_text(json.dumps({"peft_type": "IA3"}))
    with pytest.raises(StartupError, match="the method IA3"):
        load_adapter(None, base, tmp_path / "wider", cache_dir)
