"""Files that llama.cpp's converter and quantizer wrote."""

import json
import random
import struct

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file

from briskgate.engine.batch import Batch, Span
from briskgate.errors import StartupError
from briskgate.gateway.prompt.tokenizer import Tokenizer
from briskgate.runners.checkpoint import Checkpoint
from briskgate.runners.download import find_model
from briskgate.runners.gguf.folder import describe_gguf
from briskgate.runners.gguf.vocabulary import Vocabulary
from tests.runners.gguf.files import RECORDED, rewritten, unpack
from tests.runners.gguf.record import FAMILIES, TOKENS
from tests.support.server import text
from tests.support.tiny_models import all_logits, last_state, load_runner, reference_logits

KEPT = {
    "Q4_K_M": {"Q4_K", "Q6_K"},
    "Q5_K_M": {"Q5_K", "Q6_K"},
    "Q4_0": {"Q4_0", "Q6_K"},
    "Q5_0": {"Q5_0", "Q6_K"},
    "Q3_K_M": {"Q4_K", "Q5_K", "Q6_K", "Q8_0", "int8"},
}


def errors(found, expected):
    """Of each token."""
    return np.sqrt(np.mean((found - expected) ** 2, axis=1)) / expected.std()


def as_floats(file):
    """The same model, with every tensor as the library dequantizes it."""
    return rewritten(
        file, change=lambda name, data, kind: (name, gguf.dequantize(data, kind), None)
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_has_the_logits_of_the_model_that_was_converted(family, tmp_path, cache_dir):
    expected = np.load(RECORDED / "logits.npz")[family].astype(np.float32)
    file = unpack(f"{family.replace(' ', '_')}.gguf", tmp_path)
    floats = as_floats(file)
    runners = [load_runner(floats, cache_dir, activations=each) for each in ("int16", "int8")]
    runners.append(load_runner(file, cache_dir))
    found = (all_logits(runner, TOKENS)[-8:] for runner in runners)
    exact, rounded, kept = (np.median(errors(x, expected[:, : x.shape[1]])) for x in found)
    assert exact < 0.01
    assert kept < 0.01 + 3 * rounded  # which is what int8 activations do to a random model
    assert ("Q8_0" in runners[2].facts.weight_types) == (family != "gpt2")


@pytest.mark.slow  # for compiling the product of each type
@pytest.mark.parametrize("kind", KEPT)
def test_codes_are_kept_and_a_token_is_the_same_in_any_batch(kind, tmp_path, cache_dir, caplog):
    file = unpack(f"wide-{kind}.gguf", tmp_path)
    runner = load_runner(file, cache_dir)
    assert (runner.facts.quantization, set(runner.facts.weight_types)) == (
        kind,
        {"float32", *KEPT[kind]},
    )
    if kind == "Q3_K_M":
        assert "lack Q3_K, which is unpacked to 8bit" in caplog.text
    else:
        assert runner.facts.weight_bytes < 1.05 * file.stat().st_size

    original = Checkpoint(describe_gguf(file, cache_dir))
    config = {k: v for k, v in original.config.items() if k != "quantization_config"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    floats = {name: original[name].read() for name in original.shapes}
    save_file(floats, tmp_path / "model.safetensors", metadata={"format": "pt"})
    together = all_logits(runner, TOKENS)
    assert errors(together, reference_logits(tmp_path, TOKENS)).max() < 0.025

    start = 0
    for count in range(1, 9):
        span = Span(TOKENS[start : start + count], start, [3, 4, 5], count, last_state(runner))
        assert np.array_equal(runner.forward(Batch([span])), together[start : start + count])
        start += count


def test_an_mtp_head_is_found(tmp_path, cache_dir):
    assert load_runner(unpack("qwen3_5.gguf", tmp_path), cache_dir, speculation=True).facts.has_mtp


def test_a_split_file_is_the_whole_one(tmp_path, cache_dir):
    first, second = (unpack(f"split-0000{n}-of-00002.gguf", tmp_path) for n in (1, 2))
    found = [all_logits(load_runner(each, cache_dir), TOKENS) for each in (second, tmp_path)]
    whole = all_logits(load_runner(unpack("granite.gguf", tmp_path), cache_dir), TOKENS)
    assert all(np.array_equal(each, whole) for each in found)
    second.unlink()
    with pytest.raises(StartupError, match=f"{second.name} is not beside it"):
        load_runner(first, cache_dir)
    with pytest.raises(StartupError, match="parts are not all here"):
        load_runner(first.rename(tmp_path / "renamed.gguf"), cache_dir)


def test_token_ids_are_llama_cpps(tmp_path):
    recorded = json.loads(unpack("tokens.json", tmp_path).read_text())
    for name, own, expected in recorded["cases"]:
        keys = recorded["vocabularies"][name] | own
        vocabulary = Vocabulary({f"tokenizer.ggml.{key}": value for key, value in keys.items()})
        vocabulary.tokenizer().save(str(tmp_path / "tokenizer.json"))
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(vocabulary.named_tokens()))
        found = Tokenizer(tmp_path).encode(recorded["text"], add_special_tokens=True, limit=999)
        assert found == expected, own


@pytest.mark.parametrize(
    ("values", "settings", "cause"),
    [
        ({"tokenizer.ggml.pre": "novel"}, {}, "the pre-tokenizer 'novel'"),
        ({"tokenizer.ggml.pre": None}, {}, "the pre-tokenizer 'default'"),
        ({"tokenizer.ggml.model": "t5"}, {}, "the tokenizer 't5'"),
        ({"general.architecture": "falcon"}, {}, "the architecture 'falcon'"),
        ({"granite.pooling_type": 1}, {}, "embeds or ranks"),
        ({"granite.block_count": 10**9}, {}, "1,000,000,000 blocks"),
        ({"granite.context_length": None}, {}, "it lacks 'granite.context_length'"),
        ({"granite.attention.head_count": 0}, {}, "does not describe a whole model"),
        ({}, {"quantization": "4bit"}, "rules out --quantization 4bit"),
        ({}, {"dtype": "bfloat16"}, "rules out --dtype bfloat16"),
    ],
)
def test_what_is_not_known_is_refused_by_name(values, settings, cause, tmp_path, cache_dir):
    with pytest.raises(StartupError, match=cause):
        load_runner(rewritten(unpack("granite.gguf", tmp_path), values), cache_dir, **settings)


def test_a_tensor_that_is_not_known_is_refused(tmp_path, cache_dir):
    def renamed(name, *rest):
        return name.replace("attn_q.bias", "attn_novel.bias"), *rest

    with pytest.raises(StartupError, match=r"the tensor blk\.0\.attn_novel\.bias"):
        load_runner(rewritten(unpack("granite.gguf", tmp_path), change=renamed), cache_dir)


def test_a_file_that_is_cut_or_damaged_gets_an_error_and_nothing_worse(tmp_path):
    whole = unpack("granite.gguf", tmp_path).read_bytes()
    header = gguf.GGUFReader(tmp_path / "granite.gguf").data_offset
    draw = random.Random(0)

    def describe(data):
        (file := tmp_path / f"{draw.random()}.gguf").write_bytes(data)
        describe_gguf(file, tmp_path)

    for size in (0, 3, 20, 300, header - 40, header + 1, len(whole) - 100):
        with pytest.raises(StartupError, match="not a whole GGUF file"):
            describe(whole[:size])
    refused = 0
    for at in [8, 16, 24, *draw.sample(range(1500), 80), *draw.sample(range(header), 40)]:
        try:
            describe(
                whole[:at] + struct.pack("<Q", 2 ** draw.choice([20, 40, 63])) + whole[at + 8 :]
            )
        except StartupError:
            refused += 1
    assert refused > 80


def test_only_the_file_that_is_named_is_downloaded(tmp_path, monkeypatch):
    split = [f"Q8_0/m-Q8_0-0000{n}-of-00002.gguf" for n in (1, 2)]
    files = ["m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m.IQ4_XS.gguf", "mmproj-m-Q8_0.gguf", *split]
    fetched = []
    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda *_, **__: files)
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download",
        lambda *_, allow_patterns, **__: fetched.append(allow_patterns) or tmp_path,
    )
    assert find_model("a/b:q4_k_m") == tmp_path / files[0]
    assert find_model("a/b:Q8_0") == tmp_path / split[0]
    assert fetched == [files[:1], split]
    for name in ("a/b", "a/b:Q2_K"):
        with pytest.raises(StartupError, match="It has IQ4_XS, Q4_K_M, Q8_0, UD-Q4_K_M"):
            find_model(name)

    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda *_, **__: 1 / 0)  # offline
    (tmp_path / files[0]).touch()
    assert find_model("a/b:Q4_K_M") == tmp_path / files[0]


@pytest.mark.slow
def test_it_is_served_and_drafts_with_the_same_reply(serve, tmp_path):
    model = unpack("wide-Q4_K_M.gguf", tmp_path)
    blob = unpack("wide-Q4_0.gguf", tmp_path).rename(tmp_path / "sha256-0a1b")  # as Ollama's
    plain = serve("--model", model, "--no-speculation", wait=False)
    drafting = serve("--model", model, "--draft-model", blob)
    replies = [
        text(each.wait_until_ready().chat("hi", min_tokens=30, max_tokens=30))
        for each in (plain, drafting)
    ]
    assert replies[0] == replies[1] != ""
    (worker,) = drafting.workers()
    assert (worker["quantization"], worker["draft"]["quantization"]) == ("Q4_K_M", "Q4_0")


def test_a_q8_0_file_is_served_as_it_is_and_drafts_at_4bit(serve, tmp_path):
    file = unpack("llama3_rope.gguf", tmp_path)
    server = serve("--model", file, "--draft-model", file)
    server.chat("hi", min_tokens=30, max_tokens=30)
    (worker,) = server.workers()
    assert (worker["quantization"], worker["draft"]["quantization"]) == ("Q8_0", "4bit")
    assert "Q8_0" in worker["weight_types"]
    assert "Q8_0" not in worker["draft"]["weight_types"]
    assert server.metric("drafts_accepted_total", source="model") > 0
