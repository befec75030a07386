"""Adapters, older tokenizers and the hub's refusals."""

import http.server
import json
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
import torch
from huggingface_hub.utils import filter_repo_objects
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

from benchmarks.local import DEFAULTS
from briskgate.errors import StartupError
from briskgate.gateway.prompt.model_text import read_text_files
from briskgate.protocol import Load, Source
from briskgate.runners.checkpoint import Checkpoint
from briskgate.runners.download import find_model
from briskgate.runners.source import prepare
from tests.support.families import write_family, write_multimodal
from tests.support.tiny_models import (
    VOCAB,
    all_logits,
    edit_config,
    load_runner,
    random_tokens,
    reference_model,
    relative_error,
    write_model,
)
from tests.support.tokenizers import TEMPLATE, write_byte_level

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TOKENS = random_tokens(30)
MLX = {"group_size": 64, "bits": 4}


def write_adapter(base, folder, **options):
    """Returns the adapted model's logits, unmerged."""
    import peft  # here, or every test process would spend seconds on it

    model = reference_model(base)
    options = {"target_modules": "all-linear"} | options
    config = peft.LoraConfig(r=4, init_lora_weights=False, **options)
    adapted = peft.get_peft_model(model, config).eval()
    adapted.save_pretrained(folder)
    with torch.no_grad():
        return adapted(torch.tensor([TOKENS])).logits[0].numpy()


@pytest.mark.parametrize(("family", "options"), [("llama", {"use_rslora": True}), ("gpt2", {})])
def test_an_adapter_is_merged_before_quantizing(family, options, tmp_path, cache_dir, caplog):
    base, adapter = write_model(tmp_path / "base", family, dtype=torch.bfloat16), tmp_path / "lora"
    expected = write_adapter(base, adapter, **options)
    caplog.set_level("INFO", "briskgate")
    plain, eight, full = (
        load_runner(base, cache_dir),
        load_runner(base, cache_dir, adapter=str(adapter)),
        load_runner(base, cache_dir, adapter=str(adapter), dtype="float32"),
    )
    errors = [
        np.std(all_logits(each, TOKENS) - expected) / expected.std()
        for each in (plain, eight, full)
    ]
    assert errors[0] > 0.3
    assert errors[1] < 0.06
    assert errors[2] < 1e-4
    assert eight.facts.weight_types == plain.facts.weight_types
    assert eight.facts.fingerprint != plain.facts.fingerprint
    assert caplog.text.count("Merge adapter") == 1

    assert "has changed" not in caplog.text
    load_runner(write_model(base, family, seed=1), cache_dir, adapter=str(adapter))
    assert f"The base of the adapter {adapter} has changed" in caplog.text


def test_a_tuned_adapter_refuses_a_changed_base_that_nobody_chose(tmp_path, cache_dir):
    base = write_model(tmp_path / "base")
    adapter = tmp_path / "tuned"
    write_adapter(base, adapter)
    record = {"base_digest": Checkpoint(base).weights_digest(cache_dir)}
    (adapter / "briskgate.json").write_text(json.dumps(record))
    write_model(base, seed=1)
    with pytest.raises(StartupError, match=r"not those that .* was tuned on"):
        prepare(Load(model=str(adapter), cache_dir=str(cache_dir), **DEFAULTS))


@pytest.mark.parametrize(
    ("write", "name", "options"),
    [
        (write_family, "qwen3_moe", {}),
        (write_family, "granitemoe", {}),
        (write_family, "gemma4 small", {}),
        (write_family, "gpt_oss mxfp4", {}),
        (write_family, "gpt_oss mxfp4", {"target_parameters": ["experts.gate_up_proj"]}),
        (write_multimodal, "gemma4", {}),
        (write_multimodal, "mistral3", {}),
        (write_multimodal, "qwen2_5_vl", {}),
        (write_multimodal, "qwen3_vl_moe", {}),
    ],
)
def test_adapters_of_models_with_experts_shared_kv_or_vision(
    write, name, options, tmp_path, cache_dir
):
    base = write(tmp_path / "base", name)
    expected = write_adapter(base, tmp_path / "lora", **options)
    runner = load_runner(base, cache_dir, adapter=str(tmp_path / "lora"), activations="int16")
    assert runner.facts.runner == "cpu"
    plain = relative_error(load_runner(base, cache_dir), TOKENS, expected)
    assert relative_error(runner, TOKENS, expected) < min(0.1, plain / 3)


@pytest.mark.parametrize(
    ("name", "text_root"), [("qwen2_5_vl", "model."), ("mistral3", "language_model.model.")]
)
def test_an_adapter_with_a_multimodal_models_older_names(name, text_root, tmp_path, cache_dir):
    def older(key):
        within = key.removeprefix("base_model.model.model.")
        return "base_model.model." + within.replace("language_model.", text_root)

    base = write_multimodal(tmp_path / "base", name)
    expected = write_adapter(base, tmp_path / "lora")
    file = tmp_path / "lora/adapter_model.safetensors"
    save_file({older(key): value for key, value in load_file(file).items()}, file)
    runner = load_runner(base, cache_dir, adapter=str(file.parent), activations="int16")
    assert relative_error(runner, TOKENS, expected) < 0.1


def test_an_adapter_for_another_model_is_refused(tmp_path, own_cache_dir):
    adapter = tmp_path / "lora"
    write_adapter(write_model(tmp_path / "deep", num_hidden_layers=3), adapter)
    with pytest.raises(StartupError, match=r"cannot be merged .*layers\.2"):
        load_runner(write_model(tmp_path / "base"), own_cache_dir, adapter=str(adapter))
    with pytest.raises(StartupError, match="is an adapter"):
        load_runner(adapter, own_cache_dir, adapter=str(adapter))
    shutil.move(tmp_path / "deep", tmp_path / "moved")
    with pytest.raises(StartupError, match=r"is an adapter for .*deep does not exist"):
        load_runner(adapter, own_cache_dir)
    with pytest.raises(StartupError, match=r"has no adapter_config\.json"):
        load_runner(tmp_path / "base", own_cache_dir, adapter=str(tmp_path / "moved"))
    assert not list(own_cache_dir.rglob("*.partial"))


def test_an_adapter_with_a_tokenizer_but_no_template_keeps_the_models(tmp_path):
    base, adapter = write_model(tmp_path / "base"), tmp_path / "lora"
    adapter.mkdir()
    write_byte_level(adapter, chat_template=None)
    assert read_text_files(Source("", str(adapter), str(base)))[1].source == TEMPLATE


def test_an_older_tokenizer_is_converted(tmp_path, serve):
    folder = shutil.copytree(find_model("distilbert/distilgpt2"), tmp_path / "model")
    Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    reply = serve("--model", folder).complete("Monday, Tuesday, Wednesday,", max_tokens=1).json()
    assert (reply["choices"][0]["text"], reply["usage"]["prompt_tokens"]) == (" Thursday", 6)


@pytest.mark.parametrize(
    ("code", "words"),
    [("GatedRepo", "is gated"), ("RepoNotFound", "spelling"), ("RevisionNotFound", "revision v2")],
)
def test_the_hubs_refusals_get_one_clear_line(code, words, serve, tmp_path):
    paths = []

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            paths.append(self.path)
            body = json.dumps({"error": code}).encode()
            self.send_response(401)
            self.send_header("X-Error-Code", code)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path / "hf"),
        }
        (tmp_path / "c.yaml").write_text("models: [{model: a/b, model_kwargs: {revision: v2}}]")
        server = serve("--config", tmp_path / "c.yaml", wait=False, env=env)
        assert server.process.wait(120) == 1
        hub.shutdown()
    assert any("/v2" in path for path in paths)
    assert words in server.log.splitlines()[-1]
    assert "Traceback" not in server.log


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The folder that any name is downloaded from, into `local` beside it."""
    (hub := tmp_path / "hub").mkdir()
    (local := tmp_path / "local").mkdir()

    def download(_, revision, allow_patterns):
        names = [each.name for each in hub.iterdir()]
        for name in filter_repo_objects(names, allow_patterns=allow_patterns):
            shutil.copy(hub / name, local)
        return local

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    return hub


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "smolvlm"}, "The smolvlm architecture"),
        ({"model_type": "novel"}, "The novel architecture"),
        ({"model_type": "novel", "auto_map": {}}, "--trust-remote-code"),
        ({"model_type": "t5", "is_encoder_decoder": True}, "encoder-decoder"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "quantized with gptq"),
        (dict.fromkeys(["quantization", "quantization_config"], MLX), "quantized for MLX"),
        ({"model_type": "gemma4_assistant"}, "is a draft head"),
    ],
)
def test_what_cannot_be_served_is_refused_before_its_weights_come(config, cause, hub, cache_dir):
    edit_config(write_model(hub), **config)
    with pytest.raises(StartupError, match=cause):
        prepare(Load(model="a/b", cache_dir=str(cache_dir), **DEFAULTS))
    assert [path.name for path in hub.parent.glob("local/*") if "model" in path.name] == []
    assert (hub.parent / "local/config.json").exists()


def test_a_model_without_a_tokenizer_is_refused_early_unless_its_adapter_has_one(
    hub, cache_dir, monkeypatch
):
    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda *_, **__: ["tekken.json"])
    (write_model(hub) / "tokenizer.json").rename(hub / "tekken.json")
    with pytest.raises(StartupError, match=r"a/b has no tokenizer\.json"):
        prepare(Load(model="a/b", cache_dir=str(cache_dir), **DEFAULTS))
    assert not (hub.parent / "local/model.safetensors").exists()

    adapter = hub.parent / "lora"
    write_adapter(hub, adapter)
    write_byte_level(adapter)
    load = Load(model="a/b", cache_dir=str(cache_dir), **DEFAULTS | {"adapter": str(adapter)})
    assert prepare(load).tokenizer_folder == str(adapter)


def test_a_template_that_only_the_processor_has_is_fetched_and_used(hub, cache_dir):
    write_byte_level(write_model(hub), chat_template=None)
    (hub / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    source = prepare(Load(model="a/b", cache_dir=str(cache_dir), **DEFAULTS))
    assert read_text_files(source)[1].source == TEMPLATE


def test_shards_are_fetched_by_the_names_in_the_index(hub):
    write_model(hub, shard="50KB")
    index = hub / "model.safetensors.index.json"
    index.write_text(index.read_text().replace('"model-0', '"weights[a]-0'))
    for shard in hub.glob("model-0*"):
        shard.rename(hub / shard.name.replace("model-", "weights[a]-"))
    (hub / "consolidated.safetensors").touch()
    assert len(Checkpoint(find_model("a/b")).files) > 2
    assert not (hub.parent / "local/consolidated.safetensors").exists()


def test_a_tokenizer_with_only_a_sentencepiece_file(tmp_path, cache_dir):
    folder = write_model(tmp_path)
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    sentencepiece.SentencePieceTrainer.train(
        input="benchmarks/prose.txt",
        model_prefix=folder / "tokenizer",
        model_type="bpe",
        vocab_size=VOCAB,
        minloglevel=2,
    )
    (folder / "tokenizer.vocab").unlink()
    source = prepare(Load(model=str(folder), cache_dir=str(cache_dir), **DEFAULTS))
    ids = read_text_files(source)[0].encode("the other one", add_special_tokens=False, limit=99)
    own = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    assert ids == own.encode("the other one")

    (converted := Path(source.tokenizer_folder, "tokenizer.json")).write_text("damaged")
    assert prepare(Load(model=str(folder), cache_dir=str(cache_dir), **DEFAULTS)) == source
    assert "damaged" not in converted.read_text()
