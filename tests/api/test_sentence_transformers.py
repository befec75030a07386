"""Folders as sentence-transformers saves them: each setting is honoured, or refused by name."""

import json

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from tokenizers import Tokenizer, normalizers
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.local import DEFAULTS
from briskgate.errors import StartupError
from briskgate.gateway.pooling import EmbedRequest, RerankRequest, Truncation
from briskgate.gateway.prompt.pooling_encoder import PoolingEncoder
from briskgate.protocol import Load
from briskgate.runners.loader import load_pooling_runner, plan_model
from briskgate.runners.pooling.runner import Text
from tests.support.encoders import write_encoder, write_modules
from tests.support.tokenizers import write_byte_level

MODEL = "config_sentence_transformers.json"
OWN = "sentence_bert_config.json"
TOKENIZER = "tokenizer_config.json"
FORWARD = {"method": "forward", "method_output_name": "last_hidden_state"}
MESSAGES = {"text": FORWARD, "message": FORWARD | {"format": "flat"}}
MEAN = ("Pooling", {"pooling_mode": "mean"})
DENSE = {"in_features": 72, "out_features": 1, "bias": False}


def change(path, **settings):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | settings))


@pytest.fixture
def load(tmp_path, cache_dir):
    def load(**settings):
        given = DEFAULTS | {"quantization": "none"} | settings
        load = Load(model=str(tmp_path), cache_dir=str(cache_dir), **given)
        planned = plan_model(load)
        runner = load_pooling_runner(load, planned.source, planned.plan)
        return PoolingEncoder("m", planned.source, runner.facts, planned.plan.task), runner

    return load


def ids_of(encoder, given, **truncation):
    request = EmbedRequest(inputs=[given], truncation=Truncation(**truncation))
    return encoder.encode_inputs(request, [0])[0].ids


def test_a_text_goes_through_the_chat_template_and_its_vector_is_truncated(serve, tmp_path):
    model = write_encoder(tmp_path, "llama", vocab_size=300)
    write_byte_level(tmp_path)
    write_modules(tmp_path, MEAN, ("Normalize", {}))
    change(tmp_path / MODEL, truncate_dim=24, prompts={"a": "Find"}, default_prompt_name="a")
    options = {"chat_template": {"add_generation_prompt": True}}
    change(tmp_path / OWN, modality_config=MESSAGES, processing_kwargs=options, max_seq_length=20)
    server = serve("--model", tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)

    def embed(given, **fields):
        return server.http.post("/v1/embeddings", json={"input": given, **fields})

    def assert_embeds_as(text, given, **fields):
        messages = [{"role": "system", "content": "Find"}, {"role": "user", "content": text}]
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        with torch.no_grad():
            mean = model(torch.tensor([ids])).last_hidden_state[0].mean(0)
        reply = embed(given, **fields).json()
        assert reply["usage"]["prompt_tokens"] == len(ids)
        expected = (mean / mean.norm())[:24]
        np.testing.assert_allclose(reply["data"][0]["embedding"], expected, atol=1e-4)
        return ids

    framed = assert_embeds_as("A cat", "A cat")
    assert_embeds_as("A cat", framed)
    assert embed(tokenizer.encode("A cat")).status_code == 400
    assert_embeds_as("0123456789a", "0123456789abc", truncate=True)
    assert_embeds_as("23456789abc", "0123456789abc", truncate="START")
    assert embed("<|end|>").json()["usage"]["prompt_tokens"] == 9 + len("<|end|>")
    assert "has 22 tokens" in embed("0123456789abc").json()["error"]["message"]
    assert "this model has 24" in embed("a", dimensions=25).json()["error"]["message"]


def test_a_chat_template_counts_only_in_a_model_of_messages(load, tmp_path):
    write_encoder(tmp_path, "llama", vocab_size=300)
    tokenizer = write_byte_level(tmp_path)
    write_modules(tmp_path, MEAN)
    plain, _ = load()
    assert ids_of(plain, "hi") == tokenizer.encode("hi").ids

    template = "{{ task }}: {{ messages[0].content[0].text }}{{ eos_token }}"
    (tmp_path / "chat_template.jinja").write_text(template)
    modalities = {"message": FORWARD | {"format": "structured"}}
    options = {"chat_template": {"task": "sort"}}
    change(tmp_path / OWN, modality_config=modalities, processing_kwargs=options)
    templated, _ = load()
    assert ids_of(templated, "hi") == tokenizer.encode("sort: hi<|end|>").ids
    assert templated.fingerprint != plain.fingerprint

    (tmp_path / "chat_template.jinja").write_text("Nothing of the text")
    with pytest.raises(StartupError, match="should write the message of the user"):
        load()


def test_a_reranker_takes_its_prompt_and_template(load, tmp_path):
    write_encoder(
        tmp_path, "llama", AutoModelForSequenceClassification, vocab_size=300, num_labels=1
    )
    template = "{% for m in messages %}{{ m.role[0] }}={{ m.content }}<|end|>{% endfor %}"
    tokenizer = write_byte_level(tmp_path, chat_template=template)
    write_modules(tmp_path)
    change(tmp_path / MODEL, model_type="CrossEncoder", prompts={"a": "P"}, default_prompt_name="a")

    def pair(**fields):
        request = RerankRequest(query="why", documents=["because"], **fields)
        return tokenizer.decode(load()[0].encode_pairs(request)[0].ids, skip_special_tokens=False)

    assert pair() == "Pwhybecause"
    change(tmp_path / OWN, modality_config=MESSAGES)
    assert pair() == "s=P<|end|>q=why<|end|>d=because<|end|>"
    assert pair(truncation=Truncation(17)) == "s=P<|end|>q=why<|end|>d=beca<|end|>"


def test_a_cross_encoder_made_of_modules_ranks(load, tmp_path):
    model = write_encoder(tmp_path)
    scores = DENSE | {"activation_function": "torch.nn.Identity", "module_output_name": "scores"}
    write_modules(tmp_path, ("Pooling", {"pooling_mode": "cls"}), ("Dense", scores))
    change(tmp_path / MODEL, model_type="CrossEncoder")
    fingerprints = set()
    for weight in np.eye(72, dtype=np.float32)[:2]:
        save_file({"linear.weight": weight[None]}, tmp_path / "2_Dense/model.safetensors")
        encoder, runner = load()
        (pair,) = encoder.encode_pairs(RerankRequest(query="w5", documents=["w6"]))
        assert pair[:2] == ([2, 5, 3, 6, 3], [0, 0, 0, 1, 1])
        with torch.no_grad():
            output = model(torch.tensor([pair.ids]), token_type_ids=torch.tensor([pair.types]))
        expected = output.last_hidden_state[0, 0].numpy() @ weight
        assert runner.forward([Text(pair.ids, pair.types)])[0, 0] == pytest.approx(
            expected, abs=1e-4
        )
        fingerprints.add(encoder.fingerprint)
    assert len(fingerprints) == 2
    with pytest.raises(StartupError, match="holds a CrossEncoder, which cannot embed"):
        load(task="embed")


def test_the_prompt_the_length_the_side_and_the_case_come_from_the_files(load, tmp_path):
    write_encoder(tmp_path)
    write_modules(tmp_path, MEAN)
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=False)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    change(tmp_path / MODEL, prompts={"a": "w9 "}, default_prompt_name="a")
    change(tmp_path / TOKENIZER, do_lower_case=True, truncation_side="left")
    change(tmp_path / "sentence_roberta_config.json", tokenizer_args={"model_max_length": 5})
    encoder, _ = load()
    assert ids_of(encoder, "W5 W6 W7") == [2, 9, 6, 7, 3]
    assert ids_of(encoder, "W5 W6 W7", keeps_end=False) == [2, 9, 5, 6, 3]
    assert ids_of(encoder, [2, 5, 3]) == ids_of(encoder, [2, 9, 5, 3]) == [2, 9, 5, 3]


def test_a_setting_that_is_not_run_is_refused_by_name(load, tmp_path):
    write_encoder(tmp_path)
    write_modules(tmp_path, MEAN, ("Normalize", {}), ("Dense", DENSE))
    weights = {"linear.weight": np.ones((1, 72), np.float32)}
    save_file(weights, tmp_path / "3_Dense/model.safetensors")
    change(tmp_path / MODEL, prompts={"a": "w9 "}, default_prompt_name="a")
    change(tmp_path / OWN)
    load()
    options = {"chat_template": {"restore_suffix": False}}
    pooler = {"text": FORWARD | {"method_output_name": "pooler_output"}}
    for name, settings, words in (
        (MODEL, {"model_type": "SparseEncoder"}, "SparseEncoder"),
        (MODEL, {"default_prompt_name": "b"}, "default_prompt_name, 'b'"),
        (MODEL, {"truncate_dim": 0}, "truncate_dim"),
        (OWN, {"of_a_later_release": 1}, "of_a_later_release"),
        (OWN, {"transformer_task": "fill-mask"}, "transformer_task"),
        (OWN, {"modality_config": pooler}, "pooler_output"),
        (OWN, {"modality_config": MESSAGES}, "no chat template"),
        (OWN, {"modality_config": MESSAGES, "processing_kwargs": options}, "restore_suffix"),
        (OWN, {"processing_kwargs": {"text": {"add_special_tokens": 0}}}, "add_special_tokens"),
        (OWN, {"config_args": {"num_hidden_layers": 1}}, "num_hidden_layers"),
        (OWN, {"tokenizer_args": {"add_eos_token": True}}, "add_eos_token"),
        ("1_Pooling/config.json", {"include_prompt": False}, "include_prompt"),
        ("2_Normalize/config.json", {"module_input_name": "other"}, "module_input_name"),
        ("3_Dense/config.json", {"use_residual": True}, "use_residual"),
        ("3_Dense/config.json", {"activation_function": "torch.nn.GELU"}, "GELU"),
    ):
        before = (tmp_path / name).read_text()
        change(tmp_path / name, **settings)
        with pytest.raises(StartupError, match=words):
            load()
        (tmp_path / name).write_text(before)

    with pytest.raises(StartupError, match="adapter for a model that embeds"):
        load(adapter=str(tmp_path / "1_Pooling"))
    listing = tmp_path / "modules.json"
    listing.write_text(listing.read_text().replace("sentence_transformers.models.Tr", "own.Tr"))
    with pytest.raises(StartupError, match=r"lists own\.Transformer"):
        load()


@pytest.mark.parametrize("false_token", [None, 9])
def test_a_language_model_ranks_by_its_logits_for_yes_and_no(load, tmp_path, false_token):
    model = write_encoder(
        tmp_path, "qwen3", AutoModelForCausalLM, vocab_size=300, num_key_value_heads=3
    )
    write_byte_level(tmp_path, chat_template="{{ messages[0].content }}?{{ messages[1].content }}!")
    write_modules(tmp_path, ("LogitScore", {"true_token_id": 7, "false_token_id": false_token}))
    change(tmp_path / MODEL, model_type="CrossEncoder")
    own = {"transformer_task": "text-generation", "module_output_name": "causal_logits"}
    change(tmp_path / OWN, modality_config=MESSAGES, **own)
    encoder, runner = load()
    pairs = encoder.encode_pairs(RerankRequest(query="Why", documents=["Because", "So", "Hm"]))
    found = runner.forward([Text(each.ids, []) for each in pairs])
    with torch.no_grad():
        logits = np.array([model(torch.tensor([each.ids])).logits[0, -1].numpy() for each in pairs])
    np.testing.assert_allclose(found, logits[:, [9, 7] if false_token else [7]], atol=1e-4)
